"""Learning curves, as a picture and as TensorBoard events. Both libraries are optional."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.tasks import metric_titles
from longtail.training.config import Config

Entry = Mapping[str, Any]  # a line of metrics.jsonl


def prepare(config: Config) -> None:
    """Fails now on what would else fail after the first epoch."""
    if config.plot and not find_spec("matplotlib"):
        raise InputError("--plot needs matplotlib. Run: pip install matplotlib")
    if config.tensorboard and not find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard. Run: pip install tensorboard")
    if config.tensorboard:
        Path(config.tensorboard).mkdir(parents=True, exist_ok=True)


def write_events(folder: str, entry: Entry) -> None:
    with import_module("torch.utils.tensorboard").SummaryWriter(folder) as writer:
        for name, value in entry.items():
            if name in metric_titles() and value is not None:
                writer.add_scalar(name, value, entry["epoch"])


def picture(log: Sequence[Entry], loss: str, calibration: np.ndarray | None) -> bytes:
    """A PNG of the loss by epoch and, if given, of observed against predicted rates."""
    figure = import_module("matplotlib.figure").Figure(figsize=(10, 4), layout="constrained")
    curves = figure.add_subplot(1, 1 if calibration is None else 2, 1)
    for name, title in (("train_loss", "training"), (loss, "validation")):
        if points := [(entry["epoch"], entry[name]) for entry in log if entry[name] is not None]:
            curves.plot(*zip(*points, strict=True), marker="o", label=title)
    if judged := [entry for entry in log if entry[loss] is not None]:
        best = min(judged, key=lambda entry: entry[loss])["epoch"]
        curves.axvline(best, color="gray", linestyle=":", label="epoch kept")
    curves.set(xlabel="epoch", ylabel=metric_titles()[loss], title="Learning curves")
    curves.locator_params(axis="x", integer=True, min_n_ticks=1)
    curves.legend()
    if calibration is not None:
        rates = figure.add_subplot(1, 2, 2)
        rates.axline((0, 0), slope=1, color="gray", linestyle=":")
        rates.plot(*calibration, marker="o")
        rates.set(xlabel="mean score", ylabel="share positive", title="Calibration, best epoch")
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
