from dataclasses import dataclass

from longtail.rules.rule import Row, Rule


@dataclass(frozen=True)
class SGD(Rule):
    """`w -= lr (g + λw)`. It keeps no state."""

    def update(self, row: Row) -> None:
        row.weight -= self.lr * (row.grad + self.weight_decay * row.weight)
