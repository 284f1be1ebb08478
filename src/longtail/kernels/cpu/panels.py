"""Products and exponentials of *panels*: float32 rows that are `WIDTH` columns wide."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from longtail.kernels.cpu.compiling import target_has
from longtail.kernels.cpu.pointers import F32, I32, I64, intrinsic
from longtail.kernels.cpu.vectors import Tile

# So many rows of sums, and one of operands, fit in the registers.
ROWS, WIDTH = 4, 64 if target_has("avx512f") else 16
ROW_BYTES = 4 * WIDTH
# Lower ones would make subnormal products, which are slow.
_LOWEST_EXPONENT = -40.0


@intrinsic
def add_product(_: Any, sums: Any, numbers: Any, panel: Any, count: Any, is_first: Any) -> Any:
    """`sums[r] += Σ numbers[r, k] × panel[k]`, for `ROWS` rows and `count` of `k`.

    Each array is its address and then its strides in bytes. If it `is_first`, sums start at 0.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums, numbers, panel = (cgutils.unpack_tuple(builder, own) for own in args[:3])
        tile = Tile(builder, WIDTH)
        totals = [cgutils.alloca_once_value(builder, tile.constant(F32, 0)) for _ in range(ROWS)]
        with builder.if_then(builder.not_(args[4])):
            for row, total in enumerate(totals):
                builder.store(tile.load(_at(builder, sums, I64(row))), total)
        with cgutils.for_range(builder, args[3]) as loop:
            operand = tile.load(_at(builder, panel, loop.index))
            for row, total in enumerate(totals):
                factor = _spread(tile, _at(builder, numbers, I64(row), loop.index))
                builder.store(tile.multiply_add(factor, operand, builder.load(total)), total)
        for row, total in enumerate(totals):
            tile.store(_at(builder, sums, I64(row)), builder.load(total))

    pair, triple = (types.UniTuple(types.int64, size) for size in (2, 3))
    return types.void(pair, triple, pair, types.int64, types.boolean), emit


@intrinsic
def exponentiate(_: Any, panel: Any, shifts: Any, count: Any, tops: Any, totals: Any) -> Any:
    """Row `k` becomes `exp(panel[k] + shifts[k] − tops)`, where `tops` makes each column's largest
    value 1. It writes those, and the columns' `totals`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile, rows, shifts = Tile(builder, WIDTH), (args[0], I64(ROW_BYTES)), (args[1], I64(4))
        top = cgutils.alloca_once_value(builder, tile.constant(F32, -math.inf))
        total = cgutils.alloca_once_value(builder, tile.constant(F32, 0))

        def shifted(index: Any) -> Any:
            shift = _spread(tile, _at(builder, shifts, index))
            return builder.fadd(tile.load(_at(builder, rows, index)), shift)

        with cgutils.for_range(builder, args[2]) as loop:
            builder.store(_larger(builder, builder.load(top), shifted(loop.index)), top)
        with cgutils.for_range(builder, args[2]) as loop:
            power = _exp(tile, builder.fsub(shifted(loop.index), builder.load(top)))
            tile.store(_at(builder, rows, loop.index), power)
            builder.store(builder.fadd(builder.load(total), power), total)
        tile.store(args[3], builder.load(top))
        tile.store(args[4], builder.load(total))

    return types.void(*[types.int64] * 5), emit


def _exp(tile: Tile, x: Any) -> Any:
    """Of values up to 0, to about 2e-7. NaN stays NaN."""
    builder = tile.builder

    def number(value: float) -> Any:
        return tile.constant(F32, value)

    x = _larger(builder, number(_LOWEST_EXPONENT), x)
    # Adding this rounds to a whole number, and leaves that in the low bits as a biased exponent.
    rounder = number(1.5 * 2**23 + 127)
    rounded = tile.multiply_add(x, number(math.log2(math.e)), rounder)
    rest = tile.multiply_add(builder.fsub(rounded, rounder), number(-math.log(2)), x)
    series = number(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = tile.multiply_add(series, rest, number(1 / math.factorial(power)))
    bits = builder.shl(builder.bitcast(rounded, tile.vector(I32)), tile.constant(I32, 23))
    return builder.fmul(series, builder.bitcast(bits, tile.vector(F32)))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    """The second, if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _spread(tile: Tile, address: Any) -> Any:
    return tile.splat(tile.builder.load(tile.builder.inttoptr(address, ir.PointerType(F32))))


def _at(builder: Any, array: Any, *indexes: Any) -> Any:
    address, *strides = array
    for stride, index in zip(strides, indexes, strict=True):
        address = builder.add(address, builder.mul(stride, index))
    return address
