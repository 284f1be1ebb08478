"""What a lookup returns."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from longtail.core.table import Table


class OutputShape:
    """The features of some tables, in the order of declaration, and their widths."""

    def __init__(self, tables: Sequence[Table]) -> None:
        features = [
            (name, how, table.dim) for table in tables for name, how in table.features.items()
        ]
        self.features = [name for name, _, _ in features]
        self.pooled = {name: dim for name, how, dim in features if how is not None}
        self.sequences = {name: dim for name, how, dim in features if how is None}
        self.pooled_width = sum(self.pooled.values())

    def split(self, sequences: Tensor, lengths: Sequence[int]) -> list[Tensor]:
        """Each sequence feature's `[ids, dim]`, out of all of them laid end to end."""
        shapes = list(zip(lengths, self.sequences.values(), strict=True))
        parts = sequences.split_with_sizes([ids * dim for ids, dim in shapes]) if shapes else []
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class Embedded(Mapping[str, Tensor]):
    """`out[feature]` is `[batch, dim]`, or `[ids, dim]` for a sequence.

    `pooled` is `[batch, total dim]`: all pooled features, in the order the tables declare them.
    """

    def __init__(
        self,
        shape: OutputShape,
        pooled: Tensor,
        sequences: Tensor | Sequence[Tensor],
        lengths: Sequence[int],
    ) -> None:
        self.pooled = pooled
        self._shape = shape
        parts = shape.split(sequences, lengths) if isinstance(sequences, Tensor) else sequences
        self._parts = dict(zip(shape.sequences, parts, strict=True))

    def __getitem__(self, feature: str) -> Tensor:
        if feature not in self._parts and feature in self._shape.pooled:
            # One split for all: a slice each would make backward build a full-size gradient for
            # each. It is shared, so it must keep its graph even if first asked for under no_grad.
            with torch.enable_grad():
                parts = self.pooled.split_with_sizes(list(self._shape.pooled.values()), dim=1)
            self._parts.update(zip(self._shape.pooled, parts, strict=True))
        return self._parts[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shape.features)

    def __len__(self) -> int:
        return len(self._shape.features)

    def __repr__(self) -> str:
        return f"Embedded({ {name: tuple(part.shape) for name, part in self.items()} })"
