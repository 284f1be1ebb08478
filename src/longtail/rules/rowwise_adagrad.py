from dataclasses import dataclass

from longtail.core.layout import Field
from longtail.rules.adagrad import Adagrad
from longtail.rules.rule import Row
from longtail.rules.values import row_mean, sqrt


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one `s` for the whole row: `s += mean(g²)`.

    With `decoupled`, weight decay leaves `g` alone and scales `w` by `1 - lr λ` first.
    """

    decoupled: bool = False

    def fields(self) -> tuple[Field, ...]:
        return (Field("momentum1", self.momentum1_dtype, per_row=True),)

    def update(self, row: Row) -> None:
        grad = row.grad
        if self.decoupled:
            row.weight *= 1 - self.lr * self.weight_decay
        else:
            grad += self.weight_decay * row.weight
        row.state["momentum1"] += row_mean(grad * grad)
        row.weight -= self.lr / (sqrt(row.state["momentum1"]) + self.eps) * grad
