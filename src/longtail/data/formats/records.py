"""Text that has been split: where its cells lie, and those cells as Arrow columns on demand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.compiling import kernel
from longtail.data.intrinsics import load_word, store_word

NO_CELL = -1


@dataclass(frozen=True)
class Records:
    """Records that are not blank. Record `i` has `widths[i]` cells, from cell `first[i]` on."""

    text: NDArray[np.uint8]
    bounds: NDArray[np.uint32]  # [cells, 2]: where each starts and ends in the text
    has_commas: bool  # whether a cell may hold one
    has_quotes: bool
    has_nuls: bool
    first: NDArray[np.int64]
    widths: NDArray[np.int64]
    filled: NDArray[np.int64]  # the width without empty cells at the end
    lines: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, which: Any) -> "Records":
        names = ("first", "widths", "filled", "lines")
        return replace(self, **{name: getattr(self, name)[which] for name in names})

    def row(self, index: int) -> list[str]:
        return list(self.take(self.first[index] + np.arange(self.widths[index])).to_pylist())

    def take(self, cells: NDArray[np.int64]) -> pa.Array:
        """The text of each of `cells`. That of `NO_CELL` is empty."""
        ends = np.empty(len(cells) + 1, np.int64)
        _measure(self.bounds, cells, ends)
        out = np.empty(ends[-1] + 8, np.uint8)  # short cells are copied as whole words
        _copy(self.text, self.bounds, cells, ends, out)
        return pa.LargeStringArray.from_buffers(len(cells), pa.py_buffer(ends), pa.py_buffer(out))


class TextColumns(Mapping[str, pa.Array]):
    """Most columns are parsed where they lie, so one is copied out only when it is asked for.

    `places` gives each column's position in a record. The cells of `blank` records are empty.
    """

    def __init__(
        self, records: Records, places: Mapping[str, int], blank: NDArray[np.bool_]
    ) -> None:
        self.records, self.places = records, places
        self.first = np.where(blank, NO_CELL, records.first)
        self._taken: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._taken:
            cells = np.where(self.first == NO_CELL, NO_CELL, self.first + self.places[name])
            self._taken[name] = self.records.take(cells)
        return self._taken[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@kernel
def _measure(bounds: Any, cells: Any, ends: Any) -> None:
    ends[0] = total = 0
    for index in range(len(cells)):
        if cells[index] != NO_CELL:
            cell = np.uint64(cells[index])
            total += np.int64(bounds[cell, 1]) - np.int64(bounds[cell, 0])  # type: ignore[assignment]
        ends[index + 1] = total


@kernel
def _copy(text: Any, bounds: Any, cells: Any, ends: Any, out: Any) -> None:
    for index in range(len(cells)):
        if cells[index] != NO_CELL:
            start, size = np.int64(bounds[cells[index], 0]), ends[index + 1] - ends[index]
            if size <= 8 and start + 8 <= len(text):
                store_word(out, ends[index], load_word(text, start))
            else:
                source, target = text[start:], out[ends[index] :]
                for at in range(size):
                    target[at] = source[at]
