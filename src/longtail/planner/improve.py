"""Improves a plan by taking a few tables out and putting each back where it does best."""

import random

import numpy as np

from longtail.planner.greedy import Menu, Solution
from longtail.planner.packing import Packing, Placement

# The effort is counted in placements tried and not in seconds, so that the plan repeats.
_TRIES_PER_TABLE = 120
_MOST_TRIES = 12_000
_OPTIONS_COMPARED = 4
_CLOSE_ENOUGH = 1.005


class _Search:
    def __init__(self, menu: Menu, start: Solution) -> None:
        self.menu = menu
        self.packing, self.placements = start.packing, list(start.placements)
        self.score = self.packing.score()
        self.byte_ns = 0.1 * float(self.packing.ns.max()) / menu.empty.budget.device
        self.tries = 0
        self.random = random.Random(0)
        self.holds = np.zeros((len(self.placements), menu.world), bool)
        for table, placement in enumerate(self.placements):
            self._note(table, placement)

    def pick(self, tables: np.ndarray) -> int:
        # Of `Random`'s methods, only this one gives the same values in every Python.
        return int(tables[int(self.random.random() * len(tables))])

    def move(self, tables: list[int], explore: bool) -> None:
        """Keeps the result if it is no worse. With `explore`, the first table takes a chance."""
        packing = self.packing
        for table in tables:
            packing = packing.holding(self.placements[table], -1)
        self.tries += 1
        placements = []
        for table in tables:
            placed = self._best(packing, table, explore and not placements)
            if placed is None:
                return
            packing = placed[0]
            placements.append(placed[1])
        if (score := packing.score()) <= self.score:
            self.packing, self.score = packing, score
            for table, placement in zip(tables, placements, strict=True):
                self._note(table, placement)

    def _best(self, packing: Packing, table: int, chance: bool) -> tuple[Packing, Placement] | None:
        menu, ns = self.menu, packing.ns
        mean = ns.mean() + menu.total_ns[table] / menu.world
        slowest = np.maximum(ns.max(), ns.min() + menu.peak_ns[table]) + menu.local_ns[table]
        slowest = np.maximum(slowest, mean)
        room = packing.budget.device - packing.device.min()
        hopeful = (slowest < self.score) & (
            menu.peak_bytes[table] + menu.local_bytes[table] <= room
        )
        order = np.flatnonzero(hopeful)
        order = order[(slowest + mean)[order].argsort(kind="stable")]
        if chance and len(order):
            order = np.array([self.pick(order)])
        best, best_score, compared = None, np.inf, 0
        for at in order:
            self.tries += 1
            if placed := packing.place(menu.options[table][at], self.byte_ns):
                if (score := placed[0].score()) < best_score:
                    best, best_score = placed, score
                compared += 1
                if compared == _OPTIONS_COMPARED:
                    break
        return best

    def _note(self, table: int, placement: Placement) -> None:
        self.placements[table] = placement
        self.holds[table] = False
        for sites in placement.sites:
            self.holds[table, placement.option.sites.ranks[list(sites)]] = True


def improve(menu: Menu, start: Solution) -> Solution:
    search = _Search(menu, start)
    tables = np.arange(len(start.placements))
    effort = min(_TRIES_PER_TABLE * len(tables), _MOST_TRIES)
    while search.tries < effort and search.packing.ns.max() > _CLOSE_ENOUGH * menu.least_ns:
        slowest = search.packing.ns.argmax()
        on_slowest = np.flatnonzero(search.holds[:, slowest])
        chosen = [search.pick(on_slowest if len(on_slowest) else tables)]
        while search.random.random() < 0.6 and len(chosen) < 4:
            chosen.insert(search.pick(np.arange(len(chosen) + 1)), search.pick(tables))
        search.move(list(dict.fromkeys(chosen)), explore=search.random.random() < 0.3)
    return Solution(search.packing, search.placements)
