"""Encoded rows to the tensors that a model takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from longtail.core.ids import Ids
from longtail.data.feed.hashing import bucket
from longtail.data.schema.columns import Schema
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.scaling import Scaler
from longtail.kernels.memory import on_device


@dataclass(frozen=True)
class Batch:
    ids: Ids  # on the host, except under a CUDA graph
    numbers: torch.Tensor  # [batch, schema.numbers_width]
    labels: torch.Tensor  # [batch], or [batch, labels] for several; NaN where there is none
    weights: torch.Tensor | None = None  # [batch]; about 1 on average

    def __len__(self) -> int:
        return len(self.numbers)

    def to(self, device: torch.device) -> "Batch":
        """`ids` stay where they are: tables resolve them on the host, or send them themselves."""
        if device == self.numbers.device:
            return self
        numbers, labels = on_device(self.numbers, device), on_device(self.labels, device)
        weights = None if self.weights is None else on_device(self.weights, device)
        return Batch(self.ids, numbers, labels, weights)


class Batcher:
    """Scales and bins numbers, and with `buckets` hashes ids into tables of that many rows."""

    def __init__(self, schema: Schema, buckets: int | None) -> None:
        features = schema.features
        self._names, self._buckets = tuple(feature.name for feature in features), buckets
        self._scaler = Scaler(schema)
        self._mean_weight = schema.weight.mean if schema.weight else 1
        self._bins = np.flatnonzero([feature.kind == "bin" for feature in features])
        self._hashed = np.flatnonzero([bool(buckets) and f.rows is None for f in features])

    def batches(
        self,
        windows: Iterable[EncodedRows],
        size: int,
        *,
        rank: int = 0,
        ranks: int = 1,
        skipped: int = 0,
    ) -> Iterator[Batch]:
        """One rank's share of each `size` rows in turn, after `skipped` batches.

        Only the last is smaller. Every rank gets as many as the others, so one may be empty.
        """
        for index, rows in enumerate(_regrouped(windows, size)):
            if index >= skipped:
                yield self.batch(rows[rank::ranks])

    def batch(self, rows: EncodedRows) -> Batch:
        (values, offsets, weights), count = rows.bags(), len(rows)
        for feature in self._hashed:
            assert self._buckets is not None
            own = values[offsets[feature * count] : offsets[(feature + 1) * count]]
            own[:] = bucket(own, self._buckets)
        numbers = rows.numbers()
        self._scaler.write_bins(numbers, values, offsets[self._bins * count])
        # Products round by their operands' alignment, so torch allocates this. numpy fills it,
        # since torch would start a second pool of threads for the one that makes batches.
        dense = torch.empty((count, len(numbers)), dtype=torch.float32)
        dense.numpy()[:] = self._scaler.standardized(numbers).T
        factors = None if weights is None else torch.from_numpy(weights)
        ids = Ids(self._names, torch.from_numpy(values), torch.from_numpy(offsets), factors)
        return Batch(ids, dense, torch.from_numpy(rows.labels()), self._weights(rows))

    def _weights(self, rows: EncodedRows) -> torch.Tensor | None:
        if (weights := rows.weights()) is None:
            return None
        return torch.from_numpy((weights.astype(np.float64) / self._mean_weight).astype(np.float32))


def span_of(ids: Ids, feature: str) -> slice:
    """Where a feature lies among the values."""
    first, offsets = ids.features.index(feature) * ids.batch_size, ids.offsets.numpy()
    return slice(offsets[first], offsets[first + ids.batch_size])


def _regrouped(windows: Iterable[EncodedRows], size: int) -> Iterator[EncodedRows]:
    left: EncodedRows | None = None
    for window in windows:
        if left:
            needed = size - len(left)
            left, window = EncodedRows.joined([left, window[:needed]]), window[needed:]
            if len(left) < size:
                continue
            yield left
        whole = len(window) // size * size
        for start in range(0, whole, size):
            yield window[start : start + size]
        left = window[whole:]
    if left:
        yield left
