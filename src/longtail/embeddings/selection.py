"""The features that one call looks up, and the shape of what it gives."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.table import Pooling, Table
from longtail.kernels.routing import MEAN, SEQUENCE, SUM, UNDECLARED, TableRead

# Kernels give a maximum's rows one by one, and `Embedded` reduces them.
_KERNEL_POOLINGS = {"sum": SUM, "mean": MEAN, "max": SEQUENCE, None: SEQUENCE}

DIRECT = "ids"
"""The feature of a batch that goes to one table, whatever features that declares."""


class SelectedFeature(NamedTuple):
    name: str
    pooling: Pooling
    dim: int
    reading: TableRead


class Selection:
    """`features` are in the order of their tables, and `order` is that of the user's output."""

    def __init__(self, features: Sequence[SelectedFeature], order: Sequence[str]) -> None:
        self.order = list(order)
        self.names = tuple(feature.name for feature in features)
        self.readings = tuple(feature.reading for feature in features)
        self.trains = any(reading.trains for reading in self.readings)
        self.poolings = {feature.name: feature.pooling for feature in features}
        # As the kernels give them.
        self.pooled = {f.name: f.dim for f in features if f.reading.pooling != SEQUENCE}
        self.sequences = {f.name: f.dim for f in features if f.reading.pooling == SEQUENCE}
        self.pooled_width = sum(self.pooled.values())
        self.columns = [name for name in order if self.poolings[name] is not None]
        """The features of `Embedded.pooled`."""
        self.is_as_given = self.columns == list(self.pooled)

    def split(self, sequences: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Each sequence feature's `[ids, dim]`, out of all of them laid end to end."""
        shapes = list(zip(lengths, self.sequences.values(), strict=True))
        parts = sequences.split_with_sizes([ids * dim for ids, dim in shapes]) if shapes else []
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def select_features(
    tables: Sequence[Table],
    trains: Sequence[bool],
    order: Sequence[str],
    only: Sequence[str] | None,
) -> Selection:
    if only is not None:
        if len(only) == 0 or any(name not in order for name in only):
            raise InputError(
                f"only is {list(only)}; give a list of one or more of the features {list(order)}."
            )
        order = [name for name in order if name in only]
    wanted = set(order)
    features = [
        SelectedFeature(
            name, how, table.dim, TableRead(index, number, _KERNEL_POOLINGS[how], trains[index])
        )
        for index, table in enumerate(tables)
        for number, (name, how) in enumerate(table.features.items())
        if name in wanted
    ]
    return Selection(features, order)


def select_table(tables: Sequence[Table], index: int, pooling: Pooling, trains: bool) -> Selection:
    reading = TableRead(index, UNDECLARED, _KERNEL_POOLINGS[pooling], trains)
    return Selection([SelectedFeature(DIRECT, pooling, tables[index].dim, reading)], [DIRECT])
