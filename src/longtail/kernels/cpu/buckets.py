"""Kernels that sort a batch's ids out by the shards that hold them.

A *link* is one feature's way to one shard. A feature has `parts * blocks` of them, listed part by
part; the blocks of columns of one part all get the same ids.
"""

from typing import Any

import numpy as np

from longtail.kernels import generator
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import int32s, int64_record, int64s, record_reader, take_next

FEATURE = int64_record("position", "rows", "parts", "blocks", "links")
JOB = int64_record(
    *("next_task", "feature_count", "features", "links", "batch_size", "ids", "offsets"),
    *("lengths", "counts", "bad_feature"),  # results of `count_ids`
    *("cursors", "sent_ids", "origins"),
)
feature_at, job_at = record_reader(FEATURE), record_reader(JOB)

_MIX_1, _MIX_2 = np.uint64(generator.ROW_MIX_1), np.uint64(generator.ROW_MIX_2)


@helper
def _place(id_: Any, parts: int, is_fixed: bool) -> Any:
    """The id's part, as `core.block.part_of` gives it, and the id by which that part knows it."""
    if parts == 1:
        return 0, id_
    if is_fixed:
        local = np.int64(np.uint64(id_) // np.uint64(parts))
        return id_ - local * parts, local
    mixed = np.uint64(id_) * _MIX_1
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MIX_2
    return np.int64(np.uint32(mixed >> np.uint64(33)) % np.uint32(parts)), id_


def count_ids(address: int) -> None:
    """Checks the ids, and fills in each link's bag lengths and its count, which start as zeros."""
    job = job_at(address, 0)
    size, ids, lengths, counts = (
        job.batch_size,
        int64s(job.ids),
        int32s(job.lengths),
        int64s(job.counts),
    )
    while True:
        index = take_next(address)
        if index >= job.feature_count:
            return
        feature = feature_at(job.features, index)
        rows, parts, blocks = feature.rows, feature.parts, feature.blocks
        offsets = int64s(job.offsets + 8 * feature.position * size)
        links, bad = int64s(job.links + 8 * feature.links), False
        for at in range(offsets[0], offsets[size] if rows else 0):
            bad |= (ids[at] < 0) | (ids[at] >= rows)
        if bad:
            job.bad_feature = index
        if bad or blocks == 0:
            continue
        for bag in range(size):
            if parts == 1:
                lengths[links[0] * size + bag] = offsets[bag + 1] - offsets[bag]
                continue
            for at in range(offsets[bag], offsets[bag + 1]):
                lengths[links[_place(ids[at], parts, rows > 0)[0] * blocks] * size + bag] += 1
        for link in range(parts * blocks):
            first, own, count = links[link - link % blocks] * size, links[link] * size, 0
            for bag in range(size):
                lengths[own + bag] = lengths[first + bag]
                count += lengths[first + bag]
            counts[links[link]] = count


def deal_ids(address: int) -> None:
    """Writes each link's ids from its cursor on, and with `origins` where each came from."""
    job = job_at(address, 0)
    size, ids, sent, origins = job.batch_size, int64s(job.ids), int64s(job.sent_ids), job.origins
    while True:
        index = take_next(address)
        if index >= job.feature_count:
            return
        feature = feature_at(job.features, index)
        is_fixed, parts, blocks = feature.rows > 0, feature.parts, feature.blocks
        offsets = int64s(job.offsets + 8 * feature.position * size)
        # In the order of `links`, so that each thread's cursors lie together.
        cursors = int64s(job.cursors + 8 * feature.links)
        for at in range(offsets[0], offsets[size] if blocks else 0):
            part, local = _place(ids[at], parts, is_fixed)
            for link in range(part * blocks, (part + 1) * blocks):
                sent[cursors[link]] = local
                if origins:
                    int64s(origins)[cursors[link]] = at
                cursors[link] += 1
