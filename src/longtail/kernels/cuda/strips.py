"""Copies strips of columns between matrices, all in one launch."""

import triton
import triton.language as tl

from longtail.kernels.cuda.records import (
    ADDS,
    SOURCE,
    SOURCE_STRIDE,
    STRIP_ROWS,
    STRIP_SIZE,
    STRIP_WIDTH,
    TARGET,
    TARGET_STRIDE,
)


@triton.jit
def _values(
    source: tl.tensor, strip: tl.tensor, rows: tl.tensor, columns: tl.tensor, live: tl.tensor
) -> tl.tensor:
    places = tl.load(strip + SOURCE) + rows * tl.load(strip + SOURCE_STRIDE) + columns
    return tl.load(source + places, mask=live, other=0)


@triton.jit
def copy_strips(
    source: tl.tensor, target: tl.tensor, strips: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A strip's programs add those that follow it, in order. A record of zeros ends the list."""
    strip = strips + tl.program_id(0) * STRIP_SIZE
    width = tl.load(strip + STRIP_WIDTH)
    size = tl.load(strip + STRIP_ROWS) * width * (1 - tl.load(strip + ADDS))
    first = tl.program_id(1).to(tl.int64) * BLOCK
    while first < size:
        at = first + tl.arange(0, BLOCK)
        rows, columns, live = at // width, at % width, at < size
        total, later = _values(source, strip, rows, columns, live), tl.full((), 1, tl.int32)
        while tl.load(strip + later * STRIP_SIZE + ADDS) != 0:
            total += _values(source, strip + later * STRIP_SIZE, rows, columns, live)
            later += 1
        places = tl.load(strip + TARGET) + rows * tl.load(strip + TARGET_STRIDE) + columns
        tl.store(target + places, total, mask=live)
        first += tl.num_programs(1) * BLOCK
