"""First plans: each table takes its cheapest option, and the largest are placed first.

Splitting a table evens the ranks out but adds work, so a table is split only as far as it takes to
bring its shards under a cap, and several caps are tried. Where memory is short it gets a price,
which moves the tables that lose least to a leaner layout or a lower tier.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longtail.planner.options import Option
from longtail.planner.packing import Packing, Placement

# A shard's time, as a share of the least possible step.
_CAPS = (1.0, 0.6, 0.35, 1.4, 0.15)
# The share of all memory that the choices may fill, and of one device that a shard may.
_FILLS = ((1.0, 1.0), (0.95, 0.5), (0.85, 0.25), (0.7, 0.1), (0.4, 0.05))
_FORBIDDEN = 1e100


class Solution(NamedTuple):
    packing: Packing
    placements: list[Placement]


class Menu:
    """All tables' options, with their bounds as arrays of [tables, options]."""

    def __init__(self, options: Sequence[Sequence[Option]], empty: Packing) -> None:
        self.options, self.empty = options, empty
        self.world, hosts = len(empty.ns), len(empty.host)
        bounds = np.full((8, len(options), max(map(len, options))), _FORBIDDEN)
        for table, offered in enumerate(options):
            bounds[:, table, : len(offered)] = np.transpose(
                [
                    (o.peak_ns, o.local_ns, o.total_ns, o.peak_bytes, o.local_bytes, *o.total_bytes)
                    for o in offered
                ]
            )
        self.peak_ns, self.local_ns, self.total_ns, self.peak_bytes, self.local_bytes = bounds[:5]
        self.total_bytes = bounds[5:]
        self.capacity = np.array(empty.budget) * (self.world, hosts, hosts)
        self.total_ns[self.peak_bytes + self.local_bytes > empty.budget.device] = _FORBIDDEN
        self.least_ns = self._least_ns()

    def _least_ns(self) -> float:
        """No plan is much faster: its shards are no slower than it, and their work must fit."""
        alone = np.where(self.total_ns < _FORBIDDEN, self.peak_ns + self.local_ns, _FORBIDDEN)
        low = max(alone.min(axis=1).max(), self.total_ns.min(axis=1).sum() / self.world)
        high = _FORBIDDEN
        for _ in range(16):
            step = math.sqrt(low * high)
            work = np.where(alone <= step, self.total_ns, _FORBIDDEN).min(axis=1).sum() / self.world
            low, high = (low, step) if work <= step else (step, min(high, work))
        return float(low)


def first_plans(menu: Menu) -> Iterator[Solution]:
    tried, found = set(), 0
    for fill, largest in _FILLS:
        crowded = False
        for cap in _CAPS:
            excess = np.maximum(
                menu.peak_ns / (cap * menu.least_ns),
                menu.peak_bytes / (largest * menu.empty.budget.device),
            )
            costs, priced = _priced(menu, np.maximum(excess, 1), fill)
            crowded |= priced
            if (choices := costs.argmin(axis=1).tobytes()) not in tried:
                tried.add(choices)
                solution = _pack(menu, costs, 0.1 * menu.least_ns / menu.empty.budget.device)
                crowded |= solution is None or solution.packing.ns.max() > 1.1 * menu.least_ns
                if solution is not None:
                    found += 1
                    yield solution
        if found >= 2 * len(_CAPS) or (found and not crowded):
            return
    if not found:
        # Time no longer matters. Even out the memory, or else fill each device in turn.
        sizes = menu.total_bytes / np.maximum(menu.capacity, 1)[:, None, None]
        for spread in (0.0, 0.1, 1.0):
            costs = sizes.sum(axis=0) + spread * menu.peak_bytes / menu.empty.budget.device
            costs[menu.total_ns >= _FORBIDDEN] = _FORBIDDEN
            for byte_ns in (1e6, -1e6):
                if solution := _pack(menu, costs, byte_ns, by_memory=True):
                    yield solution
                    return


def _priced(menu: Menu, excess: np.ndarray, fill: float) -> tuple[np.ndarray, bool]:
    """The options' costs, at prices under which the cheapest fit. Also whether any was needed."""
    # The penalty is steep enough to act as a cap, yet orders the options that are all above it.
    work = menu.total_ns * np.square(np.square(excess.clip(max=1e6)))
    tables, prices = np.arange(len(work)), np.zeros(3)
    least = 1e-3 * menu.least_ns * menu.world / np.maximum(menu.capacity, 1)
    costs = work
    for attempt in range(80):
        over = menu.total_bytes[:, tables, costs.argmin(axis=1)].sum(axis=1) > fill * menu.capacity
        if not over.any():
            break
        prices[over] = np.maximum(prices * (1.3 if attempt < 50 else 2), least)[over]
        costs = work + sum(p * size for p, size in zip(prices, menu.total_bytes, strict=True) if p)
    return costs, bool(prices.any())


def _pack(
    menu: Menu, costs: np.ndarray, byte_ns: float, by_memory: bool = False
) -> Solution | None:
    preferences = costs.argsort(axis=1, kind="stable")
    firsts = [offered[at] for offered, at in zip(menu.options, preferences[:, 0], strict=True)]
    budget = menu.empty.budget

    def urgency(table: int) -> tuple[bool, float]:
        """Tables with no choice of site go first, so that the others can fit around them."""
        option = firsts[table]
        size = max(
            0 if by_memory else option.peak_ns / menu.least_ns,
            option.peak_bytes / budget.device,
            option.total_bytes[1] / option.blocks / max(budget.host, 1),
            option.total_bytes[2] / option.blocks / max(budget.ssd, 1),
        )
        return len(option.sites.ranks) > option.blocks, -size

    packing = menu.empty.copy()
    packing.promised = sum(option.local_bytes for option in firsts)
    placements = {}
    for table in sorted(range(len(firsts)), key=urgency):
        packing.promised -= firsts[table].local_bytes
        room = budget.device - packing.promised - packing.device.min()
        fits = menu.peak_bytes[table] + menu.local_bytes[table] <= room
        for at in preferences[table][fits[preferences[table]]]:
            if placed := packing.place(menu.options[table][at], byte_ns):
                packing, placements[table] = placed
                break
        else:
            return None
    return Solution(packing, [placements[table] for table in range(len(firsts))])
