"""Operations on whole rows, for use inside kernels.

Each takes the token of a `RowShape`. A `total` is a float32 row in the layout of `vectors.Tile`.
LLVM keeps one from `new_total` in registers when it is short enough.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longtail.kernels.cpu import rounding
from longtail.kernels.cpu.compiling import spec_for
from longtail.kernels.cpu.pointers import F32, intrinsic
from longtail.kernels.cpu.vectors import (
    CACHE_LINE,
    FUSABLE,
    RowOrigin,
    RowSum,
    prefetch_bytes,
    tiles,
    total_size,
)

TOTAL = types.CPointer(types.float32)
ORIGIN = types.Tuple((types.int64,) * 3 + (types.float64,) * 2)


class RowShape(NamedTuple):
    dim: int
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.dim * self.dtype.itemsize


@intrinsic
def new_total(_: Any, shape: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        space = cgutils.alloca_once(
            builder, ir.ArrayType(F32, total_size(spec_for(shape).dim) // 4)
        )
        space.align = CACHE_LINE
        return builder.bitcast(space, F32.as_pointer())

    return TOTAL(shape), emit


@intrinsic
def clear(_: Any, shape: Any, total: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for tile in tiles(builder, spec_for(shape).dim):
            tile.store_total(args[1], tile.constant(F32, 0))

    return types.void(shape, TOTAL), emit


@intrinsic
def load_row(_: Any, shape: Any, total: Any, address: Any) -> Any:
    """`total = row`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim, dtype = spec_for(shape)
        for tile in tiles(builder, dim):
            tile.store_total(args[1], tile.load(args[2], dtype))

    return types.void(shape, TOTAL, types.int64), emit


def _add_scaled(tile: Any, total: Any, value: Any, factor: Any) -> None:
    tile.store_total(total, tile.multiply_add(value, tile.splat(factor), tile.load_total(total)))


@intrinsic
def add_row(_: Any, shape: Any, total: Any, address: Any, factor: Any) -> Any:
    """`total += factor * row`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim, dtype = spec_for(shape)
        for tile in tiles(builder, dim):
            _add_scaled(tile, args[1], tile.load(args[2], dtype), args[3])

    return types.void(shape, TOTAL, types.int64, types.float32), emit


@intrinsic
def add_total(_: Any, shape: Any, total: Any, other: Any, factor: Any) -> Any:
    """`total += factor * other`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for tile in tiles(builder, spec_for(shape).dim):
            _add_scaled(tile, args[1], tile.load_total(args[2]), args[3])

    return types.void(shape, TOTAL, TOTAL, types.float32), emit


@intrinsic
def add_first_row(_: Any, shape: Any, total: Any, origin: Any, id_: Any, factor: Any) -> Any:
    """`total += factor * row`, for the row that `id_` would be created with."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim, dtype = spec_for(shape)
        origin = RowOrigin(*cgutils.unpack_tuple(builder, args[2]))
        row_key = origin.row_key(builder, args[3])
        for tile in tiles(builder, dim):
            stored = rounding.narrow(builder, tile.first_values(row_key, origin), dtype)
            _add_scaled(tile, args[1], rounding.widen(builder, stored, dtype), args[4])

    return types.void(shape, TOTAL, ORIGIN, types.int64, types.float32), emit


@intrinsic
def store_row(_: Any, shape: Any, address: Any, total: Any, factor: Any) -> Any:
    """`row = factor * total`, rounded to nearest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        dim, dtype = spec_for(shape)
        for tile in tiles(builder, dim):
            scaled = builder.fmul(tile.load_total(args[2]), tile.splat(args[3]))
            tile.store(args[1], scaled, dtype)

    return types.void(shape, types.int64, TOTAL, types.float32), emit


@intrinsic
def copy_row(_: Any, shape: Any, target: Any, source: Any, factor: Any) -> Any:
    """`target = factor * row`, in float32. Returns zero if the row is finite, or else NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dim, dtype = spec_for(shape)
        zeros = RowSum(builder, dim)
        for tile in tiles(builder, dim):
            value = tile.load(args[2], dtype)
            tile.store(args[1], builder.fmul(value, tile.splat(args[3])))
            zeros.add(tile, builder.fmul(value, tile.constant(F32, 0), flags=FUSABLE))
        return zeros.result()

    return types.float32(shape, types.int64, types.int64, types.float32), emit


@intrinsic
def dot(_: Any, shape: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dim = spec_for(shape).dim
        products = RowSum(builder, dim)
        for tile in tiles(builder, dim):
            left, right = (tile.load_total(total) for total in args[1:])
            products.add(tile, builder.fmul(left, right, flags=FUSABLE))
        return products.result()

    return types.float32(shape, TOTAL, TOTAL), emit


@intrinsic
def prefetch_row(_: Any, shape: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch_bytes(builder, args[1], spec_for(shape).size)

    return types.void(shape, types.int64), emit


def rows_ahead(row_bytes: int) -> int:
    """How far ahead to prefetch, so that a row has come from memory by the time it is needed."""
    return min(128, max(4, 8192 // row_bytes))
