"""Kernels that walk a batch in tiles of bags: pooling, and taking in the gradient.

The grid's second axis runs over `members`, some routes of one shape. `ALIGN` divides every offset
into the output; dividing and multiplying by it tells the compiler so, which allows wide accesses.
"""

import triton
import triton.language as tl

from longtail.kernels.cuda.records import (
    ABSENT,
    ENTRY_SIZE,
    GROWS,
    IDS,
    LENGTH,
    MEAN,
    NEW_COUNT,
    NEW_POSITION,
    NEW_ROWS_SIZE,
    NEW_SLOT,
    NEW_TABLE,
    OUTPUT,
    PACKED,
    PLANES,
    POOLING,
    ROUTE_SIZE,
    TABLE,
    bag_bounds,
    only_if,
)
from longtail.kernels.cuda.rows import first_rows, load_rows, plane_at, to_nearest, typed, widen


@triton.jit
def _tile(routes: tl.tensor, members: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    route = routes + tl.load(members + tl.program_id(1)) * ROUTE_SIZE
    bags = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return route, bags, bags < tl.load(route + LENGTH)


@triton.jit
def _output_starts(
    route: tl.tensor, bags: tl.tensor, stride: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    return (tl.load(route + OUTPUT) // ALIGN + bags[:, None] * (stride // ALIGN)) * ALIGN


@triton.jit
def _bag_factors(route: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    divisors = tl.where(tl.load(route + POOLING) == MEAN, tl.maximum(lengths, 1), 1)
    return tl.div_rn(1.0, divisors.to(tl.float32))[:, None]


@triton.jit
def _rows_of(
    entry: tl.tensor,
    plane: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    training: tl.tensor,
    DIM: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """The rows of the ids at `at`. `ids` is `None` where no row can be absent."""
    slot = tl.load(slots + at, mask=live, other=-1)
    pointers = plane + (slot[:, None].to(tl.int64) * DIM + columns)
    rows = load_rows(pointers, (slot[:, None] >= 0) & (columns < DIM), KIND)
    if ids is not None:
        generates = (training != 0) | (tl.load(entry + GROWS) == 0)
        generated = only_if(live & (slot == ABSENT), generates)
        first = first_rows(
            entry, tl.load(ids + at, mask=generated, other=0)[:, None], columns, KIND
        )
        rows = tl.where(generated[:, None] & (columns < DIM), widen(first, KIND), rows)
    return rows


@triton.jit(do_not_specialize=["batch_size", "stride", "training"])
def pool(
    output: tl.tensor,
    stride: tl.tensor,
    routes: tl.tensor,
    members: tl.tensor,
    offsets: tl.tensor,
    batch_size: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    training: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_SEQUENCE: tl.constexpr,
    OUTPUT_KIND: tl.constexpr,
    KIND: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    route, bags, live = _tile(routes, members, TILE)
    entry = entries + tl.load(route + TABLE) * ENTRY_SIZE
    plane, columns = plane_at(entry + PLANES, KIND), tl.arange(0, WIDTH)[None, :]
    starts, lengths = bag_bounds(offsets, route, batch_size, bags, live, IS_SEQUENCE)
    total = tl.zeros([TILE, WIDTH], tl.float32)
    longest, done = tl.max(lengths), 0
    while done < longest:
        # Unrolled, so that several rows of each bag are on their way at once.
        for ahead in tl.static_range(UNROLL):
            at, present = starts + (done + ahead), done + ahead < lengths
            rows = _rows_of(entry, plane, slots, ids, at, present, columns, training, DIM, KIND)
            if weights is not None:
                rows *= tl.load(weights + at, mask=present, other=0)[:, None]
            total += rows
        done += UNROLL
    pointers = typed(output, OUTPUT_KIND) + (_output_starts(route, bags, stride, ALIGN) + columns)
    pooled = to_nearest(total * _bag_factors(route, lengths), OUTPUT_KIND)
    tl.store(pointers, pooled, mask=live[:, None] & (columns < DIM))


@triton.jit(do_not_specialize=["batch_size", "stride", "training"])
def weight_gradient(
    grads: tl.tensor,
    stride: tl.tensor,
    routes: tl.tensor,
    members: tl.tensor,
    offsets: tl.tensor,
    batch_size: tl.tensor,
    result: tl.tensor,
    entries: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    training: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_SEQUENCE: tl.constexpr,
    OUTPUT_KIND: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    route, bags, live = _tile(routes, members, TILE)
    entry = entries + tl.load(route + TABLE) * ENTRY_SIZE
    plane, columns = plane_at(entry + PLANES, KIND), tl.arange(0, WIDTH)[None, :]
    starts, lengths = bag_bounds(offsets, route, batch_size, bags, live, IS_SEQUENCE)
    pointers = typed(grads, OUTPUT_KIND) + (_output_starts(route, bags, stride, ALIGN) + columns)
    grad = load_rows(pointers, live[:, None] & (columns < DIM), OUTPUT_KIND) * _bag_factors(
        route, lengths
    )
    longest, done = tl.max(lengths), 0
    while done < longest:
        at, present = starts + done, done < lengths
        rows = _rows_of(entry, plane, slots, ids, at, present, columns, training, DIM, KIND)
        tl.store(result + at, tl.sum(rows * grad, axis=1), mask=present)
        done += 1


@triton.jit(do_not_specialize=["batch_size", "stride"])
def pack(
    grads: tl.tensor,
    stride: tl.tensor,
    routes: tl.tensor,
    members: tl.tensor,
    offsets: tl.tensor,
    batch_size: tl.tensor,
    weights: tl.tensor,
    packed: tl.tensor,
    health: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ALIGN: tl.constexpr,
    IS_SEQUENCE: tl.constexpr,
    OUTPUT_KIND: tl.constexpr,
) -> None:
    route, bags, live = _tile(routes, members, TILE)
    columns = tl.arange(0, WIDTH)[None, :]
    starts, lengths = bag_bounds(offsets, route, batch_size, bags, live, IS_SEQUENCE)
    counts = (lengths[:, None] > 0) & (columns < DIM)
    pointers = typed(grads, OUTPUT_KIND) + (_output_starts(route, bags, stride, ALIGN) + columns)
    grad = load_rows(pointers, counts, OUTPUT_KIND) * _bag_factors(route, lengths)
    tl.store(
        packed + (tl.load(route + PACKED) // 16 * 16 + bags[:, None] * DIM + columns),
        grad,
        mask=counts,
    )
    # Zero times a value is NaN unless the value is finite.
    poison = grad * 0.0
    if weights is not None:
        longest, done = tl.max(lengths), 0
        while done < longest:
            at = done + columns
            poison += (
                tl.load(weights + starts[:, None] + at, mask=at < lengths[:, None], other=0) * 0.0
            )
            done += WIDTH
    total = tl.sum(poison)
    if total != total:
        tl.store(health, total)


@triton.jit
def create_rows(
    new_rows: tl.tensor,
    ids: tl.tensor,
    entries: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    run = new_rows + tl.program_id(1) * NEW_ROWS_SIZE
    entry = entries + tl.load(run + NEW_TABLE) * ENTRY_SIZE
    plane, columns = plane_at(entry + PLANES, KIND), tl.arange(0, WIDTH)[None, :]
    first, count = tl.program_id(0).to(tl.int64) * TILE, tl.load(run + NEW_COUNT)
    while first < count:
        at = first + tl.arange(0, TILE)[:, None]
        slots = tl.load(run + NEW_SLOT) + at
        own_ids = slots
        if ids is not None:
            own_ids = tl.load(ids + tl.load(run + NEW_POSITION) + at, mask=at < count, other=0)
            slot_ids = tl.load(entry + IDS).to(tl.pointer_type(tl.int64))
            tl.store(slot_ids + slots, own_ids, mask=at < count)
        rows = first_rows(entry, own_ids, columns, KIND)
        tl.store(plane + (slots * DIM + columns), rows, mask=(at < count) & (columns < DIM))
        first += tl.num_programs(0) * TILE
