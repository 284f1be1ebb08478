"""What every task provides. `longtail inspect` reads labels by it, so none imports torch early."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.schema.columns import Label
from longtail.data.schema.labels import LabelReader
from longtail.tasks.grouped import correlations

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.floating[Any]]
Figures = dict[str, Any]

CURVE_POINTS = 10


class Metrics(ABC):
    """Measures any number of rows, in bounded memory. A figure that is undefined is `None`."""

    titles: ClassVar[dict[str, str]]
    chief: ClassVar[tuple[str, ...]]
    """The figures shown after each epoch. The last is the loss."""
    group_figure: ClassVar[str] = "group_correlation"
    """The name of what `within_groups` gives."""

    @abstractmethod
    def add(self, linked: Floats, labels: Floats, weights: Floats | None = None, /) -> None: ...

    @abstractmethod
    def result(self) -> Figures: ...

    @property
    def by_label(self) -> Sequence["Metrics"]:
        return [self]

    def within_groups(
        self, groups: NDArray[np.intp], linked: Floats, labels: Floats, weights: Floats
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each group's figure, or NaN, and its weight. Groups are numbered from 0 with no gap."""
        return correlations(groups, linked, labels, weights), np.bincount(groups, weights)

    def loss(self) -> float | None:
        return self.result()[self.chief[-1]]  # type: ignore[no-any-return]

    def calibrated_loss(self) -> float | None:
        """The loss that is left once a slope, never negative, and an intercept are fitted."""
        return self.loss()

    def tempering(self) -> list[tuple[float, float]]:
        """For each label, the slope and intercept that take overconfidence out of `linked`."""
        return [(1.0, 0.0)]

    def baseline_loss(self) -> float | None:
        """That of predicting the labels' mean."""
        return None

    def curve(self) -> NDArray[np.float64] | None:
        """Mean scores and mean labels, for a picture of calibration."""
        return None

    def summary(self) -> list[str]:
        """The chief figures that are defined, in words."""
        result = self.result()
        shown = [name for name in self.chief if result[name] is not None]
        return [f"{self.titles[name]} {result[name]:.4f}" for name in shown]


class Objective(ABC):
    """What a network is trained for."""

    stiffness: ClassVar[float] = 1.0
    """How much harder than the log-loss its loss pulls, which a prior must match."""

    @abstractmethod
    def batch_loss(self, outputs: Any, batch: Any) -> "Tensor":
        """Summed over the batch."""

    def reported(self, mean_loss: float) -> float:
        """In the units of the metrics' loss."""
        return mean_loss

    @abstractmethod
    def stored(self) -> Mapping[str, Any]:
        """What run.json holds of it."""


class Task(Objective):
    """Turns a network's outputs into a loss, and into *linked* values: logits, say, or labels.

    Outputs and labels are `[rows]` for one label, and `[rows, labels]` for several.
    """

    def batch_loss(self, outputs: Any, batch: Any) -> "Tensor":
        if (shape := getattr(outputs, "shape", type(outputs))) != batch.labels.shape:
            wanted = ", ".join(["batch", *map(str, batch.labels.shape[1:])])
            raise InputError(
                f"The network gave {shape}. Make it give [{wanted}], a number a label."
            )
        return self.loss(outputs, batch.labels, batch.weights)

    @abstractmethod
    def loss(
        self, outputs: "Tensor", labels: "Tensor", weights: "Tensor | None" = None
    ) -> "Tensor":
        """Summed over the rows."""

    @abstractmethod
    def linked(self, outputs: Floats) -> NDArray[np.float64]: ...

    def scores(self, linked: NDArray[np.float64]) -> NDArray[np.float64]:
        return linked

    @abstractmethod
    def tempered(self, tempering: Sequence[tuple[float, float]]) -> Self:
        """For scoring; see `Metrics.tempering`."""

    @abstractmethod
    def metrics(self) -> Metrics:
        """For rows that were sampled as the training rows were."""


@dataclass(frozen=True)
class LabelTask(Task):
    """Of one label. Its outputs are linked as `outputs * scale + offset`."""

    label: Label
    offset: float
    scale: float = 1.0

    measures: ClassVar[type[Metrics]]

    @property
    def share(self) -> float:
        """The factor of its loss in a sum over several labels."""
        return 1.0

    @classmethod
    def reader(cls, label: Label, *, learning: bool) -> LabelReader:
        """Makes the targets."""
        if (label.threshold, label.positive) != (None, None):
            raise InputError(f"Give only one of --threshold, --positive and --task {label.task}.")
        if label.negative_rate is not None:
            raise InputError(
                f"--negative-rate is for two classes, and {label.name!r} is a {label.task}'s "
                "label. To undo another kind of sampling, use --weight."
            )
        return LabelReader(label, learning=learning)

    @classmethod
    @abstractmethod
    def fitted(cls, label: Label, mean: float, deviation: float) -> Self:
        """For such targets, so that an untrained network predicts their mean."""

    def unreported(self, loss: float) -> float:
        """The inverse of `reported`."""
        return loss

    def linked(self, outputs: Floats) -> NDArray[np.float64]:
        return outputs.astype(np.float64) * self.scale + self.offset

    def tempered(self, tempering: Sequence[tuple[float, float]]) -> Self:
        ((slope, shift),) = tempering
        return replace(self, offset=slope * self.offset + shift, scale=slope * self.scale)

    def metrics(self) -> Metrics:
        return self.measures()

    def stored(self) -> Mapping[str, Any]:
        return {"offset": self.offset, "scale": self.scale}


def calibration_curve(
    scores: Floats, weights: Floats, totals: Floats
) -> NDArray[np.float64] | None:
    """The mean score and the mean label in each tenth of the weight, by ascending `scores`.

    `totals` are the labels times their weights.
    """
    if not len(scores):
        return None
    tenths = (weights.cumsum() - weights) * CURVE_POINTS // weights.sum()
    tenths = np.unique(np.minimum(tenths, CURVE_POINTS - 1), return_inverse=True)[1]
    sums = [np.bincount(tenths, own) for own in (scores * weights, totals, weights)]
    return np.asarray(np.stack(sums[:2]) / sums[2])


def weights_or_ones(weights: Floats | None, rows: int) -> NDArray[np.float64]:
    return np.ones(rows) if weights is None else weights.astype(np.float64)
