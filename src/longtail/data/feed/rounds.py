"""Deals the input's fragments into rounds, so that one can be trained on while the next is parsed.

Each round has fragments from all over the input, and so is a fair sample even of a sorted one. An
input that is small, or has too few fragments for that, makes a single round.
"""

from collections.abc import Sequence

import numpy as np

from longtail.data.formats.location import File, located
from longtail.data.formats.raw import Fragment

MOST_ROUNDS = 32
ROUND_BYTES = 64 << 20  # the least
FRAGMENT_BYTES = 2 << 20  # the least

_LEAST_FRAGMENTS, _WANTED_FRAGMENTS = 8, 128  # in a round


def fragment_size(paths: Sequence[File]) -> int | None:
    """Where to cut the files, if they are large enough for two rounds."""
    total = sum(located(path).size for path in paths)
    if total < 2 * ROUND_BYTES:
        return None
    return max(FRAGMENT_BYTES, total // (MOST_ROUNDS * _WANTED_FRAGMENTS))


def deal(fragments: Sequence[Fragment], rng: np.random.Generator) -> list[list[Fragment]]:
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
