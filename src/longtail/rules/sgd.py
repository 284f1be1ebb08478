from dataclasses import dataclass

from longtail.rules.rule import Row, Rule
from longtail.rules.values import Value


@dataclass(frozen=True)
class SGD(Rule):
    """`w -= lr (g + λw)`. It keeps no state."""

    def update(self, row: Row) -> None:
        row.weight -= self.lr * (row.grad + self.weight_decay * row.weight)

    def update_under_prior(self, row: Row, precision: Value) -> None:
        """As a proximal step, which cannot overshoot after a long absence."""
        self.update(row)
        row.weight /= 1 + precision * self.lr
