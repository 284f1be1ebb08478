"""Rows as stored records: each field's bytes in turn, as `RowLayout.record_offsets` places them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.layout import WEIGHT, RowLayout
from longtail.kernels.cpu import moving
from longtail.kernels.cpu.compiling import compiled
from longtail.stores.slab import Rows


class RowBuffer(NamedTuple):
    """Where some rows lie in host memory: row `i` is in slot `slots[i]` of each plane.

    It holds only addresses, so the planes' owner must outlive it.
    """

    planes: np.ndarray
    slots: np.ndarray
    width: int
    """Of the records that it takes and gives."""

    @classmethod
    def of_planes(cls, layout: RowLayout, planes: Mapping[str, Tensor]) -> "RowBuffer":
        """With no rows, until `at` gives it some."""
        *offsets, width = layout.record_offsets
        places = [
            (planes[field.name].data_ptr(), size, offset, size)
            for field, offset in zip(layout.fields, offsets, strict=True)
            for size in [layout.field_bytes(field)]
        ]
        return cls(np.array(places, moving.PLANE), np.empty(0, np.int64), width)

    @classmethod
    def of_records(cls, records: np.ndarray) -> "RowBuffer":
        count, width = records.shape
        plane = np.array([(records.ctypes.data, records.strides[0], 0, width)], moving.PLANE)
        return cls(plane, np.arange(count), width)

    def at(self, slots: np.ndarray) -> "RowBuffer":
        return RowBuffer(self.planes, np.ascontiguousarray(slots, np.int64), self.width)

    def narrowed(self, start: int, stop: int) -> "RowBuffer":
        """For records that hold only those bytes of the present ones."""
        if stop - start == self.width:
            return self
        planes = self.planes.copy()
        first = np.maximum(planes["offset"], start)
        planes["size"] = np.minimum(planes["offset"] + planes["size"], stop) - first
        planes["address"] += first - planes["offset"]
        planes["offset"] = first - start
        return RowBuffer(planes[planes["size"] > 0], self.slots, stop - start)

    def fill(self, rows: np.ndarray, records: np.ndarray, chosen: np.ndarray | None = None) -> None:
        """Sets `rows` to the `chosen` records, by default to all of them in turn."""
        assert records.shape[1] == self.width
        chosen = np.arange(len(records)) if chosen is None else chosen.astype(np.int64)
        slots, sources = self.slots[rows], records.ctypes.data + records.strides[0] * chosen
        assert len(slots) == len(sources)
        compiled(moving.scatter).ctypes(
            *(self.planes.ctypes.data, len(self.planes)),
            *(slots.ctypes.data, sources.ctypes.data, len(slots)),
        )

    def to_records(self) -> np.ndarray:
        is_padded = self.planes["size"].sum() < self.width
        records = (np.zeros if is_padded else np.empty)((len(self.slots), self.width), np.uint8)
        compiled(moving.gather).ctypes(
            *(self.planes.ctypes.data, len(self.planes), self.slots.ctypes.data),
            *(records.ctypes.data, self.width, len(records)),
        )
        return records


def to_records(layout: RowLayout, rows: Rows) -> Tensor:
    """uint8 `[rows, record size]`. Padding, and any field that `rows` lacks, is zero."""
    offsets, weight = layout.record_offsets, rows[WEIGHT]
    records = weight.new_zeros(len(weight), offsets[-1], dtype=torch.uint8)
    for name, place in from_records(layout, records).items():
        if name in rows:
            place.copy_(rows[name])
    return records


def from_records(layout: RowLayout, records: Tensor | np.ndarray) -> dict[str, Tensor]:
    """Views of each field."""
    records = torch.from_numpy(records) if isinstance(records, np.ndarray) else records
    fields = {}
    for field, start in zip(layout.fields, layout.record_offsets, strict=False):
        values = records[:, start : start + layout.field_bytes(field)].view(field.dtype)
        fields[field.name] = values[:, 0] if field.per_row else values
    return fields
