"""Tables in memory, as blocks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats.arrays import array_of
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Fragment, RawRows
from longtail.data.formats.structs import column_at, routes

BLOCK_ROWS = 16_384


class RecordColumns(Mapping[Any, list[Any]]):
    """Records as columns, each made when it is asked for. An absent field is a missing value."""

    def __init__(self, records: Sequence[Any], origin: str) -> None:
        if set(map(type, records)) != {dict}:
            for at, record in enumerate(records):
                if not isinstance(record, Mapping):
                    raise InputError(f"{origin}, row {at + 1}: {quoted(record)} is not a record.")
            records = list(map(dict, records))
        self.records, self._names = records, records[0] if records else {}
        if len(records) > 1 and len(set().union(*records)) > len(self._names):
            self._names = dict.fromkeys(chain.from_iterable(records))

    def __getitem__(self, name: Any) -> list[Any]:
        if name not in self._names:
            raise KeyError(name)
        return list(map(dict.get, self.records, repeat(name)))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def are_records(table: Any) -> bool:
    return isinstance(table, list | tuple) and (not table or isinstance(table[0], dict | Mapping))


class TableSource:
    """An Arrow table, a pandas frame, a dict of columns, records, or what else Arrow takes."""

    origin = description = "the table"
    has_header = True

    def __init__(self, table: Any) -> None:
        if are_records(table):
            table = RecordColumns(table, self.origin)
        if hasattr(table, "items"):
            self.columns = {str(name): column for name, column in table.items()}
        else:
            try:
                table = pa.table(table)
            except (TypeError, ValueError) as error:
                raise InputError(
                    "Expected an Arrow table, a data frame, a dict of columns or records, "
                    f"but got {type(table).__name__}."
                ) from error
            self.columns = dict(zip(table.column_names, table.columns, strict=True))
        for name, column in list(self.columns.items()):
            if _holds_structs(column):
                batch = pa.record_batch({name: as_array(column, name)})
                for own, route in routes(batch.schema, self.origin).items():
                    self.columns.setdefault(own, column_at(batch, route))
        self.names = tuple(self.columns)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        return [Fragment(1, partial(self._blocks, columns))]

    def _blocks(self, columns: Mapping[str, str]) -> Iterator[RawRows]:
        arrays = {name: as_array(self.columns[own], own) for name, own in columns.items()}
        lengths = {len(array) for array in arrays.values()}
        if len(lengths) > 1:
            raise InputError(f"The columns must have one length, but have {sorted(lengths)}.")
        length = lengths.pop()
        for start in range(0, length, BLOCK_ROWS):
            end = min(start + BLOCK_ROWS, length)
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


def as_array(column: Any, name: str) -> pa.Array:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
        raise InputError(f"Column {name!r} must hold a value for each row. Put one in a list.")
    if getattr(column, "ndim", 1) == 2:  # a list or a vector for each row
        column = list(np.asarray(column))
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        try:
            column = _converted(column)
        except UnicodeError:
            raise InputError(f"Column {name!r} has text that is not valid Unicode.") from None
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _converted(column: Any) -> pa.Array:
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(column, from_pandas=True)
    if _is_tensor(column):
        return _converted(column.tolist())
    if any(map(_is_tensor, column)):
        return _converted([cell.tolist() if _is_tensor(cell) else cell for cell in column])
    # Mixed types, or integers past int64. Lists of such stay lists, as they do in JSON lines.
    if all(isinstance(cell, list | None) for cell in column):
        with suppress(TypeError):
            return array_of(list(column))
    return pa.array(map(str, column), pa.large_string())


def _is_tensor(value: object) -> bool:
    """Told without importing PyTorch."""
    return hasattr(type(value), "detach")
