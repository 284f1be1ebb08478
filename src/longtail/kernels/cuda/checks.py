"""Kernels that check a batch. A fault spoils the batch, and the host hears of it later."""

import triton
import triton.language as tl

from longtail.kernels.cuda.records import (
    BAD_ID,
    BAD_OFFSETS,
    CHANGED_LENGTH,
    ENTRY_SIZE,
    FEATURE,
    LENGTH,
    POOLING,
    POSITION,
    ROUTE_SIZE,
    ROWS,
    SEQUENCE,
    TABLE,
    report,
)

NO_ID = tl.constexpr(2**63 - 1)


@triton.jit(do_not_specialize=["count", "id_count"])
def copy_offsets(
    offsets: tl.tensor,
    copy: tl.tensor,
    count: tl.tensor,
    id_count: tl.tensor,
    fault: tl.tensor,
    alarm: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`copy` starts as zeros."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    here = tl.load(offsets + at, mask=live, other=0).to(tl.int64)
    before = tl.load(offsets + at - 1, mask=live & (at > 0), other=0).to(tl.int64)
    tl.store(copy + at, here, mask=live & (at > 0))
    bad = (here < before) | ((at == 0) & (here != 0)) | ((at == count - 1) & (here != id_count))
    if tl.max(bad.to(tl.int32)) > 0:
        tl.store(copy, -BAD_OFFSETS)
        report(fault, alarm, BAD_OFFSETS, 0, 0, 0)


@triton.jit(do_not_specialize=["batch_size"])
def ids_as_slots(
    ids: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    routes: tl.tensor,
    entries: tl.tensor,
    batch_size: tl.tensor,
    fault: tl.tensor,
    alarm: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    route = routes + tl.program_id(1) * ROUTE_SIZE
    table = tl.load(route + TABLE)
    rows = tl.load(entries + table * ENTRY_SIZE + ROWS)
    own = offsets + tl.load(route + POSITION) * batch_size
    # Other programs may spoil the batch meanwhile, by making its first offset negative. They use
    # other marks than the one tested here, so all of this program's threads still agree.
    start, stop = tl.maximum(tl.load(own), 0), tl.maximum(tl.load(own + batch_size), 0)
    if (tl.load(offsets) != -BAD_OFFSETS) & (rows > 0):
        if (tl.load(route + POOLING) == SEQUENCE) & (stop - start != tl.load(route + LENGTH)):
            tl.store(offsets, -CHANGED_LENGTH)
            report(fault, alarm, CHANGED_LENGTH, 0, 0, 0)
        strays = tl.full([BLOCK], NO_ID, tl.int64)
        bad = tl.zeros([BLOCK], tl.int1)
        first = start + tl.program_id(0) * BLOCK
        while first < stop:
            at = first + tl.arange(0, BLOCK)
            id_ = tl.load(ids + at, mask=at < stop, other=0).to(tl.int64)
            tl.store(slots + at, id_.to(tl.int32), mask=at < stop)
            outside = (id_ < 0) | (id_ >= rows)
            strays = tl.where(outside, id_, strays)
            bad |= outside
            first += tl.num_programs(0) * BLOCK
        if tl.max(bad.to(tl.int32)) > 0:
            tl.store(offsets, -BAD_ID)
            report(fault, alarm, BAD_ID, table, tl.load(route + FEATURE), tl.min(strays))
