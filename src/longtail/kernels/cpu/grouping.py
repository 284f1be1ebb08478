"""Groups a step's ids by row.

A task is one part of one table's slots, so each row belongs to one thread. A row's occurrences
keep the order of the batch, so their gradients add up alike on any number of threads.

Few rows are numbered by a hash table, and their gradients are then added to *totals* in the cache,
with no branch to mispredict. Many are sorted into *runs*, which also visits memory in order.
"""

from typing import Any

import numpy as np

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import (
    call,
    float32s,
    int32s,
    int64_record,
    int64s,
    prefetch_near,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.records import bag_start, bags_of, batch_at, entry_at, route_at
from longtail.kernels.cpu.vectors import CACHE_LINE, total_size
from longtail.kernels.generator import GOLDEN_32

JOB = int64_record(
    "next_task",
    "next_thread",
    "task_count",  # these two are set by `plan_tasks`
    "capacity",
    "scratch",
    "threads",
    "tasks",
    "table_count",
    "entries",
    "kernels",
    "batches",
    "batch_count",
    "weighted",
    "direct",  # whether items say where their gradients lie, with no list of sources
    "settings",
    "settings_a_table",
    "steps",
    "scale",
    "bins",
    "sums",
    "sums_stride",
)
TASK = int64_record("table", "part", "parts", "work")
# What a table's kernel gets. An item is an occurrence. Its low half is a place in `sources`, or
# without those in `packed`. Its high half is a slot, or with `totals` the number of its row.
GROUPS = int64_record(
    "table",
    "thread",
    "items",
    "item_count",
    "packed",
    "sources",  # addresses of gradients
    "factors",  # per-id weights, if there are any
    "positions",  # among all the step's ids, if sums are shared
    "slots",  # of the rows
    "row_count",
    "totals",  # room for each row's, or 0
    "starts",  # without totals, row `r` has `items[starts[r]:starts[r + 1]]`
)
job_at, task_at, groups_at = record_reader(JOB), record_reader(TASK), record_reader(GROUPS)

ONE = np.float32(1)
LOW_HALF = 0xFFFFFFFF
TASKS_A_THREAD = 3
# Grouping an id costs about as much as moving this many values.
COST_OF_AN_ID = 32
_WIDEST_DIGIT = 11
_MOST_HASHED_ROWS, _MOST_TOTALS_BYTES = 1 << 14, 1 << 20
_CELLS_AHEAD = 16
_BYTES_AN_ITEM = 40
# The record, and then room for histograms, or for a hash table and later the totals.
_RECORD_BYTES = 128
_HEADER_BYTES = _RECORD_BYTES + _MOST_TOTALS_BYTES
_NEXT_THREAD = JOB.fields["next_thread"][1]  # type: ignore[index]


@helper
def scratch_bytes(capacity: int) -> int:
    """What one thread needs to group `capacity` ids."""
    return _HEADER_BYTES + _BYTES_AN_ITEM * capacity


@helper
def _trained_routes(batch: Any, table: int) -> tuple[int, int]:
    first, stop = int64s(batch.first_routes)[table], int64s(batch.first_routes)[table + 1]
    return first, stop if first < stop and route_at(batch.routes, first).trains else first


@helper
def _id_count(job: Any, table: int) -> int:
    count = 0
    for index in range(job.batch_count if int64s(job.kernels)[table] else 0):
        batch = batch_at(job.batches, index)
        first, stop = _trained_routes(batch, table)
        for at in range(first, stop):
            route = route_at(batch.routes, at)
            bags = bags_of(batch, route)
            count += bag_start(bags, route.length) - bags.first
    return count


def plan_tasks(address: int) -> None:
    """Splits the tables that would otherwise keep one thread busy while the others wait."""
    job = job_at(address, 0)
    total = 1
    for table in range(job.table_count):
        entry = entry_at(job.entries, table)
        total += _id_count(job, table) * (entry.dim + COST_OF_AN_ID)
    shares = TASKS_A_THREAD * job.threads if job.threads > 1 else 1
    for table in range(job.table_count):
        entry = entry_at(job.entries, table)
        count = _id_count(job, table)
        work = count * (entry.dim + COST_OF_AN_ID)
        # Each part reads all of the table's slots, so more parts than threads would not pay.
        parts = min(max(1, int(work / total * shares + 0.4)), job.threads) if count else 0
        job.capacity = max(job.capacity, (count + _CELLS_AHEAD + 16) & ~15)  # Whole cache lines.
        for part in range(parts):
            at = job.task_count
            while at > 0 and task_at(job.tasks, at - 1).work < work // parts:  # Longest first.
                before, after = task_at(job.tasks, at - 1), task_at(job.tasks, at)
                after.table, after.part, after.parts = before.table, before.part, before.parts
                after.work = before.work
                at -= 1
            task = task_at(job.tasks, at)
            task.table, task.part, task.parts, task.work = table, part, parts, work // parts
            job.task_count += 1


@helper
def gradient_of(item: Any, packed: int, sources: int) -> Any:
    """The address of an item's gradient."""
    return int64s(sources)[item & LOW_HALF] if sources else packed + 4 * (item & LOW_HALF)


@helper
def factor_of(item: Any, factors: int) -> Any:
    return float32s(factors)[item & LOW_HALF] if factors else ONE


@helper
def _is_in_part(slot: Any, part: int, parts: int) -> Any:
    """Sixteen neighbours stay together: their per-row state shares a cache line."""
    return (((slot >> 4) * 40503 & 0xFFFF) * parts >> 16 == part) & (slot >= 0)


@helper
def _list_items(job: Any, task: Any, groups: Any) -> int:
    """Returns the bits that any slot has."""
    entry = entry_at(job.entries, task.table)
    items, sources, factors = int64s(groups.items), groups.sources, groups.factors
    part, parts, dim = task.part, task.parts, entry.dim
    positions, count, ids_before, seen = groups.positions, 0, 0, 0
    for index in range(job.batch_count):
        batch = batch_at(job.batches, index)
        slots, weights, packed = int32s(batch.slots), batch.weights, batch.packed
        first_route, end_route = _trained_routes(batch, task.table)
        for route_index in range(first_route, end_route):
            route = route_at(batch.routes, route_index)
            bags, place = bags_of(batch, route), route.packed - dim
            bag, stop = 0, bags.first
            for at in range(bags.first, bag_start(bags, route.length)):
                while at >= stop:
                    bag, place = bag + 1, place + dim
                    stop = bag_start(bags, bag)
                slot: Any = np.int64(slots[at])
                items[count] = slot << 32 | (count if sources else place)
                if sources:
                    int64s(sources)[count] = packed + 4 * place
                    if factors:
                        float32s(factors)[count] = float32s(weights)[at] if weights else ONE
                    if positions:
                        int32s(positions)[count] = ids_before + at
                seen |= max(slot, 0)
                count += slot >= 0 if parts == 1 else _is_in_part(slot, part, parts)
        ids_before += batch.id_count
    groups.item_count = count
    return seen


@helper
def _cell_of(item: Any, bits: int) -> Any:
    return ((item >> 32) * GOLDEN_32 & LOW_HALF) >> 32 - bits


@helper
def _number_rows(groups: Any, most_rows: int, room: int) -> None:
    """A cell holds a slot in its high half, and its row's number plus one in the low."""
    items, slots, cells = int64s(groups.items), int32s(groups.slots), int64s(room)
    bits, found = _bit_length(3 * most_rows), 0
    for cell in range(1 << bits):
        cells[cell] = 0
    for at in range(groups.item_count):
        prefetch_near(room + 8 * _cell_of(items[at + _CELLS_AHEAD], bits))
        item = items[at]
        cell = _cell_of(item, bits)
        # A product, since two tests would become two branches, and the first is unpredictable.
        while (cells[cell] & LOW_HALF) * ((cells[cell] ^ item) >> 32):
            cell = cell + 1 & (1 << bits) - 1
        number = cells[cell] & LOW_HALF
        is_new = number - 1 >> 63  # All bits or none.
        slots[found] = item >> 32
        found -= is_new
        number |= found & is_new
        cells[cell], items[at] = item & ~LOW_HALF | number, number - 1 << 32 | item & LOW_HALF
    groups.row_count = found


@helper
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@helper
def _radix_sort(source: int, spare: int, count: int, slot_bits: int, room: int) -> int:
    """Sorts items by slot, and returns whichever of the two arrays holds the result."""
    widest = min(_WIDEST_DIGIT, _bit_length(count + 1))
    passes = (slot_bits + widest - 1) // widest
    width = (slot_bits + passes - 1) // max(passes, 1)
    mask, places, counts = (1 << width) - 1, int32s(room), int32s(room + (4 << width))
    for bucket in range(mask + 1):
        counts[bucket] = 0
    for at in range(count):
        counts[int64s(source)[at] >> 32 & mask] += 1
    for digit in range(passes):
        items, target, shift, start = int64s(source), int64s(spare), 32 + digit * width, 0
        for bucket in range(mask + 1):
            places[bucket], start, counts[bucket] = start, start + counts[bucket], 0
        for at in range(count):
            item = items[at]
            place = places[item >> shift & mask]
            places[item >> shift & mask], target[place] = place + 1, item
            prefetch_near(spare + 8 * place + CACHE_LINE)
            if digit + 1 < passes:
                counts[item >> shift + width & mask] += 1
        source, spare = spare, source
    return source


@helper
def _find_runs(groups: Any) -> None:
    items, starts, slots = int64s(groups.items), int32s(groups.starts), int32s(groups.slots)
    found, previous = 0, -1
    for at in range(groups.item_count):
        slot = items[at] >> 32
        starts[found], slots[found] = at, slot
        found += slot != previous
        previous = slot
    starts[found], groups.row_count = groups.item_count, found


def each_part(address: int) -> None:
    job = job_at(address, 0)
    thread, capacity = take_next(address + _NEXT_THREAD), job.capacity
    header = job.scratch + thread * scratch_bytes(capacity)
    groups, room, items = groups_at(header, 0), header + _RECORD_BYTES, header + _HEADER_BYTES
    groups.thread, groups.packed = thread, batch_at(job.batches, 0).packed
    groups.sources = 0 if job.direct else items + 16 * capacity
    groups.starts, groups.slots = items + 24 * capacity, items + 28 * capacity
    groups.factors = items + 32 * capacity if job.weighted else 0
    groups.positions = items + 36 * capacity if job.sums else 0
    while True:
        index = take_next(address)
        if index >= job.task_count:
            return
        task = task_at(job.tasks, index)
        groups.table, groups.items = task.table, items
        seen = _list_items(job, task, groups)
        count, size = groups.item_count, total_size(entry_at(job.entries, task.table).dim)
        most_rows = min(count, seen + 1)
        few = most_rows <= min(_MOST_HASHED_ROWS, _MOST_TOTALS_BYTES // size) and not job.sums
        groups.totals = room if few else 0
        if few:
            _number_rows(groups, most_rows, room)
        else:
            spare = items + 8 * capacity
            groups.items = _radix_sort(items, spare, count, _bit_length(seen), room)
            _find_runs(groups)
        call(int64s(job.kernels)[task.table], (address, header))
