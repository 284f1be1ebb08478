"""Puts a price on memory where it is short, so that the tables which lose least give way."""

import math
from typing import NamedTuple

import numpy as np

from longtail.planner.search_space import FORBIDDEN, SearchSpace

# The price of all of one kind of memory, as a multiple of all the work.
_LOWEST, _HIGHEST = 1e-3, 1e7
_HALVINGS = 9


class Choices(NamedTuple):
    costs: np.ndarray
    """[tables, options]: the work, with the price of the memory."""
    firsts: np.ndarray
    """The option that each table would take."""
    mean_ns: float
    mean_bytes: float


def priced(space: SearchSpace, fill: float) -> Choices:
    """Finds the lowest prices at which the cheapest options take at most `fill` of each memory."""
    tables = np.arange(len(space.options))
    # An option with too slow a shard will not be taken in the end, and large shards pack badly.
    excess = space.world * np.maximum(space.peak_ns + space.local_ns - 1.1 * space.least_ns, 0)
    if space.world > 1:
        excess += space.total_ns * np.clip(
            4 * space.peak_bytes / space.empty.budget.device - 1, 0, 3
        )
    excess[space.total_ns >= FORBIDDEN] = 0

    def fits(costs: np.ndarray, kind: int) -> bool:
        used = space.total_bytes[kind][tables, costs.argmin(axis=1)].sum()
        return bool(used <= fill * space.capacity[kind])

    def settle(costs: np.ndarray, kind: int) -> np.ndarray:
        """Tables priced out of one tier crowd the next, so each price settles those below it."""
        if kind == len(space.capacity):
            return costs
        if fits(free := settle(costs, kind + 1), kind):
            return free
        unit = space.total_bytes[kind] * (
            space.least_ns * space.world / max(space.capacity[kind], 1)
        )
        low, high = _LOWEST, _HIGHEST
        best = settle(costs + high * unit, kind + 1)
        for _ in range(_HALVINGS if fits(best, kind) else 0):
            price = math.sqrt(low * high)
            if fits(trial := settle(costs + price * unit, kind + 1), kind):
                best, high = trial, price
            else:
                low = price
        return best

    costs = settle(space.total_ns + excess, 0)
    firsts = costs.argmin(axis=1)
    mean_ns = max(space.least_ns, space.total_ns[tables, firsts].sum() / space.world)
    mean_bytes = space.total_bytes[0][tables, firsts].sum() / space.world
    return Choices(costs - excess, firsts, float(mean_ns), float(mean_bytes))
