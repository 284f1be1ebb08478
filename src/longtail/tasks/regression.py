"""A number, by the squared error. A score is the predicted label."""

import math
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from longtail.tasks.task import Figures, Floats, Metrics, Task

if TYPE_CHECKING:
    from torch import Tensor


class RegressionMetrics(Metrics):
    titles: ClassVar = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
    chief = ("rmse",)

    def __init__(self) -> None:
        self._rows = 0
        self._origin: float | None = None  # a label; sums about it keep their digits
        self._sums = np.zeros(4)  # of squared errors, absolute errors, labels and their squares

    def add(self, scores: Floats, labels: Floats) -> None:
        if self._origin is None:
            self._origin = float(labels[0])
        errors = scores.astype(np.float64) - labels
        centred = labels.astype(np.float64) - self._origin
        self._rows += len(labels)
        self._sums += (errors**2).sum(), np.abs(errors).sum(), centred.sum(), (centred**2).sum()

    def result(self) -> Figures:
        if not self._rows:
            return dict.fromkeys(self.titles)
        squared, absolute, mean, mean_square = (self._sums / self._rows).tolist()
        variance = mean_square - mean**2
        r2 = 1 - squared / variance if variance > 0 else None
        return {"rmse": math.sqrt(squared), "mae": absolute, "r2": r2}


class Regression(Task):
    metrics = RegressionMetrics

    @classmethod
    def fitted(cls, mean: float, deviation: float) -> Self:
        return cls(mean, deviation)

    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return (outputs - (labels - self.offset) / self.scale).square().sum()

    def reported(self, mean_loss: float) -> float:
        return math.sqrt(mean_loss) * self.scale
