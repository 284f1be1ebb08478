"""Measures how each number is scaled and binned, and applies that."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.compiling import kernel
from longtail.data.schema import Scaling, Schema

_BINS = 64
_LIMIT = 8.0  # deviations; one wild value must not blow up a step or a score


def with_scaling(schema: Schema, sample: pa.RecordBatch) -> Schema:
    """The schema with its numbers measured on a fair sample of encoded rows."""
    fitted = {f.column.name: _fit(sample[f.name].to_numpy()) for f in schema.numbers}
    columns = tuple(replace(column, scaling=fitted.get(column.name)) for column in schema.columns)
    return replace(schema, columns=columns)


def _fit(numbers: NDArray[np.float32]) -> Scaling:
    present = numbers[~np.isnan(numbers)].astype(np.float64)
    if not len(present):
        return Scaling(0.0, 1.0, ())
    values, counts = np.unique(present, return_counts=True)
    cuts = np.arange(len(values) - 1)  # cut k parts values k and k + 1
    if len(values) > _BINS:
        # The commonest value, often 0, has its own bin and would else swallow most quantiles.
        commonest = counts.argmax()
        counts[commonest] = 0
        quantiles = np.searchsorted(counts.cumsum(), np.arange(1, _BINS) / _BINS * counts.sum())
        cuts = np.intersect1d(cuts, [*quantiles, commonest - 1, commonest])
    squashed = _squash(present)
    edges = (values[cuts] + values[cuts + 1]) / 2
    deviation = float(squashed.std()) if len(values) > 1 else 1.0
    return Scaling(float(squashed.mean()), deviation or 1.0, tuple(edges.tolist()))


def _squash(numbers: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.copysign(np.log1p(np.abs(numbers)), numbers))


def standardized(numbers: NDArray[np.float32], scaling: Scaling) -> NDArray[np.float32]:
    """A missing number is 0, the mean."""
    scaled = ((_squash(numbers) - scaling.mean) / scaling.deviation).clip(-_LIMIT, _LIMIT)
    return np.where(np.isnan(scaled), np.float32(0), scaled)


def binned(numbers: NDArray[np.float32], scaling: Scaling) -> NDArray[np.int64]:
    """How many edges lie below each number. A missing number has the bin after the last."""
    bins = np.empty(len(numbers), np.int64)
    _count_below(numbers, np.array(scaling.edges, np.float64), bins)
    return bins


@kernel
def _count_below(numbers: Any, edges: Any, bins: Any) -> None:
    # With so few edges, counting them in vectors beats a binary search's wrong guesses.
    for row in range(len(numbers)):
        number, count = numbers[row], 0
        for k in range(len(edges)):
            count += edges[k] < number
        bins[row] = len(edges) + 1 if np.isnan(number) else count
