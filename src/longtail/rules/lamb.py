from dataclasses import dataclass
from typing import ClassVar

from longtail.rules.adam import Adam
from longtail.rules.rule import Row
from longtail.rules.values import if_positive, minimum, row_norm


@dataclass(frozen=True)
class LAMB(Adam):
    """`w -= lr (‖w‖ / ‖u‖) u`, with Adam's `u`. Where either norm is zero the ratio is 1."""

    def update(self, row: Row) -> None:
        direction = self._direction(row)
        weight_norm, direction_norm = row_norm(row.weight), row_norm(direction)
        trust = if_positive(minimum(weight_norm, direction_norm), weight_norm / direction_norm, 1)
        row.weight -= self.lr * trust * direction


@dataclass(frozen=True)
class PartialRowwiseLAMB(LAMB):
    """LAMB with one `v` for the whole row: `mean(g²)` takes the place of `g²`."""

    _rowwise: ClassVar[bool] = True
