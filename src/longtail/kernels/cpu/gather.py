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

# Three for each table: its patch, the ids that the patch removes, and its base. `ids` ascend, and
# are 0 where an id is its place. Values of 8 or 4 bits need a `scale` a row.
SOURCE = int64_record("ids", "rows", "values", "value_bits", "scale")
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
        entry, patch = entry_at(job.entries, route.table), _source_at(job.sources, 3 * route.table)
        removed = _source_at(job.sources, 3 * route.table + 1)
        base = _source_at(job.sources, 3 * route.table + 2)
        row_bytes = (entry.dim * base.value_bits + 7) // 8
        if route.table != table:
            entry.planes[0], table, slot = free, route.table, 0
        first = route.position * job.batch_size
        for at in range(offsets[first], offsets[first + job.batch_size]):
            place, values, scale = _place(patch, ids[at]), patch.values, patch.scale
            if place == ABSENT and _place(removed, ids[at]) == ABSENT:
                place, values, scale = _place(base, ids[at]), base.values, base.scale
            slots[at] = ABSENT if place == ABSENT else slot
            if place == ABSENT:
                continue
            row, copy = values + place * row_bytes, float32s(free)
            if base.value_bits == 32:
                for column in range(entry.dim):
                    copy[column] = float32s(row)[column]
            elif base.value_bits == 16:
                for column in range(entry.dim):
                    copy[column] = float32s(job.halves)[uint16s(row)[column]]
            elif base.value_bits == 8:
                for column in range(entry.dim):
                    copy[column] = np.float32(int8s(row)[column]) * float32s(scale)[place]
            else:
                for column in range(entry.dim):
                    level = (np.int64(int8s(row)[column >> 1]) >> 4 * (column & 1) & 15) - 8
                    copy[column] = np.float32(level) * float32s(scale)[place]
            free, slot = free + 4 * entry.dim, slot + 1
