"""What the models share. Saved runs hold their parameters by name, so the names are fixed."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import nn

from longtail.core.errors import InputError


class Model(nn.Module):
    """Maps `pooled` `[batch, features * dim]` and `numbers` `[batch, numbers]` to `[batch]` logits.

    `hidden` gives the widths of the top network's layers.
    """

    # Whether `pooled` also ends with one linear term a feature, from tables of dim 1.
    has_linear_terms: ClassVar[bool] = False
    output: nn.Linear

    def __init__(
        self, features: int, dim: int, numbers: int = 0, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__()
        if min(features, dim, *hidden) < 1 or numbers < 0 or not hidden:
            raise InputError(
                "A model needs features, dim and hidden widths of 1 or more, and numbers of 0 or "
                f"more; got {features=}, {dim=}, {hidden=}, {numbers=}."
            )
        self.features, self.dim, self.numbers, self.hidden = features, dim, numbers, tuple(hidden)

    def forward(self, pooled: torch.Tensor, numbers: torch.Tensor | None = None) -> torch.Tensor:
        if numbers is None:
            numbers = pooled.new_empty(pooled.shape[0], 0)
        width = self.features * (self.dim + self.has_linear_terms)
        if pooled.shape[1:] != (width,) or numbers.shape != (pooled.shape[0], self.numbers):
            raise InputError(
                f"{type(self).__name__} expects pooled [batch, {width}] and numbers [batch, "
                f"{self.numbers}], but got {list(pooled.shape)} and {list(numbers.shape)}."
            )
        return self._logits(pooled, numbers)

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


def mlp(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU(inplace=True)) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain.from_iterable(layers))
