"""The best epoch's checkpoint, kept as hard links while later epochs train.

--init goes on from it. A model that is too large to write out each time that it improves is written
from it at the end.
"""

import math
from pathlib import Path
from typing import Any

from longtail.checkpoint import load
from longtail.checkpoint.folder import duplicate
from longtail.checkpoint.manifest import NAME
from longtail.core.errors import InputError, StorageError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.embeddings.base import TableModule
from longtail.runs.run import CHECKPOINT
from longtail.runs.writer import RunWriter
from longtail.training.resuming import BEST_CHECKPOINT, POSITION, Position, remove_checkpoint

_LARGE_BYTES = 1 << 30


def is_large(module: TableModule, team: Team) -> bool:
    """Whether any table is on SSD, or they are large in memory. Collective."""
    stats = [shard.stats() for shard in module.local_shards()]
    own = sum(_LARGE_BYTES if each.cache else each.bytes for each in stats)
    return sum(team.gather(own)) >= _LARGE_BYTES


class KeptEpoch:
    """Its methods are collective."""

    def __init__(self, run: Path, team: Team) -> None:
        self._latest, self._folder, self._team = run / CHECKPOINT, run / BEST_CHECKPOINT, team
        self.epoch: int | None = None
        """Set while it is better than the model that the run holds."""

    def take_over(
        self, position: Position, writer: RunWriter, progress: Progress, needs_best: bool
    ) -> None:
        """Finds the best epoch of an earlier attempt. If it is lost, the run's model stands in."""
        best = position.best["best_epoch"]
        if self._team.lead((self._folder / NAME).is_file):
            self.load({POSITION: (kept := Position())})
            self.epoch = kept.epoch if kept.epoch in (best, position.epoch) else None
        latest = position.epoch if needs_best else math.inf
        report = self._team.lead(writer.keep_weights, latest)
        try:
            self._team.lead(writer.check_kept_weights)
        except InputError:
            if needs_best and self.epoch is None and report["best_epoch"] != position.epoch:
                raise
            progress.note("Warning: the run's model is damaged. Its checkpoint will restore it.")
        else:
            self.epoch = None if self.epoch == report["best_epoch"] else self.epoch
        if needs_best and self.epoch is None and report["best_epoch"] < best:
            progress.note(
                f"Warning: the model of epoch {best} was in {self._folder}, and is lost. That of "
                f"epoch {report['best_epoch']} counts as the best so far."
            )
            position.best = {key: report[key] for key in position.best if key in report}
            position.calibration = None

    def keep(self, epoch: int) -> None:
        """The run's checkpoint must be from the end of `epoch`."""
        self._team.lead(duplicate, self._latest, self._folder)
        self.epoch = epoch

    def load(self, objects: dict[str, Any]) -> None:
        try:
            load(self._folder, objects, process_group=self._team.group)
        except StorageError as error:
            raise StorageError(
                f"{error}\nThat is the best epoch's checkpoint. To go on without that epoch, "
                f"delete {self._folder} and give --resume."
            ) from error

    def drop(self) -> None:
        self._team.lead(remove_checkpoint, self._folder)
        self.epoch = None
