"""What a call to a model gives: rows in memory, and perhaps a context that they all share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.memory import RecordColumns, TableSource, are_records, as_array
from longtail.data.formats.reading import Reading
from longtail.data.formats.structs import check_width
from longtail.data.schema.encode import Encoder
from longtail.data.schema.joined import JoinedRows, JoiningReader, JoinPlan

CONTEXT = "context"
_UNNAMED = object()  # the one column of candidates that are plain ids
_PLANS_KEPT, _LONGEST_NAMES_KEPT = 256, 1 << 16
_INT64, _FLOAT64 = pa.int64(), pa.float64()
# A short column of these costs less as a list than Arrow's calls would.
_MOST_LISTED, _AS_LISTS = 1024, (pa.string(), pa.large_string(), _INT64, pa.int32())
_PLAIN_DTYPES = np.dtype(np.int64), np.dtype(np.float64)


@dataclass(frozen=True)
class CallPlan:
    """For the schema's name of each column that is read, the caller's."""

    shared: Mapping[str, Any]
    own: Mapping[str, Any]
    joins: JoinPlan


@dataclass(slots=True)
class Call:
    """Cells by the schema's names, as lists or as arrays. A `shared` column has one."""

    plan: CallPlan
    shared: dict[str, list[Any]]
    own: dict[str, Any]
    rows: int
    origin: str


class CallMatcher:
    """Finds a schema's columns in calls, and remembers how for each set of names."""

    def __init__(self, joined: JoinedRows) -> None:
        self._joined, self._reader = joined, JoiningReader(joined, Reading())
        self._plans: dict[object, CallPlan] = {}
        self._known = {column.name for column in joined.schema.columns}
        self._dotted = [name for name in self._known if "." in name]

    def call(self, context: Any, table: Any, origin: str) -> Call | None:
        """Nothing for an empty list. Only with a `context` may the table be plain ids."""
        if isinstance(table, list | tuple) and not table:
            return None
        columns = _columns_of(table, origin, context is not None)
        if type(context) is not dict:
            context = _record_of(context)
        rows = len(columns.records) if type(columns) is RecordColumns else None
        if self._dotted:
            columns = _WithFields(columns, self._dotted)
            nested = _WithFields({name: [cell] for name, cell in context.items()}, self._dotted)
            context = {name: cells[0] for name, cells in nested.items()}
        key = tuple(context), tuple(columns)
        plan = self._plans.get(key) or self._planned(key, origin)
        own = {name: _cells(columns[given], name) for name, given in plan.own.items()}
        if rows is None:
            counted = own or {name: _cells(columns[name], name) for name in key[1][:1]}
            if len(lengths := set(map(len, counted.values()))) > 1:
                raise InputError(f"The columns must have one length, but have {sorted(lengths)}.")
            rows = lengths.pop() if lengths else 0
        shared = {name: [context[given]] for name, given in plan.shared.items()}
        return Call(plan, shared, own, rows, origin)

    def _planned(self, key: tuple[tuple[Any, ...], tuple[Any, ...]], origin: str) -> CallPlan:
        check_width(len(key[0]), CONTEXT)
        check_width(len(key[1]), origin)
        shared, own = ({str(name): name for name in side} for side in key)
        if key[1] == (_UNNAMED,):
            own = {self._only_one_left(list(shared), origin): _UNNAMED}
        if shared:
            found = self._found(shared, own, origin)
        else:
            source = TableSource(dict.fromkeys(own, ()))
            source.origin = origin
            found = Encoder(self._joined.schema, Reading(), joined=self._joined).match(source)
        plan = CallPlan(
            {name: shared[given] for name, given in found.items() if given in shared},
            {name: own[given] for name, given in found.items() if given in own},
            self._joined.plan(found),
        )
        if sum(map(len, [*shared, *own])) <= _LONGEST_NAMES_KEPT:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _only_one_left(self, shared: Sequence[str], origin: str) -> str:
        given = set(map(names.key, shared))
        left = [name for name in self._reader.columns(shared) if names.key(name) not in given]
        if len(left) == 1:
            return left[0]
        lacks = f"lacks {names.listing(left)}" if left else "has every column already"
        raise InputError(
            f"{origin} can be plain ids only if the context lacks just one column, and it {lacks}. "
            "Give them as records or as columns."
        )

    def _found(self, shared: Collection[str], own: Collection[str], origin: str) -> dict[str, str]:
        by_key: dict[str, list[str]] = {}
        for given in (*shared, *own):
            by_key.setdefault(names.key(given), []).append(given)
        found = {}
        for name in self._reader.columns([*shared, *own]):
            alike = by_key.get(names.key(name), [])
            alike = [given for given in alike if given == name or given not in self._known]
            if not alike:
                others = [given for given in (*shared, *own) if given not in self._known]
                hint = f" The model knows no {names.listing(others, 5)}." if others else ""
                raise InputError(
                    f"Column {names.quoted(name)} is in neither the context nor the {origin}. "
                    f"Give it in one, if only as a missing value.{hint}"
                )
            if any(given in shared for given in alike) and any(given in own for given in alike):
                raise InputError(
                    f"Column {names.quoted(name)} is in both the context and the {origin}. "
                    "Give it in one."
                )
            found[name] = names.find(name, alike, CONTEXT if alike[0] in shared else origin)
        return found


