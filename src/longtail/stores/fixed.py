"""Tables with a set number of rows, all in memory. An id is its own slot."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import CapacityError
from longtail.core.layout import RowLayout
from longtail.core.sizes import format_bytes
from longtail.kernels.catalog import MAX_SLOTS, Catalog
from longtail.kernels.interface import NEW_ROWS, Kernels
from longtail.kernels.memory import device_memory
from longtail.stores.footprint import fixed_bytes
from longtail.stores.slab import REMEDY, Rows, Slab
from longtail.stores.store import Lookup, Store, TableStats


class FixedStore(Store):
    resolves_on_host = False

    def __init__(self, catalog: Catalog, kernels: Kernels, tables: Sequence[int]) -> None:
        super().__init__(catalog, kernels, tables)
        self._refuse_what_cannot_fit()
        self.slabs: dict[int, Slab] = {}
        for table in tables:
            rows = catalog.entries["rows"][table] = self._rows(table)
            self.slabs[table] = Slab(catalog, [table], rows, keeps_ids=False)
        catalog.publish()
        self._fill(tables)

    def find(self, lookup: Lookup, ids: Tensor) -> None:
        self.kernels.use_ids_as_slots(lookup.batch, ids)

    def add_fields(self, table: int, layout: RowLayout) -> None:
        self.slabs[table].add_fields(layout)

    def read(self, table: int, ids: Tensor) -> dict[str, Tensor]:
        return self.slabs[table].read(ids)

    def write(self, table: int, ids: Tensor, rows: Rows) -> None:
        self.slabs[table].write(ids, rows)

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[Tensor, Rows]]:
        count, planes = self._rows(table), self.slabs[table].planes
        for start in range(0, count, rows_at_once):
            stop = min(start + rows_at_once, count)
            yield (
                torch.arange(start, stop),
                {name: plane[start:stop] for name, plane in planes.items()},
            )

    def reset(self, table: int) -> None:
        for plane in list(self.slabs[table].planes.values())[1:]:
            plane.zero_()
        self._fill([table])

    def stats(self, table: int) -> TableStats:
        rows = self._rows(table)
        return TableStats(rows, fixed_bytes(self.catalog.signatures[table].layout, rows))

    def _rows(self, table: int) -> int:
        rows = self.catalog.tables[table].rows
        assert rows is not None
        return rows

    def _fill(self, tables: Sequence[int]) -> None:
        new_rows = np.array([(table, 0, self._rows(table), 0) for table in tables], NEW_ROWS)
        self.kernels.create_rows(new_rows, None)

    def _refuse_what_cannot_fit(self) -> None:
        sizes = {table: self.stats(table).bytes for table in self.tables}
        needed, available = sum(sizes.values()), device_memory(self.catalog.device)
        if needed > available:
            largest = max(sizes, key=sizes.__getitem__)
            raise CapacityError.of(
                f"The fixed tables need {format_bytes(needed)}, and {self.catalog.device} has "
                f"{format_bytes(available)}. The largest is {self.catalog.tables[largest].name!r}, "
                f"at {format_bytes(sizes[largest])}.",
                REMEDY,
            )
        for table in self.tables:
            if self._rows(table) > MAX_SLOTS:
                raise CapacityError.of(
                    f"Table {self.catalog.tables[table].name!r} has more than {MAX_SLOTS:,} rows, "
                    "the most that one table in memory can.",
                    "Leave out `rows` to store only the ids that occur, or give it an SSD storage.",
                )
