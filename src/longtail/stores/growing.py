"""Tables that take any int64 id, and gain a row when an id is first trained or written."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from longtail.core.errors import CapacityError
from longtail.core.layout import WEIGHT, RowLayout
from longtail.kernels.catalog import MAX_SLOTS, Catalog
from longtail.kernels.cpu.creation import first_values
from longtail.kernels.interface import Kernels
from longtail.kernels.memory import CPU, on_device
from longtail.stores.footprint import growing_bytes
from longtail.stores.id_index import Claim, IdIndexes
from longtail.stores.segments import chosen_among, draw_admission, segment_of, segments_of
from longtail.stores.signals import signals_deferred
from longtail.stores.slab import Rows, Slab
from longtail.stores.store import Lookup, Store, TableStats

_FIRST_CAPACITY = 256
_AMPLE_SPARE_BYTES = 1 << 30
_ROWS_MOVED = 1 << 16


class GrowingStore(Store):
    def __init__(self, catalog: Catalog, kernels: Kernels, tables: Sequence[int]) -> None:
        super().__init__(catalog, kernels, tables)
        self._indexes = IdIndexes(len(catalog.tables), tables)
        self._slabs: dict[int, Slab] = {}
        self._capacities = np.zeros(len(catalog.tables), np.int64)
        self._epoch = 0
        self._chosen = chosen_among(len(catalog.tables), tables)
        for table in tables:
            self.reset(table)

    def find(self, lookup: Lookup, ids: Tensor) -> None:
        self._find(lookup)

    def refresh(self, lookup: Lookup) -> bool:
        stale = lookup.epochs.get(self) != self._epoch
        if stale:
            self._find(lookup)
        return stale

    def admit(self, lookups: Sequence[Lookup], keep: bool) -> Iterable[list[Tensor]]:
        for lookup in lookups:
            self.refresh(lookup)
        segments = segments_of([own.host for own in lookups], self._chosen, only_trained=True)
        draw_admission(self.catalog, segments)
        if claim := self._indexes.claim(segments):
            # Until the rows exist, the slots just given out must not be trusted.
            self._epoch += 1
            if keep:
                self._create(claim)
        return ()

    def add_fields(self, table: int, layout: RowLayout) -> None:
        self._slabs[table].add_fields(layout)

    def read(self, table: int, ids: Tensor) -> dict[str, Tensor]:
        ids = ids.to(CPU).contiguous()
        slots = self._indexes.slots_of(table, ids)
        rows = self._slabs[table].read(slots.clamp(min=0))
        absent = (slots < 0).nonzero()[:, 0]
        first, absent = (
            on_device(own, self.catalog.device)
            for own in (first_values(self.catalog, table, ids[absent]), absent)
        )
        for values in rows.values():
            values.index_fill_(0, absent, 0)
        rows[WEIGHT].index_copy_(0, absent, first)
        return rows

    def write(self, table: int, ids: Tensor, rows: Rows) -> None:
        ids = ids.to(CPU).contiguous()
        slots = self._indexes.slots_of(table, ids)
        if claim := self._indexes.claim(segment_of(table, ids, slots)):
            self._epoch += 1
            self._create(claim)
        self._slabs[table].write(slots, rows)

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[Tensor, Rows]]:
        count, slab = int(self._indexes.rows[table]), self._slabs[table]
        for start in range(0, count, rows_at_once):
            span = slice(start, min(start + rows_at_once, count))
            yield slab.ids[span], {name: plane[span] for name, plane in slab.planes.items()}

    @signals_deferred()
    def remove(self, table: int, ids: Tensor) -> None:
        slab, count = self._slabs[table], int(self._indexes.rows[table])
        self._epoch += 1
        gaps, movers = self._indexes.remove(table, ids, slab.ids)
        for plane in (*slab.planes.values(), slab.ids):
            for at in range(0, len(gaps), _ROWS_MOVED):
                plane[gaps[at : at + _ROWS_MOVED]] = plane[movers[at : at + _ROWS_MOVED]]
            plane[count - len(ids) : count] = 0

    @signals_deferred()
    def reset(self, table: int) -> None:
        self._epoch += 1
        self._indexes.clear(table)
        self._slabs[table] = Slab(self.catalog, [table], _FIRST_CAPACITY, keeps_ids=True)
        self._capacities[table] = _FIRST_CAPACITY
        self.catalog.publish()

    def stats(self, table: int) -> TableStats:
        rows = int(self._indexes.rows[table])
        return TableStats(rows, growing_bytes(self._slabs[table].layout, rows))

    def _find(self, lookup: Lookup) -> None:
        if len(segments := segments_of([lookup.host], self._chosen)):
            self._indexes.find(segments)
            draw_admission(self.catalog, segments)
        lookup.epochs[self] = self._epoch

    @signals_deferred()
    def _create(self, claim: Claim) -> None:
        tables = claim.new_rows["table"]
        needed = claim.new_rows["slot"] + claim.new_rows["count"]
        full = needed > np.minimum(self._capacities, self._indexes.room)[tables]
        wanted = dict(zip(tables[full].tolist(), needed[full].tolist(), strict=True))
        for table, rows in wanted.items():
            self._make_room(table, rows)
        self._indexes.reserve(wanted)
        self.kernels.create_rows(claim.new_rows, claim.ids)
        self._indexes.insert(claim)

    def _make_room(self, table: int, rows: int) -> None:
        if rows > MAX_SLOTS // 2:
            raise CapacityError.of(
                f"Table {self.catalog.tables[table].name!r} would pass {MAX_SLOTS // 2:,} rows, "
                "the most for a growing table in memory.",
                "Give it storage=longtail.SSD(...).",
            )
        slab = self._slabs[table]
        if rows > slab.capacity:
            # On the host, spare slots cost nothing until they are written. On a GPU they do.
            spare = rows // 4
            if self.catalog.device.type == "cpu":
                spare = max(rows, min(7 * rows, _AMPLE_SPARE_BYTES // slab.layout.row_bytes))
            try:
                slab.grow(rows + spare, int(self._indexes.rows[table]))
            except CapacityError:
                slab.grow(rows + rows // 64, int(self._indexes.rows[table]))
            finally:
                self.catalog.publish()
            self._capacities[table] = slab.capacity
