"""Picks each event's item out of a batch's candidates, by a corrected sampled softmax."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from longtail.tasks.task import Objective

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Retrieval(Objective):
    temperature: float
    keeps_seen: bool
    """Whether an item that a user has met may be recommended to them again."""

    def batch_loss(self, outputs: Any, batch: Any) -> "Tensor":
        from longtail.tasks.softmax import sampled_softmax

        queries, items = outputs
        return sampled_softmax(queries / self.temperature, items, batch, self.keeps_seen)

    def stored(self) -> Mapping[str, Any]:
        return {"temperature": self.temperature, "keeps_seen": self.keeps_seen}
