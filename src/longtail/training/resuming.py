"""Where a run has got to, as its checkpoint holds it, and whether a command may go on from there.

There is no generator to save: the split, each epoch's order, first values and rounding are all
functions of the seed and of counts that are saved.
"""

import json
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from longtail.checkpoint import load
from longtail.checkpoint.manifest import NAME
from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.team import Team
from longtail.runs.run import CHECKPOINT
from longtail.tasks import BINARY
from longtail.training.config import BOUNDS, Config, shown_flag

POSITION = "run"  # its name in the checkpoint
BEST_CHECKPOINT, REFIT_CHECKPOINT = f"{CHECKPOINT}/best", f"{CHECKPOINT}/refit"

_VERSION = 3
_START_OVER = "start again with --overwrite"
# These shape the state or the steps. What shapes the rows is checked by the rows themselves.
FIXED_SETTINGS = (
    *("task", "model", "dim", "hidden", "buckets", "rule", "lr", "weight_decay", "state_dtype"),
    *("dense_optimizer", "dense_lr", "batch_size", "seed", "cuda_graph", "bottom", "bins"),
    *("weight", "negative_rate", "prior", "min_count", "no_refit", "sequences", "no_average"),
    *("keep_seen", "history_length", "layers", "dropout", "temperature", "negatives"),
    *BOUNDS,
)


@dataclass
class Position:
    settings: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    recipe: int = 2
    """A run keeps the one that it began with. The first named its tables by position."""
    origin: str | None = None
    """The identity of the run that --init named."""
    epoch: int = 1
    # So far in this epoch:
    steps: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    # Of the epochs before it:
    log: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    calibration: np.ndarray | None = None
    tempering: list[tuple[float, float]] = field(default_factory=list)
    removed: int = 0  # rows
    forgotten: dict[str, np.ndarray] = field(default_factory=dict)
    """The ids of those, by table, in a run that has an origin."""

    @property
    def stamp(self) -> str:
        """The same for all of one fit's checkpoints from the end of its first epoch on."""
        names = (name for name in FIXED_SETTINGS if name != "task")
        settings = {name: self.settings.get(name, getattr(Config, name)) for name in names}
        given = {name: own for name, own in settings.items() if own}
        return f"{zlib.crc32(json.dumps([given, self.data, self.origin]).encode()):08x}"

    def begin_next_epoch(self) -> None:
        self.epoch, self.steps, self.loss, self.seconds = self.epoch + 1, 0, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, **vars(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise InputError("The run's checkpoint is from a newer longtail. Upgrade longtail.")
        state = vars(Position(recipe=1)) | state
        vars(self).update({each.name: state[each.name] for each in fields(self)})

    def check_settings(self, config: Config, folder: Path) -> None:
        for name in FIXED_SETTINGS:
            before, now = self.settings.get(name, getattr(Config, name)), getattr(config, name)
            # The rows show whether a task that is left to them is the one that was given.
            if before != now and (name, before, now) != ("task", BINARY, None):
                raise InputError(
                    f"{folder} was trained with {shown_flag(name, before)}, and this has "
                    f"{shown_flag(name, now)}. Resume it as it was, or {_START_OVER}."
                )
        if config.epochs is not None and config.epochs < self.epoch:
            raise InputError(f"{folder} has reached epoch {self.epoch}. Give more --epochs.")

    def check_origin(self, identity: str | None, config: Config, folder: Path) -> None:
        if identity == self.origin:
            return
        before = shown_flag("init", self.settings.get("init"))
        cause = f"this has {shown_flag('init', config.init)}"
        if identity and self.origin:
            cause = f"{config.init} does not hold the model and checkpoint that that did"
        raise InputError(
            f"{folder} was trained with {before}, and {cause}. Resume it as it was, or "
            f"{_START_OVER}."
        )

    @property
    def reading_version(self) -> int:
        return 1 if self.recipe == 1 else 2

    @property
    def is_in_rounds(self) -> bool:
        """The first version parsed all the input at once, and a run that it began keeps to that."""
        return bool(self.data.get("in_rounds", "rounds" in self.data))

    def check_data(self, identity: Callable[[int | None], dict[str, Any]], folder: Path) -> None:
        """Against as many rounds as the run had begun. The others are not known to it."""
        before = self.data
        now = identity(before.get("rounds"))
        # The first version had no rounds, and its checksums were of columns.
        names = ["rows", "parts"] + (["checksums", "is_whole"] if "rounds" in before else [])
        if all(now[name] == before[name] for name in names):
            return
        cause = "their values, order or roles differ"
        rows = identity(None)["rows"]
        if rows != before["rows"] and before.get("is_whole", True):
            cause = "it had {:,} for training and {:,} for validation, not {:,} and {:,}"
            cause = cause.format(*before["rows"], *rows)
        raise InputError(
            f"These are not the rows that {folder} was trained on: {cause}. Give the same files "
            f"and flags, or {_START_OVER}."
        )


def saved_position(folder: Path, team: Team, checkpoint: str = CHECKPOINT) -> Position | None:
    if not team.lead((folder / checkpoint / NAME).is_file):
        return None
    load(folder / checkpoint, {POSITION: (position := Position())}, process_group=team.group)
    return position


def remove_checkpoint(folder: Path) -> None:
    (folder / NAME).unlink(missing_ok=True)  # First, so that a kill leaves no checkpoint.
    shutil.rmtree(folder, ignore_errors=True)


def saved_config(run: str, **overrides: Any) -> Config:
    """The settings with which a run was last trained, under `overrides`."""
    if (position := saved_position(as_path(run), Team())) is None:
        raise InputError(
            f"{run} has no checkpoint to take its settings from. Give the whole command again."
        )
    return Config.restored(position.settings, overrides, run)
