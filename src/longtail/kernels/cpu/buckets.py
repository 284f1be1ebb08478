"""Sorts a batch's ids out by the shards that hold them.

A *source* is one feature whose shards pool its bags, or else all of a table's features whose rows
travel. It has one list of ids for each part of its table. In the second kind an id is listed once.
"""

from typing import Any

import numpy as np

from longtail.kernels import generator
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import int32s, int64_record, int64s, record_reader, take_next

SOURCE = int64_record(
    *("is_pooled", "first_member", "members", "rows", "parts", "first_list"),
    "shift",  # that divides by `parts`, or -1
    *("start", "id_count"),  # its room in `dealt`
)
JOB = int64_record(
    *("next_task", "next_thread", "source_count", "sources", "scratch", "scratch_bytes"),
    "positions",  # of the sources' members among the batch's features
    *("batch_size", "ids", "offsets"),
    "bad_member",  # one with an id out of range
    *("dealt", "starts", "counts"),  # the lists
    "lengths",  # of each pooled list's bags; they start as zeros
    "origins",  # if wanted, where each of a pooled list's ids lay in the batch
    "slots",  # for each id of the batch, its place among its source's lists; -1 if pooled
)
source_at, job_at = record_reader(SOURCE), record_reader(JOB)

_MIX_1, _MIX_2 = np.uint64(generator.ROW_MIX_1), np.uint64(generator.ROW_MIX_2)
_NEXT_THREAD = JOB.fields["next_thread"][1]  # type: ignore[index]


def scratch_bytes(most_ids: int, most_parts: int) -> int:
    """For one thread: a cursor a part, and for each id a key and up to six cells."""
    return 8 * most_parts + 32 * (most_ids + 8)


@helper
def _mixed(id_: Any) -> Any:
    mixed = np.uint64(id_) * _MIX_1
    return (mixed ^ mixed >> np.uint64(32)) * _MIX_2


@helper
def _place(id_: Any, parts: int, shift: int, is_fixed: bool) -> Any:
    """The id's part, as `core.block.part_of` gives it, and the id by which that part knows it."""
    if is_fixed:
        local = id_ >> shift if shift >= 0 else np.int64(np.uint64(id_) // np.uint64(parts))
        return id_ - local * parts, local
    mixed = np.uint32(_mixed(id_) >> np.uint64(33))
    return np.int64(mixed) & parts - 1 if shift >= 0 else np.int64(mixed % np.uint32(parts)), id_


@helper
def _offsets_of(job: Any, member: int) -> Any:
    return int64s(job.offsets + 8 * int64s(job.positions)[member] * job.batch_size)


@helper
def _start_lists(job: Any, source: Any, cursors: Any) -> None:
    """`cursors` come with the lists' counts."""
    start = source.start
    for part in range(source.parts):
        own, count = source.first_list + part, cursors[part]
        int64s(job.starts)[own], int64s(job.counts)[own], cursors[part] = start, count, start
        start += count


@helper
def _deal_bags(job: Any, source: Any, cursors: Any) -> None:
    size, ids, slots, dealt = job.batch_size, int64s(job.ids), int32s(job.slots), int64s(job.dealt)
    parts, shift, is_fixed, origins = source.parts, source.shift, source.rows > 0, job.origins
    offsets = _offsets_of(job, source.first_member)
    lengths, first = int32s(job.lengths + 4 * source.first_list * size), offsets[0]
    stop, moved = offsets[size], source.start - first
    for bag in range(size):
        if parts == 1:
            lengths[bag] = offsets[bag + 1] - offsets[bag]
            continue
        for at in range(offsets[bag], offsets[bag + 1]):
            slots[at] = part = _place(ids[at], parts, shift, is_fixed)[0]
            lengths[part * size + bag] += 1
    for part in range(parts):
        count = 0
        for bag in range(size):
            count += lengths[part * size + bag]
        cursors[part] = count
    _start_lists(job, source, cursors)
    if parts == 1 and not origins:
        for at in range(first, stop):
            dealt[moved + at] = ids[at]
    else:
        for at in range(first, stop):
            part = slots[at] if parts > 1 else 0
            place = cursors[part]
            cursors[part] = place + 1
            dealt[place] = _place(ids[at], parts, shift, True)[1] if is_fixed else ids[at]
            if origins:
                int64s(origins)[place] = at
    for at in range(first, stop):
        slots[at] = -1


@helper
def _number_distinct(job: Any, source: Any, keys: Any, cells: Any) -> int:
    """Lists the distinct ids from `keys[1]` on, as they first occur, and numbers each id."""
    ids, slots, found, bits = int64s(job.ids), int32s(job.slots), 0, 1
    while 1 << bits < 3 * (min(source.id_count, source.rows) if source.rows else source.id_count):
        bits += 1
    for cell in range(1 << bits):
        cells[cell] = 0
    for member in range(source.first_member, source.first_member + source.members):
        offsets = _offsets_of(job, member)
        for at in range(offsets[0], offsets[job.batch_size]):
            # An empty cell points at key 0, so only a collision takes an unpredictable branch.
            keys[0] = keys[found + 1] = id_ = ids[at]
            probe = np.int64(_mixed(id_) >> np.uint64(64 - bits))
            while keys[cells[probe]] != id_:
                probe = probe + 1 & (1 << bits) - 1
            number = np.int64(cells[probe])
            is_new: Any = number - 1 >> 63  # All bits or none.
            found -= is_new
            number |= found & is_new
            cells[probe], slots[at] = number, number - 1
    return found


@helper
def _deal_distinct(job: Any, source: Any, cursors: Any, room: int) -> None:
    keys, cells = int64s(room), int32s(room + 8 * (source.id_count + 2))
    found, slots, dealt = _number_distinct(job, source, keys, cells), int32s(job.slots), job.dealt
    parts, shift, is_fixed, start = source.parts, source.shift, source.rows > 0, source.start
    for part in range(parts):
        cursors[part] = found if parts == 1 else 0
    for number in range(found if parts > 1 else 0):
        cells[number], keys[number + 1] = _place(keys[number + 1], parts, shift, is_fixed)
        cursors[cells[number]] += 1
    _start_lists(job, source, cursors)
    if parts == 1:
        for number in range(found):
            int64s(dealt)[start + number] = keys[number + 1]
        return
    for number in range(found):
        place = cursors[cells[number]]
        cursors[cells[number]] = place + 1
        int64s(dealt)[place], cells[number] = keys[number + 1], place - start
    for member in range(source.first_member, source.first_member + source.members):
        offsets = _offsets_of(job, member)
        for at in range(offsets[0], offsets[job.batch_size]):
            slots[at] = cells[slots[at]]


def deal_ids(address: int) -> None:
    job = job_at(address, 0)
    scratch = job.scratch + take_next(address + _NEXT_THREAD) * job.scratch_bytes
    while True:
        index = take_next(address)
        if index >= job.source_count:
            return
        source = source_at(job.sources, index)
        ids, rows, bad = int64s(job.ids), source.rows, False
        for member in range(source.first_member, source.first_member + source.members):
            offsets = _offsets_of(job, member)
            for at in range(offsets[0], offsets[job.batch_size] if rows else 0):
                bad |= (ids[at] < 0) | (ids[at] >= rows)
            if bad:
                job.bad_member = member
                return
        if source.is_pooled:
            _deal_bags(job, source, int64s(scratch))
        else:
            _deal_distinct(job, source, int64s(scratch), scratch + 8 * source.parts)
