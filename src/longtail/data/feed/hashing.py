"""Hashes of ids, for the rows of a fixed table and for counting, and a checksum."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longtail.data.compiling import kernel


def scrambled(ids: NDArray[np.int64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer. Saved runs rely on it."""
    mixed = ids.astype(np.uint64)
    _scramble(mixed)
    return mixed


def bucket(ids: NDArray[np.int64], buckets: int) -> NDArray[np.int64]:
    """The row of each id in a fixed table."""
    mixed, rows = scrambled(ids), np.uint64(buckets)
    mixed -= mixed // rows * rows  # numpy vectorizes a division, but not a remainder
    return mixed.view(np.int64)


def checksum(words: NDArray[np.int64], earlier: int) -> int:
    """Of `words` in their order, after those that gave `earlier`. It guards against accidents."""
    return int(_checksum(words.view(np.uint64), np.uint64(earlier)))


@kernel
def _checksum(words: Any, earlier: Any) -> Any:
    # Several times as fast as zlib's CRC, since its terms are summed in vectors.
    total, key = earlier, earlier
    for at in range(len(words)):
        key += np.uint64(0x9E3779B97F4A7C15)
        keyed = words[at] ^ key
        total += (keyed & np.uint64(0xFFFFFFFF)) * (keyed >> np.uint64(32)) + keyed
    return total >> np.uint64(1)


@kernel
def _scramble(ids: Any) -> None:
    for at in range(len(ids)):
        mixed = (ids[at] ^ (ids[at] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        ids[at] = mixed ^ (mixed >> np.uint64(31))
