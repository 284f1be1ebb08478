"""What a row teaches: each of its labels, and its weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.data.formats.arrays import flags
from longtail.data.formats.cells import MISSING, parse_ids
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.schema.columns import Label, Weight
from longtail.data.schema.convert import cell_fault, text_of, to_numbers
from longtail.data.schema.labels import LabelReader
from longtail.data.schema.rows import EncodedRows, Float32s


@dataclass(frozen=True)
class Targets:
    """Reads them. One label of several may be missing, and is then NaN.

    Args:
        are_optional: Whether a file may lack the weight, or some of several labels.
    """

    readers: Sequence[LabelReader]
    weight: Weight | None = None
    are_optional: bool = False

    @property
    def labels(self) -> tuple[Label, ...]:
        return tuple(reader.label for reader in self.readers)

    @property
    def names(self) -> list[str]:
        return [own.name for own in (*self.labels, self.weight) if own]

    @property
    def optional_names(self) -> list[str]:
        return self.names[len(self.readers) == 1 :] if self.are_optional else []

    def renewed(self, *, learning: bool) -> "Targets":
        """With readers of its own, which know the classes that these have met."""
        readers = [type(reader)(reader.label, learning=learning) for reader in self.readers]
        return replace(self, readers=readers)

    def read(self, block: RawRows) -> tuple[Float32s, list[Fault]]:
        """`[labels and then the weight, rows]`."""
        values, faults = np.full((len(self.names), len(block)), np.nan, np.float32), []
        for own, reader in zip(values, self.readers, strict=False):
            if reader.label.name not in block.columns:
                continue
            own[:], found = reader.read(block)
            if len(self.readers) > 1 and (unread := any_fault(found)).any():
                missing = unread & are_missing(block, reader.label.name)
                own[missing] = np.nan
                found = [replace(fault, rows=fault.rows & ~missing) for fault in found]
            faults += found
        if self.weight and self.weight.name in block.columns:
            name, remedy = self.weight.name, "Give --weight a column of numbers."
            weights, fault = to_numbers(block, name, self.weight.unit, remedy)
            unusable = ~((weights >= 0) & (weights < 1e30))
            values[-1] = np.where(unusable, 0, weights)
            problem = "is no weight. Give each row a number from 0 to below 1e30."
            faults += [fault, cell_fault(block, name, unusable, problem)]
        elif self.weight:
            values[-1] = 1
        return values, faults

    def check_training(self, moments: np.ndarray) -> None:
        """Refuses training rows with these `label_moments`, if they can teach nothing."""
        for reader, (weight, total, _) in zip(self.readers, moments, strict=True):
            if not weight:
                weighing = f" and more than 0 in {self.weight.name!r}" if self.weight else ""
                raise InputError(
                    f"No training row has a value in {reader.label.name!r}{weighing}. "
                    f"Check --label{' and --weight' if self.weight else ''}."
                )
            reader.check_training(weight, total)


TargetChooser = Callable[[RawRows, Sequence[str]], Targets]
"""Finds them, given the first rows and the names of their columns."""


def label_moments(rows: EncodedRows) -> np.ndarray:
    """`[labels, 3]`: where each has a value, the weighted sums of 1, the value and its square."""
    labels, weights = rows.label_columns().astype(np.float64), rows.weights()
    present = ~np.isnan(labels)
    labels[~present] = 0
    counted = present * (1.0 if weights is None else weights.astype(np.float64))
    return np.stack([(counted * own).sum(axis=1) for own in (1, labels, labels**2)], axis=1)


def any_fault(faults: Sequence[Fault]) -> Mask:
    return np.asarray(np.any([fault.rows for fault in faults], axis=0))


def are_missing(block: RawRows, name: str) -> Mask:
    cells = block.columns[name]
    if pa.types.is_integer(cells.type) or cells.type in (pa.float32(), pa.float64()):
        return flags(pc.is_null(cells, nan_is_null=True))
    return np.asarray(parse_ids(text_of(block, name))[1] == MISSING)
