"""Measures how each number is scaled and binned, and applies that."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.data.compiling import kernel
from longtail.data.intrinsics import FLOATS, count_bits, floats_below
from longtail.data.schema.columns import Scaling, Schema

_LIMIT = np.float32(8)  # deviations; one wild value must not blow up a step or a score


def with_scaling(schema: Schema, sample: NDArray[np.float32]) -> Schema:
    """The schema with its numbers measured on a fair `sample`, which is `[numbers, rows]`."""
    pairs = zip(schema.numbers, sample, strict=True)
    fitted = {column.name: _fit(numbers, schema.bins) for column, numbers in pairs}
    columns = tuple(replace(column, scaling=fitted.get(column.name)) for column in schema.columns)
    return replace(schema, columns=columns)


def _fit(numbers: NDArray[np.float32], bins: int) -> Scaling:
    present = numbers[~np.isnan(numbers)].astype(np.float64)
    if not len(present):
        return Scaling(0.0, 1.0, ())
    values, counts = np.unique(present, return_counts=True)
    cuts = np.arange(len(values) - 1 if bins else 0)  # cut k parts values k and k + 1
    if len(values) > bins > 0:
        # The commonest value, often 0, has its own bin and would else swallow most quantiles.
        commonest = counts.argmax()
        counts[commonest] = 0
        quantiles = np.searchsorted(counts.cumsum(), np.arange(1, bins) / bins * counts.sum())
        cuts = np.unique([*quantiles, commonest - 1, commonest])
        cuts = cuts[(cuts >= 0) & (cuts < len(values) - 1)]
    squashed = np.copysign(np.log1p(np.abs(present)), present)
    edges = (values[cuts] + values[cuts + 1]) / 2
    deviation = float(squashed.std()) if len(values) > 1 else 1.0
    return Scaling(float(squashed.mean()), deviation or 1.0, tuple(edges.tolist()))


class Scaler:
    """Applies a schema's scaling to `[numbers, rows]` at once."""

    def __init__(self, schema: Schema) -> None:
        scalings = [column.scaling for column in schema.numbers if column.scaling]
        assert len(scalings) == len(schema.numbers)
        self._means = np.array([scaling.mean for scaling in scalings], np.float32)
        self._deviations = np.array([s.deviation for s in scalings], np.float32)
        self._counts = np.array([len(scaling.edges) for scaling in scalings], np.int64)
        self._edges = np.full((len(scalings), self._counts.max(initial=0) + FLOATS), np.inf, "f4")
        for own, scaling in zip(self._edges, scalings, strict=True):
            # Rounded down, an edge has the same float32 numbers above it.
            nearest = np.array(scaling.edges, np.float32)
            above = nearest > np.array(scaling.edges)
            own[: len(nearest)] = np.where(above, np.nextafter(nearest, -np.inf), nearest)

    def standardized(self, numbers: NDArray[np.float32]) -> NDArray[np.float32]:
        """A missing number is 0, the mean."""
        scaled = np.log1p(np.fmax(np.abs(numbers), 0))  # without NaN, which slows numpy's down
        _standardize(numbers, scaled, self._means, self._deviations)
        return scaled

    def write_bins(
        self, numbers: NDArray[np.float32], out: NDArray[np.int64], places: NDArray[np.int64]
    ) -> None:
        """Writes how many edges lie below each number, from its column's place in `out` on.

        A missing number has the bin after the last.
        """
        _count_below(numbers, self._edges, self._counts, places, out)


@kernel
def _standardize(numbers: Any, logs: Any, means: Any, deviations: Any) -> None:
    for column in range(len(numbers)):
        own, out = numbers[column], logs[column]
        mean, deviation = means[column], deviations[column]
        for row in range(len(own)):
            scaled = np.divide(np.copysign(out[row], own[row]) - mean, deviation)
            out[row] = np.float32(0) if np.isnan(own[row]) else min(max(scaled, -_LIMIT), _LIMIT)


@kernel
def _count_below(numbers: Any, edges: Any, counts: Any, places: Any, out: Any) -> None:
    # With so few edges, counting them in vectors beats a binary search's wrong guesses.
    for column in range(len(places)):
        own, count, bins = edges[column], counts[column], out[places[column] :]
        for row, number in enumerate(numbers[column]):
            below = np.isnan(number) * (count + 1)
            for at in range(0, count, FLOATS):
                below += count_bits(floats_below(own, at, number))
            bins[row] = below
