"""The training loop: epochs, validation, early stopping, and saving the best."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from longtail.core.errors import CapacityError, InputError, NonFiniteGradientError
from longtail.data.ahead import ahead
from longtail.data.batches import Batch, batches
from longtail.data.options import as_path
from longtail.data.spool import Spool
from longtail.training import charts
from longtail.training.config import Config
from longtail.training.dataset import Dataset, read_dataset
from longtail.training.graph import GraphedStep, check_shapes
from longtail.training.learner import Learner, find_device, make_rule
from longtail.training.metrics import BinaryMetrics, RegressionMetrics, describe, metrics_for
from longtail.training.progress import Progress
from longtail.training.run import CONFIG, METRICS, PLOT, Design, Run, RunWriter, claim

_EPOCHS, _EPOCHS_WITHOUT_VALIDATION = 30, 3
_EVALUATION_BATCH = 4096


def train(
    config: Config, *, overwrite: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    """Trains as `config` says, writes the run folder, and returns what `--json` prints.

    The folder holds the best model so far from the first epoch on.
    """
    for name, usage in (("files", "FILE"), ("label", "--label COLUMN"), ("out", "--out RUN")):
        if not getattr(config, name):
            raise InputError(f"Training needs {usage}, or `{name}` in a config.")
    assert config.out is not None
    find_device(config)
    make_rule(config)
    charts.prepare(config)
    progress = progress or Progress()
    started = time.perf_counter()
    with (
        claim(as_path(config.out), overwrite) as writer,
        read_dataset(config, writer.folder, progress) as dataset,
    ):
        try:
            report = _Trainer(config, dataset, progress).fit(writer)
        except (CapacityError, torch.OutOfMemoryError) as error:
            # Their own remedies are for programs.
            cause = str(error).partition(". ")[0].rstrip(".")
            remedy = "lower --buckets" if config.buckets else "bound the tables with --buckets"
            raise CapacityError(f"{cause}. Lower --dim or --batch-size, or {remedy}.") from error
    return {"run": config.out, **report, "seconds": time.perf_counter() - started}


class _Trainer:
    def __init__(self, config: Config, dataset: Dataset, progress: Progress) -> None:
        self._config, self._data, self._progress = config, dataset, progress
        self._log: list[dict[str, Any]] = []
        self._best = metrics_for(config.task)
        rows = dataset.train.rows
        self._batch_size = config.batch_size or _batch_size(rows)
        if config.cuda_graph:
            check_shapes(dataset.schema, rows, self._batch_size)
        self._run = Run(schema=dataset.schema, design=_design(config, dataset))
        self._learner = learner = Learner(
            config, dataset.schema, self._run.design, rows, self._batch_size
        )
        self._step: Callable[[Batch], torch.Tensor] = (
            GraphedStep(learner.step, learner.device, self._batch_size)
            if config.cuda_graph
            else lambda batch: learner.step(batch.to(learner.device))
        )

    def fit(self, writer: RunWriter) -> dict[str, Any]:
        config, data = self._config, self._data
        epochs = config.epochs or (_EPOCHS if data.valid.rows else _EPOCHS_WITHOUT_VALIDATION)
        report: dict[str, Any] = {
            "train_rows": data.train.rows,
            "valid_rows": data.valid.rows,
            "bad_rows": data.bad_rows,
        }
        best = math.inf
        for epoch in range(1, epochs + 1):
            started = time.perf_counter()
            try:
                train_loss = self._train_epoch(epoch)
                measured = self._validate()
            except NonFiniteGradientError as error:
                problem = f"Training diverged in epoch {epoch}. Lower --lr or --dense-lr."
                if epoch == 1:
                    raise InputError(problem) from error
                self._progress.note(f"Warning: {problem} Epoch {report['best_epoch']} is kept.")
                break
            metrics, seconds = measured.result(), time.perf_counter() - started
            self._log.append(
                {"epoch": epoch, "train_loss": train_loss, **metrics, "seconds": seconds}
            )
            self._progress.note(f"Epoch {epoch}: {describe(self._log[-1])}")

            loss = metrics[measured.loss]
            improved = loss is None or loss < best
            if improved:
                best, self._best = math.inf if loss is None else loss, measured
                report |= {"best_epoch": epoch, **metrics}
            report["epochs"] = epoch
            with self._learner.evaluating():
                weights = self._learner.weights() if improved else None
                writer.commit(replace(self._run, training=report), weights, self._extras())
            if config.tensorboard:
                charts.write_events(config.tensorboard, self._log[-1])
            if epoch - report["best_epoch"] >= config.patience:
                break
        return report

    def _extras(self) -> dict[str, bytes]:
        extras = {
            CONFIG: self._config.to_toml().encode(errors="replace"),
            METRICS: "".join(json.dumps(entry) + "\n" for entry in self._log).encode(),
        }
        if self._config.plot:
            curve = self._best.curve() if isinstance(self._best, BinaryMetrics) else None
            extras[PLOT] = charts.picture(self._log, self._best.loss, curve)
        return extras

    def _train_epoch(self, epoch: int) -> float:
        """Returns the mean loss: the log-loss, or the root of the mean squared error."""
        spool, rng = self._data.train, np.random.default_rng([self._config.seed, epoch])
        total = torch.zeros((), dtype=torch.float64, device=self._learner.device)
        with self._batches(f"Epoch {epoch}", spool, self._batch_size, rng) as source:
            for batch in source:
                total += self._step(batch)
        self._learner.embeddings.check()
        loss = _finite(total.item() / spool.rows)
        return loss if self._config.task == "binary" else math.sqrt(loss) * self._run.design.scale

    def _validate(self) -> BinaryMetrics | RegressionMetrics:
        metrics, spool = metrics_for(self._config.task), self._data.valid
        if spool.rows:
            with (
                self._learner.evaluating(),
                self._batches("Validating", spool, _EVALUATION_BATCH, None) as source,
            ):
                for batch in source:
                    assert batch.labels is not None
                    outputs = self._learner.outputs(batch)
                    _finite(outputs.sum())
                    metrics.add(outputs, batch.labels.numpy())
        return metrics

    @contextmanager
    def _batches(
        self, task: str, spool: Spool, size: int, rng: np.random.Generator | None
    ) -> Iterator[Iterator[Batch]]:
        def reported(source: Iterator[Batch]) -> Iterator[Batch]:
            rows = 0
            for batch in source:
                yield batch
                rows += len(batch)
                self._progress.update(rows / spool.rows, rows)

        self._progress.start(task)
        made = batches(spool.windows(rng), self._data.schema, size, self._config.buckets)
        with closing(ahead(made, 16)) as source:
            yield reported(source)


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteGradientError("The loss is not finite.")
    return value


def _batch_size(rows: int) -> int:
    """Small data needs enough steps in an epoch, and large data fewer."""
    return 4096 if rows > 4_000_000 else min(1024, max(16, 1 << (rows // 64).bit_length() >> 1))


def _design(config: Config, dataset: Dataset) -> Design:
    """An untrained model predicts the mean label."""
    mean, binary = dataset.label_mean, config.task == "binary"
    return Design(
        name=config.model,
        dim=config.dim,
        hidden=tuple(config.hidden),
        buckets=config.buckets,
        offset=math.log(mean / (1 - mean)) if binary else mean,
        scale=1.0 if binary else dataset.label_deviation,
    )
