"""Parquet files, as blocks."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from longtail.core.errors import InputError
from longtail.data.formats.location import DataFile
from longtail.data.formats.raw import Fragment, RawRows
from longtail.data.formats.structs import Route, column_at, routes

_BLOCK_ROWS, _BLOCK_VALUES = 16_384, 1 << 20


def is_parquet(file: DataFile, start: bytes) -> bool:
    return start.startswith(b"PAR1\x15") or file.name.lower().endswith(".parquet")


class ParquetSource:
    has_header = True
    description = "Parquet"

    def __init__(self, file: DataFile, known: Sequence[str]) -> None:
        self.origin, self._file = str(file), file
        schema = _footer(self).schema.to_arrow_schema()
        if file.is_legacy:  # a struct was one column, of no use
            schema = pa.schema([(name, pa.null()) for name in schema.names])
        self._stored = routes(schema, self.origin, bool(known))
        self.names = tuple(self._stored)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        """A file can be cut only between its row groups."""
        footer, stored = _footer(self), {name: self._stored[own] for name, own in columns.items()}
        row_bytes = self._file.size / max(footer.num_rows, 1)
        fragments, first, before, rows = [], 0, 0, 0
        for end in range(1, footer.num_row_groups + 1):
            rows += footer.row_group(end - 1).num_rows
            if end == footer.num_row_groups or (size is not None and rows * row_bytes >= size):
                blocks = partial(self._blocks, stored, range(first, end), before, rows)
                fragments.append(Fragment(round(rows * row_bytes), blocks))
                first, before, rows = end, before + rows, 0
        return fragments

    def _blocks(
        self, stored: Mapping[str, Route], groups: range, before: int, rows: int
    ) -> Iterator[RawRows]:
        footer, wanted, done = _footer(self), list({route[0]: None for route in stored.values()}), 0
        size = _block_rows(max(map(footer.row_group, groups), key=lambda group: group.num_rows))
        with self._file.open() as file:
            try:
                # Buffered reads keep memory bounded, however large a row group is.
                reader = pq.ParquetFile(
                    file,
                    metadata=footer,
                    buffer_size=1 << 20 if self._file.filesystem else 1 << 16,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                # Arrow cannot join row groups in which a list or a struct holds a dictionary.
                kinds = (own.type for own in reader.schema_arrow if own.type.num_fields)
                apart = any("dictionary<" in str(kind) for kind in kinds)
                read = partial(reader.iter_batches, size, columns=wanted, use_threads=False)
                lots = [[group] for group in groups] if apart else [list(groups)]
                for batch in (batch for lot in lots for batch in read(lot)):
                    cells = {name: column_at(batch, own) for name, own in stored.items()}
                    places = np.arange(len(batch)) + (before + done + 1)
                    done += len(batch)
                    yield RawRows(self.origin, cells, places, share=done / rows)
            except (OSError, pa.ArrowException) as error:
                raise _damaged(self.origin, error) from error


@lru_cache(maxsize=1)
def _footer(source: ParquetSource) -> pq.FileMetaData:
    """A file's fragments share its footer, but the footers of all files may not fit in memory."""
    with source._file.open() as file:
        try:
            return pq.read_metadata(file)
        except (OSError, pa.ArrowException) as error:
            raise _damaged(source.origin, error) from error


def _block_rows(group: pq.RowGroupMetaData) -> int:
    """Fewer where rows are wide or have long lists, so that a block's size stays bounded."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return int(np.clip(_BLOCK_VALUES * group.num_rows // max(values, 1), 16, _BLOCK_ROWS))


def _damaged(origin: str, error: Exception) -> InputError:
    return InputError(f"{origin} is not a whole Parquet file. Copy it again. ({error})")
