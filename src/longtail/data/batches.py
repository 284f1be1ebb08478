"""Encoded rows to the tensors that a model takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from longtail.core.ids import Ids
from longtail.data.encode import LABEL
from longtail.data.scaling import binned, standardized
from longtail.data.schema import Schema


@dataclass(frozen=True)
class Batch:
    ids: Ids
    numbers: torch.Tensor  # [batch, numbers]
    labels: torch.Tensor | None  # [batch]

    def __len__(self) -> int:
        return len(self.numbers)

    def to(self, device: torch.device) -> "Batch":
        labels = None if self.labels is None else self.labels.to(device)
        return Batch(self.ids.to(device), self.numbers.to(device), labels)


def scrambled(ids: NDArray[np.int64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer. Saved runs rely on it."""
    mixed = ids.view(np.uint64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> 31))


def bucket(ids: NDArray[np.int64], buckets: int) -> NDArray[np.int64]:
    """The row of each id in a fixed table."""
    return (scrambled(ids) % np.uint64(buckets)).view(np.int64)


def shared_batches(
    windows: Iterable[pa.RecordBatch],
    schema: Schema,
    size: int,
    buckets: int | None,
    *,
    rank: int,
    ranks: int,
    skipped: int,
) -> Iterator[Batch]:
    """One rank's rows of each of `batches`, after the first `skipped` of those.

    Every rank gets as many batches as the others, so one may be empty.
    """
    rows = 0

    def own() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for window in windows:
            first, rows = max(rows, skipped * size), rows + len(window)
            if first < rows:
                window = window[len(window) - (rows - first) :]
                if ranks > 1:
                    window = window.filter(np.arange(first, rows) % size % ranks == rank)
                yield window

    own_size, made = len(range(rank, size, ranks)), skipped
    for batch in batches(
        (window for window in own() if len(window)), schema, own_size or 1, buckets
    ):
        made += 1
        yield batch
    names, none = (
        tuple(feature.name for feature in schema.features),
        torch.zeros(1, dtype=torch.int64),
    )
    weighted = any(feature.part == "weighted" for feature in schema.features)
    for _ in range(made, -(-rows // size)):
        ids = Ids(names, none[:0], none, torch.empty(0) if weighted else None)
        yield Batch(ids, torch.empty(0, len(schema.numbers)), torch.empty(0))


def batches(
    windows: Iterable[pa.RecordBatch], schema: Schema, size: int, buckets: int | None
) -> Iterator[Batch]:
    """The rows in order, in batches of `size`; only the last may be smaller."""
    span = size * max(1, 16_384 // size)  # rows converted at once: they stay in cache
    left = None
    for window in windows:
        if left is not None:
            needed = size - len(left)
            left = pa.Table.from_batches([left, window[:needed]]).combine_chunks().to_batches()[0]
            if len(left) < size:
                continue
            yield from _cut(left, schema, size, buckets)
            window = window[needed:]
        whole = len(window) // size * size
        for start in range(0, whole, span):
            yield from _cut(window[start : min(start + span, whole)], schema, size, buckets)
        left = window.take(np.arange(whole, len(window))) if whole < len(window) else None
    if left is not None:
        yield from _cut(left, schema, size, buckets)


def _aligned(values: NDArray[np.float32]) -> torch.Tensor:
    """Products round by their operands' alignment, which must not depend on where an epoch resumed.

    numpy makes the copy, since torch would start a second pool of threads for this one.
    """
    tensor = torch.empty(values.shape, dtype=torch.float32)
    tensor.numpy()[:] = values
    return tensor


def _cut(rows: pa.RecordBatch, schema: Schema, size: int, buckets: int | None) -> Iterator[Batch]:
    features = schema.features
    bags: list[tuple[NDArray[np.int64], NDArray[np.int64]]] = []  # ids and offsets, by feature
    numbers, weights = [], {}
    one_each = np.arange(len(rows) + 1)
    for feature in features:
        column, offsets = rows[feature.name], one_each
        if feature.is_jagged:
            offsets = column.offsets.to_numpy()
            column, offsets = column.flatten(), offsets - offsets[0]
        if feature.part == "weighted":
            column, weights[len(bags)] = column.field("id"), column.field("weight").to_numpy()
        values = column.to_numpy()
        if feature.part == "bin":
            assert feature.column.scaling is not None
            numbers.append(standardized(values, feature.column.scaling))
            values = binned(values, feature.column.scaling)
        elif buckets and feature.rows is None:
            values = bucket(values, buckets)
        bags.append((values, offsets))
    dense = np.stack(numbers, axis=1) if numbers else np.empty((len(rows), 0), np.float32)
    labels = rows[LABEL].to_numpy().copy() if LABEL in rows.schema.names else None
    jagged = any(feature.is_jagged for feature in features)
    feature_names = tuple(feature.name for feature in features)

    for start in range(0, len(rows), size):
        end = min(start + size, len(rows))
        spans = [slice(offsets[start], offsets[end]) for _, offsets in bags]
        values = np.concatenate([ids[span] for (ids, _), span in zip(bags, spans, strict=True)])
        factors = None
        if weights:
            parts = [
                weights[at][span] if at in weights else np.ones(span.stop - span.start, np.float32)
                for at, span in enumerate(spans)
            ]
            factors = torch.from_numpy(np.concatenate(parts))
        bounds = np.arange(len(bags) * (end - start) + 1)
        if jagged:
            np.cumsum([np.diff(offsets[start : end + 1]) for _, offsets in bags], out=bounds[1:])
        yield Batch(
            Ids(feature_names, torch.from_numpy(values), torch.from_numpy(bounds), factors),
            _aligned(dense[start:end]),
            None if labels is None else torch.from_numpy(labels[start:end]),
        )
