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
    on_stack,
    prefetch,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.records import BATCH_FIELDS, route_at
from longtail.kernels.interface import ABSENT, NEW_ROWS

INDEX = int64_record("cells", "bits", "rows", "salt")
SEGMENT = int64_record("table", "ids", "slots", "count")
# One table's segments, and the room in which its absent ids are told apart.
CLAIM = int64_record("first_segment", "end_segment", "absent", "cells", "bits")
JOB = int64_record(
    *("next_task", "task_count", "spans", "indexes", "segments", "claims", "new_rows", "new_ids"),
    "old_indexes",  # for `rehash`, one for each of `indexes`
)
SEGMENTS_JOB = int64_record(
    *("segments", "count", "route_count", "chosen", "only_trained", "ids"), *BATCH_FIELDS
)
index_at, segment_at = record_reader(INDEX), record_reader(SEGMENT)
claim_at, new_rows_at, job_at = record_reader(CLAIM), record_reader(NEW_ROWS), record_reader(JOB)
segments_job_at = record_reader(SEGMENTS_JOB)

_MIX_1, _MIX_2 = np.uint64(generator.ROW_MIX_1), np.uint64(generator.ROW_MIX_2)
_AHEAD = 128
_STRETCH = 2048
_STRETCH_BYTES = 8 * _STRETCH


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


def list_segments(address: int) -> None:
    """Adds a segment for each route of the tables that are `chosen`, and counts them."""
    job = segments_job_at(address, 0)
    for at in range(job.route_count):
        route = route_at(job.routes, at)
        if not int64s(job.chosen)[route.table] or (job.only_trained and not route.trains):
            continue
        segment = segment_at(job.segments, job.count)
        job.count += 1
        offsets = int64s(job.offsets + 8 * route.position * job.batch_size)
        segment.table, segment.count = route.table, offsets[job.batch_size] - offsets[0]
        segment.ids, segment.slots = job.ids + 8 * offsets[0], job.slots + 4 * offsets[0]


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
                absent += slots[at] == ABSENT
        claim.absent = absent


def number_absent(address: int) -> None:
    """Gives absent ids the slots after the table's last, and lists them. The index is unchanged."""
    job, places = job_at(address, 0), int64s(on_stack(_STRETCH_BYTES))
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
            for begin in range(0, segment.count, _STRETCH):
                # Listing the absent first spares a branch that no processor could predict.
                listed = 0
                for at in range(begin, min(begin + _STRETCH, segment.count)):
                    places[listed] = at
                    listed += slots[at] == ABSENT
                for nth in range(listed):
                    later = ids[places[min(nth + _AHEAD // 8, listed - 1)]]
                    prefetch(claim.cells + 16 * home_cell(later, salt, bits))
                    id_ = ids[places[nth]]
                    cell = _probe(cells, home_cell(id_, salt, bits), mask, id_)
                    number = cells[2 * cell + 1]
                    if number == 0:
                        new_ids[count] = id_
                        number = count = count + 1
                        cells[2 * cell], cells[2 * cell + 1] = id_, number
                    slots[places[nth]] = new.slot + number - 1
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


def reassign(address: int, ids: int, slots: int, count: int) -> None:
    """Gives other slots to ids that one index has. `ABSENT` takes an id out."""
    index = index_at(address, 0)
    cells, bits, salt, mask = int64s(index.cells), index.bits, index.salt, (1 << index.bits) - 1
    for at in range(count):
        id_, slot = int64s(ids)[at], int64s(slots)[at]
        gap = _probe(cells, home_cell(id_, salt, bits), mask, id_)
        cell = gap + 1 & mask
        # The cells that had to probe past an emptied one move back.
        while slot == ABSENT and cells[2 * cell + 1] != 0:
            if cell - home_cell(cells[2 * cell], salt, bits) & mask >= cell - gap & mask:
                cells[2 * gap], cells[2 * gap + 1] = cells[2 * cell], cells[2 * cell + 1]
                gap = cell
            cell = cell + 1 & mask
        cells[2 * gap + 1] = slot + 1
        index.rows -= slot == ABSENT


def rehash(address: int) -> None:
    """Moves each old index's cells into the new one, which is empty. The old one is spent."""
    job = job_at(address, 0)
    while True:
        task = take_next(address)
        if task >= job.task_count:
            return
        before, index = index_at(job.old_indexes, task), index_at(job.indexes, task)
        cells, bits, salt, size = int64s(index.cells), index.bits, index.salt, 1 << before.bits
        for begin in range(0, size, _STRETCH):
            old, listed = int64s(before.cells + 16 * begin), 0
            for at in range(min(_STRETCH, size - begin)):
                id_, number = old[2 * at], old[2 * at + 1]
                old[2 * listed], old[2 * listed + 1] = id_, number
                listed += number != 0
            for at in range(listed):
                id_ = old[2 * at]
                cell = _probe(cells, home_cell(id_, salt, bits), (1 << bits) - 1, id_)
                cells[2 * cell], cells[2 * cell + 1] = id_, old[2 * at + 1]
