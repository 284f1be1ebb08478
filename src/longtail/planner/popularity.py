"""How many distinct rows a batch touches, and how many of them a cache lacks, under a Zipf law."""

import functools

import numpy as np


class Popularity:
    """The `k`-th most frequent of `rows` ids is drawn in proportion to `k ** -skew`."""

    def __init__(self, rows: int, skew: float) -> None:
        # Ids of nearly equal frequency form a band, so the work grows only with log(rows).
        edges = np.unique(np.geomspace(1, rows + 1, 8 * rows.bit_length() + 1).round())
        self._counts = np.diff(edges)
        weights = np.sqrt(edges[:-1] * (edges[1:] - 1)) ** -skew
        self._chances = weights / (weights * self._counts).sum()
        self._rows = rows

    def distinct(self, draws: float) -> float:
        """The expected number of distinct ids among `draws`."""
        chances = np.minimum(self._chances, 1 - 1e-12)
        return min(draws, _rounded((-np.expm1(draws * np.log1p(-chances)) * self._counts).sum()))

    def misses(self, draws: float, cached: float) -> float:
        """The distinct ids among `draws` that are not in a warm cache of `cached` rows.

        This is Che's approximation of least-recently-used eviction: the cache holds the ids seen
        in the last `T` draws, for the `T` in which `cached` distinct ids are expected.
        """
        if cached >= self._rows:
            return 0.0
        log_windows, held = self._windows
        window = np.exp(np.interp(np.log(max(cached, 1e-3)), held, log_windows))
        absent = np.exp(-window * self._chances)
        return _rounded((absent * -np.expm1(-draws * self._chances) * self._counts).sum())

    @functools.cached_property
    def _windows(self) -> tuple[np.ndarray, np.ndarray]:
        """The logarithms of some numbers of draws, and of the distinct ids in each."""
        windows = np.geomspace(1, 20 / self._chances[-1], 96)
        seen = -np.expm1(-np.outer(windows, self._chances))
        return np.log(windows), np.log((seen * self._counts).sum(axis=1))


def _rounded(value: float) -> float:
    """Drops the last digits, in which one processor's `exp` differs from another's."""
    return float(f"{value:.6g}")