class _WithFields(Mapping[Any, Any]):
    """Adds a column such as `user.age`, if it is wanted and `user` holds records."""

    def __init__(self, columns: Mapping[Any, Any], wanted: Sequence[str]) -> None:
        self._columns, self._fields = columns, dict[str, list[Any]]()
        present, listed = set(columns), cache(partial(_listed, columns))
        for name in set(wanted) - present:
            parts = name.split(".")
            for cut in range(1, len(parts)):
                if (outer := ".".join(parts[:cut])) in present:
                    cells = _field(listed(outer), parts[cut:])
                    if cells is not None:
                        self._fields[name] = cells

    def __getitem__(self, name: Any) -> Any:
        return self._fields[name] if name in self._fields else self._columns[name]

    def __iter__(self) -> Any:
        return iter([*self._columns, *sorted(self._fields)])

    def __len__(self) -> int:
        return len(self._columns) + len(self._fields)


def _listed(columns: Mapping[Any, Any], name: str) -> Any:
    cells = columns[name]
    return cells if isinstance(cells, list) else as_array(cells, name).to_pylist()


def _field(cells: Any, path: Sequence[str]) -> list[Any] | None:
    """Nothing if the cells are not records, or if there are some and none has the field."""
    for name in path:
        if not all(isinstance(cell, dict | None) or cell != cell for cell in cells):
            return None
        records = [cell for cell in cells if isinstance(cell, dict)]
        if records and not any(name in record for record in records):
            return None
        cells = [cell.get(name) if isinstance(cell, dict) else None for cell in cells]
    return list(cells)


def _columns_of(table: Any, origin: str, may_be_ids: bool) -> Mapping[Any, Any]:
    if type(table) is dict:
        return table
    if are_records(table):
        return RecordColumns(table, origin)
    if may_be_ids and (
        isinstance(table, list | tuple | range | pa.Array | pa.ChunkedArray)
        or getattr(table, "ndim", None) == 1
    ):
        return {_UNNAMED: table.numpy() if hasattr(table, "numpy") else table}
    return TableSource(table).columns


def _record_of(context: Any) -> dict[Any, Any]:
    if context is None:
        return {}
    if not hasattr(context, "items") or getattr(context, "ndim", 1) != 1:
        raise InputError(
            f"The context is a {type(context).__name__}. Give one record: a dict of values."
        )
    return dict(context.items())


def _cells(column: Any, name: str) -> Any:
    """A list, or a numpy array of int64 or float64, or else an Arrow array."""
    kind = type(column)
    if kind is list or (kind is np.ndarray and column.ndim == 1 and column.dtype in _PLAIN_DTYPES):
        return column
    if kind is tuple or kind is range:
        return list(column)
    array = as_array(column, name)
    if array.type == _FLOAT64 or (array.type == _INT64 and not array.null_count):
        return array.to_numpy(zero_copy_only=False)
    return array.to_pylist() if len(array) <= _MOST_LISTED and array.type in _AS_LISTS else array
