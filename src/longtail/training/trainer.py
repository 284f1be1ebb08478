"""Epochs, validation, early stopping, checkpoints, and saving the best."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from longtail.checkpoint import save
from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.data.batches import Batch, Batcher
from longtail.data.spool import count_rows
from longtail.training import charts
from longtail.training.best_epoch import KeptEpoch, is_large
from longtail.training.config import Config
from longtail.training.dataset import Dataset
from longtail.training.feeding import Feeder
from longtail.training.gathering import Gatherer
from longtail.training.graph import GraphedStep
from longtail.training.learner import Learner
from longtail.training.metrics import BinaryMetrics, RegressionMetrics, describe, metrics_for
from longtail.training.progress import Progress
from longtail.training.resuming import POSITION, Position, identity_of
from longtail.training.run import CHECKPOINT, CONFIG, METRICS, PLOT, Run
from longtail.training.run_writer import RunWriter
from longtail.training.stopping import Interrupted, Stop
from longtail.training.team import Team
from longtail.training.traffic import Traffic

_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 3
_STEPS_BETWEEN_WEIGHINGS = 8


class Outgrown(Exception):
    """The tables' memory passed its allowance. A checkpoint holds them."""


@dataclass(frozen=True)
class Job:
    """What stays the same wherever the tables are. Only rank 0 uses the writer."""

    config: Config
    data: Dataset
    run: Run
    batch_size: int  # over all ranks
    writer: RunWriter
    kept: KeptEpoch
    team: Team
    progress: Progress
    stop: Stop


