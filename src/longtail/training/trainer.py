"""Epochs, validation, early stopping, checkpoints, and saving the best."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from longtail.checkpoint import save
from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.data.ahead import ahead
from longtail.data.batches import Batch, shared_batches
from longtail.data.spool import Spool
from longtail.training import charts
from longtail.training.config import Config
from longtail.training.dataset import Dataset
from longtail.training.gathering import Gatherer
from longtail.training.graph import GraphedStep
from longtail.training.learner import Learner
from longtail.training.metrics import BinaryMetrics, RegressionMetrics, describe, metrics_for
from longtail.training.progress import Progress
from longtail.training.resuming import POSITION, Position
from longtail.training.run import CHECKPOINT, CONFIG, METRICS, PLOT, Run, RunWriter
from longtail.training.stopping import Interrupted, Stop
from longtail.training.team import Team
from longtail.training.traffic import Traffic

_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 3
_STEPS_BETWEEN_WEIGHINGS = 8

Pairs = Iterator[tuple[Batch, Batch | None]]
"""Each batch, with the one that follows it."""


class Outgrown(Exception):
    """The tables in memory passed their allowance. A checkpoint holds them."""


@dataclass(frozen=True)
class Job:
    """What stays the same wherever the tables are. Only rank 0 uses the writer."""

    config: Config
    data: Dataset
    run: Run
    batch_size: int  # over all ranks
    writer: RunWriter
    team: Team
    progress: Progress
    stop: Stop


class Trainer:
    """An epoch's checkpoint comes before its validation, so the saved model is never further on
    than the checkpoint's epoch, and resuming can always write it again."""

    def __init__(self, job: Job, learner: Learner, position: Position, allowance: float) -> None:
        self._job, self._config, self._team, self._progress = (
            job,
            job.config,
            job.team,
            job.progress,
        )
        self._learner, self._at, self._allowance = learner, position, allowance
        self.objects = {POSITION: position, **learner.objects}
        self._traffic = Traffic(learner.embeddings, job.team)
        self._step: Callable[[Batch, Batch | None], torch.Tensor] = learner.step
        if job.config.cuda_graph:
            graphed = GraphedStep(learner.step, learner.device, job.batch_size)
            self._step = lambda batch, _: graphed(batch)

    def fit(self) -> dict[str, Any]:
        config, at = self._config, self._at
        epochs = config.epochs or (
            _EPOCHS if self._job.data.valid.rows else _EPOCHS_WITHOUT_VALIDATION
        )
        self._traffic.start()
        self._job.stop.waits, self._saved = True, time.perf_counter()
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
            self._record(train_loss, measured)
            if at.epoch >= epochs or at.epoch - at.best["best_epoch"] >= config.patience:
                break
            at.begin_next_epoch()
        return self._report() | self._traffic.total() | self._learner.compression()

    def _train_epoch(self) -> float:
        """Returns the mean loss: the log-loss, or the root of the mean squared error."""
        at, spool = self._at, self._job.data.train
        steps = -(-spool.rows // self._job.batch_size)
        if at.steps < steps:
            earlier = at.loss if self._team.rank == 0 else 0
            total = torch.tensor(earlier, dtype=torch.float64, device=self._learner.device)
            rng = np.random.default_rng([self._config.seed, at.epoch])
            with self._batches(f"Epoch {at.epoch}", spool, rng, at.steps) as source:
                for batch, upcoming in source:
                    total += self._step(batch, upcoming)
                    at.steps += 1
                    self._attend(total, is_last=upcoming is None)
        loss = at.loss / spool.rows
        binary = self._config.task == "binary"
        return loss if binary else math.sqrt(loss) * self._job.run.design.scale

    def _attend(self, total: torch.Tensor, is_last: bool) -> None:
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
            save(self._job.writer.folder / CHECKPOINT, self.objects, process_group=self._team.group)
            self._saved = time.perf_counter()
        if signal:
            raise Interrupted(signal, saved=True)
        if has_outgrown:
            raise Outgrown

    def _validate(self) -> BinaryMetrics | RegressionMetrics:
        """Every rank measures all the ranks' rows."""
        metrics, spool = metrics_for(self._config.task), self._job.data.valid
        if not spool.rows:
            return metrics
        with self._learner.evaluating(), self._batches("Validating", spool, None, 0) as source:
            for batch, upcoming in source:
                assert batch.labels is not None
                own = self._learner.outputs(batch, upcoming), batch.labels.cpu().numpy()
                outputs, labels, signals = zip(
                    *self._team.gather((*own, self._job.stop.number)), strict=True
                )
                if max(signals):
                    raise Interrupted(max(signals), saved=True)
                _finite((joined := np.concatenate(outputs)).sum())
                metrics.add(joined, np.concatenate(labels))
        return metrics

    def _record(self, train_loss: float, measured: BinaryMetrics | RegressionMetrics) -> None:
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
        gatherer = Gatherer(self._learner.embeddings, self._team)

        def commit() -> None:
            weights = self._learner.weights(gatherer) if improved else None
            run = replace(self._job.run, training=self._report())
            self._job.writer.commit(run, weights, self._extras(measured.loss))
            if self._config.tensorboard:
                charts.write_events(self._config.tensorboard, at.log[-1])

        self._progress.start("Saving")
        with self._learner.evaluating():
            gatherer.serve(commit)

    def _report(self) -> dict[str, Any]:
        data = self._job.data
        rows = {"train_rows": data.train.rows, "valid_rows": data.valid.rows}
        return {**rows, "bad_rows": data.bad_rows, **self._at.best, "epochs": len(self._at.log)}

    def _extras(self, loss: str) -> dict[str, bytes]:
        extras = {
            CONFIG: self._config.to_toml().encode(errors="replace"),
            METRICS: "".join(json.dumps(entry) + "\n" for entry in self._at.log).encode(),
        }
        if self._config.plot:
            extras[PLOT] = charts.picture(self._at.log, loss, self._at.calibration)
        return extras

    @contextmanager
    def _batches(
        self, task: str, spool: Spool, rng: np.random.Generator | None, skipped: int
    ) -> Iterator[Pairs]:
        """This rank's part of each batch after the first `skipped`."""
        job, learner = self._job, self._learner
        rows = spool.rows - skipped * job.batch_size

        def reported(source: Iterator[Batch]) -> Pairs:
            if not job.config.cuda_graph or spool is job.data.valid:  # a graph moves its own
                source = (batch.to(learner.device) for batch in source)
            for step, (batch, upcoming) in enumerate(pairwise(chain(source, [None])), 1):
                assert batch is not None
                yield batch, upcoming
                done = min(step * job.batch_size, rows)
                self._progress.update(done / rows, done)

        self._progress.start(task)
        made = shared_batches(
            *(spool.windows(rng), job.data.schema, job.batch_size, job.config.buckets),
            rank=job.team.rank,
            ranks=job.team.size,
            skipped=skipped,
        )
        with closing(ahead(map(learner.prepared, made), 16)) as source:
            yield reported(source)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteGradientError("The loss is not finite.")
    return value
