"""Makes batches of which each rank reads only its own rows, and which no number of ranks changes.

A window's rows are cut into as many *lanes* as a batch has rows, and a batch draws one row from
each. So it has rows of all the window's pieces, and a rank's lanes are one stretch of the window.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from longtail.data.feed.hashing import scrambled
from longtail.data.feed.spool import Pieces
from longtail.data.schema.rows import EncodedRows


def lane_batches(
    pieces: Pieces, size: int, key: int, rank: int, ranks: int, skipped: int
) -> Iterator[EncodedRows]:
    """One rank's share of each batch after `skipped`, drawn by `key`. Only the last is smaller."""
    steps = -(-pieces.rows // size)
    windows = max(1, min(steps, pieces.window_count))
    lanes = np.arange(size * rank // ranks, size * (rank + 1) // ranks + 1)
    for first, last in pairwise(steps * at // windows for at in range(windows + 1)):
        if last <= skipped:
            continue
        start, stop = first * size, min(last * size, pieces.rows)
        bounds = start + lanes * (stop - start) // size
        rows, ends = pieces.stretch(int(bounds[0]), int(bounds[-1])), bounds[1:]
        places = bounds[:-1, None] + np.arange(last - first)  # [lanes, steps]
        draws = scrambled(places.ravel() ^ key).reshape(places.shape)
        draws[places >= ends[:, None]] = np.iinfo(np.uint64).max  # A lane may be one row short.
        places = np.take_along_axis(places, draws.argsort(axis=1), axis=1)
        for own in places.T[max(skipped - first, 0) :]:
            yield rows[own[own < ends] - bounds[0]]
