"""Kernels that count a step, and apply a rule to each run or measure its gradient."""

import triton
import triton.language as tl

from longtail.kernels.cuda.grouping import run_gradients
from longtail.kernels.cuda.programs import count_of, evaluate, field
from longtail.kernels.cuda.records import (
    ENTRY_SIZE,
    IDS,
    NON_FINITE,
    PLANES,
    only_if,
    report,
)
from longtail.kernels.cuda.rows import (
    at_random,
    load_rows,
    plane_at,
    rounding_noise,
    row_keys,
    table_columns,
    to_nearest,
)

EXPONENT = tl.constexpr(0x7F800000)


@triton.jit(do_not_specialize=["table_count", "raises"])
def count_step(
    trained: tl.tensor,
    steps: tl.tensor,
    table_count: tl.tensor,
    scale: tl.tensor,
    raises: tl.tensor,
    go: tl.tensor,
    fault: tl.tensor,
    alarm: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Decides whether the step goes ahead. None does while a fault waits to be raised."""
    finite = tl.load(scale).to(tl.int32, bitcast=True) & EXPONENT != EXPONENT
    goes = finite & (tl.load(fault) == 0)
    tl.store(go, goes.to(tl.int32))
    tables = tl.arange(0, BLOCK)
    live = tables < table_count
    trains = tl.load(trained + tables, mask=live, other=0)
    # Atomic, because threads may hold copies of one element and must not each add to it.
    tl.atomic_add(steps + tables, trains, mask=only_if(live, goes))
    if (raises != 0) & (finite == 0):
        report(fault, alarm, NON_FINITE, 0, 0, 0)


@triton.jit
def _field_pointers(
    entry: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    PROGRAM: tl.constexpr,
    AT: tl.constexpr,
) -> tl.tuple:
    plane = plane_at(entry + PLANES + AT, field(PROGRAM, AT, "kind"))
    if field(PROGRAM, AT, "per_row"):
        pointers, mask = plane + slots, live
    else:
        pointers, mask = plane + (slots[:, None] * DIM + columns), live[:, None] & (columns < DIM)
    return pointers, mask


@triton.jit(do_not_specialize=["sums_stride"])
def update(
    members: tl.tensor,
    table_runs: tl.tensor,
    run_starts: tl.tensor,
    packed: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    fine: tl.tensor,
    coarse: tl.tensor,
    run_slots: tl.tensor,
    entries: tl.tensor,
    shared: tl.tensor,
    steps: tl.tensor,
    scale: tl.tensor,
    go: tl.tensor,
    order: tl.tensor,
    sums: tl.tensor,
    sums_stride: tl.tensor,
    STORES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
    PROGRAM: tl.constexpr,
) -> None:
    table = tl.load(members + tl.program_id(1))
    entry, columns = entries + table * ENTRY_SIZE, tl.arange(0, WIDTH)[None, :]
    shared += tl.program_id(1) * count_of(PROGRAM, "instructions")
    first = tl.load(table_runs + 2 * table) + tl.program_id(0) * TILE
    stop = tl.load(table_runs + 2 * table + 1) * tl.load(go)
    while first < stop:
        runs = first + tl.arange(0, TILE)
        live = runs < stop
        slots = tl.load(run_slots + runs, mask=live, other=0).to(tl.int64)
        # The rows are asked for first, so that they arrive while the gradients are summed.
        fields = ()  # type: tl.tuple
        for at in tl.static_range(count_of(PROGRAM, "fields")):
            pointers, mask = _field_pointers(entry, slots, live, columns, DIM, PROGRAM, at)
            value = load_rows(pointers, mask, field(PROGRAM, at, "kind"))
            fields = fields + (value[:, None] if field(PROGRAM, at, "per_row") else value,)
        grad = run_gradients(
            runs, live, run_starts, packed, sources, weights, fine, coarse, DIM, WIDTH, TILE, UNROLL
        )
        own_sums = sums
        if sums is not None:
            own_sums += tl.load(order + tl.load(run_starts + runs, mask=live, other=0))
        grad *= tl.load(scale)
        values = evaluate(
            PROGRAM, shared, fields, grad, columns < DIM, own_sums, sums_stride.to(tl.int64), live
        )
        if STORES:
            # Several threads read a per-row field, and none may find it already stored.
            tl.debug_barrier()
            _store_fields(entry, slots, live, columns, values, steps + table, DIM, PROGRAM)
        first += tl.num_programs(0) * TILE


@triton.jit
def _store_fields(
    entry: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    values: tl.tuple,
    step: tl.tensor,
    DIM: tl.constexpr,
    PROGRAM: tl.constexpr,
) -> None:
    slot_ids = tl.load(entry + IDS)
    ids = tl.load(
        slot_ids.to(tl.pointer_type(tl.int64)) + slots, mask=only_if(live, slot_ids != 0), other=0
    )
    keys = row_keys(entry, tl.where(slot_ids != 0, ids, slots))[:, None]
    for at in tl.static_range(count_of(PROGRAM, "fields")):
        pointers, mask = _field_pointers(entry, slots, live, columns, DIM, PROGRAM, at)
        value = values[field(PROGRAM, at, "result")]
        if field(PROGRAM, at, "per_row"):
            pointers, mask = pointers[:, None], mask[:, None]
        value = tl.broadcast_to(value, mask.shape)
        if field(PROGRAM, at, "nth_narrow") < 0:
            stored = to_nearest(value, field(PROGRAM, at, "kind"))
        else:
            own = (
                tl.zeros([1, 1], tl.int32)
                if field(PROGRAM, at, "per_row")
                else table_columns(entry, columns)
            )
            noise = rounding_noise(keys, tl.load(step), own, field(PROGRAM, at, "nth_narrow"))
            stored = at_random(value, noise, field(PROGRAM, at, "kind"))
        tl.store(pointers, stored, mask=mask)


@triton.jit
def measure(
    members: tl.tensor,
    table_runs: tl.tensor,
    run_starts: tl.tensor,
    packed: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    fine: tl.tensor,
    coarse: tl.tensor,
    squares: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Writes the squared norm of each run's gradient."""
    own = table_runs + 2 * tl.load(members + tl.program_id(1))
    first, stop = tl.load(own) + tl.program_id(0) * TILE, tl.load(own + 1)
    while first < stop:
        runs = first + tl.arange(0, TILE)
        live = runs < stop
        grad = run_gradients(
            runs, live, run_starts, packed, sources, weights, fine, coarse, DIM, WIDTH, TILE, UNROLL
        )
        tl.store(squares + runs, tl.sum(grad * grad, axis=1), mask=live)
        first += tl.num_programs(0) * TILE
