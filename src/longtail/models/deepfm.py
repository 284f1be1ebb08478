"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import nn

from longtail.models.base import Model, mlp


class DeepFM(Model):
    """Linear terms, plus the dot product of every pair of features, plus a network over them all.

    `pooled` is `[batch, features * dim + features]`: declare each feature's table, and then a
    table of dim 1 for each, which holds its linear term.
    """

    has_linear_terms = True

    def __init__(
        self, features: int, dim: int, numbers: int = 0, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__(features, dim, numbers, hidden)
        self.top = mlp(features * dim + numbers, *hidden)
        self.output = nn.Linear(hidden[-1], 1)

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        flat, linear = torch.split(pooled, [self.features * self.dim, self.features], dim=1)
        # The sum over pairs, in linear time: (‖Σv‖² − Σ‖v‖²) / 2.
        total = flat.reshape(flat.shape[0], self.features, self.dim).sum(1)
        pairs = 0.5 * ((total * total).sum(1) - (flat * flat).sum(1))
        deep: torch.Tensor = self.output(self.top(torch.cat([flat, numbers], dim=1)))
        return linear.sum(1) + pairs + deep.squeeze(1)
