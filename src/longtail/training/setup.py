"""What the parts of a run share."""

from dataclasses import dataclass

import torch

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.models.network import Network
from longtail.runs.run import Run
from longtail.runs.writer import RunWriter
from longtail.training.best_epoch import KeptEpoch
from longtail.training.config import Config
from longtail.training.origin import Origin
from longtail.training.ranks.hosts import Hosts
from longtail.training.recipe import Recipe
from longtail.training.stopping import Stop
from longtail.training.training_set import TrainingSet


@dataclass(frozen=True)
class Setup:
    """What stays the same wherever the tables are. Only rank 0 commits by the writer."""

    config: Config
    data: TrainingSet
    run: Run
    network: Network
    device: torch.device
    recipe: Recipe
    writer: RunWriter
    kept: KeptEpoch
    team: Team
    hosts: Hosts
    progress: Progress
    stop: Stop
    origin: Origin | None

    @property
    def refits(self) -> bool:
        return self.recipe.refits and self.data.has_validation
