"""Keeps the run's folder in step with training: its model, its report and its log."""

import json
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from longtail.runs.run import CONFIG, METRICS, PLOT
from longtail.runs.weights import WrittenFile
from longtail.training import charts
from longtail.training.best_epoch import is_large
from longtail.training.gathering import Gatherer
from longtail.training.learner import Learner
from longtail.training.lineage import Lineage, handed_on
from longtail.training.patching import touched_ids, with_forgotten
from longtail.training.resuming import Position
from longtail.training.setup import Setup
from longtail.training.training_set import Fit


class Saver:
    """Its methods are collective."""

    def __init__(self, setup: Setup, learner: Learner, fit: Fit, position: Position) -> None:
        self._setup, self._learner, self._fit, self._at = setup, learner, fit, position
        self._config, self._team, self._progress = setup.config, setup.team, setup.progress

    def after_epoch(self, is_best: bool, is_last: bool, is_checkpointed: bool) -> None:
        setup, team = self._setup, self._team
        self._progress.start("Saving")
        may_wait = is_large(self._learner.embeddings, team)
        may_wait = may_wait and team.gather(setup.writer.has_weights)[0]
        if setup.refits:  # Until the last fit, the run need only hold some good model.
            commits = is_best and is_checkpointed and (setup.recipe.averages_rows or not may_wait)
        elif is_best and not is_last:
            setup.kept.keep(self._at.epoch)
            commits = not may_wait
        else:
            commits = is_best or setup.kept.epoch is None
        if commits:
            self.commit(with_weights=is_best)
            if setup.refits or (is_best and is_last):
                setup.kept.drop()
        else:  # run.json stays true to the weights that it names.
            team.lead(lambda: setup.writer.write_extras(self._extras()))
        if self._config.tensorboard:
            team.lead(charts.write_events, self._config.tensorboard, self._at.log[-1])

    def write_kept_epoch(self) -> None:
        """The learner goes back to that epoch, so nothing may be trained or saved afterwards."""
        kept = self._setup.kept
        if kept.epoch is not None and kept.epoch == self._at.best["best_epoch"]:
            self._progress.start(f"Saving the model of epoch {kept.epoch}")
            kept.load(self._learner.objects)
            self.commit(with_weights=True)

    def commit(self, with_weights: bool, refit: bool = False) -> None:
        setup = self._setup
        weights: list[WrittenFile] | None = None
        begun: str | None = None

        def commit() -> None:
            run = self._setup.run
            schema = replace(run.schema, labels=self._setup.data.labels)
            report = self.report() | ({"refit": True} if refit else {})
            if refit and self._at.tempering:
                run = replace(run, objective=run.task.tempered(self._at.tempering))
            run = replace(
                run, schema=schema, training=report, lineage=asdict(self._lineage(report))
            )
            self._setup.writer.commit(run, weights, self._extras(), None, begun)

        if with_weights:
            suspects = with_forgotten(self._touched, self._at.forgotten)
            gatherer = Gatherer(self._learner.embeddings, setup, suspects)
            with self._learner.evaluating():
                begun = self._team.lead(setup.writer.begin_weights)
                weights = gatherer.write(setup.writer.folder / begun)
        self._team.lead(commit)
        setup.kept.epoch = None

    @cached_property
    def _touched(self) -> dict[str, np.ndarray]:
        return touched_ids(self._setup, self._fit)

    def _lineage(self, report: dict[str, Any]) -> Lineage:
        recipe, held_out = self._setup.recipe, report["valid_rows"] * ("refit" in report)
        return Lineage(
            settings=handed_on(vars(self._config)),
            rows=recipe.earlier_rows + report["train_rows"] + held_out,
            steps=report.get("steps", 0),
            batch_size=recipe.batch_size,
            stamp=self._at.stamp,
        )

    def report(self) -> dict[str, Any]:
        return {**self._setup.data.report(), **self._at.best, "epochs": len(self._at.log)}

    def _extras(self) -> dict[str, bytes]:
        extras = {
            CONFIG: self._config.to_toml().encode(errors="replace"),
            METRICS: "".join(json.dumps(entry) + "\n" for entry in self._at.log).encode(),
        }
        if self._config.plot:
            extras[PLOT] = charts.picture(self._at.log, self._at.best, self._at.calibration)
        return extras
