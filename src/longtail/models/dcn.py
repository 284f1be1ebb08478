"""DCN V2 (Wang et al., 2021)."""

from collections.abc import Sequence

import torch
from torch import nn

from longtail.models.base import Model, mlp
from longtail.models.pooled import PooledNetwork

_CROSS_LAYERS, _RANK = 2, 32


class DCNv2(Model):
    """Two low-rank cross layers, `x ← x₀ * (U V x + b) + x`, beside a network."""

    def __init__(
        self,
        features: int,
        dim: int,
        numbers: int = 0,
        hidden: Sequence[int] = (64, 32),
        *,
        outputs: int = 1,
    ) -> None:
        super().__init__(features, dim, numbers, hidden, outputs=outputs)
        width = features * dim + numbers
        rank = min(_RANK, width)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(_CROSS_LAYERS)
        )
        if outputs == 1:
            self.top, self.output = mlp(width, *hidden), nn.Linear(width + hidden[-1], 1)
        else:
            self._set_top(2 * width, features)

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        crossed = first = torch.cat([pooled, numbers], dim=1)
        for layer in self.cross:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        logits: torch.Tensor = self.output(torch.cat([crossed, self.top(first)], dim=1))
        return logits.squeeze(1)


class DCNv2Network(PooledNetwork):
    kind = DCNv2
