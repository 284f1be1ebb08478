"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

import torch
from torch import nn

from longtail.models.base import Model, mlp


class DLRM(Model):
    """A network over the dot product of every pair of features.

    A bottom network turns the numbers into one more feature, which also goes straight to the top.
    With no numbers the sum of the features does that, so that a lone feature can be learnt.
    """

    pairs: torch.Tensor

    def __init__(
        self, features: int, dim: int, numbers: int = 0, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__(features, dim, numbers, hidden)
        self.bottom = mlp(numbers, hidden[0], dim) if numbers else None
        count = features + bool(numbers)
        rows, columns = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", rows * count + columns, persistent=False)
        self.top = mlp(dim + len(rows), *hidden)
        self.output = nn.Linear(hidden[-1], 1)

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        vectors = pooled.reshape(len(pooled), self.features, self.dim)
        if self.bottom is None:
            direct = vectors.sum(1)
        else:
            direct = self.bottom(numbers)
            vectors = torch.cat([direct.unsqueeze(1), vectors], dim=1)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
        pairs = products.gather(1, self.pairs.expand(len(products), -1))
        logits: torch.Tensor = self.output(self.top(torch.cat([direct, pairs], dim=1)))
        return logits.squeeze(1)
