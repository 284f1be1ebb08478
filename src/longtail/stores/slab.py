"""The memory that holds a table's rows, or a cache's: a plane for each field."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from longtail.core.errors import CapacityError
from longtail.core.layout import Field, RowLayout
from longtail.core.sizes import format_bytes
from longtail.kernels.catalog import Catalog
from longtail.kernels.memory import CPU, Buffer, on_device

Rows = Mapping[str, Tensor]
"""Some rows, as a tensor for each field."""

_IDS = Field("ids", torch.int64, per_row=True)


class Slab:
    """Slots start zeroed. The catalog always has the planes' addresses."""

    def __init__(
        self, catalog: Catalog, tables: Sequence[int], capacity: int, keeps_ids: bool
    ) -> None:
        self._catalog, self._tables = catalog, tables
        self.layout = catalog.signatures[tables[0]].layout
        self.capacity = capacity
        fields = (*self.layout.fields, _IDS) if keeps_ids else self.layout.fields
        self._buffers = {field: self._allocate(field, capacity) for field in fields}
        self._announce()

    @property
    def planes(self) -> dict[str, Tensor]:
        return {field.name: self._buffers[field].tensor for field in self.layout.fields}

    @property
    def ids(self) -> Tensor:
        """The id in each slot."""
        return self._buffers[_IDS].tensor

    def read(self, slots: Tensor) -> dict[str, Tensor]:
        slots = on_device(slots, self._catalog.device)
        return {name: plane.index_select(0, slots) for name, plane in self.planes.items()}

    def write(self, slots: Tensor, rows: Rows) -> None:
        """`slots` are distinct. A field that `rows` lacks becomes zero."""
        slots = on_device(slots, self._catalog.device, torch.int64)
        for name, plane in self.planes.items():
            if name in rows:
                plane.index_copy_(0, slots, rows[name].detach().to(plane))
            else:
                plane.index_fill_(0, slots, 0)

    def add_fields(self, layout: RowLayout) -> None:
        """Takes a layout that begins as the present one does. Its further fields are zero."""
        further = layout.fields[len(self.layout.fields) :]
        self._buffers |= {field: self._allocate(field, self.capacity) for field in further}
        self.layout = layout
        self._announce()

    def grow(self, capacity: int, rows: int) -> None:
        """Moves the first `rows` into larger planes, without ever holding two copies of them."""
        try:
            for field in self._buffers:
                self._grow_plane(field, capacity, rows)
            self.capacity = capacity
        except CapacityError:
            if self._catalog.device.type == "cpu":
                raise
            self._grow_through_host(capacity, rows)
        finally:
            self._announce()

    def _grow_plane(self, field: Field, capacity: int, rows: int) -> None:
        larger = self._allocate(field, capacity)
        self._buffers[field].move_into(larger, rows)
        self._buffers[field] = larger

    def _grow_through_host(self, capacity: int, rows: int) -> None:
        """Every plane leaves the GPU, since even a small one can pin a large freed block."""
        parked = {field: self._buffers[field].tensor[:rows].to(CPU) for field in self._buffers}
        try:
            self._allocate_afresh(list(parked), capacity)
        except CapacityError:
            self._allocate_afresh(list(parked), self.capacity)
            raise
        finally:
            for field, values in parked.items():
                self._buffers[field].tensor[:rows] = values

    def _allocate_afresh(self, fields: list[Field], capacity: int) -> None:
        self._buffers.clear()
        torch.cuda.empty_cache()
        for field in fields:
            self._buffers[field] = self._allocate(field, capacity)
        self.capacity = capacity

    def _allocate(self, field: Field, capacity: int) -> Buffer:
        device = self._catalog.device
        try:
            return Buffer(self.layout.shape(field, capacity), field.dtype, device)
        except (OSError, MemoryError, torch.OutOfMemoryError):
            raise CapacityError.of(
                f"Table {self._catalog.tables[self._tables[0]].name!r} needs "
                f"{format_bytes(capacity * self.layout.row_bytes)} for {capacity:,} rows, which "
                f"{device} cannot give.",
                REMEDY,
            ) from None

    def _announce(self) -> None:
        ids = self.ids if _IDS in self._buffers else None
        for table in self._tables:
            self._catalog.set_planes(table, list(self.planes.values()), ids)


REMEDY = (
    "Keep it on disk with storage=longtail.SSD(path, cache=...), or use a smaller dim, "
    "dtype=torch.bfloat16, or a rule with less state, such as RowwiseAdagrad."
)
