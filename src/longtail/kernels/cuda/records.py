"""How kernels read the catalog's entries and the routes, and how they report a fault."""

import numpy as np
import triton
import triton.language as tl

from longtail.kernels import interface, routing
from longtail.kernels.catalog import ENTRY
from longtail.kernels.interface import NEW_ROWS, STRIP


def _columns(record: np.dtype, *names: str) -> list[tl.constexpr]:
    """The record's width, and then the place of each named field, counted in int64."""
    assert record.fields is not None
    offsets = [record.itemsize, *(record.fields[name][1] for name in names)]
    return [tl.constexpr(offset // 8) for offset in offsets]


ENTRY_SIZE, DIM_AT, ROWS, GROWS, IDS, PLANES = _columns(
    ENTRY, "dim", "rows", "grows", "ids", "planes"
)
_, KEY, ID_FACTOR, FIRST_COLUMN, INIT_LOW, INIT_SPACING = _columns(
    ENTRY, "key", "id_factor", "first_column", "init_low", "init_spacing"
)
ROUTE_SIZE, TABLE, POOLING, POSITION, LENGTH, OUTPUT, PACKED = _columns(
    routing.ROUTE, "table", "pooling", "position", "length", "output", "packed"
)
_, FEATURE, TRAINS = _columns(routing.ROUTE, "feature", "trains")
NEW_ROWS_SIZE, NEW_TABLE, NEW_SLOT, NEW_COUNT, NEW_POSITION = _columns(
    NEW_ROWS, "table", "slot", "count", "position"
)
STRIP_SIZE, SOURCE, SOURCE_STRIDE, TARGET, TARGET_STRIDE, STRIP_ROWS, STRIP_WIDTH, ADDS = _columns(
    STRIP, "source", "source_stride", "target", "target_stride", "rows", "width", "adds"
)
MEAN, SEQUENCE = tl.constexpr(routing.MEAN), tl.constexpr(routing.SEQUENCE)

ABSENT = tl.constexpr(interface.ABSENT)
BAD_OFFSETS, BAD_ID, NON_FINITE, CHANGED_LENGTH = (tl.constexpr(code) for code in (1, 2, 3, 4))


@triton.jit
def report(
    fault: tl.tensor,
    alarm: tl.tensor,
    code: tl.tensor,
    table: tl.tensor,
    feature: tl.tensor,
    id_: tl.tensor,
) -> None:
    """Keeps the first fault's details on the device, and raises `alarm`, which the host can see."""
    nothing = tl.zeros((), tl.int64)
    if tl.atomic_cas(fault, nothing, nothing + code) == 0:
        tl.store(fault + 1, nothing + table)
        tl.store(fault + 2, nothing + feature)
        tl.store(fault + 3, nothing + id_)
        tl.store(alarm, 1)


@triton.jit
def only_if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar condition, which the interpreter would make integers."""
    return mask.to(tl.int32) * condition.to(tl.int32) != 0


@triton.jit
def is_sound(offsets: tl.tensor) -> tl.tensor:
    """A batch that failed a check has a negative first offset, and no kernel touches its rows."""
    return tl.load(offsets) == 0


@triton.jit
def bag_bounds(
    offsets: tl.tensor,
    route: tl.tensor,
    batch_size: tl.tensor,
    bags: tl.tensor,
    live: tl.tensor,
    IS_SEQUENCE: tl.constexpr,
) -> tl.tuple:
    """Where the ids of some rows of output start, and how many there are."""
    own = offsets + tl.load(route + POSITION) * batch_size
    live = only_if(live, is_sound(offsets))
    if IS_SEQUENCE:
        starts = tl.load(own) + bags
        lengths = live.to(tl.int32)
    else:
        starts = tl.load(own + bags, mask=live, other=0)
        lengths = (tl.load(own + bags + 1, mask=live, other=0) - starts).to(tl.int32)
    return starts.to(tl.int32), lengths


@triton.jit
def id_bounds(offsets: tl.tensor, route: tl.tensor, batch_size: tl.tensor) -> tl.tuple:
    """Where all of a feature's ids start and stop."""
    own = offsets + tl.load(route + POSITION) * batch_size
    start = tl.load(own)
    return start, tl.where(is_sound(offsets), tl.load(own + batch_size), start)
