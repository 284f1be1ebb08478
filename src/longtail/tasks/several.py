"""Several labels, each with a task of its own. A missing one adds no loss and is not measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from longtail.tasks.task import (
    CURVE_POINTS,
    Figures,
    Floats,
    LabelTask,
    Metrics,
    Task,
    weights_or_ones,
)

if TYPE_CHECKING:
    from torch import Tensor


class SeveralMetrics(Metrics):
    """`loss` is the one that training lowers, and `labels` has each label's own figures."""

    titles: ClassVar = {"loss": "loss"}
    chief = ("loss",)

    def __init__(self, tasks: Sequence[LabelTask]) -> None:
        self._tasks, self._parts = tasks, [task.metrics() for task in tasks]
        self._rows, self._weights = [0] * len(tasks), [0.0] * len(tasks)  # where each has a value
        self._weight = 0.0

    def add(self, linked: Floats, labels: Floats, weights: Floats | None = None) -> None:
        weights = weights_or_ones(weights, len(labels))
        self._weight += float(weights.sum())
        for at, part in enumerate(self._parts):
            rows = np.flatnonzero(~np.isnan(labels[:, at]))
            part.add(linked[rows, at], labels[rows, at], weights[rows])
            self._rows[at] += len(rows)
            self._weights[at] += float(weights[rows].sum())

    @property
    def by_label(self) -> Sequence[Metrics]:
        return self._parts

    def result(self) -> Figures:
        losses, labels = [], {}
        for at, (task, part) in enumerate(zip(self._tasks, self._parts, strict=True)):
            labels[task.label.name] = figures = {"rows": self._rows[at], **part.result()}
            if (loss := figures[part.chief[-1]]) is not None:
                losses.append(task.share * task.unreported(loss) * self._weights[at] / self._weight)
        return {"loss": sum(losses) if losses else None, "labels": labels}

    def calibrated_loss(self) -> float | None:
        """The mean of each label's own over its baseline, so that a rare label counts as much."""
        pairs = [(part.calibrated_loss(), part.baseline_loss()) for part in self._parts]
        ratios = [loss / baseline for loss, baseline in pairs if loss is not None and baseline]
        return fmean(ratios) if ratios else self.loss()

    def tempering(self) -> list[tuple[float, float]]:
        return [line for part in self._parts for line in part.tempering()]

    def curve(self) -> NDArray[np.float64] | None:
        """`[labels, 2, points]`, with NaN where a label has fewer points."""
        curves = np.full((len(self._parts), 2, CURVE_POINTS), np.nan)
        for padded, part in zip(curves, self._parts, strict=True):
            if (curve := part.curve()) is not None:
                padded[:, : curve.shape[1]] = curve
        return curves

    def summary(self) -> list[str]:
        pairs = zip(self._tasks, self._parts, strict=True)
        own = [f"{task.label.name} {first}" for task, part in pairs for first in part.summary()[:1]]
        return super().summary() + own


@dataclass(frozen=True)
class Several(Task):
    tasks: tuple[LabelTask, ...]

    def loss(
        self, outputs: "Tensor", labels: "Tensor", weights: "Tensor | None" = None
    ) -> "Tensor":
        # Missing labels get no weight, and are not left out, so shapes stay as a CUDA graph needs.
        counted = (~labels.isnan()).to(labels.dtype)
        counted = counted if weights is None else counted * weights[:, None]
        columns = zip(
            self.tasks, *(own.unbind(1) for own in (outputs, labels, counted)), strict=True
        )
        first, *others = (
            task.loss(output, label.nan_to_num(task.offset), weight * task.share)
            for task, output, label, weight in columns
        )
        return sum(others, first)  # type: ignore[no-any-return]

    def linked(self, outputs: Floats) -> NDArray[np.float64]:
        return np.stack([task.linked(outputs[:, at]) for at, task in enumerate(self.tasks)], axis=1)

    def scores(self, linked: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.stack([task.scores(linked[:, at]) for at, task in enumerate(self.tasks)], axis=1)

    def tempered(self, tempering: Sequence[tuple[float, float]]) -> Self:
        pairs = zip(self.tasks, tempering, strict=True)
        return replace(self, tasks=tuple(task.tempered([line]) for task, line in pairs))

    def metrics(self) -> Metrics:
        return SeveralMetrics(self.tasks)

    def stored(self) -> Mapping[str, Any]:
        return {name: [task.stored()[name] for task in self.tasks] for name in ("offset", "scale")}
