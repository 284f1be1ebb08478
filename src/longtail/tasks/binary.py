"""Two classes, by the log-loss. A score is the probability of the positive one."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.schema.columns import Label
from longtail.data.schema.labels import LabelReader, NamedClasses, TwoClasses
from longtail.tasks.grouped import aucs
from longtail.tasks.logistic import entropy, fitted_line, shift_to_keep_mean, sigmoid
from longtail.tasks.task import (
    Figures,
    Floats,
    LabelTask,
    Metrics,
    calibration_curve,
    weights_or_ones,
)

if TYPE_CHECKING:
    from torch import Tensor

_ROWS_OF_HALF_TRUST = 100  # of the rarer class
_TIE_BREAK = 1e-12


def _ordered(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """With a negative's flipped, floats' bits sort as the floats do. This is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class BinaryMetrics(Metrics):
    """AUC is exact up to `capacity` distinct scores. Past that, the nearest scores become ties.

    Each negative stands for `1 / negative_rate` of them.
    """

    titles: ClassVar = {"auc": "AUC", "log_loss": "log-loss"}
    titles |= {"normalized_entropy": "normalized entropy", "calibration": "calibration"}
    chief, group_figure = ("auc", "log_loss"), "group_auc"

    def __init__(self, capacity: int = 1 << 19, negative_rate: float = 1.0) -> None:
        self._capacity, self._negative_rate = capacity, negative_rate
        self._sums = np.zeros(2)  # of scores and losses
        self._shift = 0  # low bits dropped from each key
        self._keys = np.empty(0, np.int32)
        self._counts = np.empty((2, 0))  # the weights of the negatives and positives at each key
        self._pending: list[tuple[NDArray[np.int32], Floats]] = []
        self._pending_rows = 0

    def add(self, logits: Floats, labels: Floats, weights: Floats | None = None) -> None:
        weights = weights_or_ones(weights, len(labels))
        if not (counted := weights > 0).all():
            logits, labels, weights = logits[counted], labels[counted], weights[counted]
        counts = self._by_class(labels, weights)
        wide, weights = logits.astype(np.float64), counts.sum(axis=0)
        losses = np.logaddexp(0, np.where(labels > 0, -wide, wide))
        self._sums += (weights * sigmoid(wide)).sum(), (weights * losses).sum()
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32)  # -0 becomes 0
        self._pending.append((_ordered(bits), counts))
        self._pending_rows += len(labels)
        if self._pending_rows >= self._capacity:
            self._merge()

    def _by_class(self, labels: Floats, weights: Floats) -> Floats:
        return np.stack([weights * (1 - labels) / self._negative_rate, weights * labels])

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *(keys >> self._shift for keys, _ in self._pending)])
        counts = np.concatenate([self._counts, *(counts for _, counts in self._pending)], axis=1)
        keys, groups = np.unique(keys, return_inverse=True)
        while len(keys) > self._capacity:
            self._shift += 1
            keys, coarser = np.unique(keys >> 1, return_inverse=True)
            groups = coarser[groups]
        self._keys, self._counts = keys, np.stack([np.bincount(groups, row) for row in counts])
        self._pending, self._pending_rows = [], 0

    def _histogram(self) -> tuple[Floats, Floats, Floats]:
        """Ascending logits, and the weights of the negatives and of the positives at each."""
        if self._pending_rows:
            self._merge()
        logits = _ordered(self._keys << self._shift).view(np.float32).astype(np.float64)
        return logits, self._counts[0], self._counts[1]

    def curve(self) -> NDArray[np.float64] | None:
        """The mean score, and the share of positives, in each tenth of the rows by score."""
        logits, zeros, ones = self._histogram()
        return calibration_curve(sigmoid(logits), zeros + ones, ones)

    def within_groups(
        self, groups: NDArray[np.intp], linked: Floats, labels: Floats, weights: Floats
    ) -> tuple[np.ndarray, np.ndarray]:
        zeros, ones = self._by_class(labels, weights)
        return aucs(groups, linked, zeros, ones), np.bincount(groups, zeros + ones)

    def result(self) -> Figures:
        logits, zeros, ones = self._histogram()
        if not len(logits):
            return dict.fromkeys(self.titles)
        (scores, losses), positives = self._sums.tolist(), float(ones.sum())
        log_loss, baseline = losses / (float(zeros.sum()) + positives), self.baseline_loss()
        ordered_pairs = (ones * (zeros.cumsum() - zeros / 2)).sum()
        return {
            "auc": float(ordered_pairs / (positives * zeros.sum())) if baseline else None,
            "log_loss": log_loss,
            "normalized_entropy": log_loss / baseline if baseline else None,
            "calibration": scores / positives if positives else None,
        }

    def baseline_loss(self) -> float | None:
        logits, zeros, ones = self._histogram()
        return entropy(float(zeros.sum()), float(ones.sum())) if len(logits) else None

    def calibrated_loss(self) -> float | None:
        """Where a cut parts the classes it is 0, but for a trace of the loss that breaks ties."""
        logits, zeros, ones = self._histogram()
        if logits[zeros > 0].max(initial=-np.inf) >= logits[ones > 0].min(initial=np.inf):
            return fitted_line(logits, zeros, ones)[0]
        return (loss := self.loss()) and _TIE_BREAK * loss

    def tempering(self) -> list[tuple[float, float]]:
        """The mean score stays, since the training rows know it better than these few do."""
        logits, zeros, ones = self._histogram()
        if not (fewer := min(zeros.sum(), ones.sum())):
            return super().tempering()
        slope = min(fitted_line(logits, zeros, ones)[1], 1)
        slope = 1 + (slope - 1) * float(fewer / (fewer + _ROWS_OF_HALF_TRUST))
        return [(slope, shift_to_keep_mean(logits, zeros + ones, slope))]


class Binary(LabelTask):
    """Linked logits are those of the full log. The loss takes those of the rows that were kept."""

    measures = BinaryMetrics

    @property
    def share(self) -> float:
        """A rare label's gradients are small, and it would learn epochs after the others."""
        rate = float(sigmoid(np.array(self.offset - math.log(self.label.negative_rate or 1))))
        return min(math.pow(4 * rate * (1 - rate), -0.7), 16)

    @classmethod
    def reader(cls, label: Label, *, learning: bool) -> LabelReader:
        if None not in (label.threshold, label.positive):
            raise InputError("Give only one of --threshold and --positive.")
        return (NamedClasses if label.threshold is None else TwoClasses)(label, learning=learning)

    @classmethod
    def fitted(cls, label: Label, mean: float, deviation: float) -> Self:
        return cls(label, math.log(mean / (1 - mean)) + math.log(label.negative_rate or 1))

    def loss(
        self, outputs: "Tensor", labels: "Tensor", weights: "Tensor | None" = None
    ) -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        # A run that goes on from a tempered model learns through its tempering.
        outputs = outputs if self.scale == 1 else outputs * self.scale
        logits = outputs + (self.offset - math.log(self.label.negative_rate or 1))
        return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")

    def scores(self, linked: NDArray[np.float64]) -> NDArray[np.float64]:
        return sigmoid(linked)

    def metrics(self) -> Metrics:
        return BinaryMetrics(negative_rate=self.label.negative_rate or 1)
