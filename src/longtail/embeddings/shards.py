"""One block of a table, as those who read and write whole rows see it: by the table's own ids."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from longtail.core import counts
from longtail.core.block import part_of
from longtail.core.layout import LAST_STEP, USES, WEIGHT, RowLayout
from longtail.core.table import Table, Uniform
from longtail.embeddings.operator import Operator
from longtail.kernels import generator
from longtail.kernels.memory import CPU
from longtail.rules.rule import LAG, Rule
from longtail.stores.cached import CachedStore
from longtail.stores.slab import Rows
from longtail.stores.ssd import SsdStore
from longtail.stores.store import TableStats

ROWS_AT_ONCE = 1 << 16


def joined(pieces: Iterable[Tensor]) -> Tensor:
    """Of int64 on the host. There may be none."""
    return torch.cat([torch.empty(0, dtype=torch.int64, device=CPU), *pieces])


def in_sorted_pieces(pieces: Iterable[Tensor]) -> Iterator[Tensor]:
    ids = joined(pieces)
    ids.numpy().sort()
    return (ids[start : start + ROWS_AT_ONCE] for start in range(0, len(ids), ROWS_AT_ONCE))


class LocalShard:
    """Table `index` of an operator, which is all or part of `table`."""

    def __init__(
        self, operator: Operator, index: int, table: Table, is_primary: bool = True
    ) -> None:
        self._operator, self._index = operator, index  # Its stores close when it is dropped.
        self._store, self._catalog = operator.store_of[index], operator.catalog
        self.table = table
        _, self.first_column, self.part, self.parts = self._catalog.blocks[index]
        self.lock = operator.lock
        self.is_primary = is_primary
        """False for all but one of a table's replicas."""

    @property
    def rule(self) -> Rule | None:
        return self._operator.rules[self._index]

    @property
    def layout(self) -> RowLayout:
        return self._catalog.signatures[self._index].layout

    @property
    def lists_ids(self) -> bool:
        """True for just one of the blocks that hold the same ids."""
        return self.is_primary and self.first_column == 0

    @property
    def origin(self) -> tuple[int, Uniform]:
        return self._catalog.origins[self._index]

    @property
    def step(self) -> int:
        return int(self._catalog.steps[self._index])

    @property
    def disk(self) -> SsdStore | None:
        """The folder that holds this block's whole rows, if one does."""
        store = self._store
        return store if isinstance(store, SsdStore) and store.holds_whole_rows else None

    @property
    def disk_prefix(self) -> int:
        assert self.disk is not None
        return self.disk.prefixes[self._index]

    def stats(self) -> TableStats:
        return self._store.stats(self._index)

    def owns(self, ids: Tensor) -> Tensor:
        if self.parts == 1:
            return torch.ones_like(ids, dtype=torch.bool)
        return part_of(ids, self.parts, self.table.rows is None) == self.part

    def scan(self, rows_at_once: int, ascending: bool = False) -> Iterator[tuple[Tensor, Rows]]:
        """Only a table with a `storage` can be asked for `ascending` ids."""
        if self.table.rows is not None and self.part >= self.table.rows:
            return  # An empty part has one row all the same, which no id reaches.
        if ascending:
            assert isinstance(self._store, CachedStore)
            pieces = self._store.scan(self._index, rows_at_once, ascending)
        else:
            pieces = self._store.scan(self._index, rows_at_once)
        for ids, rows in pieces:
            yield ids if self.table.rows is None else ids * self.parts + self.part, rows

    def learnt_ids(self) -> Iterator[Tensor]:
        """A growing block's ids, ascending, in pieces on the host that are never empty."""
        if isinstance(self._store, CachedStore):
            return (ids.clone() for ids, _ in self.scan(ROWS_AT_ONCE, ascending=True) if len(ids))
        return in_sorted_pieces(ids.to(CPU) for ids, _ in self.scan(ROWS_AT_ONCE))

    def read(self, ids: Tensor) -> dict[str, Tensor]:
        with self.lock:
            return self._store.read(self._index, self._local(ids))

    def write(self, ids: Tensor, rows: Rows) -> None:
        """Sets whole rows of distinct ids. A field that `rows` lacks becomes zero."""
        with self.lock:
            self._store.write(self._index, self._local(ids), rows)

    def write_weights(self, ids: Tensor, weight: Tensor) -> None:
        """Sets weights and zeroes the rule's state. It counts as a use."""
        rows = {WEIGHT: weight}
        if USES in self.layout.fields:
            uses = counts.decoded(self.read(ids)[USES.name]) + 1
            rows |= {USES.name: uses, LAST_STEP.name: torch.full_like(uses, self.step)}
        self.write(ids, counts.storable(rows))

    @contextmanager
    def averaged(self, power: float) -> Iterator[None]:
        pieces = [
            (ids.clone(), {name: own.clone() for name, own in rows.items()})
            for ids, rows in self.scan(ROWS_AT_ONCE)
        ]
        try:
            for ids, rows in pieces:
                average = rows[WEIGHT] - rows[LAG.name] / self.step ** (power + 1)
                self.write(ids, rows | {WEIGHT: average})
            yield
        finally:
            for ids, rows in pieces:
                self.write(ids, rows)

    def restart(self, seed: int, init: Uniform, step: int, keeps_rows: bool = False) -> None:
        """Forgets every row, and takes first values from `seed` and `init` from now on."""
        self._catalog.set_origin(self._index, seed, init)
        self._catalog.publish()
        self._catalog.set_step(self._index, step)
        if not keeps_rows:
            with self.lock:
                self._store.reset(self._index)

    def draw_as(self, table: str) -> None:
        """Until a `restart`, a growing block admits the ids that `table` does, at the same step."""
        self._catalog.entries["key"][self._index] = generator.table_key(self.origin[0], table)
        self._catalog.publish()

    def mark_half_loaded(self, is_half_loaded: bool) -> None:
        self._store.is_half_loaded = is_half_loaded

    def remove(self, ids: Tensor) -> None:
        """Forgets distinct learnt rows of a growing block."""
        if len(ids):
            with self.lock:
                self._store.remove(self._index, ids)

    def _local(self, ids: Tensor) -> Tensor:
        return ids if self.table.rows is None or self.parts == 1 else ids // self.parts
