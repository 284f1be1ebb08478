"""Every table's options as arrays, from which the search reads its bounds."""

import math
from collections.abc import Sequence

import numpy as np

from longtail.planner.options import Option
from longtail.planner.packing import Packing

# Stands for an option that is absent or cannot fit. Unlike infinity, it survives arithmetic.
FORBIDDEN = 1e100


class SearchSpace:
    """Arrays are [tables, options], and are named as in `Option`."""

    def __init__(self, options: Sequence[Sequence[Option]], empty: Packing) -> None:
        self.options, self.empty = options, empty
        self.world, hosts = len(empty.ns), len(empty.host)
        bounds = np.full((8, len(options), max(map(len, options))), FORBIDDEN)
        self._last_rank = np.zeros(bounds.shape[1:], int)
        self.is_split = np.zeros(bounds.shape[1:], bool)
        for table, offered in enumerate(options):
            bounds.T[: len(offered), table] = [
                (o.peak_ns, o.local_ns, o.total_ns, o.peak_bytes, o.local_bytes, *o.total_bytes)
                for o in offered
            ]
            self._last_rank[table, : len(offered)] = [o.busy_ranks - 1 for o in offered]
            self.is_split[table, : len(offered)] = [o.blocks > 1 for o in offered]
        self.peak_ns, self.local_ns, self.total_ns, self.peak_bytes, self.local_bytes = bounds[:5]
        self.total_bytes = bounds[5:]
        """[3, tables, options]: on devices, in host memory and on SSD, like `capacity`."""
        self.capacity = np.array(empty.budget) * (self.world, hosts, hosts)
        self._rank_ns = self.peak_ns + self.local_ns
        self._rank_bytes = self.peak_bytes + self.local_bytes
        self.total_ns[self._rank_bytes > empty.budget.device] = FORBIDDEN
        self.least_ns = self._least_ns()

    def at_best(self, packing: Packing, table: int) -> tuple[np.ndarray, np.ndarray]:
        """For each option, the time and bytes of its worst rank if it got the emptiest ranks."""
        last = self._last_rank[table]
        return (
            np.sort(packing.ns)[last] + self._rank_ns[table],
            np.sort(packing.device)[last] + self._rank_bytes[table],
        )

    def _least_ns(self) -> float:
        """No plan is much faster: its shards are no slower than it, and their work must fit."""
        alone = np.where(self.total_ns < FORBIDDEN, self._rank_ns, FORBIDDEN)
        low = max(alone.min(axis=1).max(), self.total_ns.min(axis=1).sum() / self.world)
        high = FORBIDDEN
        for _ in range(16):
            step = math.sqrt(low * high)
            work = np.where(alone <= step, self.total_ns, FORBIDDEN).min(axis=1).sum() / self.world
            low, high = (low, step) if work <= step else (step, min(high, work))
        return float(low)
