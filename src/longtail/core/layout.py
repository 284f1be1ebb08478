"""What one row holds: its weights, then its optimizer state."""

import itertools
from dataclasses import dataclass

import torch

WEIGHT = "weight"
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
STATE_DTYPES = (torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class Field:
    """One part of a row: a value for each column, or with `per_row` a single value."""

    name: str
    dtype: torch.dtype = torch.float32
    per_row: bool = False


# The steps that changed a row, and the last of them, both as `core/counts.py` stores them.
USES, LAST_STEP = Field("uses", per_row=True), Field("last_step", per_row=True)


@dataclass(frozen=True)
class RowLayout:
    """The fields of a row of `dim` weights. The first field is always the weights."""

    dim: int
    fields: tuple[Field, ...]

    def shape(self, field: Field, rows: int) -> tuple[int, ...]:
        return (rows,) if field.per_row else (rows, self.dim)

    def field_bytes(self, field: Field) -> int:
        return field.dtype.itemsize * (1 if field.per_row else self.dim)

    @property
    def row_bytes(self) -> int:
        """In memory, where each field lies in a plane of its own."""
        return sum(self.field_bytes(field) for field in self.fields)

    @property
    def record_offsets(self) -> list[int]:
        """Where each field starts in a stored record, and then the record's size.

        Each field is padded with zeros to a multiple of 4 bytes.
        """
        padded = ((self.field_bytes(field) + 3) // 4 * 4 for field in self.fields)
        return list(itertools.accumulate(padded, initial=0))
