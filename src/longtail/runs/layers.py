"""A file of keyed rows with patches over it, read as the one file that they would make."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from longtail.runs import keyed_rows
from longtail.runs.keyed_rows import NO_IDS, OFFSETS, KeyedRows, find, jagged_in, plain_in
from longtail.runs.weights import Shapes, release

REMOVED = "removed"  # a patch's array of ascending ids, none of which it has a row for

_BYTES_AT_ONCE, _IDS_AT_ONCE = 2 << 20, 1 << 16


@dataclass(frozen=True)
class Layer:
    arrays: KeyedRows
    """With no `ids`, a row's id is its place."""
    removed: np.ndarray
    below: "Layer | None"

    @classmethod
    def of(cls, arrays: KeyedRows, below: "Layer | None" = None) -> "Layer":
        rows = {key: arrays[key] for key in sorted(arrays) if key != REMOVED}
        return cls(rows, arrays.get(REMOVED, NO_IDS), below)

    @property
    def is_fixed(self) -> bool:
        return self.below.is_fixed if self.below else "ids" not in self.arrays

    @property
    def own_bytes(self) -> int:
        return sum(array.nbytes for array in (self.removed, *self.arrays.values()))

    @cached_property
    def own_rows(self) -> int:
        return len(self.arrays[plain_in(self.arrays)[0]])

    @cached_property
    def rows_at_once(self) -> int:
        return max(1, _BYTES_AT_ONCE * self.own_rows // max(self.own_bytes, 1))

    def is_sound(self) -> bool:
        """Whether its arrays fit each other and those below. Kernels trust this."""
        shaped = [key for key in plain_in(self.arrays) if self.arrays[key].ndim]
        if not (shaped and keyed_rows.line_up(self.arrays, len(self.arrays[shaped[0]]))):
            return False
        return self.below is None or (
            "ids" in self.arrays
            and keyed_rows.line_up({"ids": self.removed}, self.removed.size)
            and keyed_rows.layout(self.arrays) == keyed_rows.layout(self.below.arrays)
        )

    def is_patch(self) -> bool:
        """Whether it is sound, and its ids are as a patch's must be. That reads them."""
        if not (self.below and self.is_sound()):
            return False
        ids, removed = self.arrays["ids"], self.removed
        if self.is_fixed and (len(removed) or not self.below.lengths(ids).all()):
            return False
        ascend = all((own[1:] > own[:-1]).all() for own in (ids, removed))
        return ascend and not find(ids, removed)[1].any()

    def pieces(self) -> Iterator[KeyedRows]:
        """In ascending order. There is one at least, and any may be empty."""
        return self.laid_over(self.below.pieces()) if self.below else self._own_pieces()

    def laid_over(self, pieces: Iterator[KeyedRows]) -> Iterator[KeyedRows]:
        pairs = keyed_rows.in_step(pieces, self._own_pieces())
        return (keyed_rows.overlaid(lower, upper, self.removed) for lower, upper in pairs)

    def read(self, ids: np.ndarray) -> KeyedRows:
        """The rows that these ascending, distinct ids have."""
        places, is_own = self._find(ids)
        own = keyed_rows.take(self.arrays, places) | {"ids": ids[is_own]}
        if self.below is None:
            return own
        return keyed_rows.overlaid(self.below.read(ids[self._shows(ids, is_own)]), own, NO_IDS)

    def lengths(self, ids: np.ndarray, key: str = "ids") -> np.ndarray:
        """Of each id's row in a jagged array. In any other, 1 if it has a row and else 0."""
        (places, is_own), ends = self._find(ids), self.arrays.get(key + OFFSETS)
        lengths = np.zeros(len(ids), np.int64)
        lengths[is_own] = 1 if ends is None else ends[places + 1] - ends[places]
        if self.below:
            shows = self._shows(ids, is_own)
            lengths[shows] = self.below.lengths(ids[shows], key)
        return lengths

    def length(self, key: str = "ids") -> int:
        """Of an array of the whole file. Its time follows the size of the patches."""
        ends = self.arrays.get(key + OFFSETS)
        length = self.own_rows if ends is None else int(ends[-1] - ends[0])
        if self.below is None:
            return length
        for hidden in (self.arrays["ids"], self.removed):
            for start in range(0, len(hidden), _IDS_AT_ONCE):
                length -= int(self.below.lengths(hidden[start : start + _IDS_AT_ONCE], key).sum())
        return length + self.below.length(key)

    def shapes(self) -> Shapes:
        """Of the whole file."""
        lengths = dict.fromkeys(plain_in(self.arrays), count := self.length())
        for key in jagged_in(self.arrays):
            lengths |= {key: self.length(key), key + OFFSETS: count + 1}
        return {
            key: (array.dtype, (lengths[key], *array.shape[1:]))
            for key, array in self.arrays.items()
            if key != "ids" or not self.is_fixed
        }

    def _own_pieces(self) -> Iterator[KeyedRows]:
        for start in range(0, max(self.own_rows, 1), self.rows_at_once):
            stop = min(start + self.rows_at_once, self.own_rows)
            piece = keyed_rows.cut(self.arrays, start, stop)
            yield piece if "ids" in piece else piece | {"ids": np.arange(start, stop)}
            for key, array in piece.items():
                release(self.arrays[key][start:stop] if key.endswith(OFFSETS) else array)

    def _find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if "ids" in self.arrays:
            return find(self.arrays["ids"], ids)
        is_own = (ids >= 0) & (ids < self.own_rows)
        return ids[is_own], is_own

    def _shows(self, ids: np.ndarray, is_own: np.ndarray) -> np.ndarray:
        """Which ids are left to the layers below."""
        shows: np.ndarray = ~(is_own | find(self.removed, ids)[1])
        return shows


def as_arrays(pieces: Iterable[KeyedRows], shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
    """As a `WeightFile` of these shapes takes them."""
    ends = dict.fromkeys(jagged_in(shapes), 0)
    for key in ends:
        yield key + OFFSETS, np.zeros(1, shapes[key + OFFSETS][0])
    for piece in pieces:
        yield from ((key, piece[key]) for key in plain_in(shapes) if key != REMOVED)
        for key in ends:
            yield key, piece[key]
            yield key + OFFSETS, piece[key + OFFSETS][1:] + ends[key]
            ends[key] += len(piece[key])
