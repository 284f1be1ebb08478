"""Kernels for the hash index from ids to slots, with linear probing.

A cell is two int64: an id, and its slot plus one. Zeroed memory is an empty index, and every
int64 can be an id. Work comes as segments, each a stretch of one table's ids.
"""

from typing import Any

import numpy as np

from longtail.kernels import generator
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import (
    int32s,
    int64_record,
    int64s,
    prefetch,
    record_reader,
    take_next,
)
from longtail.kernels.interface import NEW_ROWS

INDEX = int64_record("cells", "bits", "rows", "salt")
SEGMENT = int64_record("table", "ids", "slots", "count")
# One table's segments, and the room in which its absent ids are told apart.
CLAIM = int64_record("first_segment", "end_segment", "absent", "cells", "bits")
JOB = int64_record(
    "next_task", "task_count", "spans", "indexes", "segments", "claims", "new_rows", "new_ids"
)
index_at, segment_at = record_reader(INDEX), record_reader(SEGMENT)
claim_at, new_rows_at, job_at = record_reader(CLAIM), record_reader(NEW_ROWS), record_reader(JOB)

_MIX_1, _MIX_2 = np.uint64(generator.ROW_MIX_1), np.uint64(generator.ROW_MIX_2)
_AHEAD = 128
_STRETCH = 2048


@helper
def home_cell(id_: Any, salt: Any, bits: Any) -> Any:
    """The hash's top bits, so that a larger index keeps the order of the cells."""
    mixed = np.uint64(id_ ^ salt) * _MIX_1
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MIX_2
    return np.int64(mixed >> np.uint64(64 - bits))


@helper
def _probe(cells: Any, cell: int, mask: int, id_: int) -> int:
    """The cell that holds `id_`, or the empty one where it belongs."""
    while (cells[2 * cell] != id_) & (cells[2 * cell + 1] != 0):
        cell = cell + 1 & mask
    return cell


@helper
def prefetch_probe(cells: int, cell: int) -> None:
    """The next cell too: many probes go on to it, and it may lie in the next cache line."""
    prefetch(cells + 16 * cell)
    prefetch(cells + 16 * cell + 16)


def find(address: int) -> None:
    job = job_at(address, 0)
    spans = job.spans
    while True:
        task = take_next(address)
        if task >= job.task_count:
            return
        segment = segment_at(job.segments, task // spans)
        index = index_at(job.indexes, segment.table)
        base, bits, salt = index.cells, index.bits, index.salt
        cells, mask = int64s(base), (1 << bits) - 1
        ids, slots = int64s(segment.ids), int32s(segment.slots)
        end = segment.count * (task % spans + 1) // spans
        for begin in range(segment.count * (task % spans) // spans, end, _STRETCH):
            stop = min(begin + _STRETCH, end)
            # Hashing first lets that loop vectorize, and tells the next what to prefetch.
            for at in range(begin, stop):
                slots[at] = home_cell(ids[at], salt, bits)
            for at in range(begin, min(begin + _AHEAD, stop)):
                prefetch_probe(base, slots[at] & mask)
            for at in range(begin, stop):
                prefetch_probe(base, slots[min(at + _AHEAD, stop - 1)] & mask)
                slots[at] = cells[2 * _probe(cells, slots[at] & mask, mask, ids[at]) + 1] - 1


def count_absent(address: int) -> None:
    job = job_at(address, 0)
    while True:
        table = take_next(address)
        if table >= job.task_count:
            return
        claim, absent = claim_at(job.claims, table), 0
        for which in range(claim.first_segment, claim.end_segment):
            segment = segment_at(job.segments, which)
            slots = int32s(segment.slots)
            for at in range(segment.count):
                absent += slots[at] < 0
        claim.absent = absent


def number_absent(address: int) -> None:
    """Gives absent ids the slots after the table's last, and lists them. The index is unchanged."""
    job = job_at(address, 0)
    while True:
        table = take_next(address)
        if table >= job.task_count:
            return
        claim, new = claim_at(job.claims, table), new_rows_at(job.new_rows, table)
        cells, bits, salt = int64s(claim.cells), claim.bits, index_at(job.indexes, table).salt
        new_ids, count, mask = int64s(job.new_ids + 8 * new.position), 0, (1 << bits) - 1
        if claim.absent == 0:
            continue
        for word in range(2 << bits):
            cells[word] = 0
        for which in range(claim.first_segment, claim.end_segment):
            segment = segment_at(job.segments, which)
            ids, slots = int64s(segment.ids), int32s(segment.slots)
            for at in range(segment.count):
                if slots[at] < 0:
                    cell = _probe(cells, home_cell(ids[at], salt, bits), mask, ids[at])
                    if cells[2 * cell + 1] == 0:
                        new_ids[count] = ids[at]
                        count += 1
                        cells[2 * cell], cells[2 * cell + 1] = ids[at], count
                    slots[at] = new.slot + cells[2 * cell + 1] - 1
        new.count = count


def insert(address: int) -> None:
    job = job_at(address, 0)
    while True:
        task = take_next(address)
        if task >= job.task_count:
            return
        new = new_rows_at(job.new_rows, task)
        index = index_at(job.indexes, new.table)
        base, bits, salt = index.cells, index.bits, index.salt
        cells, ids, count = int64s(base), int64s(job.new_ids + 8 * new.position), new.count
        for at in range(count):
            prefetch_probe(base, home_cell(ids[min(at + _AHEAD, count - 1)], salt, bits))
            cell = _probe(cells, home_cell(ids[at], salt, bits), (1 << bits) - 1, ids[at])
            cells[2 * cell], cells[2 * cell + 1] = ids[at], new.slot + at + 1
        index.rows += count


def rehash(old_cells: int, old_bits: int, new_cells: int, bits: int, salt: int) -> None:
    old, cells = int64s(old_cells), int64s(new_cells)
    for at in range(1 << old_bits):
        if old[2 * at + 1] != 0:
            cell = _probe(cells, home_cell(old[2 * at], salt, bits), (1 << bits) - 1, old[2 * at])
            cells[2 * cell], cells[2 * cell + 1] = old[2 * at], old[2 * at + 1]
