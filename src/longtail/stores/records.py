"""Rows as stored records: each field's bytes in turn, as `RowLayout.record_offsets` places them."""

import numpy as np
import torch
from torch import Tensor

from longtail.core.layout import WEIGHT, RowLayout
from longtail.stores.slab import Rows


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
