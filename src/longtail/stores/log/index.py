"""Where each key's row lies, and so which rows of each segment are live."""

import mmap
import secrets

import numpy as np

from longtail.kernels.cpu import log_index as kernels
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.log_index import CELL_BYTES, HANDLE_BITS
from longtail.kernels.memory import give_back, prefer_huge_pages

# A hash table stays between these shares full, which is 15 to 20 bytes a row.
_EMPTIEST, _FULLEST = 0.66, 0.85
_CELLS_MOVED = 1 << 20


def _capacity_for(rows: int) -> int:
    return int(rows / _EMPTIEST) + 8


class Index:
    """`prefixes`, `ids` and `places` are contiguous int64. One thread may use it at a time."""

    def __init__(self, prefix_count: int) -> None:
        self._tables = np.zeros(prefix_count, kernels.HASH_TABLE)
        self._cells: dict[int, mmap.mmap] = {}
        self.usages = np.zeros(1 << HANDLE_BITS, kernels.USAGE)
        """By handle. A segment must give its `bitmap` before any row is assigned to it."""
        self._addresses = self._tables.ctypes.data, self.usages.ctypes.data

    def locate(self, prefixes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The keys' places, with 0 for those that have none."""
        places = np.empty(len(ids), np.int64)
        keys = prefixes.ctypes.data, ids.ctypes.data
        compiled(kernels.locate).ctypes(self._addresses[0], *keys, places.ctypes.data, len(ids))
        return places

    def assign(self, prefixes: np.ndarray, ids: np.ndarray, places: np.ndarray) -> None:
        counts = np.bincount(prefixes)
        tables = self._tables[: len(counts)]
        if (tables["rows"] + counts > _FULLEST * tables["capacity"]).any():
            new = np.bincount(prefixes[self.locate(prefixes, ids) == 0])
            for prefix in np.flatnonzero(new).tolist():
                self.reserve(prefix, int(tables["rows"][prefix] + new[prefix]))
        keys = prefixes.ctypes.data, ids.ctypes.data
        compiled(kernels.assign).ctypes(*self._addresses, *keys, places.ctypes.data, len(ids))

    def erase(self, prefix: int, ids: np.ndarray) -> None:
        compiled(kernels.erase).ctypes(*self._addresses, prefix, ids.ctypes.data, len(ids))
        rows = int(self._tables["rows"][prefix])
        if _capacity_for(rows) < self._tables["capacity"][prefix]:
            self._resize(prefix, rows)

    def clear(self, prefix: int) -> None:
        compiled(kernels.kill_all).ctypes(*self._addresses, prefix)
        self._tables[prefix] = 0
        self._cells.pop(prefix, None)

    def reserve(self, prefix: int, rows: int) -> None:
        if rows > _FULLEST * self._tables["capacity"][prefix]:
            self._resize(prefix, rows)

    def ids_of(self, prefix: int) -> np.ndarray:
        ids = np.empty(self._tables["rows"][prefix], np.int64)
        compiled(kernels.list_ids).ctypes(self._addresses[0], prefix, ids.ctypes.data)
        return ids

    def bytes_of(self, prefix: int) -> int:
        return CELL_BYTES * int(self._tables["capacity"][prefix])

    def _resize(self, prefix: int, rows: int) -> None:
        """The old pages go back as the new ones fill, so there are never two copies."""
        table, rehash = self._tables[prefix], compiled(kernels.rehash)
        capacity = _capacity_for(rows)
        cells = mmap.mmap(-1, CELL_BYTES * capacity, flags=mmap.MAP_PRIVATE)
        prefer_huge_pages(cells)
        old, self._cells[prefix] = self._cells.get(prefix), cells
        source, count = int(table["cells"]), int(table["capacity"])
        table["cells"], table["capacity"] = np.frombuffer(cells, np.uint8).ctypes.data, capacity
        if old is None:
            table["salt"] = secrets.randbits(63)  # It keeps chosen ids from piling up in one cell.
            return
        for start in range(0, count, _CELLS_MOVED):
            moved = min(_CELLS_MOVED, count - start)
            rehash.ctypes(self._addresses[0], prefix, source + CELL_BYTES * start, moved)
            give_back(old, CELL_BYTES * start, CELL_BYTES * moved)
