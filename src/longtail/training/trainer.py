"""The loop: epochs, validation, early stopping, checkpoints, and saving the best."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from longtail.checkpoint import save
from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.data.feed.batches import Batch, Batcher
from longtail.data.feed.feeding import Feeder
from longtail.data.feed.spool import count_rows
from longtail.runs.run import CHECKPOINT, CONFIG, METRICS, PLOT
from longtail.tasks.task import Metrics
from longtail.training import charts
from longtail.training.best_epoch import is_large
from longtail.training.gathering import Gatherer
from longtail.training.graph import GraphedStep
from longtail.training.learner import Learner
from longtail.training.placement import Placement
from longtail.training.resuming import POSITION, Position, identity_of
from longtail.training.setup import Setup
from longtail.training.stopping import Interrupted
from longtail.training.traffic import SsdTraffic

_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 3
_STEPS_BETWEEN_WEIGHINGS = 8


class Outgrown(Exception):
    """The tables' memory passed its allowance. A checkpoint holds them."""


class Trainer:
    """An epoch's checkpoint comes before its validation, so the saved model is never further on
    than the checkpoint's epoch, and resuming can always write it again."""

    def __init__(
        self, setup: Setup, learner: Learner, position: Position, placement: Placement
    ) -> None:
        self._setup, self._config = setup, setup.config
        self._team, self._progress = setup.team, setup.progress
        self._learner, self._at, self._placement = learner, position, placement
        self.objects: dict[str, Any] = {
            POSITION: position,
            **learner.objects,
            **learner.averaging.objects,
        }
        self._traffic = SsdTraffic(learner.embeddings, setup.team)
        batcher = Batcher(setup.run.schema, setup.config.buckets)
        self._feeder = Feeder(
            setup.data, batcher, setup.batch_size, setup.network.prepare, setup.team, setup.progress
        )
        self._step: Callable[[Batch, Batch | None], torch.Tensor] = learner.step
        if setup.config.cuda_graph:
            graphed = GraphedStep(learner.step, learner.device, setup.batch_size)
            self._step = lambda batch, _: graphed(batch)

    def fit(self) -> dict[str, Any]:
        self._traffic.start()
        self._setup.stop.waits, self._saved = True, time.perf_counter()
        try:
            self._run_epochs()
        except Interrupted as interrupted:
            if interrupted.saved:
                self._write_kept_epoch()
            raise
        self._write_kept_epoch()
        return self._report() | self._traffic.total() | self._learner.averaging.compression()

    def _run_epochs(self) -> None:
        config, at = self._config, self._at
        while True:
            self._started = time.perf_counter() - at.seconds
            try:
                train_loss = self._train_epoch()
                measured = self._validate()
            except NonFiniteGradientError as error:
                problem = f"Training diverged in epoch {at.epoch}. Lower --lr or --dense-lr."
                if at.epoch == 1:
                    raise InputError(problem) from error
                self._progress.note(f"Warning: {problem} Epoch {at.best['best_epoch']} is kept.")
                break
            validates = bool(self._setup.data.valid_chunks)
            epochs = config.epochs or (_EPOCHS if validates else _EPOCHS_WITHOUT_VALIDATION)
            self._save_epoch(self._record(train_loss, measured), is_last=at.epoch >= epochs)
            if at.epoch >= epochs or at.epoch - at.best["best_epoch"] >= config.patience:
                break
            at.begin_next_epoch()

    def _train_epoch(self) -> float:
        """Returns the mean loss."""
        at, device, steps = self._at, self._learner.device, self._at.steps
        generator = (
            torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
        )
        earlier = at.loss if self._team.rank == 0 else 0
        total = torch.tensor(earlier, dtype=torch.float64, device=device)
        if self._config.cuda_graph:  # it moves its own batches
            device = torch.device("cpu")
        attend = partial(self._attend, total)
        with closing(
            self._feeder.epoch(at.epoch, self._config.seed, steps, device, attend)
        ) as pairs:
            for batch, upcoming in pairs:
                # A network may draw, as dropout does, and a resumed run must draw the same.
                generator.manual_seed(
                    hash((self._config.seed, at.epoch, at.steps, self._team.rank))
                )
                total += self._step(batch, upcoming)
                at.steps += 1
                attend()
        if at.steps > steps:
            self._progress.start("Saving a checkpoint")
            attend(is_last=True)
        return self._setup.run.task.reported(at.loss / count_rows(self._setup.data.train_chunks))

    def _attend(self, total: torch.Tensor, is_last: bool = False) -> None:
        """Between two steps, the ranks agree on whether to save, and whether to go on."""
        weighs = self._placement.allowance < math.inf and (
            is_last or self._at.steps % _STEPS_BETWEEN_WEIGHINGS == 0
        )
        signal, is_due, has_outgrown = self._team.largest(
            self._setup.stop.number,
            int(time.perf_counter() - self._saved >= self._config.checkpoint_every),
            int(weighs and self._placement.is_outgrown(self._learner.embeddings)),
        )
        if signal:
            self._progress.note("Saving a checkpoint. Press Ctrl-C again to stop without it.")
        if signal or is_due or has_outgrown or is_last:
            self._learner.embeddings.check()
            self._at.loss = _finite(sum(self._team.gather(total.item())))
            self._at.seconds = time.perf_counter() - self._started
            self._at.data = identity_of(self._setup.data)
            save(
                self._setup.writer.folder / CHECKPOINT, self.objects, process_group=self._team.group
            )
            self._saved = time.perf_counter()
        if signal:
            raise Interrupted(signal, saved=True)
        if has_outgrown:
            raise Outgrown

    def _validate(self) -> Metrics:
        """Every rank measures all the ranks' rows."""
        metrics = self._setup.run.task.metrics()
        pairs = self._feeder.validation(self._learner.device)
        with self._learner.evaluating(), closing(pairs):
            for batch, upcoming in pairs:
                targets = (own for own in (batch.labels, batch.weights) if own is not None)
                own = self._learner.outputs(batch, upcoming), *(t.cpu().numpy() for t in targets)
                outputs, *labels_and_weights, signals = zip(
                    *self._team.gather((*own, self._setup.stop.number)), strict=True
                )
                if max(signals):
                    raise Interrupted(max(signals), saved=True)
                _finite((joined := np.concatenate(outputs)).sum())
                metrics.add(joined, *map(np.concatenate, labels_and_weights))
        return metrics

    def _record(self, train_loss: float, measured: Metrics) -> bool:
        """Returns whether this epoch is the best so far."""
        at, metrics, seconds = self._at, measured.result(), time.perf_counter() - self._started
        traffic = self._traffic.latest()
        entry = {"epoch": at.epoch, "train_loss": train_loss, **metrics, **traffic}
        at.log.append(entry | {"seconds": seconds})
        figures = ", ".join([f"training loss {train_loss:.4f}", *measured.summary()])
        self._progress.note(f"Epoch {at.epoch}: {figures}{SsdTraffic.describe(traffic)}")

        loss = metrics[measured.chief[-1]]
        improved = loss is None or loss < at.best.get(measured.chief[-1], math.inf)
        if improved:
            at.best = {"best_epoch": at.epoch, **metrics}
            at.calibration = measured.curve()
        return improved

    def _save_epoch(self, is_best: bool, is_last: bool) -> None:
        setup, team = self._setup, self._team
        self._progress.start("Saving")
        may_wait = (
            is_large(self._learner.embeddings, team) and team.gather(setup.writer.has_weights)[0]
        )
        if is_best and may_wait and not is_last:
            setup.kept.keep(self._at.epoch)
        elif is_best or setup.kept.epoch is None:
            self._commit(with_weights=is_best)
        if setup.kept.epoch is not None:  # run.json stays true to the weights that it names.
            team.lead(lambda: setup.writer.write_extras(self._extras()))
        if self._config.tensorboard:
            team.lead(charts.write_events, self._config.tensorboard, self._at.log[-1])

    def _write_kept_epoch(self) -> None:
        """The learner goes back to that epoch, so nothing may be trained or saved afterwards."""
        kept = self._setup.kept
        if kept.epoch is not None and kept.epoch == self._at.best["best_epoch"]:
            self._progress.start(f"Saving the model of epoch {kept.epoch}")
            kept.load(self._learner.objects)
            self._commit(with_weights=True)

    def _commit(self, with_weights: bool) -> None:
        gatherer = Gatherer(self._learner.embeddings, self._team)

        def commit() -> None:
            run = self._setup.run
            weights = gatherer.files(run, self._setup.network) if with_weights else None
            schema = replace(run.schema, labels=self._setup.data.labels)
            run = replace(run, schema=schema, training=self._report())
            self._setup.writer.commit(run, weights, self._extras())

        with self._learner.evaluating():
            gatherer.serve(commit)
        self._setup.kept.drop()

    def _report(self) -> dict[str, Any]:
        data = self._setup.data
        return {
            "train_rows": count_rows(data.train_chunks),
            "valid_rows": count_rows(data.valid_chunks),
            **data.rounds[-1].bad_rows.report(),
            **self._at.best,
            "epochs": len(self._at.log),
        }

    def _extras(self) -> dict[str, bytes]:
        extras = {
            CONFIG: self._config.to_toml().encode(errors="replace"),
            METRICS: "".join(json.dumps(entry) + "\n" for entry in self._at.log).encode(),
        }
        if self._config.plot:
            extras[PLOT] = charts.picture(self._at.log, self._at.best, self._at.calibration)
        return extras


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteGradientError("The loss is not finite.")
    return value