class Trainer:
    """An epoch's checkpoint comes before its validation, so the saved model is never further on
    than the checkpoint's epoch, and resuming can always write it again."""

    def __init__(self, job: Job, learner: Learner, position: Position, allowance: float) -> None:
        self._job, self._config = job, job.config
        self._team, self._progress = job.team, job.progress
        self._learner, self._at, self._allowance = learner, position, allowance
        self.objects = {POSITION: position, **learner.objects}
        self._traffic = Traffic(learner.embeddings, job.team)
        batcher = Batcher(job.run.schema, job.config.buckets)
        self._feeder = Feeder(
            job.data, batcher, job.batch_size, learner.prepared, job.team, job.progress
        )
        self._step: Callable[[Batch, Batch | None], torch.Tensor] = learner.step
        if job.config.cuda_graph:
            graphed = GraphedStep(learner.step, learner.device, job.batch_size)
            self._step = lambda batch, _: graphed(batch)

    def fit(self) -> dict[str, Any]:
        self._traffic.start()
        self._job.stop.waits, self._saved = True, time.perf_counter()
        try:
            self._run_epochs()
        except Interrupted as interrupted:
            if interrupted.saved:
                self._write_kept_epoch()
            raise
        self._write_kept_epoch()
        return self._report() | self._traffic.total() | self._learner.compression()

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
            validates = bool(self._job.data.valid_chunks)
            epochs = config.epochs or (_EPOCHS if validates else _EPOCHS_WITHOUT_VALIDATION)
            self._save_epoch(self._record(train_loss, measured), is_last=at.epoch >= epochs)
            if at.epoch >= epochs or at.epoch - at.best["best_epoch"] >= config.patience:
                break
            at.begin_next_epoch()

    def _train_epoch(self) -> float:
        """Returns the mean loss: the log-loss, or the root of the mean squared error."""
        at, device, steps = self._at, self._learner.device, self._at.steps
        earlier = at.loss if self._team.rank == 0 else 0
        total = torch.tensor(earlier, dtype=torch.float64, device=device)
        if self._config.cuda_graph:  # it moves its own batches
            device = torch.device("cpu")
        attend = partial(self._attend, total)
        with closing(
            self._feeder.epoch(at.epoch, self._config.seed, steps, device, attend)
        ) as pairs:
            for batch, upcoming in pairs:
                total += self._step(batch, upcoming)
                at.steps += 1
                attend()
        if at.steps > steps:
            self._progress.start("Saving a checkpoint")
            attend(is_last=True)
        loss = at.loss / count_rows(self._job.data.train_chunks)
        binary = self._config.task == "binary"
        return loss if binary else math.sqrt(loss) * self._job.run.design.scale

    def _attend(self, total: torch.Tensor, is_last: bool = False) -> None:
        """Between two steps, the ranks agree on whether to save, and whether to go on."""
        weighs = self._allowance < math.inf and (
            is_last or self._at.steps % _STEPS_BETWEEN_WEIGHINGS == 0
        )
        signal, is_due, has_outgrown = self._team.largest(
            self._job.stop.number,
            int(time.perf_counter() - self._saved >= self._config.checkpoint_every),
            int(weighs and self._learner.bytes_in_memory() > self._allowance),
        )
        if signal:
            self._progress.note("Saving a checkpoint. Press Ctrl-C again to stop without it.")
        if signal or is_due or has_outgrown or is_last:
            self._learner.embeddings.check()
            self._at.loss = _finite(sum(self._team.gather(total.item())))
            self._at.seconds = time.perf_counter() - self._started
            self._at.data = identity_of(self._job.data)
            save(self._job.writer.folder / CHECKPOINT, self.objects, process_group=self._team.group)
            self._saved = time.perf_counter()
        if signal:
            raise Interrupted(signal, saved=True)
        if has_outgrown:
            raise Outgrown

    def _validate(self) -> BinaryMetrics | RegressionMetrics:
        """Every rank measures all the ranks' rows."""
        metrics = metrics_for(self._config.task)
        pairs = self._feeder.validation(self._learner.device)
        with self._learner.evaluating(), closing(pairs):
            for batch, upcoming in pairs:
                own = self._learner.outputs(batch, upcoming), batch.labels.cpu().numpy()
                outputs, labels, signals = zip(
                    *self._team.gather((*own, self._job.stop.number)), strict=True
                )
                if max(signals):
                    raise Interrupted(max(signals), saved=True)
                _finite((joined := np.concatenate(outputs)).sum())
                metrics.add(joined, np.concatenate(labels))
        return metrics

    def _record(self, train_loss: float, measured: BinaryMetrics | RegressionMetrics) -> bool:
        """Returns whether this epoch is the best so far."""
        at, metrics, seconds = self._at, measured.result(), time.perf_counter() - self._started
        traffic = self._traffic.latest()
        entry = {"epoch": at.epoch, "train_loss": train_loss, **metrics, **traffic}
        at.log.append(entry | {"seconds": seconds})
        self._progress.note(f"Epoch {at.epoch}: {describe(entry)}{Traffic.describe(traffic)}")

        loss = metrics[measured.loss]
        improved = loss is None or loss < at.best.get(measured.loss, math.inf)
        if improved:
            at.best = {"best_epoch": at.epoch, **metrics}
            at.calibration = measured.curve() if isinstance(measured, BinaryMetrics) else None
        return improved

    def _save_epoch(self, is_best: bool, is_last: bool) -> None:
        job, team = self._job, self._team
        self._progress.start("Saving")
        may_wait = is_large(self._learner.embeddings, team) and team.tell(job.writer.has_weights)
        if is_best and may_wait and not is_last:
            job.kept.keep(self._at.epoch)
        elif is_best or job.kept.epoch is None:
            self._commit(with_weights=is_best)
        if job.kept.epoch is not None:  # run.json stays true to the weights that it names.
            team.lead(lambda: job.writer.write_extras(self._extras()))
        if self._config.tensorboard:
            team.lead(charts.write_events, self._config.tensorboard, self._at.log[-1])

    def _write_kept_epoch(self) -> None:
        """The learner goes back to that epoch, so nothing may be trained or saved afterwards."""
        kept, objects = self._job.kept, self._learner.objects
        if kept.epoch is not None and kept.epoch == self._at.best["best_epoch"]:
            self._progress.start(f"Saving the model of epoch {kept.epoch}")
            kept.load({name: own for name, own in objects.items() if name != "powersgd"})
            self._commit(with_weights=True)

    def _commit(self, with_weights: bool) -> None:
        gatherer = Gatherer(self._learner.embeddings, self._team)

        def commit() -> None:
            weights = self._learner.weights(gatherer) if with_weights else None
            run = replace(self._job.run, schema=self._job.data.schema, training=self._report())
            self._job.writer.commit(run, weights, self._extras())

        with self._learner.evaluating():
            gatherer.serve(commit)
        self._job.kept.drop()

    def _report(self) -> dict[str, Any]:
        data = self._job.data
        return {
            "train_rows": count_rows(data.train_chunks),
            "valid_rows": count_rows(data.valid_chunks),
            "bad_rows": data.rounds[-1].bad_rows.count,
            **self._at.best,
            "epochs": len(self._at.log),
        }

    def _extras(self) -> dict[str, bytes]:
        extras = {
            CONFIG: self._config.to_toml().encode(errors="replace"),
            METRICS: "".join(json.dumps(entry) + "\n" for entry in self._at.log).encode(),
        }
        if self._config.plot:
            loss = metrics_for(self._config.task).loss
            extras[PLOT] = charts.picture(self._at.log, loss, self._at.calibration)
        return extras


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteGradientError("The loss is not finite.")
    return value
