"""A top network for several labels (Ma et al., 2018)."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from longtail.models.linear import padded_linear

_MOST_EXPERTS, _LEAST_COLUMNS = 4, 2
_FAVOUR = 3.0  # the logit with which each gate begins by choosing an expert of its own


def experts_for(outputs: int, dim: int) -> int:
    """Output `k` begins with expert `k % experts`, whose columns of a vector are counted so too."""
    return max(1, min(outputs, _MOST_EXPERTS, dim // _LEAST_COLUMNS))


class MixtureOfExperts(nn.Module):
    """Each output has a gate over the experts, and a head. An expert is half as wide as `hidden`.

    The inputs begin with so many `vectors` of `dim` columns, and an expert sees only its own of
    those columns. In layers or columns that all shared, a rare label's gradient would be drowned.
    """

    mask: Tensor

    def __init__(
        self, width: int, hidden: Sequence[int], outputs: int, dim: int, vectors: int = 0
    ) -> None:
        super().__init__()
        self._count = count = experts_for(outputs, dim)
        widths = [-(-own // 2) for own in hidden]
        self.first = nn.Linear(width, count * widths[0])
        self.layers: Any = nn.ModuleList(
            nn.ModuleList(nn.Linear(*sizes) for sizes in itertools.pairwise([*widths, outputs]))
            for _ in range(count)
        )
        self.gates = nn.Linear(count * widths[0], count * outputs)
        experts = torch.arange(count)[:, None]
        self.gates.weight.detach().zero_()
        self.gates.bias.detach().copy_(_FAVOUR * (experts == torch.arange(outputs) % count).ravel())
        mask = torch.ones(count, width)
        mask[:, : vectors * dim] = (experts == torch.arange(dim) % count).repeat(1, vectors)
        self.register_buffer("mask", mask.repeat_interleave(widths[0], 0), persistent=False)
        self.first.weight.detach().mul_(self.mask * (width / self.mask.sum(1, keepdim=True)).sqrt())

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = padded_linear(inputs, self.first.weight * self.mask, self.first.bias).relu()
        opinions = []
        for layers, own in zip(self.layers, hidden.chunk(self._count, 1), strict=True):
            for layer in layers[:-1]:
                own = layer(own).relu()
            opinions.append(layers[-1](own))
        shares = self.gates(hidden.detach()).unflatten(1, (self._count, -1)).softmax(1)
        return torch.sum(shares * torch.stack(opinions, 1), 1)
