"""Counts distinct ids in bounded memory, from the smallest of their hashes."""

import numpy as np
from numpy.typing import NDArray

from longtail.data.hashing import scrambled


class DistinctCount:
    """Exact below `kept` ids. Past that the standard error is `kept ** -0.5`: 0.8% by default."""

    def __init__(self, kept: int = 1 << 14) -> None:
        self._kept = kept
        self._smallest = np.empty(0, np.uint64)

    def add(self, ids: NDArray[np.int64]) -> None:
        hashes = scrambled(ids)
        if len(self._smallest) == self._kept:
            hashes = hashes[hashes < self._smallest[-1]]
        hashes = np.sort(np.concatenate([self._smallest, hashes]))
        is_new = np.ones(len(hashes), np.bool_)
        is_new[1:] = hashes[1:] != hashes[:-1]
        self._smallest = hashes[is_new][: self._kept].copy()

    def estimate(self) -> int:
        if len(self._smallest) < self._kept:
            return len(self._smallest)
        return round((self._kept - 1) * 2**64 / int(self._smallest[-1]))
