"""Text files, Parquet files and tables in memory, each as blocks of Arrow columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longtail.core.errors import InputError
from longtail.data import names
from longtail.data.block import Block, Fault
from longtail.data.cells import BAD, contains, parse_numbers
from longtail.data.dialect import sniff
from longtail.data.files import is_parquet, read_text
from longtail.data.libsvm import LibsvmSource, kind_of
from longtail.data.options import MAX_COLUMNS, MAX_LINE_BYTES, Reading
from longtail.data.split import Records, split_stream

_BLOCK_ROWS, _BLOCK_CELLS = 16_384, 1 << 21
_SNIFFED_BYTES = 1 << 18


class Source(Protocol):
    origin: str
    names: tuple[str, ...]  # none, if the file is empty
    has_header: bool
    description: str

    def blocks(self, columns: Mapping[str, str]) -> Iterator[Block]:
        """All rows, in order. `columns` maps each name wanted to the source's name for it."""


def open_source(path: Path, reading: Reading, known: Sequence[str] = ()) -> Source:
    """`known` are names that the header may hold, which helps to find it."""
    if is_parquet(path):
        return ParquetSource(path)
    head, final = _head(path, reading)
    if head.lstrip().startswith((b'{"', b"[{", b"{\n", b"[\n")):
        raise InputError(f"{path} is JSON. Save it as CSV or Parquet.")
    if reading.separator is None and (kind := kind_of(head)):
        return LibsvmSource(path, reading, known, kind)
    return TextSource(path, reading, known, head, final)


def _head(path: Path, reading: Reading) -> tuple[bytes, bool]:
    """Enough text to tell the dialect, and whether that is all there is."""
    text = b""
    with closing(read_text(path, reading.encoding)) as chunks:
        for chunk, _ in chunks:
            text += chunk
            size = _SNIFFED_BYTES
            while size < len(text):
                if max(text.count(b"\n", 0, size), text.count(b"\r", 0, size)) > 50:
                    return text[:size], False
                size *= 2
            if len(text) > MAX_LINE_BYTES:
                if b"\n" not in text and b"\r" not in text:
                    raise InputError(
                        f"{path}, line 1: longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
                        "Give a file with one row on each line."
                    )
                return text, False
    return text, True


class TextSource:
    def __init__(
        self, path: Path, reading: Reading, known: Sequence[str], head: bytes, final: bool
    ) -> None:
        self.origin, self._path, self._reading = str(path), path, reading
        self._dialect = dialect = sniff(head, final, reading, known, self.origin)
        self.names, self.has_header = dialect.names, dialect.has_header
        header = f"header on line {dialect.first_line - 1}" if self.has_header else "no header"
        self.description = f"text separated by {dialect.separator!r}, {header}"

    def blocks(self, columns: Mapping[str, str]) -> Iterator[Block]:
        index = {name: at for at, name in enumerate(self.names)}
        chunks = read_text(self._path, self._reading.encoding)
        decimals: dict[str, str | None] = {}
        for records, share in split_stream(chunks, self._dialect.separator, self.origin):
            records = records[records.lines >= self._dialect.first_line]
            if not len(records):
                continue
            ragged = self._ragged(records)
            # A ragged row's cells could belong to any column, so they are all left empty.
            found = records.columns([index[own] for own in columns.values()], ragged.rows)
            cells = dict(zip(columns, found, strict=True))
            if not decimals and (self._reading.decimal or contains(records.cells, ",")):
                decimals = _decimal_marks(cells, self._reading.decimal)
            yield Block(self.origin, cells, records.lines, "line", share, [ragged], decimals)

    def _ragged(self, records: Records) -> Fault:
        width = len(self.names)
        # Past the last column there may be empty cells, if every row has them.
        usual = max(width, int(np.median(records.widths)))
        return Fault(
            (records.widths < width) | (records.filled > width) | (records.widths > usual),
            lambda row: (
                f"expected {width} fields separated by {self._dialect.separator!r}, but found "
                f"{records.widths[row]}. Mend the row, or name the --separator."
            ),
        )


