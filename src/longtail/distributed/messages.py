"""Where each link's rows, or their gradients, lie in a message of floats."""

from typing import NamedTuple

import numpy as np

from longtail.distributed.links import POOLED, REPLICA, Links
from longtail.kernels.routing import FLOATS_A_CACHE_LINE, whole_lines


class Layout(NamedTuple):
    """A rank's part has its links one after another, and then a cache line with a *note*."""

    starts: np.ndarray
    sizes: list[int]
    """Of each rank's part."""
    notes: np.ndarray

    @property
    def part_starts(self) -> np.ndarray:
        return np.asarray(self.notes + FLOATS_A_CACHE_LINE - self.sizes)

    @property
    def total(self) -> int:
        return int(self.notes[-1]) + FLOATS_A_CACHE_LINE


class Layouts(NamedTuple):
    """In `answers`, a rank's pooled sums are one matrix. In `gradients`, each link has its own."""

    answers: Layout
    gradients: Layout


def asking(links: Links, counts: np.ndarray, bags: int) -> Layouts:
    """At the rank whose batch it is. `counts` are the ids of all its links."""
    return _layouts(links.all, links.all["rank"], links.bounds, links.answers, counts, bags)


def answering(links: Links, counts: np.ndarray, bags: int) -> Layouts:
    """At the shards. `counts` is `[ranks, this rank's links]`, and so are the starts, but flat."""
    own: np.ndarray = np.tile(links.own.view(np.int64), len(counts)).view(links.own.dtype)
    ranks = np.arange(len(counts) + 1)
    senders = ranks[:-1].repeat(len(links.own))
    answers = (own["kind"] != REPLICA) | (senders == links.rank)
    return _layouts(own, senders, ranks * len(links.own), answers, counts.ravel(), bags)


def _layouts(
    links: np.ndarray,
    ranks: np.ndarray,
    bounds: np.ndarray,
    answers: np.ndarray,
    counts: np.ndarray,
    bags: int,
) -> Layouts:
    """`bags` is a whole number of cache lines, so that pooled links need no padding."""
    is_pooled = links["kind"] == POOLED
    sizes = whole_lines(np.where(is_pooled, bags, counts) * links["columns"])

    def layout(present: np.ndarray) -> Layout:
        before = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes * present, out=before[1:])
        ends = before[bounds] + FLOATS_A_CACHE_LINE * np.arange(len(bounds))
        starts = before[:-1] + FLOATS_A_CACHE_LINE * ranks
        return Layout(starts, (ends[1:] - ends[:-1]).tolist(), ends[1:] - FLOATS_A_CACHE_LINE)

    layouts = Layouts(layout(answers), layout(links["trains"]))
    layouts.answers.starts[:] -= is_pooled * links["column"] * (bags - 1)
    return layouts
