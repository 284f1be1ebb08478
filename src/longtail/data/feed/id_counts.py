"""How many ids each feature has, for deciding where its table goes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.core.progress import Progress
from longtail.data.feed.hashing import scrambled
from longtail.data.feed.spool import Chunk, Spool, count_rows
from longtail.data.schema.columns import Feature

_ROWS_AT_ONCE = 16_384


class IdCount(NamedTuple):
    distinct: int
    per_row: float


class DistinctCount:
    """Counts in bounded memory, from the smallest hashes.

    It is exact below `kept` ids. Past that the standard error is `kept ** -0.5`: 0.8% by default.
    """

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


def count_ids(
    spool: Spool,
    chunks: Sequence[Chunk],
    features: Sequence[Feature],
    all_rows: int,
    progress: Progress,
) -> dict[str, IdCount]:
    """By feature, but for bins and times. Where `chunks` hold fewer than `all_rows`, distinct ids
    are taken to go on growing by the same power of the rows."""
    counted = {at: DistinctCount() for at, feature in enumerate(features) if feature.rows is None}
    totals, at_half = dict.fromkeys(counted, 0), dict.fromkeys(counted, 0)
    rows, done, half = count_rows(chunks), 0, 0
    step = min(_ROWS_AT_ONCE, rows // 4 + 1)
    progress.start("Counting ids")
    for window in spool.windows(chunks):
        for start in range(0, len(window), step):
            some = window[start : start + step]
            values, offsets, _ = some.bags()
            for at, count in counted.items():
                count.add(ids := values[offsets[at * len(some)] : offsets[(at + 1) * len(some)]])
                totals[at] += len(ids)
            done += len(some)
            if not half and 2 * done >= rows:
                half, at_half = done, {at: count.estimate() for at, count in counted.items()}
            progress.update(done / rows, done)

    def extended(distinct: int, before: int) -> int:
        power = math.log(distinct / before, rows / half) if before and half < rows else 1
        return round(distinct * math.pow(all_rows / rows, min(power, 1)))

    return {
        features[at].name: IdCount(extended(count.estimate(), at_half[at]), totals[at] / rows)
        for at, count in counted.items()
    }
