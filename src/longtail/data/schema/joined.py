"""Gives each row of a block the values of the joined rows that its keys name."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import is_list
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.raw import BadRows, Fault, Mask, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.slicing import sliced
from longtail.data.schema.columns import Column, Join, Schema
from longtail.data.schema.convert import cell_fault
from longtail.data.schema.ids import IdReader
from longtail.data.schema.order import read_times
from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.side_tables import SideTable, take_bags
from longtail.data.schema.values import Subset, ValueReader, Values

_BLOCK_BYTES = 16 << 20  # of joined values


def links_of(schema: Schema, join: Join) -> list[Join]:
    """The later joins whose keys this one brings."""
    return [later for later in schema.joins if later.key in join.columns]


def key_ids(block: RawRows, join: Join, reader: IdReader) -> tuple[Int64s, Fault]:
    if is_list(block.columns[join.key].type):
        raise InputError(f"{block.origin}, column {join.key!r}: a list is no key. Join on an id.")
    if join.key_kind == "time":  # A date, and its midnight in any unit, differ as text.
        moments, fault = read_times(block, join.key, None)
        seconds, rest = np.nan_to_num(moments.real), np.nan_to_num(moments.imag)
        ids = seconds.astype(np.int64) * 10**6 + np.rint(rest * 1e6).astype(np.int64)
        problem = "is not a time such as 2024-01-31, as the key that it should match is."
        return np.where(np.isnan(moments), MISSING_ID, ids), cell_fault(
            block, join.key, fault.rows, problem
        )
    column = Column(join.key, "id", is_binary=join.key_kind == "bytes")
    return reader.singles(block, column, Counter())  # Rounded ids are counted as unmatched.


@dataclass(frozen=True)
class JoinPlan:
    """How to encode a file that has some of the joined columns itself, as most have none."""

    own: Subset
    joins: list[int]  # those that it needs
    columns: list[str]  # to read from it


class JoinedRows:
    """For each of a schema's joins, its tables from the oldest to the newest."""

    def __init__(self, schema: Schema, tables: Sequence[Sequence[SideTable]]) -> None:
        self.schema, self.tables = schema, tables
        self.subsets = [Subset.of(schema, set(join.columns)) for join in schema.joins]
        self.links = [links_of(schema, join) for join in schema.joins]
        self.names = {name for join in schema.joins for name in join.columns}
        self.by_key: dict[str, list[str]] = {}
        for name in self.names:
            self.by_key.setdefault(names.key(name), []).append(name)
        self.whole = Subset.of(schema)
        self.row_bytes = sum(max(table.row_bytes for table in own) for own in tables)
        self._plans: dict[frozenset[str], JoinPlan] = {}

    def plan(self, given: Iterable[str]) -> JoinPlan:
        """For a file with these columns. Its own win over joined ones of the same names."""
        if (own := frozenset(self.names.intersection(given))) not in self._plans:
            absent = self.names - own
            needed, joins = dict.fromkeys(c.name for c in self.schema.inputs), list[int]()
            for at, join in reversed(list(enumerate(self.schema.joins))):
                if any(name in needed and name in absent for name in join.columns):
                    needed[join.key] = None
                    joins.insert(0, at)
            columns = [name for name in needed if name not in absent]
            self._plans[own] = JoinPlan(Subset.of(self.schema, set(columns)), joins, columns)
        return self._plans[own]

    def look_up(self, join: int, keys: Int64s) -> tuple[Values, Int64s, Mask]:
        """The values and links of each key's newest row, and whether it has one."""
        oldest, *others = self.tables[join]
        rows = oldest.find(keys)
        (values, links), matched = oldest.take(rows), rows > 0
        for table in others:
            rows = table.find(keys)
            (newer, newer_links), found = table.take(rows), rows > 0
            values = Values(
                np.where(found, newer.singles, values.singles),
                np.where(found, newer.numbers, values.numbers),
                [_either(found, *pair) for pair in zip(newer.lists, values.lists, strict=True)],
            )
            links, matched = np.where(found, newer_links, links), matched | found
        return values, links, matched


class JoiningReader:
    """As `ValueReader`, for all of a schema's inputs. With no joins it adds nothing to one."""

    def __init__(self, joined: JoinedRows, reading: Reading) -> None:
        self._joined, self._schema = joined, joined.schema
        self._own, self._keys = ValueReader(joined.schema, reading), IdReader(is_legacy=False)

    def columns(self, present: Sequence[str]) -> list[str]:
        """Those to read from a file that has these."""
        joined = self._joined
        keys = map(names.key, present) if joined.names else ()
        return joined.plan([name for key in keys for name in joined.by_key.get(key, ())]).columns

    def pieces(self, block: RawRows) -> Iterator[RawRows]:
        """A few narrow rows may stand for many wide ones."""
        size = max(_BLOCK_BYTES // max(self._joined.row_bytes, 1), 16)
        if len(block) <= size:
            return iter([block])
        return (sliced(block, start, start + size) for start in range(0, len(block), size))

    def read(
        self, block: RawRows, bad_rows: BadRows
    ) -> tuple[Values, list[Fault], dict[str, Mask]]:
        """Also says, for each join, which rows found a match."""
        joined = self._joined
        plan = joined.plan(block.columns)
        own, faults = self._own.read(block, plan.own, bad_rows)
        if not plan.joins:
            return own, faults, {}
        parts, matches, linked = [], {}, dict[str, Int64s]()
        for at in plan.joins:
            join = self._schema.joins[at]
            if join.key in plan.columns:
                keys, fault = key_ids(block, join, self._keys)
                faults.append(fault)
            else:
                keys = linked[join.name]
            values, links, matches[join.name] = joined.look_up(at, keys)
            linked.update(zip((later.name for later in joined.links[at]), links, strict=True))
            parts.append((joined.subsets[at], values))
        return _merged(joined.whole, [*parts, (plan.own, own)], len(block)), faults, matches


def _merged(whole: Subset, parts: Sequence[tuple[Subset, Values]], rows: int) -> Values:
    """Where two parts have a column, the later wins."""
    singles = np.empty((len(whole.singles), rows), np.int64)
    numbers, lists = np.empty((len(whole.number_places), rows), np.float32), dict[int, Bags]()
    for subset, values in parts:
        singles[subset.single_places] = values.singles
        numbers[subset.number_places] = values.numbers
        lists.update(zip(subset.list_places, values.lists, strict=True))
    return Values(singles, numbers, [lists[at] for at in whole.list_places])


def _either(is_first: Mask, first: Bags, second: Bags) -> Bags:
    offsets = np.concatenate([first.offsets[:-1], second.offsets + len(first.values)])
    both = Bags(np.concatenate([first.values, second.values]), offsets)
    return take_bags(both, np.arange(len(is_first)) + np.where(is_first, 0, len(is_first)))
