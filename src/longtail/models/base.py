"""What the models share. Saved runs hold their parameters by name, so the names are fixed."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import nn

from longtail.core.errors import InputError
from longtail.models.experts import MixtureOfExperts
from longtail.models.linear import PaddedLinear


class Model(nn.Module):
    """Maps `pooled` `[batch, features * dim]` and `numbers` `[batch, numbers]` to `[batch]` logits.

    `hidden` gives the widths of the top network's layers. With several `outputs` the logits are
    `[batch, outputs]`, and that network is a mixture of experts.
    """

    # Whether `pooled` also ends with each feature's linear terms, one for each output.
    has_linear_terms: ClassVar[bool] = False
    output: nn.Module
    outputs = 1  # for a model that the first release pickled

    def __init__(
        self,
        features: int,
        dim: int,
        numbers: int = 0,
        hidden: Sequence[int] = (64, 32),
        *,
        outputs: int = 1,
    ) -> None:
        super().__init__()
        if min(features, dim, outputs, *hidden) < 1 or numbers < 0 or not hidden:
            raise InputError(
                "A model needs features, dim, outputs and hidden widths of 1 or more, and numbers "
                f"of 0 or more; got {features=}, {dim=}, {outputs=}, {hidden=}, {numbers=}."
            )
        self.features, self.dim, self.numbers, self.hidden = features, dim, numbers, tuple(hidden)
        self.outputs = outputs

    def forward(self, pooled: torch.Tensor, numbers: torch.Tensor | None = None) -> torch.Tensor:
        if numbers is None:
            numbers = pooled.new_empty(pooled.shape[0], 0)
        width = self.features * (self.dim + self.has_linear_terms * self.outputs)
        if pooled.shape[1:] != (width,) or numbers.shape != (pooled.shape[0], self.numbers):
            raise InputError(
                f"{type(self).__name__} expects pooled [batch, {width}] and numbers [batch, "
                f"{self.numbers}], but got {list(pooled.shape)} and {list(numbers.shape)}."
            )
        return self._logits(pooled, numbers)

    def _logits(self, pooled: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _set_top(self, width: int, vectors: int = 0) -> None:
        """From inputs that begin with so many `vectors`, and may end in padding."""
        if self.outputs == 1:
            first = PaddedLinear(width, self.hidden[0])
            self.top = nn.Sequential(first, nn.ReLU(inplace=True), *mlp(*self.hidden))
            self.output = nn.Linear(self.hidden[-1], 1)
        else:
            self.top = nn.Sequential()
            self.output = MixtureOfExperts(width, self.hidden, self.outputs, self.dim, vectors)


def mlp(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU(inplace=True)) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain.from_iterable(layers))
