"""DLRM (Naumov et al., 2019)."""

import math
from collections.abc import Sequence

import torch

from longtail.core.errors import InputError
from longtail.data.schema.columns import Schema
from longtail.models.base import Model, mlp
from longtail.models.design import Design
from longtail.models.interaction import dot_interaction
from longtail.models.linear import ALIGNMENT
from longtail.models.pooled import PooledNetwork


class DLRM(Model):
    """A network over the dot product of every pair of features.

    A bottom network turns the numbers into one more feature, which also goes straight to the top.
    With no numbers the sum of the features does that, so that a lone feature can be learnt.
    `bottom` gives the widths of its layers before the last, which is `dim` wide. By default it has
    one, as wide as the top's first.
    """

    def __init__(
        self,
        features: int,
        dim: int,
        numbers: int = 0,
        hidden: Sequence[int] = (64, 32),
        bottom: Sequence[int] | None = None,
        *,
        outputs: int = 1,
    ) -> None:
        super().__init__(features, dim, numbers, hidden, outputs=outputs)
        widths = hidden[:1] if bottom is None else bottom
        if min(widths, default=1) < 1:
            raise InputError(f"DLRM needs bottom widths of 1 or more; got {bottom=}.")
        self.bottom = mlp(numbers, *widths, dim) if numbers else None
        self._set_top(dim + math.comb(features + bool(numbers), 2))

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        vectors = pooled.reshape(pooled.shape[0], self.features, self.dim)
        if self.bottom is None:
            mixed = dot_interaction(vectors.sum(1), vectors, pair_first=False, pad_to=ALIGNMENT)
        else:
            mixed = dot_interaction(self.bottom(numbers), vectors, pad_to=ALIGNMENT)
        logits: torch.Tensor = self.output(self.top(mixed))
        return logits.squeeze(1)


class DLRMNetwork(PooledNetwork):
    kind, takes_bottom = DLRM, True

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__(schema, design, bottom=design.bottom)
