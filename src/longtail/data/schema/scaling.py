"""Measures how each number is scaled and binned, and applies that."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.data.compiling import kernel
from longtail.data.intrinsics import FLOATS, count_bits, floats_below
from longtail.data.schema.columns import BINS, Scaling, Schema, VectorScaling

_LIMIT = np.float32(8)  # deviations; one wild value must not blow up a step or a score
_MOST_CODES = 128  # so few values may be a category's codes, of which no two should share a bin
_VECTOR_VARIANCE = 32  # at most, over all its numbers; a long one would else drown the other inputs


def with_scaling(schema: Schema, sample: NDArray[np.float32]) -> Schema:
    """The schema with its numbers measured on a fair `sample`, which is `[numbers, rows]`."""
    few = schema.bins if schema.is_legacy or schema.bins < BINS else max(schema.bins, _MOST_CODES)
    fitted, at = {}, 0
    for column in schema.numbers:
        fitted[column.name] = replace(column, scaling=_fit(sample[at], schema.bins, few))
        at += 1
    for column in schema.vectors:
        scaling = _fit_vector(sample[at : at + column.width])
        fitted[column.name] = replace(column, vector_scaling=scaling)
        at += column.width
    return replace(schema, columns=tuple(fitted.get(own.name, own) for own in schema.columns))


def _fit_vector(numbers: NDArray[np.float32]) -> VectorScaling:
    present = np.ma.masked_invalid(numbers.astype(np.float64))
    deviations = present.std(axis=1).filled(0)
    deviations[deviations < 1e-30] = deviations.max() if deviations.max() >= 1e-30 else 1
    deviations *= max(1, len(numbers) / _VECTOR_VARIANCE) ** 0.5
    return VectorScaling(tuple(present.mean(axis=1).filled(0).tolist()), tuple(deviations.tolist()))


def _fit(numbers: NDArray[np.float32], bins: int, few: int) -> Scaling:
    """Each of so `few` values has a bin of its own."""
    present = numbers[~np.isnan(numbers)].astype(np.float64)
    if not len(present):
        return Scaling(0.0, 1.0, ())
    values, counts = np.unique(present, return_counts=True)
    cuts = np.arange(len(values) - 1 if bins else 0)  # cut k parts values k and k + 1
    if len(values) > few > 0:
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
        vectors = [column.vector_scaling for column in schema.vectors if column.vector_scaling]
        means = [[own.mean for own in scalings], *(own.means for own in vectors)]
        deviations = [[own.deviation for own in scalings], *(own.deviations for own in vectors)]
        self._means, self._deviations = (
            np.hstack(means, dtype="f4"),
            np.hstack(deviations, dtype="f4"),
        )
        self._counts = np.array([len(scaling.edges) for scaling in scalings], np.int64)
        self._edges = np.full((len(scalings), self._counts.max(initial=0) + FLOATS), np.inf, "f4")
        for own, scaling in zip(self._edges, scalings, strict=True):
            # Rounded down, an edge has the same float32 numbers above it.
            nearest = np.array(scaling.edges, np.float32)
            above = nearest > np.array(scaling.edges)
            own[: len(nearest)] = np.where(above, np.nextafter(nearest, -np.inf), nearest)

    def standardized(self, numbers: NDArray[np.float32]) -> NDArray[np.float32]:
        """A missing number is 0, the mean."""
        scaled = np.fmax(np.abs(numbers), 0)  # without NaN, which slows numpy's logarithm down
        np.log1p(squashed := scaled[: len(self._counts)], out=squashed)  # vectors stay linear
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
def _standardize(numbers: Any, sizes: Any, means: Any, deviations: Any) -> None:
    for column in range(len(numbers)):
        own, out = numbers[column], sizes[column]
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
