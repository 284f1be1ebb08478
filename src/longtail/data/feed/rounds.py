"""Deals the input's fragments into rounds, so that one can be trained on while the next is parsed.

Each round has fragments from all over the input, and so is a fair sample even of a sorted one. An
input that is small, or has too few fragments for that, makes a single round.

A round's fragments are grouped into *lots*, each of which one rank parses, splits and shuffles.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longtail.data.formats.location import File, located

MOST_ROUNDS = 32
ROUND_BYTES = 64 << 20  # the least
FRAGMENT_BYTES = 2 << 20  # the least

_LEAST_FRAGMENTS, _WANTED_FRAGMENTS = 8, 128  # in a round


class Place(NamedTuple):
    """Of a fragment, as any rank can find it again."""

    file: int
    fragment: int
    size: int


class Lot(NamedTuple):
    number: int  # It keys the lot's draws, and no number of ranks changes it.
    rank: int
    fragments: Sequence[Place]

    @property
    def size(self) -> int:
        return sum(place.size for place in self.fragments)


def fragment_size(paths: Sequence[File]) -> int | None:
    """Where to cut the files, if they are large enough for two rounds."""
    total = sum(located(path).size for path in paths)
    if total < 2 * ROUND_BYTES:
        return None
    return max(FRAGMENT_BYTES, total // (MOST_ROUNDS * _WANTED_FRAGMENTS))


def deal(fragments: Sequence[Place], rng: np.random.Generator) -> list[list[Place]]:
    """Neighbours go to different rounds. Within a round, fragments keep their order."""
    sizes = [fragment.size for fragment in fragments]
    least = max(
        ROUND_BYTES, _LEAST_FRAGMENTS * max(sizes, default=0) * 0.95
    )  # fragments vary a little
    count = int(np.clip(sum(sizes) // least, 1, MOST_ROUNDS))
    hands = np.tile(np.arange(count), (-(-len(fragments) // count), 1))
    owners = rng.permuted(hands, axis=1).ravel()[: len(fragments)]
    return [
        [fragments[at] for at in np.flatnonzero(owners == index).tolist()] for index in range(count)
    ]


class Dealer:
    """Makes lots of at least `size` bytes, or else one, each for the least loaded of `ranks`."""

    def __init__(self, ranks: Sequence[int], size: int | None) -> None:
        self._loads, self._size, self._count = [(0, rank) for rank in ranks], size, 0

    def lots(self, fragments: Sequence[Place]) -> list[Lot]:
        lots, start, size = [], 0, 0
        for end, place in enumerate(fragments, 1):
            size += place.size
            if end == len(fragments) or (self._size and size >= self._size):
                load, rank = self._loads[0]
                heapq.heapreplace(self._loads, (load + size, rank))
                lots.append(Lot(0, rank, fragments[start:end]))
                start, size = end, 0
        return self.again(lots)

    def again(self, lots: Sequence[Lot]) -> list[Lot]:
        """For the same ranks, under the next numbers."""
        first, self._count = self._count, self._count + len(lots)
        return [lot._replace(number=number) for number, lot in enumerate(lots, first)]
