"""What every task provides. `longtail inspect` reads labels by it, so none imports torch early."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.schema.columns import Label
from longtail.data.schema.labels import LabelReader

if TYPE_CHECKING:
    from torch import Tensor

Floats = NDArray[np.floating[Any]]
Figures = dict[str, float | None]


class Metrics(ABC):
    """Measures any number of rows, in bounded memory. A figure that is undefined is `None`."""

    titles: ClassVar[dict[str, str]]
    chief: ClassVar[tuple[str, ...]]
    """The figures shown after each epoch. The last is the loss, which chooses the best epoch."""

    @abstractmethod
    def add(self, linked: Floats, labels: Floats, /) -> None: ...

    @abstractmethod
    def result(self) -> Figures: ...

    def curve(self) -> NDArray[np.float64] | None:
        """Mean scores and mean labels, for a picture of calibration."""
        return None


@dataclass(frozen=True)
class Task(ABC):
    """A network's outputs times `scale`, plus `offset`, are *linked*: logits, say, or labels."""

    offset: float
    scale: float = 1.0

    metrics: ClassVar[type[Metrics]]

    @classmethod
    def reader(cls, label: Label, *, learning: bool) -> LabelReader:
        """Makes the targets."""
        if (label.threshold, label.positive) != (None, None):
            raise InputError(f"Give only one of --threshold, --positive and --task {label.task}.")
        return LabelReader(label, learning=learning)

    @classmethod
    @abstractmethod
    def fitted(cls, mean: float, deviation: float) -> Self:
        """For such targets, so that an untrained network predicts their mean."""

    @abstractmethod
    def loss(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Summed over the rows."""

    def reported(self, mean_loss: float) -> float:
        """In the units of the metrics' loss."""
        return mean_loss

    def linked(self, outputs: Floats) -> NDArray[np.float64]:
        return outputs.astype(np.float64) * self.scale + self.offset

    def scores(self, linked: NDArray[np.float64]) -> NDArray[np.float64]:
        return linked
