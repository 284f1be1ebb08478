"""First plans: the largest tables go first, each in the way that adds the least work.

Splitting a table evens the ranks out but adds work, so a table is split only as far as it takes to
keep its ranks under a target for time and one for memory. Several targets are tried.
"""

import math
from collections.abc import Iterator

import numpy as np

from longtail.planner.packing import MEMORY_WEIGHT, SPLIT_WEIGHT, Aim, Assignment, Packing, Solution
from longtail.planner.prices import Choices, priced
from longtail.planner.search_space import FORBIDDEN, SearchSpace

# A rank's time and device memory, as multiples of the least that the mean can be.
_TARGETS = (
    (1.1, 1.2),
    (1.06, 1.5),
    (1.14, 1.5),
    (1.18, 1.2),
    (1.06, 1.2),
    (1.14, 1.2),
    (1.25, 1.2),
    (1.05, 4.0),
)
# The most time that is given up for evener memory, as a multiple of the fastest plan's.
_PATIENCE = 1.15
# The share of all memory that the tables' choices may fill, since packing wastes some.
_FILLS = (0.92, 0.97, 0.85, 0.75, 0.6)
# How many tables the first plans may place in all.
_EFFORT = 4000
_OPTIONS_COMPARED = 4
# A table that is split further than expected needs larger local buffers than were promised.
_MARGIN = 0.15
_MEMORY_ALONE = 1e6


def first_plan(space: SearchSpace) -> Solution | None:
    """Of the nearly fastest plans, the one whose step times its fullest device is least."""
    found: list[Solution] = []
    fastest, effort = math.inf, 0
    for choices, slack, spread in _attempts(space):
        if choices.mean_ns > fastest:
            continue
        target_bytes = max(spread * choices.mean_bytes, space.empty.budget.device / 20)
        if solution := _pack(space, choices, slack * choices.mean_ns, target_bytes):
            found.append(solution)
            fastest = min(fastest, solution.packing.slowest)
        effort += len(space.options)
        if effort >= _EFFORT * (1 if found else 2):
            break
    near = (solution for solution in found if solution.packing.slowest <= _PATIENCE * fastest)
    best = min(near, key=lambda solution: solution.packing.score(ceiling=0), default=None)
    return best or _leanest_plan(space)


def _attempts(space: SearchSpace) -> Iterator[tuple[Choices, float, float]]:
    seen: dict[bytes, Choices] = {}
    for fill in _FILLS:
        choices = priced(space, fill)
        if seen.setdefault(choices.firsts.tobytes(), choices) is choices:
            yield choices, *_TARGETS[0]
    for target in _TARGETS[1:]:
        for choices in seen.values():
            yield choices, *target


def _leanest_plan(space: SearchSpace) -> Solution | None:
    """Time no longer matters. Evens out the memory, or else fills each device in turn."""
    budget = space.empty.budget.device
    sizes = (space.total_bytes / np.maximum(space.capacity, 1)[:, None, None]).sum(axis=0)
    for spread in (0.0, 0.1, 1.0):
        costs = sizes + spread * space.peak_bytes / budget
        costs[space.total_ns >= FORBIDDEN] = FORBIDDEN
        choices = Choices(costs, costs.argmin(axis=1), 0, budget)
        for byte_ns in (_MEMORY_ALONE, -_MEMORY_ALONE):
            if solution := _pack(space, choices, math.inf, budget, byte_ns):
                return solution
    return None


def _pack(
    space: SearchSpace, choices: Choices, target_ns: float, target_bytes: float, byte_ns: float = 0
) -> Solution | None:
    firsts = [offered[at] for offered, at in zip(space.options, choices.firsts, strict=True)]
    budget = space.empty.budget
    target_bytes = min(target_bytes, budget.device)
    byte_ns = byte_ns or Aim.of(target_ns, target_bytes, choices.mean_bytes / budget.device).byte_ns
    split_price = SPLIT_WEIGHT * choices.mean_ns * space.world / len(firsts)

    def urgency(table: int) -> tuple[bool, float]:
        """Tables with no choice of site go first, so that the others can fit around them."""
        option = firsts[table]
        size = max(
            option.total_ns / target_ns,
            option.total_bytes[0] / target_bytes,
            option.total_bytes[1] / max(budget.host, 1),
            option.total_bytes[2] / max(budget.ssd, 1),
        )
        return len(option.sites.ranks) > 1, -size

    order = sorted(range(len(firsts)), key=urgency)
    byte_price = 2 * MEMORY_WEIGHT * choices.mean_ns / target_bytes
    packing = space.empty.copy()
    # Every rank pays the local costs of the tables still to come, so room is kept for them.
    packing.promised = sum(option.local_bytes for option in firsts)
    target_ns -= sum(option.local_ns for option in firsts)
    target_bytes -= packing.promised
    assignments = {}
    for table in order:
        first = firsts[table]
        packing.promised -= first.local_bytes
        packing.margin = _MARGIN * packing.promised if target_ns < math.inf else 0
        target_ns = max(target_ns, packing.slowest) + first.local_ns
        target_bytes = max(target_bytes, packing.fullest) + first.local_bytes
        costs = choices.costs[table] + split_price * space.is_split[table]
        aim = Aim(byte_ns, target_ns, max(target_bytes, 1))
        placed = _cheapest(space, packing, table, costs, aim, byte_price)
        if placed is None:
            return None
        packing, assignments[table] = placed
    return Solution(packing, [assignments[table] for table in range(len(firsts))])


def _cheapest(
    space: SearchSpace, packing: Packing, table: int, costs: np.ndarray, aim: Aim, byte_price: float
) -> tuple[Packing, Assignment] | None:
    """Overshooting a target holds up every rank, so it costs as much as that work on each."""
    ns, size = space.at_best(packing, table)
    over = np.maximum(ns - aim.target_ns, 0) + byte_price * np.maximum(size - aim.target_bytes, 0)
    bounds = costs + space.world * over
    order = bounds.argsort(kind="stable")
    best, least, compared = None, math.inf, 0
    for at in order[size[order] <= packing.budget.device - packing.promised].tolist():
        if bounds[at] >= least or compared == _OPTIONS_COMPARED:
            break
        if placed := packing.place(space.options[table][at], aim):
            compared += 1
            late = max(placed[0].slowest - aim.target_ns, 0)
            heavy = max(placed[0].fullest - aim.target_bytes, 0)
            if (cost := costs[at] + space.world * (late + byte_price * heavy)) < least:
                best, least = placed, cost
    return best
