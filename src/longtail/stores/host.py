"""Records in host memory, behind a cache."""

import threading

import numpy as np
import torch

from longtail.kernels.memory import Buffer
from longtail.stores.backing import Backing, Pieces, Widths
from longtail.stores.footprint import CELL_BYTES, ID_BYTES, index_bits
from longtail.stores.id_index import IdIndexes
from longtail.stores.records import RowBuffer
from longtail.stores.segments import segment_of


class HostBacking(Backing):
    readers = 1

    def __init__(self, widths: Widths) -> None:
        self._widths = widths
        self._lock = threading.Lock()
        """A `put` may move a table's memory."""
        # It works in the background, beside torch's threads.
        self._indexes = IdIndexes(max(widths) + 1, list(widths), threaded=False)
        self._records: dict[int, Buffer] = {}
        self._ids: dict[int, Buffer] = {}
        for prefix in widths:
            self.clear(prefix)

    def get(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        found = np.zeros(len(ids), bool)
        for prefix in np.unique(prefixes).tolist():
            rows = np.flatnonzero(prefixes == prefix)
            with self._lock:
                slots = self._indexes.slots_of(prefix, torch.from_numpy(ids[rows])).numpy()
                rows = rows[slots >= 0]
                into.fill(rows, self._records[prefix].tensor.numpy(), slots[slots >= 0])
            found[rows] = True
        return found

    def put(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        for prefix in np.unique(prefixes).tolist():
            rows = np.flatnonzero(prefixes == prefix)
            own = torch.from_numpy(ids[rows])
            with self._lock:
                slots = self._indexes.slots_of(prefix, own)
                if claim := self._indexes.claim(segment_of(prefix, own, slots)):
                    self._reserve(prefix, self._count(prefix) + int(claim.new_rows["count"][0]))
                    self._indexes.insert(claim)
            self._ids[prefix].tensor.numpy()[slots.numpy()] = ids[rows]
            stored = RowBuffer.of_records(self._records[prefix].tensor.numpy()[:1])
            stored.at(slots.numpy()).fill(np.arange(len(rows)), records, rows)

    def remove(self, prefix: int, ids: np.ndarray) -> None:
        gaps, movers = self._indexes.remove(prefix, torch.from_numpy(ids), self._ids[prefix].tensor)
        for buffer in (self._records[prefix], self._ids[prefix]):
            buffer.tensor[gaps] = buffer.tensor[movers]

    def clear(self, prefix: int) -> None:
        self._indexes.clear(prefix)
        self._records[prefix] = Buffer((0, self._widths[prefix]), torch.uint8)
        self._ids[prefix] = Buffer((0,), torch.int64)

    def scan(self, prefix: int, rows_at_once: int, ascending: bool = False) -> Pieces:
        ids = self._ids[prefix].tensor.numpy()[: self._count(prefix)]
        records = self._records[prefix].tensor.numpy()[: len(ids)]
        order = ids.argsort() if ascending else None
        for start in range(0, len(ids), rows_at_once):
            span = slice(start, start + rows_at_once)
            rows = span if order is None else order[span]
            yield ids[rows], records[rows]

    def bytes_in_memory(self, prefix: int) -> int:
        count = self._count(prefix)
        return count * (self._widths[prefix] + ID_BYTES) + (CELL_BYTES << index_bits(count))

    def _count(self, prefix: int) -> int:
        return int(self._indexes.rows[prefix])

    def _reserve(self, prefix: int, rows: int) -> None:
        self._indexes.reserve({prefix: rows})
        for buffers in (self._records, self._ids):
            old = buffers[prefix]
            if rows > len(old.tensor):
                buffers[prefix] = Buffer((2 * rows, *old.tensor.shape[1:]), old.tensor.dtype)
                if count := self._count(prefix):
                    old.move_into(buffers[prefix], count)
