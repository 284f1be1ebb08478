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
_PATCH, _REMOVED, _BASE = range(3)
TABLE_BYTES = 3 * SOURCE.itemsize
JOB = int64_record("sources", "entries", "route_count", "ids", "copies", "halves", *BATCH_FIELDS)
_source_at, _job_at = record_reader(SOURCE), record_reader(JOB)


@functools.cache
def halves() -> np.ndarray:
    """Every float16 by its bits, since Numba has no such type."""
    with np.errstate(invalid="ignore"):  # ARM's conversion reports the signalling NaNs.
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


@helper
def find_row(sources: int, id_: int) -> tuple[int, int]:
    """Which of a table's sources has the row, and its place there, or `ABSENT`."""
    place = _place(_source_at(sources, _PATCH), id_)
    if place != ABSENT or _place(_source_at(sources, _REMOVED), id_) != ABSENT:
        return _PATCH, place
    return _BASE, _place(_source_at(sources, _BASE), id_)


@helper
def copy_stored_row(sources: int, layer: int, place: int, dim: int, halves: int, to: int) -> None:
    """In float32."""
    source, copy = _source_at(sources, layer), float32s(to)
    row = source.values + place * ((dim * source.value_bits + 7) >> 3)
    if source.value_bits == 32:
        for column in range(dim):
            copy[column] = float32s(row)[column]
    elif source.value_bits == 16:
        for column in range(dim):
            copy[column] = float32s(halves)[uint16s(row)[column]]
    elif source.value_bits == 8:
        for column in range(dim):
            copy[column] = np.float32(int8s(row)[column]) * float32s(source.scale)[place]
    else:
        for column in range(dim):
            level = (np.int64(int8s(row)[column >> 1]) >> 4 * (column & 1) & 15) - 8
            copy[column] = np.float32(level) * float32s(source.scale)[place]


def gather(address: int) -> None:
    """Points each table's entry at its part of `copies`, and gives each id a slot there."""
    job = _job_at(address, 0)
    offsets, ids, slots = int64s(job.offsets), int64s(job.ids), int32s(job.slots)
    free, table, slot = job.copies, -1, 0
    for number in range(job.route_count):
        route = route_at(job.routes, number)
        entry, sources = entry_at(job.entries, route.table), job.sources + route.table * TABLE_BYTES
        if route.table != table:
            entry.planes[0], table, slot = free, route.table, 0
        first = route.position * job.batch_size
        for at in range(offsets[first], offsets[first + job.batch_size]):
            layer, place = find_row(sources, ids[at])
            slots[at] = ABSENT if place == ABSENT else slot
            if place != ABSENT:
                copy_stored_row(sources, layer, place, entry.dim, job.halves, free)
                free, slot = free + 4 * entry.dim, slot + 1
