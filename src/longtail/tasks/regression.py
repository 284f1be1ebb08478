"""A number, by the squared error. A score is the predicted label."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from longtail.data.schema.columns import Label
from longtail.tasks.task import Figures, Floats, LabelTask, Metrics, weights_or_ones

if TYPE_CHECKING:
    from torch import Tensor


class RegressionMetrics(Metrics):
    titles: ClassVar = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
    chief = ("rmse",)

    def __init__(self) -> None:
        self._weight = 0.0
        self._origin: np.ndarray | None = None  # a row; sums about it keep their digits
        self._errors = np.zeros(2)  # squared and absolute
        self._sums, self._products = np.zeros(2), np.zeros((2, 2))  # of scores and labels

    def add(self, scores: Floats, labels: Floats, weights: Floats | None = None) -> None:
        if not len(labels):
            return
        pairs, weights = np.array([scores, labels], float), weights_or_ones(weights, len(labels))
        if self._origin is None:
            self._origin = pairs[:, :1].copy()
        errors, centred = pairs[0] - pairs[1], pairs - self._origin
        weighted = centred * weights
        self._weight += float(weights.sum())
        self._errors += (weights * errors**2).sum(), (weights * np.abs(errors)).sum()
        self._sums += weighted.sum(axis=1)
        self._products += (weighted[:, None] * centred).sum(axis=2)

    def _covariance(self) -> np.ndarray:
        means = self._sums / self._weight
        return np.asarray(self._products / self._weight - np.outer(means, means))

    def result(self) -> Figures:
        if not self._weight:
            return dict.fromkeys(self.titles)
        squared, absolute = (self._errors / self._weight).tolist()
        variance = float(self._covariance()[1, 1])
        r2 = 1 - squared / variance if variance > 0 else None
        return {"rmse": math.sqrt(squared), "mae": absolute, "r2": r2}

    def baseline_loss(self) -> float | None:
        return math.sqrt(max(self._covariance()[1, 1], 0)) if self._weight else None

    def calibrated_loss(self) -> float | None:
        if not self._weight:
            return None
        (of_scores, shared), (_, of_labels) = self._covariance()
        explained = shared**2 / of_scores if min(shared, of_scores) > 0 else 0
        return math.sqrt(max(of_labels - explained, 0))


class Regression(LabelTask):
    measures, stiffness = RegressionMetrics, 4.0

    @property
    def share(self) -> float:
        return 0.5  # which makes it the log-loss of a normal distribution

    @classmethod
    def fitted(cls, label: Label, mean: float, deviation: float) -> Self:
        return cls(label, mean, deviation)

    def loss(
        self, outputs: "Tensor", labels: "Tensor", weights: "Tensor | None" = None
    ) -> "Tensor":
        squares = (outputs - (labels - self.offset) / self.scale).square()
        return (squares if weights is None else squares * weights).sum()

    def reported(self, mean_loss: float) -> float:
        return math.sqrt(mean_loss) * self.scale

    def unreported(self, loss: float) -> float:
        return (loss / self.scale) ** 2
