"""Branch and bound over every assignment, for the small problems where greed errs most."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from longtail.planner.options import Option, sites_in_reach
from longtail.planner.packing import Assignment, Packing, Solution
from longtail.planner.search_space import SearchSpace

_MOST_RANKS = 8
_MOST_TABLES = 10
_MOST_PLACEMENTS = 4000
_MOST_NODES = 4000
# A plan must be this much faster to replace one that is known.
_GAIN = 0.99


def refine(space: SearchSpace, known: Solution | None) -> Solution | None:
    """Returns `known` if the problem is too large, or holds no clearly faster plan."""
    world, empty = space.world, space.empty
    limit = _GAIN * known.packing.ns.max() if known else math.inf
    if world > _MOST_RANKS or len(space.options) > _MOST_TABLES:
        return known
    every = (
        (table, assignment)
        for table, offered in enumerate(space.options)
        for option in offered
        if option.peak_ns < limit and option.peak_bytes <= empty.budget.device
        for assignment in _placements(option)
    )
    listed = list(itertools.islice(every, _MOST_PLACEMENTS + 1))
    if len(listed) > _MOST_PLACEMENTS or len({table for table, _ in listed}) < len(space.options):
        return known

    # Each assignment as one vector: time by rank, then bytes by device, host memory and SSD.
    # Tables may share write buffers, so those are left out here, and checked in a whole plan.
    choices: list[list[Assignment]] = [[] for _ in space.options]
    vectors: list[list[np.ndarray]] = [[] for _ in space.options]
    for table, assignment in listed:
        alone = empty.holding(assignment, with_folders=False)
        choices[table].append(assignment)
        vectors[table].append(np.concatenate([alone.ns, alone.device, alone.host, alone.ssd]))
    costs = [np.array(rows) for rows in vectors]
    order = sorted(range(len(costs)), key=lambda table: -costs[table][:, :world].max(1).min())
    budgets = np.repeat(empty.budget, [world, len(empty.host), len(empty.host)])
    # Sums the time and the three kinds of bytes over the cluster.
    starts = np.cumsum([0, world, world, len(empty.host)])
    least = np.array([np.add.reduceat(costs[table], starts, axis=1).min(0) for table in order])
    later = least[::-1].cumsum(axis=0)[::-1] - least
    best, nodes = known, 0

    def solution(path: list[int]) -> Solution:
        assignments = [choices[table][at] for table, at in sorted(zip(order, path, strict=True))]
        return Solution(functools.reduce(Packing.holding, assignments, empty), assignments)

    def descend(used: np.ndarray, path: list[int]) -> None:
        nonlocal best, limit, nodes
        nodes += 1
        after = used + costs[order[len(path)]]
        totals = np.add.reduceat(after, starts, axis=1) + later[len(path)]
        bounds = np.maximum(after[:, :world].max(axis=1), totals[:, 0] / world)
        fits = (after[:, world:] <= budgets).all(1) & (totals[:, 1:] <= space.capacity).all(1)
        hopeful = np.flatnonzero(fits & (bounds < limit))
        for at in hopeful[bounds[hopeful].argsort(kind="stable")].tolist():
            if bounds[at] >= limit or nodes >= _MOST_NODES:
                return
            if len(path) + 1 < len(order):
                descend(after[at], [*path, at])
            elif (whole := solution([*path, at])).packing.fits:
                best, limit = whole, _GAIN * bounds[at]
            else:
                nodes += 1

    descend(np.zeros(costs[0].shape[1]), [])
    return best


def _placements(option: Option) -> Iterator[Assignment]:
    reach = sites_in_reach(option.sharding, option.sites)
    for first in range(0, len(option.sites.ranks), reach):
        room = dict.fromkeys(range(first, first + reach), option.most_per_site)
        for sites in _multisets(list(room.items()), option.runs[0][1]):
            if len(option.runs) == 1:
                yield Assignment(option, (sites,))
                continue
            for last in room:
                if sites.count(last) < option.most_per_site:
                    yield Assignment(option, (sites, (last,)))


def _multisets(room: list[tuple[int, int]], count: int) -> Iterator[tuple[int, ...]]:
    """Every way to put `count` equal blocks on sites, given as (site, most blocks)."""
    if not room:
        yield ()
        return
    (site, most), *others = room
    elsewhere = sum(most for _, most in others)
    for taken in range(min(most, count), max(0, count - elsewhere) - 1, -1):
        for rest in _multisets(others, count - taken):
            yield (site,) * taken + rest
