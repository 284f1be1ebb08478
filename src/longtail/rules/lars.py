from dataclasses import KW_ONLY, dataclass

import torch

from longtail.core.layout import Field
from longtail.rules.rule import Row, Rule
from longtail.rules.values import if_positive, minimum, row_norm


@dataclass(frozen=True)
class LARS(Rule):
    """`a = lr eta ‖w‖ / (‖g‖ + λ‖w‖)`; `m = momentum m + a (g + λw)`; `w -= m`.

    `m` is the field `momentum1`. Where `‖w‖` or `‖g‖` is zero, `a = lr eta`.
    """

    eta: float = 0.001
    momentum: float = 0.9
    _: KW_ONLY
    momentum1_dtype: torch.dtype = torch.float32

    def check(self) -> None:
        self.require("eta", self.eta > 0, "a positive number")
        self.require("momentum", 0 <= self.momentum < 1, "a number from 0 up to, not including, 1")

    def fields(self) -> tuple[Field, ...]:
        return (Field("momentum1", self.momentum1_dtype),)

    def update(self, row: Row) -> None:
        weight_norm, grad_norm = row_norm(row.weight), row_norm(row.grad)
        ratio = weight_norm / (grad_norm + self.weight_decay * weight_norm)
        rate = self.lr * self.eta * if_positive(minimum(weight_norm, grad_norm), ratio, 1)
        push = rate * (row.grad + self.weight_decay * row.weight)
        row.state["momentum1"] = self.momentum * row.state["momentum1"] + push
        row.weight -= row.state["momentum1"]
