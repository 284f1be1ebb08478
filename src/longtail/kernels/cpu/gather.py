"""Copies a batch's rows out of arrays that are mapped from files, for `pool` to read."""

import functools
from typing import Any

import numpy as np

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import (
    float32s,
    int8s,
    int32s,
    int64_record,
    int64s,
    record_reader,
    uint16s,
)
from longtail.kernels.cpu.records import BATCH_FIELDS, entry_at, route_at
from longtail.kernels.interface import ABSENT

# One for each table. `ids` ascend, and are 0 where an id is its place. Bytes need a `scale` a row.
SOURCE = int64_record("ids", "rows", "values", "value_bytes", "scale")
JOB = int64_record("sources", "entries", "route_count", "ids", "copies", "halves", *BATCH_FIELDS)
_source_at, _job_at = record_reader(SOURCE), record_reader(JOB)


@functools.cache
def halves() -> np.ndarray:
    """Every float16 by its bits, since Numba has no such type."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@helper
def _place(source: Any, id_: int) -> int:
    if source.ids == 0 or source.rows == 0:
        return id_ if 0 <= id_ < source.rows else ABSENT
    ids, first, count = int64s(source.ids), 0, source.rows
    while count > 1:  # with no branch that could be guessed wrong
        first += (ids[first + count // 2] <= id_) * (count // 2)
        count -= count // 2
    return first if ids[first] == id_ else ABSENT


def gather(address: int) -> None:
    """Points each table's entry at its part of `copies`, and gives each id a slot there."""
    job = _job_at(address, 0)
    offsets, ids, slots = int64s(job.offsets), int64s(job.ids), int32s(job.slots)
    free, table, slot = job.copies, -1, 0
    for number in range(job.route_count):
        route = route_at(job.routes, number)
        entry, source = entry_at(job.entries, route.table), _source_at(job.sources, route.table)
        if route.table != table:
            entry.planes[0], table, slot = free, route.table, 0
        first = route.position * job.batch_size
        for at in range(offsets[first], offsets[first + job.batch_size]):
            place = _place(source, ids[at])
            slots[at] = ABSENT if place == ABSENT else slot
            if place == ABSENT:
                continue
            row, copy = source.values + place * entry.dim * source.value_bytes, float32s(free)
            for column in range(entry.dim):
                if source.value_bytes == 4:
                    copy[column] = float32s(row)[column]
                elif source.value_bytes == 2:
                    copy[column] = float32s(job.halves)[uint16s(row)[column]]
                else:
                    copy[column] = np.float32(int8s(row)[column]) * float32s(source.scale)[place]
            free, slot = free + 4 * entry.dim, slot + 1
