"""The training loop: epochs, validation, early stopping, and saving the best."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.data.batches import Batch, ahead, batches
from longtail.data.spool import Spool
from longtail.training.config import Config
from longtail.training.dataset import Dataset, read_dataset
from longtail.training.graph import GraphedStep, check_shapes
from longtail.training.learner import Learner, find_device, make_rule
from longtail.training.metrics import Metrics, describe, metrics_for
from longtail.training.progress import Progress
from longtail.training.run import CONFIG, METRICS, Design, Run, RunWriter, claim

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
    progress = progress or Progress()
    started = time.perf_counter()
    with (
        claim(Path(config.out).expanduser(), overwrite) as writer,
        read_dataset(config, writer.folder, progress) as dataset,
    ):
        report = _Trainer(config, dataset, progress).fit(writer)
    return {"run": config.out, **report, "seconds": time.perf_counter() - started}


class _Trainer:
    def __init__(self, config: Config, dataset: Dataset, progress: Progress) -> None:
        self._config, self._data, self._progress = config, dataset, progress
        rows = dataset.train.rows
        self._batch_size = config.batch_size or _batch_size(rows)
        if config.cuda_graph:
            check_shapes(dataset.schema, rows, self._batch_size)
        self._run = Run(schema=dataset.schema, design=_design(config, dataset))
        # Early stopping may end the run after any epoch, so the average starts inside the first.
        t0 = math.ceil(rows / self._batch_size) // 2
        self._learner = learner = Learner(
            config, dataset.schema, self._run.design, self._batch_size, t0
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
        best, log = math.inf, ""
        for epoch in range(1, epochs + 1):
            started = time.perf_counter()
            try:
                train_loss = self._train_epoch(epoch)
                metrics = self._validate()
            except NonFiniteGradientError as error:
                problem = f"Training diverged in epoch {epoch}. Lower --lr or --dense-lr."
                if epoch == 1:
                    raise InputError(problem) from error
                self._progress.note(f"Warning: {problem} Epoch {report['best_epoch']} is kept.")
                break
            seconds = time.perf_counter() - started
            entry = {"epoch": epoch, "train_loss": train_loss, **metrics, "seconds": seconds}
            log += json.dumps(entry) + "\n"
            shown = describe({"train_loss": train_loss, **metrics})
            self._progress.note(f"Epoch {epoch}: {shown}")

            loss = metrics[metrics_for(config.task).loss]
            improved = loss is None or loss < best
            if improved:
                best = math.inf if loss is None else loss
                report |= {"best_epoch": epoch, **metrics}
            report["epochs"] = epoch
            with self._learner.evaluating():
                weights = self._learner.weights() if improved else None
                extras = {CONFIG: config.to_toml(), METRICS: log}
                writer.commit(replace(self._run, training=report), weights, extras)
            if epoch - report["best_epoch"] >= config.patience:
                break
        return report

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

    def _validate(self) -> Metrics:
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
        return metrics.result()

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
