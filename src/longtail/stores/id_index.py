"""Hash indexes from ids to slots, one for each table of a catalog, on the host."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.cpu import index, threads
from longtail.kernels.cpu.backend import spans_for
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.interface import ABSENT, NEW_ROWS
from longtail.kernels.memory import CPU, Buffer
from longtail.stores.footprint import CELL_BYTES, index_bits
from longtail.stores.segments import segment_of

# A probe costs about as much as moving this many values.
_COST_OF_A_PROBE = 32


class Claim(NamedTuple):
    """Absent ids that have been given slots, but are not yet in the indexes."""

    new_rows: np.ndarray
    ids: Tensor


def _new_cells(bits: int) -> Tensor:
    return Buffer((CELL_BYTES << bits,), torch.uint8, populate=True).tensor


class IdIndexes:
    def __init__(self, table_count: int, tables: Sequence[int], threaded: bool = True) -> None:
        self._threaded = threaded
        self._indexes = np.zeros(table_count, index.INDEX)
        # No slot depends on the salt. It keeps chosen ids from piling up in one cell.
        self._indexes["salt"] = secrets.randbits(63)
        self._cells: dict[int, Tensor] = {}
        self._scratch = Buffer((0,), torch.uint8).tensor
        self.rows = self._indexes["rows"]
        self.room = np.zeros(table_count, np.int64)
        """The rows that each index can hold before it has to grow."""
        for table in tables:
            self.clear(table)

    def find(self, segments: np.ndarray) -> None:
        count = threads.thread_count(int(segments["count"].sum()) * _COST_OF_A_PROBE)
        spans = spans_for(len(segments), count)
        tasks = len(segments) * spans
        self._run(index.find, count, tasks, spans=spans, segments=segments.ctypes.data)

    def slots_of(self, table: int, ids: Tensor) -> Tensor:
        """`ids` is contiguous int64, on the host."""
        slots = torch.empty(len(ids), dtype=torch.int32, device=CPU)
        self.find(segment_of(table, ids, slots))
        return slots

    def claim(self, segments: np.ndarray) -> Claim | None:
        """Numbers the absent ids from each table's next slot. Returns `None` if there are none."""
        tables = len(self._indexes)
        claims = np.zeros(tables, index.CLAIM)
        bounds = segments["table"].searchsorted(np.arange(tables + 1))
        claims["first_segment"], claims["end_segment"] = bounds[:-1], bounds[1:]
        count = threads.thread_count(int(segments["count"].sum()))
        addresses = {"segments": segments.ctypes.data, "claims": claims.ctypes.data}
        self._run(index.count_absent, count, tables, **addresses)
        absent = claims["absent"]
        if not (total := int(absent.sum())):
            return None

        claims["bits"] = np.frexp(absent * 3 // 2 + 1)[1]
        sizes = CELL_BYTES << claims["bits"]
        if sizes.sum() > len(self._scratch):
            self._scratch = Buffer((int(sizes.sum()),), torch.uint8).tensor
        claims["cells"] = self._scratch.data_ptr() + sizes.cumsum() - sizes
        new_rows = np.zeros(tables, NEW_ROWS)
        new_rows["table"], new_rows["slot"] = np.arange(tables), self.rows
        new_rows["position"] = absent.cumsum() - absent
        ids = torch.empty(total, dtype=torch.int64, device=CPU)
        count = threads.thread_count(total * _COST_OF_A_PROBE)
        addresses |= {"new_rows": new_rows.ctypes.data, "new_ids": ids.data_ptr()}
        self._run(index.number_absent, count, tables, **addresses)
        return Claim(new_rows[absent > 0], ids)

    def insert(self, claim: Claim) -> None:
        """Each index must have `room`."""
        count = threads.thread_count(int(claim.new_rows["count"].sum()) * _COST_OF_A_PROBE)
        addresses = {"new_rows": claim.new_rows.ctypes.data, "new_ids": claim.ids.data_ptr()}
        self._run(index.insert, count, len(claim.new_rows), **addresses)

    def reserve(self, rows: Mapping[int, int]) -> None:
        """Makes `room` for so many rows in each of these tables. No signal may interrupt it."""
        bits = {table: index_bits(count) for table, count in rows.items()}
        self._resize({at: own for at, own in bits.items() if own > self._indexes["bits"][at]})

    def remove(self, table: int, ids: Tensor, slot_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Takes distinct `ids` out, given the id in each slot. No signal may interrupt it.

        The slots in use stay contiguous: it returns the gaps, and the slots that move into them.
        """
        freed, left = self.slots_of(table, ids).long(), int(self.rows[table]) - len(ids)
        stays = torch.ones(len(ids), dtype=torch.bool, device=CPU)
        stays[freed[freed >= left] - left] = False
        gaps, movers = freed[freed < left], stays.nonzero()[:, 0] + left
        changed = torch.cat([ids, slot_ids[movers].to(CPU)])
        slots = torch.cat([torch.full_like(ids, ABSENT), gaps])
        address = self._indexes[table:].ctypes.data
        compiled(index.reassign).ctypes(address, changed.data_ptr(), slots.data_ptr(), len(slots))
        # Not at the first chance: a table that is pruned and grows by turns would rehash each time.
        if index_bits(2 * left) < self._indexes["bits"][table]:
            with contextlib.suppress(MemoryError, OSError):
                self._resize({table: index_bits(left)})
        return gaps, movers

    def clear(self, table: int) -> None:
        self._install(table, _new_cells(index_bits(0)), index_bits(0))
        self.rows[table] = 0

    def _resize(self, bits: Mapping[int, int]) -> None:
        if not (tables := list(bits)):
            return
        # All the memory first, so that a refusal leaves every index as it was.
        fresh = [_new_cells(bits[table]) for table in tables]
        old, old_cells = self._indexes[tables], [self._cells[table] for table in tables]
        for table, cells in zip(tables, fresh, strict=True):
            self._install(table, cells, bits[table])
        new = self._indexes[tables]
        job = threads.Job(
            index.JOB, task_count=len(tables), indexes=new.ctypes.data, old_indexes=old.ctypes.data
        )
        count = threads.thread_count(sum(map(len, old_cells))) if self._threaded else 1
        threads.run(compiled(index.rehash), job, count)

    def _install(self, table: int, cells: Tensor, bits: int) -> None:
        self._cells[table] = cells
        self._indexes["cells"][table], self._indexes["bits"][table] = cells.data_ptr(), bits
        self.room[table] = (5 << bits) // 8 - 1

    def _run(self, worker: Any, thread_count: int, tasks: int, **fields: int) -> None:
        job = threads.Job(index.JOB, task_count=tasks, indexes=self._indexes.ctypes.data, **fields)
        threads.run(compiled(worker), job, thread_count if self._threaded else 1)
