"""A call's cells to ids and numbers, at a low fixed cost. Its context is read and joined once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats.cells import FLOAT32_MAX
from longtail.data.formats.memory import BLOCK_ROWS, as_array
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import BadRows, Fault, Mask, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.schema import plain
from longtail.data.schema.calls import CONTEXT, Call
from longtail.data.schema.columns import Column, Join, Schema
from longtail.data.schema.ids import IdReader
from longtail.data.schema.joined import JoinedRows, key_ids
from longtail.data.schema.rows import Bags, EncodedRows, Int64s, RecordLayout
from longtail.data.schema.times import hours_and_weekdays
from longtail.data.schema.values import Subset, ValueReader, Values

_BLOCK_BYTES, _FEWEST_ROWS = 16 << 20, 16
_CONTAINERS = list, tuple, set, dict, np.ndarray


@dataclass(frozen=True)
class _Input:
    """A column, and where its values begin among those of all."""

    schema: Schema
    column: Column
    single: int
    number: int
    bags: int

    @cached_property
    def alone(self) -> Subset:
        return Subset.of(self.schema, {self.column.name})


class CallReader:
    """In its `Values`, lists that all rows share are one bag."""

    def __init__(self, joined: JoinedRows) -> None:
        self._joined, self._schema = joined, (schema := joined.schema)
        self._layout, whole = RecordLayout.of(schema), joined.whole
        singles = {own.column.name: at for at, own in reversed(list(enumerate(whole.singles)))}
        dense = schema.numbers + schema.vectors
        starts = np.cumsum([0, *(own.width if own.role == "vector" else 1 for own in dense)])
        numbers = {own.name: int(at) for own, at in zip(dense, starts, strict=False)}
        self._lists = {
            schema.features[own].column.name: at for at, own in enumerate(self._layout.jagged)
        }
        places = singles, numbers, self._lists
        self._inputs = {
            own.name: _Input(schema, own, *(place.get(own.name, -1) for place in places))
            for own in schema.inputs
        }
        self._singles, self._numbers = len(whole.singles), len(whole.number_places)
        self._row_bytes = joined.row_bytes + 8 * (self._singles + self._numbers + 1)

    def read(self, call: Call) -> Iterator[tuple[Values, dict[str, Mask]]]:
        """Block by block, with the rows that each join found a match for."""
        size = self._row_bytes
        for name in self._lists.keys() & call.shared.keys() if self._lists else ():
            cell = call.shared[name][0]
            size += 8 * len(cell) if isinstance(cell, str | list | tuple) else 8 * np.size(cell)
        size = min(BLOCK_ROWS, max(_BLOCK_BYTES // size, _FEWEST_ROWS))
        readers: list[ValueReader] = []  # One is made at need, and keeps what the call has shown.
        for first in range(0, call.rows, size):
            own = call.own
            if call.rows > size:
                own = {name: cells[first : first + size] for name, cells in own.items()}
            yield self._block(call, own, first, min(size, call.rows - first), readers)

    def encoded(self, values: Values) -> EncodedRows:
        rows = values.singles.shape[1]
        targets = np.full((self._layout.targets, rows), np.nan, np.float32)
        lists = [own if len(own.offsets) > rows else _repeated(own, rows) for own in values.lists]
        return EncodedRows.pack(self._layout, values.singles, values.numbers, lists, targets)

    def _block(
        self, call: Call, own: dict[str, Any], first: int, rows: int, readers: list[ValueReader]
    ) -> tuple[Values, dict[str, Mask]]:
        singles, numbers = (
            np.empty((self._singles, rows), np.int64),
            np.empty((self._numbers, rows)),
        )
        lists: list[Any] = [None] * len(self._lists)
        matches, linked, joined = {}, dict[str, Int64s](), self._joined

        def put(subset: Subset, values: Values) -> None:
            singles[subset.single_places] = values.singles
            numbers[subset.number_places] = values.numbers
            for at, bags in zip(subset.list_places, values.lists, strict=True):
                lists[at] = bags

        for at in call.plan.joins.joins:
            join = self._schema.joins[at]
            if join.key in own:
                keys = _keys(join, own[join.key], call.origin, first)
            elif join.key in call.shared:
                keys = _keys(join, call.shared[join.key], CONTEXT, 0)
            else:
                keys = linked[join.name]
            found, links, matches[join.name] = joined.look_up(at, keys)
            linked.update(zip((later.name for later in joined.links[at]), links, strict=True))
            put(joined.subsets[at], found)
        for side, origin, start in (call.shared, CONTEXT, 0), (own, call.origin, first):
            for name, cells in side.items():
                place = self._inputs.get(name)
                if place is None or _read_plain(place, cells, singles, numbers, lists):
                    continue
                readers += () if readers else [ValueReader(self._schema, Reading())]
                is_single = place.bags < 0 and place.column.role != "vector"
                block = _raw(name, cells, origin, start, is_single)
                found, faults = readers[0].read(block, place.alone, BadRows())
                _refuse(block, faults)
                put(place.alone, found)
        if self._numbers:
            numbers[np.isinf(numbers)] = np.nan
            np.minimum(np.maximum(numbers, -FLOAT32_MAX, out=numbers), FLOAT32_MAX, out=numbers)
        if self._layout.kinds == ("missing",):
            singles = np.isnan(numbers[None, len(self._schema.numbers)]).astype(np.int64)
        return Values(singles, numbers.astype(np.float32), lists), matches


def _read_plain(
    place: _Input, cells: Any, singles: Int64s, numbers: plain.Float64s, lists: list[Any]
) -> bool:
    """Whether it could."""
    column = place.column
    role = column.role
    if column.is_binary or column.heading or column.date_format or role == "weighted":
        return False
    if role in ("id", "both"):
        if (ids := plain.plain_ids(cells)) is None:
            return False
        singles[place.single] = ids
    if role in ("number", "both"):
        if (amounts := plain.plain_numbers(cells)) is None:
            return False
        numbers[place.number] = amounts
    elif role == "time":
        if (seconds := plain.plain_seconds(cells)) is None:
            return False
        singles[place.single : place.single + 2] = hours_and_weekdays(seconds)
    elif role == "vector":
        if (vectors := plain.plain_vectors(cells, column.width)) is None:
            return False
        numbers[place.number : place.number + column.width] = vectors
    elif role != "id":
        lists[place.bags] = plain.plain_lists(cells, column)
        return lists[place.bags] is not None
    return True


def _keys(join: Join, cells: Any, origin: str, first: int) -> Int64s:
    if join.key_kind == "id" and (ids := plain.plain_ids(cells)) is not None:
        return ids
    block = _raw(join.key, cells, origin, first, is_single=True)
    ids, fault = key_ids(block, join, IdReader(is_legacy=False))
    _refuse(block, [fault])
    return ids


def _raw(name: str, cells: Any, origin: str, first: int, is_single: bool) -> RawRows:
    """Among cells of other types, one that is nested would be read as its printed form."""
    for row, cell in enumerate(cells) if type(cells) is list and _nests(cells) else ():
        if not isinstance(cell, _CONTAINERS):
            continue
        if is_single or isinstance(cell, dict) or (isinstance(cell, list) and _nests(cell)):
            wanted = "one value" if is_single else "a flat list"
            raise InputError(
                f"{origin}, row {first + row + 1}, column {quoted(name)}: expected {wanted}, but "
                f"found a {'record' if isinstance(cell, dict) else 'list'}"
                f"{'' if is_single or isinstance(cell, dict) else ' that holds others'}."
            )
    return RawRows(origin, {name: as_array(cells, name)}, np.arange(len(cells)) + first + 1)


def _nests(cells: list[Any]) -> bool:
    return any(issubclass(kind, _CONTAINERS) for kind in set(map(type, cells)))


def _refuse(block: RawRows, faults: Sequence[Fault]) -> None:
    for fault in faults:
        if fault.rows.any():
            raise InputError(block.describe(fault, int(fault.rows.argmax())))


def _repeated(bag: Bags, rows: int) -> Bags:
    weights = None if bag.weights is None else np.tile(bag.weights, rows)
    return Bags(np.tile(bag.values, rows), np.arange(rows + 1) * len(bag.values), weights)
