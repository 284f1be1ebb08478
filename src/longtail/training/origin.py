"""The run that --init names. Nothing is ever written to it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from longtail.checkpoint import manifest
from longtail.core.disk import as_path
from longtail.core.errors import InputError, StorageError
from longtail.core.team import Team
from longtail.data.schema.joined import JoinedRows
from longtail.models.design import NETWORKS
from longtail.models.network import Network
from longtail.runs.mapped import open_network
from longtail.runs.run import CHECKPOINT, DENSE, Run, has_checkpoint, open_run
from longtail.runs.side_rows import open_side_rows, side_row_files
from longtail.runs.stored import StoredFile
from longtail.runs.weights import LinkedFile, WeightFile, weight_path
from longtail.training.config import Config
from longtail.training.lineage import Lineage
from longtail.training.recipe import Recipe
from longtail.training.resuming import BEST_CHECKPOINT, REFIT_CHECKPOINT, Position, saved_position

SomeRecipe = TypeVar("SomeRecipe", bound=Recipe)

_SHAPING_STATE = "rule", "dense_optimizer"


@dataclass(frozen=True)
class Origin:
    folder: Path
    run: Run
    weights: Path
    lineage: Lineage
    checkpoint: Path | None = None
    """That of its model, if it has one."""

    @classmethod
    def open(cls, config: Config, team: Team) -> "Origin":
        """Collective."""
        folder = as_path(str(config.init))
        run, weights = team.run(open_run, folder)
        origin = cls(folder, run, weights, Lineage.of(folder, run))
        if team.size > 1 and len(set(team.each(lambda: origin.identity))) > 1:
            raise InputError(
                f"The hosts have different models at --init {folder}. Copy it again, or give every "
                "host the same one."
            )
        is_refitted = run.training.get("refit")
        for name in [REFIT_CHECKPOINT] if is_refitted else [CHECKPOINT, BEST_CHECKPOINT]:
            with origin.reading_state():
                position = saved_position(folder, team, name)
            if position and origin._made_model(position, config):
                steps = max(own.step for own in manifest.read(folder / name).modules[0].tables)
                if origin.lineage.steps in (0, steps):
                    lineage = replace(origin.lineage, steps=steps)
                    return replace(origin, lineage=lineage, checkpoint=folder / name)
        return origin

    def _made_model(self, position: Position, config: Config) -> bool:
        """A run that was overwritten or stopped may hold the checkpoint of some other fit."""
        report = self.run.training
        if self.run.dtype != "float32" or position.epoch != report.get("best_epoch"):
            return False
        if self.lineage.stamp is not None:
            return position.stamp == self.lineage.stamp
        is_alike = all(position.settings[own] == getattr(config, own) for own in _SHAPING_STATE)
        return is_alike and position.data["rows"][0] == report.get("train_rows")

    @contextmanager
    def reading_state(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            raise StorageError(
                f"{error}\nTo go on from {self.folder} with fresh state, export it, and give "
                "--init the export."
            ) from error

    @property
    def announcement(self) -> str:
        if self.checkpoint:
            return f"Going on from {self.folder}, with its optimizers' state."
        cause = (
            "whose checkpoint is not that of its model"
            if has_checkpoint(self.folder)
            else "which has no checkpoint"
        )
        return f"Going on from {self.folder}, {cause}, so the optimizers start with fresh state."

    @cached_property
    def identity(self) -> str:
        """What a resumed run must find again. The first release's models have no checksums."""
        dense = zlib.crc32(weight_path(self.weights, DENSE).read_bytes())
        return f"{self.run.model_version}-{dense:08x}-{'kept' if self.checkpoint else 'fresh'}"

    @cached_property
    def tables(self) -> dict[str, StoredFile]:
        return {name: self._file(own.file) for name, own in self.run.tables.items()}

    @cached_property
    def learnt_rows(self) -> dict[str, int]:
        """Of each table that grows."""
        layers = {name: own.layers for name, own in self.tables.items()}
        return {name: own.length() for name, own in layers.items() if not own.is_fixed}

    def new_run(self, config: Config) -> tuple[Run, Network]:
        """With a network that has the model's dense weights."""
        run, name = self.run, None if config.model in NETWORKS else config.model
        network = open_network(run, self.weights, name)[0].train()
        design = replace(run.design, name=config.model)
        return Run(
            schema=run.schema, design=design, objective=run.objective, tables=run.tables
        ), network

    def continued(self, recipe: SomeRecipe, epochs: int) -> SomeRecipe:
        """A row's average would move although no new row touched it, so rows keep none. An id that
        is rare among the new rows may be well known, so none is hidden."""
        config = recipe.config
        # A small day keeps the batch size, so that --forget-after keeps its meaning.
        size = config.batch_size or max(recipe.batch_size, self.lineage.batch_size)
        config = replace(config, batch_size=size, epochs=config.epochs or epochs, min_count=1)
        return replace(recipe, config=config, averages_rows=False, earlier_rows=self.lineage.rows)

    @cached_property
    def joined(self) -> JoinedRows:
        for name in self.run.data_files:
            self._file(name).check()
        return open_side_rows(self.run, self.weights)

    def side_row_files(self, joined: JoinedRows) -> list[WeightFile | LinkedFile]:
        """Those of joins that no newer file has changed are linked."""
        pairs = zip(side_row_files(joined), joined.tables, self.joined.tables, strict=True)
        return [self._file(f.name).linked()[0] if new[0] is old[0] else f for f, new, old in pairs]

    def _file(self, name: str) -> StoredFile:
        return StoredFile(self.run, self.weights, name)
