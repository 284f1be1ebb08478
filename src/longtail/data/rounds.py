"""Deals the input's parts into rounds, so that one can be trained on while the next is parsed.

Each round has parts from all over the input, and so is a fair sample even of one that is sorted.
An input that is small, or has too few parts for that, makes a single round.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from longtail.data.block import Part

MOST_ROUNDS = 32
ROUND_BYTES = 64 << 20  # the least
PART_BYTES = 2 << 20  # the least

_LEAST_PARTS, _WANTED_PARTS = 8, 128  # in a round


def part_size(paths: Sequence[Path]) -> int | None:
    """Where to cut the files, if they are large enough for two rounds."""
    total = sum(path.stat().st_size for path in paths)
    if total < 2 * ROUND_BYTES:
        return None
    return max(PART_BYTES, total // (MOST_ROUNDS * _WANTED_PARTS))


def deal(parts: Sequence[Part], rng: np.random.Generator) -> list[list[Part]]:
    """Neighbours go to different rounds. Within a round, parts keep their order."""
    sizes = [part.size for part in parts]
    least = max(ROUND_BYTES, _LEAST_PARTS * max(sizes, default=0) * 0.95)  # parts vary a little
    count = int(np.clip(sum(sizes) // least, 1, MOST_ROUNDS))
    hands = np.tile(np.arange(count), (-(-len(parts) // count), 1))
    owners = rng.permuted(hands, axis=1).ravel()[: len(parts)]
    return [
        [parts[at] for at in np.flatnonzero(owners == index).tolist()] for index in range(count)
    ]
