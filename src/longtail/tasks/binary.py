"""Two classes, by the log-loss. A score is the probability of the positive one."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.schema.columns import Label
from longtail.data.schema.labels import LabelReader, NamedClasses, TwoClasses
from longtail.tasks.task import Figures, Floats, Metrics, Task

if TYPE_CHECKING:
    from torch import Tensor


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def _ordered(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """With a negative's flipped, floats' bits sort as the floats do. This is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class BinaryMetrics(Metrics):
    """AUC is exact up to `capacity` distinct scores. Past that, the nearest scores become ties."""

    titles: ClassVar = {"auc": "AUC", "log_loss": "log-loss"}
    titles |= {"normalized_entropy": "normalized entropy", "calibration": "calibration"}
    chief = "auc", "log_loss"

    def __init__(self, capacity: int = 1 << 19) -> None:
        self._capacity = capacity
        self._rows = 0
        self._sums = np.zeros(3)  # of labels, scores and losses
        self._shift = 0  # low bits dropped from each key
        self._keys = np.empty(0, np.int32)
        self._counts = np.empty((2, 0))  # rows and positives at each key
        self._pending: list[tuple[NDArray[np.int32], Floats]] = []
        self._pending_rows = 0

    def add(self, logits: Floats, labels: Floats) -> None:
        wide = logits.astype(np.float64)
        losses = np.logaddexp(0, np.where(labels > 0, -wide, wide))
        self._rows += len(labels)
        self._sums += labels.sum(dtype=np.float64), sigmoid(wide).sum(), losses.sum()
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32)  # -0 becomes 0
        self._pending.append((_ordered(bits), labels))
        self._pending_rows += len(labels)
        if self._pending_rows >= self._capacity:
            self._merge()

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *(keys >> self._shift for keys, _ in self._pending)])
        added = (np.stack([np.ones_like(labels), labels]) for _, labels in self._pending)
        counts = np.concatenate([self._counts, *added], axis=1)
        keys, groups = np.unique(keys, return_inverse=True)
        while len(keys) > self._capacity:
            self._shift += 1
            keys, coarser = np.unique(keys >> 1, return_inverse=True)
            groups = coarser[groups]
        self._keys, self._counts = keys, np.stack([np.bincount(groups, row) for row in counts])
        self._pending, self._pending_rows = [], 0

    def curve(self) -> NDArray[np.float64] | None:
        """The mean score, and the share of positives, in each tenth of the rows by score."""
        if not self._rows:
            return None
        self._merge()
        keys, (rows, positives) = self._keys << self._shift, self._counts
        scores = sigmoid(_ordered(keys).view(np.float32))
        tenths = np.unique((rows.cumsum() - rows) * 10 // self._rows, return_inverse=True)[1]
        sums = [np.bincount(tenths, weights) for weights in (scores * rows, positives, rows)]
        return np.asarray(np.stack(sums[:2]) / sums[2])

    def result(self) -> Figures:
        if not self._rows:
            return dict.fromkeys(self.titles)
        self._merge()
        positives, scores, losses = self._sums.tolist()
        rate, log_loss = positives / self._rows, losses / self._rows
        auc = entropy = None
        if 0 < rate < 1:
            ones, zeros = self._counts[1], self._counts[0] - self._counts[1]
            auc = float((ones * (zeros.cumsum() - zeros / 2)).sum() / (ones.sum() * zeros.sum()))
            entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
        return {
            "auc": auc,
            "log_loss": log_loss,
            "normalized_entropy": log_loss / entropy if entropy else None,
            "calibration": scores / positives if positives else None,
        }


class Binary(Task):
    metrics = BinaryMetrics

    @classmethod
    def reader(cls, label: Label, *, learning: bool) -> LabelReader:
        if None not in (label.threshold, label.positive):
            raise InputError("Give only one of --threshold and --positive.")
        return (NamedClasses if label.threshold is None else TwoClasses)(label, learning=learning)

    @classmethod
    def fitted(cls, mean: float, deviation: float) -> Self:
        return cls(math.log(mean / (1 - mean)))

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs + self.offset, labels, reduction="sum")

    def scores(self, linked: NDArray[np.float64]) -> NDArray[np.float64]:
        return sigmoid(linked)
