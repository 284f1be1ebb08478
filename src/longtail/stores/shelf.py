"""What lies behind a cache: records by table and id. This file has the one in host memory."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import torch

from longtail.kernels.memory import Buffer
from longtail.stores.footprint import CELL_BYTES, ID_BYTES, index_bits
from longtail.stores.id_index import IdIndexes
from longtail.stores.segments import segment_of


class Shelf(Protocol):
    """`tables` and `ids` are int64 arrays of one length; `records` is uint8, a row for each.

    One thread uses a shelf at a time.
    """

    def get(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Fills in the records that it has, and returns a mask of them."""

    def put(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None: ...

    def remove(self, table: int, ids: np.ndarray) -> None: ...

    def clear(self, table: int) -> None: ...

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields ids and their records."""


class MemoryShelf:
    """Implements `Shelf`. `widths` gives the bytes in each table's records."""

    def __init__(self, widths: Mapping[int, int]) -> None:
        self._widths = widths
        # It works in the background, beside torch's threads.
        self._indexes = IdIndexes(max(widths) + 1, list(widths), threaded=False)
        self._records: dict[int, Buffer] = {}
        self._ids: dict[int, Buffer] = {}
        for table in widths:
            self.clear(table)

    def get(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> np.ndarray:
        found = np.zeros(len(ids), bool)
        for table in np.unique(tables).tolist():
            places = np.flatnonzero(tables == table)
            slots = self._indexes.slots_of(table, torch.from_numpy(ids[places])).numpy()
            places = places[slots >= 0]
            found[places] = True
            records[places] = self._records[table].tensor.numpy()[slots[slots >= 0]]
        return found

    def put(self, tables: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        for table in np.unique(tables).tolist():
            places = np.flatnonzero(tables == table)
            own = torch.from_numpy(ids[places])
            slots = self._indexes.slots_of(table, own)
            if claim := self._indexes.claim(segment_of(table, own, slots)):
                self._reserve(table, self._count(table) + int(claim.new_rows["count"][0]))
                self._indexes.insert(claim)
            self._ids[table].tensor.numpy()[slots.numpy()] = ids[places]
            self._records[table].tensor.numpy()[slots.numpy()] = records[places]

    def remove(self, table: int, ids: np.ndarray) -> None:
        freed = self._indexes.slots_of(table, torch.from_numpy(ids)).numpy()
        left = self._count(table) - len(freed)
        movers = np.setdiff1d(np.arange(left, self._count(table)), freed)
        for buffer in (self._records[table], self._ids[table]):
            buffer.tensor.numpy()[freed[freed < left]] = buffer.tensor.numpy()[movers]
        self._indexes.rebuild(table, self._ids[table].tensor[:left])

    def clear(self, table: int) -> None:
        self._indexes.clear(table)
        self._records[table] = Buffer((0, self._widths[table]), torch.uint8)
        self._ids[table] = Buffer((0,), torch.int64)

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count = self._count(table)
        for start in range(0, count, rows_at_once):
            span = slice(start, min(start + rows_at_once, count))
            yield self._ids[table].tensor.numpy()[span], self._records[table].tensor.numpy()[span]

    def bytes_of(self, table: int) -> int:
        count = self._count(table)
        return count * (self._widths[table] + ID_BYTES) + (CELL_BYTES << index_bits(count))

    def _count(self, table: int) -> int:
        return int(self._indexes.rows[table])

    def _reserve(self, table: int, rows: int) -> None:
        self._indexes.reserve(table, rows)
        for buffers in (self._records, self._ids):
            old = buffers[table]
            if rows > len(old.tensor):
                buffers[table] = Buffer((2 * rows, *old.tensor.shape[1:]), old.tensor.dtype)
                if count := self._count(table):
                    old.move_into(buffers[table], count)
