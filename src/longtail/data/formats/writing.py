"""Writes tables as Parquet, CSV or TSV, by the file's name."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from longtail.core.errors import InputError
from longtail.data.formats.arrays import is_list, to_text

_TEXT = pa.large_string()
_COMPRESSIONS = {"gz": "gzip", "zst": "zstd"}
_PARQUET = (".parquet", ".pq")
_NUMBER = r"-?\d+(\.\d+)?(e[-+]?\d+)?"
_NUMBER_OR_VECTOR = rf"^([-+]?\d*\.?\d*([eE][-+]?\d+)?|{_NUMBER}(\|{_NUMBER})+)$"


@contextmanager
def table_writer(file: IO[bytes], name: str) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends a table to `file`."""
    name = name.lower()
    parquet = None
    started = False

    def write_parquet(table: pa.Table) -> None:
        nonlocal parquet
        parquet = parquet or stack.enter_context(pq.ParquetWriter(file, table.schema))
        try:
            parquet.write_table(table.cast(parquet.schema))
        except pa.ArrowException as error:
            raise InputError(
                f"The files hold a kept column in different types ({error}). Write CSV instead."
            ) from error

    def write_text(table: pa.Table) -> None:
        nonlocal started
        separator = "\t" if re.search(r"\.tsv(\.\w+)?$", name) else ","
        if not started:
            header = pa.table({column: [column] for column in table.column_names})
            table, started = pa.concat_tables([_as_text(header), _as_text(table)]), True
        text = _lines(_as_text(table), separator, file.isatty())
        codec = _COMPRESSIONS.get(name.rpartition(".")[2])
        file.write(pa.Codec(codec).compress(text) if codec else text)

    with ExitStack() as stack:
        yield write_parquet if name.endswith(_PARQUET) else write_text


def alters(table: pa.Table, name: str) -> bool:
    """Whether a file of this name would put an apostrophe before some text of the table."""
    texts = (own for own in table.columns if own.type in (pa.string(), _TEXT))
    is_text = not name.lower().endswith(_PARQUET)
    return is_text and any(pc.any(_are_formulas(own)).as_py() for own in texts)


def _are_formulas(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A spreadsheet would run these; an apostrophe keeps them text."""
    return pc.and_not(
        pc.match_substring_regex(cells, r"^(\s*[=+@-]|[\t\r])"),
        pc.match_substring_regex(cells, _NUMBER_OR_VECTOR),
    )


def _as_text(table: pa.Table) -> pa.Table:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        cells = column.combine_chunks()
        if cells.type == pa.uuid():
            cells = pa.array([own and str(own) for own in cells.to_pylist()], _TEXT)
        if is_list(cells.type) and to_text(cells.flatten()) is not None:
            cells = pc.binary_join(cells.cast(pa.large_list(_TEXT)), pa.scalar("|", _TEXT))
        if (text := to_text(cells)) is None:
            raise InputError(f"Column {name!r} of type {cells.type} has no text. Write Parquet.")
        columns[name] = text.fill_null("")
    return pa.table(columns)


def _lines(table: pa.Table, separator: str, terminal: bool) -> pa.Buffer:
    """Arrow's own writer quotes every text or none, and leaves a blank line for a lone null."""
    columns = []
    for column in table.columns:
        cells = column.combine_chunks()
        cells = pc.if_else(_are_formulas(cells), _joined("'", cells), cells)
        if terminal:
            cells = pc.replace_substring_regex(cells, r"\p{Cc}", " ")
        special = '["\r\n,;\t]' + ("|^$" if table.num_columns == 1 else "")
        quoted = _joined('"', pc.replace_substring(cells, '"', '""'), '"')
        columns.append(pc.if_else(pc.match_substring_regex(cells, special), quoted, cells))
    lines = _joined(_joined(*columns, between=separator), "\n")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    typed = (pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, between))
    return pc.binary_join_element_wise(*typed)
