"""Kernels that group a step's ids by row, and sum each row's gradients in a set order.

Each id gets a key, `table << shift | slot`. A stable sort of the keys lays each row's occurrences
side by side, as a *run*. Long runs are summed in parallel, in chunks of `FINE` and then of
`COARSE` occurrences. Chunks are counted from the run's start, so a row's sum does not depend on
its slot or on any other row.
"""

import triton
import triton.language as tl

from longtail.kernels.cuda.records import (
    DIM_AT,
    ENTRY_SIZE,
    PACKED,
    POOLING,
    POSITION,
    ROUTE_SIZE,
    SEQUENCE,
    TABLE,
    TRAINS,
    id_bounds,
)

FINE, COARSE = tl.constexpr(32), tl.constexpr(1024)


@triton.jit(do_not_specialize=["batch_size", "shift", "packed_start"])
def list_occurrences(
    keys: tl.tensor,
    sources: tl.tensor,
    routes: tl.tensor,
    entries: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    batch_size: tl.tensor,
    shift: tl.tensor,
    packed_start: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each id's key, and where its gradient lies, in units of `gcd(dim, 16)` floats."""
    route = routes + tl.program_id(1) * ROUTE_SIZE
    table = tl.load(route + TABLE)
    entry = entries + table * ENTRY_SIZE
    start, stop = id_bounds(offsets, route, batch_size)
    stop = tl.where(tl.load(route + TRAINS) != 0, stop, start)
    own = offsets + tl.load(route + POSITION) * batch_size
    dim = tl.load(entry + DIM_AT)
    unit = tl.minimum(dim & -dim, 16)
    base, pace = (packed_start + tl.load(route + PACKED)) // unit, dim // unit
    is_sequence = tl.load(route + POOLING) == SEQUENCE
    first = start + tl.program_id(0) * BLOCK
    while first < stop:
        at = first + tl.arange(0, BLOCK)
        # A binary search for the last bag that starts at or before each id.
        bags, span = tl.zeros([BLOCK], tl.int32), tl.where(is_sequence, 0, batch_size)
        while span > 1:
            half = span // 2
            bags = tl.where(tl.load(own + bags + half) <= at, bags + half, bags)
            span -= half
        slot = tl.load(slots + at, mask=at < stop, other=-1)
        tl.store(keys + at, table << shift | slot, mask=slot >= 0)
        tl.store(
            sources + at, base + tl.where(is_sequence, at - start, bags) * pace, mask=slot >= 0
        )
        first += tl.num_programs(0) * BLOCK


@triton.jit
def _run_heads(keys: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + at, mask=at < count, other=-1)
    before = tl.load(keys + at - 1, mask=(at > 0) & (at < count), other=-1)
    return at, key, before


@triton.jit(do_not_specialize=["count"])
def count_runs(keys: tl.tensor, count: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    _, key, before = _run_heads(keys, count, BLOCK)
    tl.store(counts + tl.program_id(0), tl.sum((key != before).to(tl.int32)))


@triton.jit(do_not_specialize=["count", "shift"])
def list_runs(
    keys: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    order: tl.tensor,
    runs_through_block: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    sorted_sources: tl.tensor,
    sorted_weights: tl.tensor,
    run_starts: tl.tensor,
    run_slots: tl.tensor,
    window_runs: tl.tensor,
    table_runs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The last key is past every table's, so it ends the last run and the last table.

    `window_runs` gets the run of every `FINE`th occurrence, and `table_runs` the first run of each
    table and the one after its last.
    """
    at, key, before = _run_heads(keys, count, BLOCK)
    live, head, block = at < count, key != before, tl.program_id(0)
    run = tl.load(runs_through_block + block - 1, mask=block > 0, other=0).to(tl.int32)
    run += tl.cumsum(head.to(tl.int32), 0) - 1
    table, table_before = key >> shift, before >> shift
    tl.store(run_starts + run, at, mask=head)
    tl.store(run_slots + run, key - (table << shift), mask=head)
    tl.store(window_runs + at // FINE, run, mask=live & (at % FINE == FINE - 1))
    tl.store(table_runs + 2 * table, run, mask=table != table_before)
    tl.store(table_runs + 2 * table_before + 1, run, mask=(table != table_before) & (at > 0))
    origin = tl.load(order + at, mask=live, other=0)
    tl.store(sorted_sources + at, tl.load(sources + origin), mask=live)
    if weights is not None:
        tl.store(sorted_weights + at, tl.load(weights + origin), mask=live)


@triton.jit
def add_gradients(
    total: tl.tensor,
    packed: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Adds the gradients of `counts` occurrences from each of `starts`."""
    UNIT: tl.constexpr = min(DIM & -DIM, 16)
    most, done = tl.max(counts), 0
    while done < most:
        for ahead in tl.static_range(UNROLL):
            at, present = starts + (done + ahead), done + ahead < counts
            source = tl.load(sources + at, mask=present, other=0).to(tl.int64) * UNIT
            pointers = packed + (source[:, None] + columns)
            rows = tl.load(pointers, mask=present[:, None] & (columns < DIM), other=0)
            if weights is not None:
                rows *= tl.load(weights + at, mask=present, other=0)[:, None]
            total += rows
        done += UNROLL
    return total


@triton.jit
def add_chunks(
    total: tl.tensor,
    sums: tl.tensor,
    first: tl.tensor,
    counts: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Adds `counts` rows of `sums` from each of `first`."""
    most, done = tl.max(counts), 0
    while done < most:
        for ahead in tl.static_range(UNROLL):
            pointers = sums + ((first + (done + ahead))[:, None].to(tl.int64) * DIM + columns)
            total += tl.load(
                pointers, mask=(done + ahead < counts)[:, None] & (columns < DIM), other=0
            )
        done += UNROLL
    return total


@triton.jit
def sum_chunks(
    members: tl.tensor,
    table_runs: tl.tensor,
    run_starts: tl.tensor,
    window_runs: tl.tensor,
    packed: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    fine: tl.tensor,
    sums: tl.tensor,
    CHUNK: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Sums each whole chunk of a run into the row of `sums` for the window in which it starts.

    Whole chunks do not overlap, so at most one starts in a window of `CHUNK` occurrences, and it
    covers that window's last one.
    """
    own = table_runs + 2 * tl.load(members + tl.program_id(1))
    first = tl.load(run_starts + tl.load(own)) // CHUNK + tl.program_id(0) * TILE
    stop = tl.load(run_starts + tl.load(own + 1)) // CHUNK
    columns = tl.arange(0, WIDTH)[None, :]
    while first < stop:
        windows = first + tl.arange(0, TILE)
        last, live = windows * CHUNK + (CHUNK - 1), windows < stop
        run = tl.load(window_runs + last // FINE, mask=live, other=0)
        run_start = tl.load(run_starts + run)
        starts = run_start + (last - run_start) // CHUNK * CHUNK
        whole = live & (tl.load(run_starts + run + 1) - starts >= CHUNK)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        if CHUNK == FINE:
            counts = tl.where(whole, FINE, 0)
            total = add_gradients(
                total, packed, sources, weights, starts, counts, columns, DIM, UNROLL
            )
        else:
            counts = tl.where(whole, COARSE // FINE, 0)
            total = add_chunks(total, fine, starts // FINE, counts, columns, DIM, UNROLL)
        pointers = sums + (windows[:, None].to(tl.int64) * DIM + columns)
        tl.store(pointers, total, mask=whole[:, None] & (columns < DIM))
        first += tl.num_programs(0) * TILE


@triton.jit
def run_gradients(
    runs: tl.tensor,
    live: tl.tensor,
    run_starts: tl.tensor,
    packed: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    fine: tl.tensor,
    coarse: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The summed gradient of each of a tile of runs."""
    columns = tl.arange(0, WIDTH)[None, :]
    starts = tl.load(run_starts + runs, mask=live, other=0)
    lengths = tl.load(run_starts + runs + 1, mask=live, other=0) - starts
    total = tl.zeros([TILE, WIDTH], tl.float32)
    if tl.max(lengths) >= FINE:
        total = add_chunks(total, coarse, starts // COARSE, lengths // COARSE, columns, DIM, UNROLL)
        rest = starts + lengths // COARSE * COARSE
        total = add_chunks(
            total, fine, rest // FINE, lengths % COARSE // FINE, columns, DIM, UNROLL
        )
    rest = starts + lengths // FINE * FINE
    return add_gradients(
        total, packed, sources, weights, rest, lengths % FINE, columns, DIM, UNROLL
    )
