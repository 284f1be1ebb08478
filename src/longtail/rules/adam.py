from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch

from longtail.core.layout import Field
from longtail.rules.rule import SMALLEST_EPS, Row, Rule
from longtail.rules.values import Value, row_mean, sqrt


@dataclass(frozen=True)
class Adam(Rule):
    """Adam with decoupled weight decay. `m` is the field `momentum1`, and `v` is `momentum2`.

    `m = β₁m + (1-β₁)g`; `v = β₂v + (1-β₂)g²`;
    `u = (m / (1-β₁ᵗ)) / (√(v / (1-β₂ᵗ)) + eps) + λw`; `w -= lr u`.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _: KW_ONLY
    momentum1_dtype: torch.dtype = torch.float32
    momentum2_dtype: torch.dtype = torch.float32

    _rowwise: ClassVar[bool] = False

    def check(self) -> None:
        in_range = all(0 <= beta < 1 for beta in self.betas)
        self.require("betas", in_range, "two numbers from 0 up to, but not including, 1")
        self.require("eps", self.eps >= SMALLEST_EPS, "a small positive number, such as 1e-8")

    def fields(self) -> tuple[Field, ...]:
        return (
            Field("momentum1", self.momentum1_dtype),
            Field("momentum2", self.momentum2_dtype, per_row=self._rowwise),
        )

    def update(self, row: Row) -> None:
        row.weight -= self.lr * self._direction(row)

    def _direction(self, row: Row) -> Value:
        """Advances both moments and returns `u`."""
        beta1, beta2 = self.betas
        square = row_mean(row.grad**2) if self._rowwise else row.grad**2
        m = row.state["momentum1"] = beta1 * row.state["momentum1"] + (1 - beta1) * row.grad
        v = row.state["momentum2"] = beta2 * row.state["momentum2"] + (1 - beta2) * square
        spread = sqrt(v / (1 - beta2**row.step)) + self.eps
        return m / (1 - beta1**row.step) / spread + self.weight_decay * row.weight


@dataclass(frozen=True)
class PartialRowwiseAdam(Adam):
    """Adam with one `v` for the whole row: `mean(g²)` takes the place of `g²`."""

    _rowwise: ClassVar[bool] = True
