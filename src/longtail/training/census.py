"""How many ids each feature has, for deciding where its table goes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from longtail.data.distinct import DistinctCount
from longtail.data.schema import Feature
from longtail.data.spool import Chunk, Spool, count_rows
from longtail.training.progress import Progress

_ROWS_AT_ONCE = 16_384


class Count(NamedTuple):
    distinct: int
    per_row: float


def count_ids(
    spool: Spool,
    chunks: Sequence[Chunk],
    features: Sequence[Feature],
    all_rows: int,
    progress: Progress,
) -> dict[str, Count]:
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
        features[at].name: Count(extended(count.estimate(), at_half[at]), totals[at] / rows)
        for at, count in counted.items()
    }
