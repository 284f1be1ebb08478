from dataclasses import KW_ONLY, dataclass

import torch

from longtail.core.layout import Field
from longtail.rules.rule import SMALLEST_EPS, Row, Rule
from longtail.rules.values import Value, sqrt


@dataclass(frozen=True)
class Adagrad(Rule):
    """`g += λw`; `s += g²`; `w -= lr g / (√s + eps)`. `s` is the field `momentum1`."""

    eps: float = 1e-8
    _: KW_ONLY
    momentum1_dtype: torch.dtype = torch.float32

    def check(self) -> None:
        self.require("eps", self.eps >= SMALLEST_EPS, "a small positive number, such as 1e-8")

    def fields(self) -> tuple[Field, ...]:
        return (Field("momentum1", self.momentum1_dtype),)

    def update(self, row: Row) -> None:
        grad = row.grad + self.weight_decay * row.weight
        row.state["momentum1"] += grad * grad
        row.weight -= self.lr * grad / (sqrt(row.state["momentum1"]) + self.eps)

    def update_under_prior(self, row: Row, precision: Value) -> None:
        """As a proximal step, which neither overshoots after a long absence nor swells `s`."""
        self.update(row)
        row.weight /= 1 + precision * self.lr / (sqrt(row.state["momentum1"]) + self.eps)
