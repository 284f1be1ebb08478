"""Metrics over any number of rows, in bounded memory. One that is undefined is `None`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Metrics = dict[str, float | None]
Floats = NDArray[np.floating[Any]]

TITLES = {
    "train_loss": "training loss",
    "auc": "AUC",
    "log_loss": "log-loss",
    "normalized_entropy": "normalized entropy",
    "calibration": "calibration",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


def describe(metrics: Mapping[str, float | None]) -> str:
    """The chief metrics, on one line."""
    chief = [
        name for name in ("train_loss", "auc", "log_loss", "rmse") if metrics.get(name) is not None
    ]
    return ", ".join(f"{TITLES[name]} {metrics[name]:.4f}" for name in chief)


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def _ordered(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """With a negative's flipped, floats' bits sort as the floats do. This is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


class BinaryMetrics:
    """AUC is exact up to `capacity` distinct scores. Past that, the nearest scores become ties."""

    loss = "log_loss"

    def __init__(self, capacity: int = 1 << 19) -> None:
        self._capacity = capacity
        self._rows = 0
        self._sums = np.zeros(3)  # of labels, scores and losses
        self._shift = 0  # low bits dropped from each key
        self._keys = np.empty(0, np.int32)
        self._counts = np.empty((2, 0))  # rows and positives at each key
        self._pending: list[tuple[NDArray[np.int32], Floats]] = []
        self._pending_rows = 0

    def add(self, logits: Floats, labels: Floats) -> None:
        wide = logits.astype(np.float64)
        losses = np.logaddexp(0, np.where(labels > 0, -wide, wide))
        self._rows += len(labels)
        self._sums += labels.sum(dtype=np.float64), sigmoid(wide).sum(), losses.sum()
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.int32)  # -0 becomes 0
        self._pending.append((_ordered(bits), labels))
        self._pending_rows += len(labels)
        if self._pending_rows >= self._capacity:
            self._merge()

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *(keys >> self._shift for keys, _ in self._pending)])
        added = (np.stack([np.ones_like(labels), labels]) for _, labels in self._pending)
        counts = np.concatenate([self._counts, *added], axis=1)
        keys, groups = np.unique(keys, return_inverse=True)
        while len(keys) > self._capacity:
            self._shift += 1
            keys, coarser = np.unique(keys >> 1, return_inverse=True)
            groups = coarser[groups]
        self._keys, self._counts = keys, np.stack([np.bincount(groups, row) for row in counts])
        self._pending, self._pending_rows = [], 0

    def curve(self) -> NDArray[np.float64] | None:
        """The mean score, and the share of positives, in each tenth of the rows by score."""
        if not self._rows:
            return None
        self._merge()
        keys, (rows, positives) = self._keys << self._shift, self._counts
        scores = sigmoid(_ordered(keys).view(np.float32))
        tenths = np.unique((rows.cumsum() - rows) * 10 // self._rows, return_inverse=True)[1]
        sums = [np.bincount(tenths, weights) for weights in (scores * rows, positives, rows)]
        return np.asarray(np.stack(sums[:2]) / sums[2])

    def result(self) -> Metrics:
        if not self._rows:
            return dict.fromkeys(("auc", "log_loss", "normalized_entropy", "calibration"))
        self._merge()
        positives, scores, losses = self._sums.tolist()
        rate, log_loss = positives / self._rows, losses / self._rows
        auc = entropy = None
        if 0 < rate < 1:
            ones, zeros = self._counts[1], self._counts[0] - self._counts[1]
            auc = float((ones * (zeros.cumsum() - zeros / 2)).sum() / (ones.sum() * zeros.sum()))
            entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
        return {
            "auc": auc,
            "log_loss": log_loss,
            "normalized_entropy": log_loss / entropy if entropy else None,
            "calibration": scores / positives if positives else None,
        }


class RegressionMetrics:
    loss = "rmse"

    def __init__(self) -> None:
        self._rows = 0
        self._origin: float | None = None  # a label; sums about it keep their digits
        self._sums = np.zeros(4)  # of squared errors, absolute errors, labels and their squares

    def add(self, scores: Floats, labels: Floats) -> None:
        if self._origin is None:
            self._origin = float(labels[0])
        errors = scores.astype(np.float64) - labels
        centred = labels.astype(np.float64) - self._origin
        self._rows += len(labels)
        self._sums += (errors**2).sum(), np.abs(errors).sum(), centred.sum(), (centred**2).sum()

    def result(self) -> Metrics:
        if not self._rows:
            return dict.fromkeys(("rmse", "mae", "r2"))
        squared, absolute, mean, mean_square = (self._sums / self._rows).tolist()
        variance = mean_square - mean**2
        r2 = 1 - squared / variance if variance > 0 else None
        return {"rmse": math.sqrt(squared), "mae": absolute, "r2": r2}


def metrics_for(task: str) -> BinaryMetrics | RegressionMetrics:
    return BinaryMetrics() if task == "binary" else RegressionMetrics()
