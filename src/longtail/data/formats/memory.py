"""Tables in memory, as blocks."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats.raw import Fragment, RawRows
from longtail.data.formats.structs import column_at, routes

_BLOCK_ROWS = 16_384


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
        for name, column in list(self._columns.items()):
            if _holds_structs(column):
                batch = pa.record_batch({name: _as_array(column, name)})
                for own, route in routes(batch.schema, self.origin).items():
                    self._columns.setdefault(own, column_at(batch, route))
        self.names = tuple(self._columns)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        return [Fragment(1, partial(self._blocks, columns))]

    def _blocks(self, columns: Mapping[str, str]) -> Iterator[RawRows]:
        arrays = {name: _as_array(self._columns[own], own) for name, own in columns.items()}
        lengths = {len(array) for array in arrays.values()}
        if len(lengths) > 1:
            raise InputError(f"The columns must have one length, but have {sorted(lengths)}.")
        length = lengths.pop()
        for start in range(0, length, _BLOCK_ROWS):
            end = min(start + _BLOCK_ROWS, length)
            cells = {name: array[start:end] for name, array in arrays.items()}
            yield RawRows(self.origin, cells, np.arange(start, end) + 1, share=end / length)


def _holds_structs(column: Any) -> bool:
    """Told without converting the column, which may not be wanted."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return bool(pa.types.is_struct(column.type))
    if not isinstance(column, Collection) or getattr(column, "shape", None) == ():
        return False
    present = (cell for cell in column if cell is not None and type(cell).__name__ != "NAType")
    return isinstance(next((c for c in present if not isinstance(c, float) or c == c), None), dict)


def _as_array(column: Any, name: str) -> pa.Array:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise InputError(f"Column {name!r} must hold a value for each row. Put one in a list.")
    if getattr(column, "ndim", 1) == 2:  # a list or a vector for each row
        column = list(np.asarray(column))
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # mixed types, or integers past int64
            column = pa.array(map(str, column), pa.large_string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
