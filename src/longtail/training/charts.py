"""Learning curves, as a picture and as TensorBoard events. Both libraries are optional."""

import io
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.core.pictures import as_text, new_figure
from longtail.tasks import loss_names, metric_titles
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
    """Of several labels, each one's figures are tagged as in `auc/click`."""
    parts = {"": entry} | {f"/{label}": own for label, own in entry.get("labels", {}).items()}
    with import_module("torch.utils.tensorboard").SummaryWriter(folder) as writer:
        for suffix, figures in parts.items():
            for name, value in figures.items():
                if (name in metric_titles() or "@" in name) and value is not None:
                    writer.add_scalar(name + suffix, value, entry["epoch"])


def picture(log: Sequence[Entry], best: Entry, calibration: np.ndarray | None) -> bytes:
    """A PNG of the loss by epoch and, if given, of observed against predicted rates.

    With several labels, their summed loss comes first, and then a row for each.
    """
    labels, kept = list(best.get("labels", ())), best["best_epoch"]
    figure = new_figure(10, 4 + 3 * len(labels))
    first, *others = figure.subfigures(1 + len(labels), 1, squeeze=False)[:, 0]
    _draw_row(first, "Learning curves", log, kept, None if labels else calibration)
    for at, (row, label) in enumerate(zip(others, labels, strict=True)):
        own = [{"epoch": entry["epoch"], **entry["labels"][label]} for entry in log]
        curve = None if calibration is None or np.isnan(calibration[at]).all() else calibration[at]
        _draw_row(row, as_text(label), own, kept, curve)
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _draw_lists(row: Any, log: Sequence[Entry], kept: int) -> None:
    (losses, lists), epochs = row.subplots(1, 2), [own["epoch"] for own in log]
    losses.plot(epochs, [own["train_loss"] for own in log], marker="o")
    losses.set(ylabel="training loss", title="Learning curve")
    name = next(name for name in log[0] if name.startswith("ndcg"))
    lists.plot(epochs, [own[name] for own in log], marker="o", color="C1", label="model")
    lists.axhline(log[0]["popularity"][name], color="C2", label="popularity")
    lists.set(ylabel=name.upper(), ylim=0, title="Validation")
    for axes in (losses, lists):
        axes.axvline(kept, color="gray", linestyle=":", label="epoch kept")
        axes.set(xlabel="epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    lists.legend()


def _draw_row(
    row: Any, title: str, log: Sequence[Entry], kept: int, calibration: np.ndarray | None
) -> None:
    if "popularity" in log[0]:
        _draw_lists(row, log, kept)
        return
    loss = next((name for name in loss_names() if name in log[0]), "loss")
    curves = row.add_subplot(1, 1 if calibration is None else 2, 1)
    for name, kind, colour in (("train_loss", "training", "C0"), (loss, "validation", "C1")):
        if points := [(own["epoch"], own[name]) for own in log if own.get(name) is not None]:
            curves.plot(*zip(*points, strict=True), marker="o", label=kind, color=colour)
    curves.axvline(kept, color="gray", linestyle=":", label="epoch kept")
    curves.set(xlabel="epoch", ylabel=metric_titles()[loss], title=title)
    curves.locator_params(axis="x", integer=True, min_n_ticks=1)
    curves.legend()
    if calibration is not None:
        rates = row.add_subplot(1, 2, 2)
        rates.axline((0, 0), slope=1, color="gray", linestyle=":")
        rates.plot(*calibration, marker="o")
        rates.set(xlabel="mean score", ylabel="share positive", title="Calibration, best epoch")
