"""What the loop needs of its data: labelled rows in `ranking`, or events in `recommending`."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from longtail.core.errors import NonFiniteGradientError
from longtail.data.feed.id_counts import IdCount
from longtail.data.schema.columns import Label
from longtail.models.network import Lookups, Network
from longtail.runs.run import Run
from longtail.runs.weights import LinkedFile, WeightFile
from longtail.training.recipe import Recipe


@dataclass(frozen=True)
class Validation:
    figures: dict[str, Any]
    summary: Sequence[str]
    curve: np.ndarray | None = None  # of calibration
    tempering: list[tuple[float, float]] = field(default_factory=list)


class Fit(Protocol):
    """One network's passes over a training set. Its methods are collective."""

    def epoch(
        self, number: int, skipped: int, idle: Callable[[], None], device: torch.device
    ) -> Generator[tuple[Any, Any]]:
        """This rank's batches after `skipped`, each with the next if that is at hand.

        `idle` is called now and then while rows are waited for.
        """

    def loss_count(self) -> int:
        """How many terms an epoch's loss has."""

    def distinct_ids(
        self, features: Mapping[str, Sequence[str]], most: Mapping[str, float]
    ) -> dict[str, np.ndarray]:
        """Those that an epoch gives each table's features, if it can tell and they are few."""

    def validate(
        self, lookups: Lookups, outputs: Callable[[Any, Any], torch.Tensor], device: torch.device
    ) -> Validation:
        """`outputs` runs the network on such a pair of batches. Every rank gets the same."""


class TrainingSet(Protocol):
    @property
    def constants(self) -> Sequence[WeightFile | LinkedFile]:
        """What the run keeps of it, on rank 0."""

    @property
    def has_validation(self) -> bool: ...

    @property
    def labels(self) -> tuple[Label, ...]: ...

    def await_all(self) -> None:
        """Until all of it has been read. Collective."""

    def new_run(self) -> tuple[Run, Network]:
        """With a network that has its first values."""

    def recipe(self, network: Network) -> Recipe: ...

    def fit(self, run: Run, network: Network, recipe: Recipe, fits_validation: bool) -> Fit: ...

    def badness(self, run: Run, figures: Mapping[str, Any]) -> float:
        """The epoch with the least is kept. It is infinite without validation."""

    def id_counts(self, recipe: Recipe, is_exact: bool) -> Mapping[str, IdCount]:
        """By feature. Unless `is_exact`, they follow from what was read before the first step.
        Collective."""

    def kept_ids(self) -> Mapping[str, np.ndarray]:
        """By column, ascending, where it decides which ids a bounded table keeps."""

    def identity(self, rounds: int | None = None) -> dict[str, Any]:
        """What a resumed run must find again: of the first `rounds`, or of all that are read."""

    def report(self) -> dict[str, Any]:
        """With `train_rows` and `valid_rows`."""


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteGradientError("The loss is not finite.")
    return value
