"""Puts a price on memory where it is short, so that the tables which lose least give way."""

import math
from typing import NamedTuple

import numpy as np

from longtail.planner.menu import FORBIDDEN, Menu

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


def priced(menu: Menu, fill: float) -> Choices:
    """Finds the lowest prices at which the cheapest options take at most `fill` of each memory."""
    tables = np.arange(len(menu.options))
    # An option with too slow a shard will not be taken in the end, and large shards pack badly.
    excess = menu.world * np.maximum(menu.peak_ns + menu.local_ns - 1.1 * menu.least_ns, 0)
    if menu.world > 1:
        excess += menu.total_ns * np.clip(4 * menu.peak_bytes / menu.empty.budget.device - 1, 0, 3)
    excess[menu.total_ns >= FORBIDDEN] = 0

    def fits(costs: np.ndarray, kind: int) -> bool:
        used = menu.total_bytes[kind][tables, costs.argmin(axis=1)].sum()
        return bool(used <= fill * menu.capacity[kind])

    def settle(costs: np.ndarray, kind: int) -> np.ndarray:
        """Tables priced out of one tier crowd the next, so each price settles those below it."""
        if kind == len(menu.capacity):
            return costs
        if fits(free := settle(costs, kind + 1), kind):
            return free
        unit = menu.total_bytes[kind] * (menu.least_ns * menu.world / max(menu.capacity[kind], 1))
        low, high = _LOWEST, _HIGHEST
        best = settle(costs + high * unit, kind + 1)
        for _ in range(_HALVINGS if fits(best, kind) else 0):
            price = math.sqrt(low * high)
            if fits(trial := settle(costs + price * unit, kind + 1), kind):
                best, high = trial, price
            else:
                low = price
        return best

    costs = settle(menu.total_ns + excess, 0)
    firsts = costs.argmin(axis=1)
    mean_ns = max(menu.least_ns, menu.total_ns[tables, firsts].sum() / menu.world)
    mean_bytes = menu.total_bytes[0][tables, firsts].sum() / menu.world
    return Choices(costs - excess, firsts, float(mean_ns), float(mean_bytes))