def _decimal_marks(columns: Mapping[str, pa.Array], given: str | None) -> dict[str, str | None]:
    """Each column's decimal mark: the one that reads more of its cells, or else its neighbours'."""
    if given:
        return dict.fromkeys(columns, given)
    commas = {name for name, cells in columns.items() if contains(cells, ",")}
    if not commas:
        return {}
    marks: dict[str, str | None] = {}
    votes = set()
    for name, cells in columns.items():
        point, comma = (np.mean(parse_numbers(cells, mark)[1] == BAD) for mark in ".,")
        if point != comma:
            marks[name] = mark = "." if point < comma else ","
            if min(point, comma) < 0.01:
                votes.add(mark)
    for name in columns.keys() - marks.keys():
        marks[name] = next(iter(votes)) if len(votes) == 1 else None if name in commas else "."
    return marks


class ParquetSource:
    has_header = True
    description = "Parquet"

    def __init__(self, path: Path) -> None:
        self.origin, self._path = str(path), path
        try:
            with path.open("rb") as file:
                stored = pq.read_schema(file).names
        except pa.ArrowException as error:
            raise self._damaged(error) from error
        self.names = _checked_names(stored, self.origin)
        self._stored = dict(zip(self.names, stored, strict=True))

    def blocks(self, columns: Mapping[str, str]) -> Iterator[Block]:
        stored = {name: self._stored[own] for name, own in columns.items()}
        done = 0
        with self._path.open("rb") as file:
            try:
                # Buffered reads keep memory bounded, however large a row group is.
                reader = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
                wanted = list(dict.fromkeys(stored.values()))
                rows = min(_BLOCK_ROWS, _BLOCK_CELLS // max(len(wanted), 1))
                for batch in reader.iter_batches(rows, columns=wanted, use_threads=False):
                    cells = {name: batch.column(own) for name, own in stored.items()}
                    places = np.arange(done, done + len(batch)) + 1
                    done += len(batch)
                    yield Block(self.origin, cells, places, share=done / reader.metadata.num_rows)
            except (OSError, pa.ArrowException) as error:
                raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.origin} is not a whole Parquet file. Copy it again. ({error})")


class TableSource:
    """An Arrow table, a pandas frame, a dict of columns, or anything else that Arrow takes."""

    origin = description = "the table"
    has_header = True

    def __init__(self, table: Any) -> None:
        if hasattr(table, "items"):
            self._columns = {str(name): column for name, column in table.items()}
        else:
            try:
                table = pa.table(table)
            except (TypeError, ValueError) as error:
                raise InputError(
                    "Expected an Arrow table, a data frame or a dict of columns, "
                    f"but got {type(table).__name__}."
                ) from error
            self._columns = dict(zip(table.column_names, table.columns, strict=True))
        self.names = tuple(self._columns)

    def blocks(self, columns: Mapping[str, str]) -> Iterator[Block]:
        arrays = {name: _as_array(self._columns[own], own) for name, own in columns.items()}
        lengths = {len(array) for array in arrays.values()}
        if len(lengths) > 1:
            raise InputError(f"The columns must have one length, but have {sorted(lengths)}.")
        length = lengths.pop()
        for start in range(0, length, _BLOCK_ROWS):
            end = min(start + _BLOCK_ROWS, length)
            cells = {name: array[start:end] for name, array in arrays.items()}
            yield Block(self.origin, cells, np.arange(start, end) + 1, share=end / length)


def _as_array(column: Any, name: str) -> pa.Array:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise InputError(f"Column {name!r} must hold a value for each row. Put one in a list.")
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # mixed types, or integers past int64
            column = pa.array(map(str, column), pa.large_string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _checked_names(stored: Sequence[str], origin: str) -> tuple[str, ...]:
    if len(stored) > MAX_COLUMNS:
        raise InputError(
            f"{origin} has more than the limit of {MAX_COLUMNS:,} columns. "
            "Put many ids in one column, as a list."
        )
    if len(set(stored)) < len(stored):
        raise InputError(f"{origin} has two columns of one name. Rename one.")
    return names.distinct(stored)
