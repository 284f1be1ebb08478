"""Groups a step's ids by row.

A task is one part of one table's slots, so each row belongs to one thread. Its occurrences are
sorted stably, so their gradients add up in the same order on any number of threads.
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
    prefetch,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.records import bag_start, bags_of, batch_at, entry_at, route_at
from longtail.kernels.cpu.vectors import CACHE_LINE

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
# What a table's kernel gets. Run `r` is `items[starts[r]:starts[r + 1]]`; an item is a slot in its
# high half and, in its low half, a place in `sources` (addresses of gradients), `factors` (per-id
# weights) and `positions` (among all the step's ids). Without those, it is a place in `packed`.
RUNS = int64_record(
    "table", "thread", "count", "starts", "items", "packed", "sources", "factors", "positions"
)
job_at, task_at, runs_at = record_reader(JOB), record_reader(TASK), record_reader(RUNS)

ONE = np.float32(1)
LOW_HALF = 0xFFFFFFFF
TASKS_A_THREAD = 3
# Grouping an id costs about as much as moving this many values.
COST_OF_AN_ID = 32
_WIDEST_DIGIT = 11
_SHORTEST_RADIX_SORT = 48
_BYTES_AN_ITEM = 36
_HEADER_BYTES = 128 + (4 << _WIDEST_DIGIT)
_NEXT_THREAD = JOB.fields["next_thread"][1]  # type: ignore[index]


@helper
def scratch_bytes(capacity: int) -> int:
    """What one thread needs to group `capacity` ids."""
    return _HEADER_BYTES + _BYTES_AN_ITEM * capacity


@helper
def _id_count(job: Any, table: int) -> int:
    entry, count = entry_at(job.entries, table), 0
    for index in range(job.batch_count if int64s(job.kernels)[table] else 0):
        batch = batch_at(job.batches, index)
        for at in range(entry.first_route, entry.first_route + entry.route_count):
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
        # Room for one more than the ids, and whole cache lines.
        job.capacity = max(job.capacity, (count + 16) & ~15)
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
def _gather(job: Any, task: Any, runs: Any) -> int:
    """Lists the task's occurrences, and returns their number."""
    entry = entry_at(job.entries, task.table)
    items, sources, factors = int64s(runs.items), runs.sources, runs.factors
    part, parts, dim = task.part, task.parts, entry.dim
    positions, count, ids_before = runs.positions, 0, 0
    for index in range(job.batch_count):
        batch = batch_at(job.batches, index)
        slots, weights, packed = int32s(batch.slots), batch.weights, batch.packed
        for route_index in range(entry.first_route, entry.first_route + entry.route_count):
            route = route_at(batch.routes, route_index)
            bags, place = bags_of(batch, route), route.packed
            at = bags.first
            for bag in range(route.length):
                stop = bag_start(bags, bag + 1)
                while at < stop and not sources:
                    slot: Any = np.int64(slots[at])
                    items[count] = slot << 32 | place
                    count += _is_in_part(slot, part, parts)
                    at += 1
                while at < stop:
                    slot = np.int64(slots[at])
                    items[count], int64s(sources)[count] = slot << 32 | count, packed + 4 * place
                    if factors:
                        float32s(factors)[count] = float32s(weights)[at] if weights else ONE
                    if positions:
                        int32s(positions)[count] = ids_before + at
                    count += _is_in_part(slot, part, parts)
                    at += 1
                place += dim
        ids_before += batch.id_count
    return count


@helper
def _insertion_sort(items: Any, count: int) -> None:
    for end in range(1, count):
        item, at = items[end], end
        while at > 0 and items[at - 1] > item:
            items[at] = items[at - 1]
            at -= 1
        items[at] = item


@helper
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@helper
def _radix_sort(source: int, spare: int, count: int, histogram: Any) -> int:
    """Sorts items by slot, and returns whichever of the two arrays holds the result."""
    seen = 0
    for at in range(count):
        seen |= int64s(source)[at]
    slot_bits, widest = _bit_length(seen >> 32), min(_WIDEST_DIGIT, _bit_length(count))
    passes = (slot_bits + widest - 1) // widest
    width = (slot_bits + passes - 1) // max(passes, 1)
    mask = (1 << width) - 1
    for digit in range(passes):
        items, target, shift = int64s(source), int64s(spare), 32 + digit * width
        for bucket in range(mask + 1):
            histogram[bucket] = 0
        for at in range(count):
            histogram[items[at] >> shift & mask] += 1
        start = 0
        for bucket in range(mask + 1):
            histogram[bucket], start = start, start + histogram[bucket]
        for at in range(count):
            item = items[at]
            place = histogram[item >> shift & mask]
            histogram[item >> shift & mask] = place + 1
            target[place] = item
            prefetch(spare + 8 * place + CACHE_LINE)
        source, spare = spare, source
    return source


@helper
def _find_runs(runs: Any, count: int) -> None:
    items, starts = int64s(runs.items), int32s(runs.starts)
    found, previous = 0, -1
    for at in range(count):
        starts[found] = at
        found += items[at] >> 32 != previous
        previous = items[at] >> 32
    starts[found], runs.count = count, found


def each_part(address: int) -> None:
    job = job_at(address, 0)
    thread, capacity = take_next(address + _NEXT_THREAD), job.capacity
    header = job.scratch + thread * scratch_bytes(capacity)
    items = header + _HEADER_BYTES
    runs = runs_at(header, 0)
    runs.thread, runs.packed = thread, batch_at(job.batches, 0).packed
    runs.sources, runs.starts = 0 if job.direct else items + 16 * capacity, items + 24 * capacity
    runs.factors = items + 28 * capacity if job.weighted else 0
    runs.positions = items + 32 * capacity if job.sums else 0
    while True:
        index = take_next(address)
        if index >= job.task_count:
            return
        task = task_at(job.tasks, index)
        runs.table, runs.items = task.table, items
        count = _gather(job, task, runs)
        if count < _SHORTEST_RADIX_SORT:
            _insertion_sort(int64s(items), count)
        else:
            spare, histogram = items + 8 * capacity, int32s(header + 128)
            runs.items = _radix_sort(items, spare, count, histogram)
        _find_runs(runs, count)
        call(int64s(job.kernels)[task.table], (address, header))
