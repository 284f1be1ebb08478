"""Improves a plan by taking a few tables out and putting each back where it does best."""

import random

import numpy as np

from longtail.planner.packing import MEMORY_WEIGHT, Aim, Assignment, Packing, Solution
from longtail.planner.search_space import SearchSpace

# The effort is counted in assignments tried and not in seconds, so that the plan repeats.
_TRIES_PER_TABLE = 12
_LEAST_TRIES, _MOST_TRIES = 200, 6000
_OPTIONS_COMPARED = 2
_OPTIONS_EXPLORED = 8
_FEW_TABLES = 4
_CLOSE_ENOUGH = 1.005


class _Search:
    def __init__(self, space: SearchSpace, start: Solution) -> None:
        self.space = space
        self.packing, self.assignments = start.packing, list(start.assignments)
        self.ceiling = self.packing.fullest
        self.score = self.packing.score(self.ceiling)
        self.fullness = float(self.packing.device.mean()) / self.packing.budget.device
        self.tries = 0
        self.random = random.Random(0)
        self.holds = np.zeros((len(self.assignments), space.world), bool)
        self.movable = np.zeros(len(self.assignments), bool)
        for table, assignment in enumerate(self.assignments):
            self._note(table, assignment)

    def pick(self, tables: np.ndarray) -> int:
        # Of `Random`'s methods, only this one gives the same values in every Python.
        return int(tables[int(self.random.random() * len(tables))])

    def move(self, tables: list[int], explore: bool) -> None:
        """Keeps the result if it is no worse. With `explore`, the first table takes a chance."""
        packing = self.packing
        for table in tables:
            packing = packing.holding(self.assignments[table], -1)
        self.tries += 1
        assignments: list[Assignment] = []
        for table in tables:
            placed = self._best(packing, table, explore and not assignments)
            if placed is None:
                return
            packing = placed[0]
            assignments.append(placed[1])
        if (score := packing.score(self.ceiling)) <= self.score:
            self.packing, self.score = packing, score
            for table, assignment in zip(tables, assignments, strict=True):
                self._note(table, assignment)

    def _best(
        self, packing: Packing, table: int, chance: bool
    ) -> tuple[Packing, Assignment] | None:
        space = self.space
        ns, size = space.at_best(packing, table)
        slowest = np.maximum(ns, packing.slowest + space.local_ns[table])
        fullest = np.maximum(size, max(packing.fullest, packing.floor))
        order = np.flatnonzero((slowest < self.score) & (size <= packing.budget.device))
        promise = slowest * (1 + MEMORY_WEIGHT * fullest / max(self.packing.fullest, packing.floor))
        promise += space.total_ns[table] / space.world
        order = order[promise[order].argsort(kind="stable")]
        if chance and len(order):
            order = np.array([self.pick(order[:_OPTIONS_EXPLORED])])
        now = self.packing
        aim = Aim.of(0.95 * now.slowest, max(0.95 * now.fullest, now.floor), self.fullness)
        best, best_score, compared = None, np.inf, 0
        # With few tables the effort is better spent on all their options than on more moves.
        few = len(self.assignments) <= _FEW_TABLES
        for at in order if few else order[:_OPTIONS_EXPLORED]:
            self.tries += 1
            if placed := packing.place(space.options[table][at], aim):
                if (score := placed[0].score(self.ceiling)) < best_score:
                    best, best_score = placed, score
                compared += 1
                if compared == _OPTIONS_COMPARED and not few:
                    break
        return best

    def _note(self, table: int, assignment: Assignment) -> None:
        self.assignments[table] = assignment
        self.holds[table] = False
        self.movable[table] = assignment.option.sharding != "replicated"
        for sites in assignment.sites:
            self.holds[table, assignment.option.sites.ranks[list(sites)]] = True


def improve(space: SearchSpace, start: Solution) -> Solution:
    search = _Search(space, start)
    tables = np.arange(len(start.assignments))
    effort = min(max(_TRIES_PER_TABLE * len(tables), _LEAST_TRIES), _MOST_TRIES)
    while search.tries < effort:
        fast = search.packing.slowest <= _CLOSE_ENOUGH * space.least_ns
        if fast and search.packing.fullest <= search.packing.floor:
            break
        for_time = search.random.random() < 0.8 and not fast
        worst = search.packing.ns if for_time else search.packing.device
        held = np.flatnonzero(search.holds[:, worst.argmax()] & search.movable)
        chosen = [search.pick(held if len(held) else tables)]
        while search.random.random() < 0.6 and len(chosen) < 4:
            chosen.insert(search.pick(np.arange(len(chosen) + 1)), search.pick(tables))
        search.move(list(dict.fromkeys(chosen)), explore=search.random.random() < 0.3)
    return Solution(search.packing, search.assignments)
