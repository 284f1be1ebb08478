"""How many ids each feature has, for deciding where its table goes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.hashing import scrambled
from longtail.data.feed.spool import Chunk, Pieces, Spool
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
        self.smallest = np.empty(0, np.uint64)

    def add(self, ids: NDArray[np.int64]) -> None:
        self.add_hashes(scrambled(ids))

    def add_hashes(self, hashes: NDArray[np.uint64]) -> None:
        if len(self.smallest) == self._kept:
            hashes = hashes[hashes < self.smallest[-1]]
        hashes = np.sort(np.concatenate([self.smallest, hashes]))
        is_new = np.ones(len(hashes), np.bool_)
        is_new[1:] = hashes[1:] != hashes[:-1]
        self.smallest = hashes[is_new][: self._kept].copy()

    def estimate(self) -> int:
        if len(self.smallest) < self._kept:
            return len(self.smallest)
        return round((self._kept - 1) * 2**64 / int(self.smallest[-1]))


def count_ids(
    spool: Spool,
    chunks: Sequence[Chunk],
    features: Sequence[Feature],
    all_rows: int,
    progress: Progress,
    team: Team,
) -> dict[str, IdCount]:
    """By feature, but for bins and times. Where `chunks` hold fewer than `all_rows`, distinct ids
    are taken to go on growing by the same power of the rows. Collective."""
    counted = {at: DistinctCount() for at, feature in enumerate(features) if feature.rows is None}
    pieces, totals, done = Pieces(spool, chunks, None), np.zeros(len(features), np.int64), 0
    rows, half, estimates = pieces.rows, (pieces.rows + 1) // 2, []
    step = min(_ROWS_AT_ONCE, -(-rows // pieces.window_count))
    progress.start("Counting ids")
    for first, count in ((0, half), (half, rows - half)):
        start, stop = (first + count * (team.rank + end) // team.size for end in (0, 1))
        for some in (pieces.stretch(at, min(at + step, stop)) for at in range(start, stop, step)):
            values, offsets, _ = some.bags()
            totals += np.diff(bounds := offsets[:: len(some)])
            for at, own in counted.items():
                own.add(values[bounds[at] : bounds[at + 1]])
            done += len(some) * team.size
            progress.update(min(done / rows, 1), done)
        by_rank = team.gather([own.smallest for own in counted.values()])
        for own, *hashes in zip(counted.values(), *by_rank, strict=True):
            own.add_hashes(np.concatenate(hashes))
        estimates.append({at: own.estimate() for at, own in counted.items()})
    means = (np.sum(team.gather(totals), axis=0) / rows).tolist()

    def extended(distinct: int, before: int) -> int:
        power = math.log(distinct / before, rows / half) if before and half < rows else 1
        return round(distinct * math.pow(all_rows / rows, min(power, 1)))

    halfway, whole = estimates
    return {features[at].name: IdCount(extended(whole[at], halfway[at]), means[at]) for at in whole}
