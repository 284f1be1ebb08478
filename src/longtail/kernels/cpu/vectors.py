"""Emits LLVM vector code for the columns of a row: loads, stores, sums and random bits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from longtail.kernels import generator
from longtail.kernels.cpu import rounding
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import F32, F64, I16, I32, I64, emit_prefetch

_STORED = {torch.float32: F32, torch.bfloat16: I16, torch.float16: I16}

# A vector's width is a power of two, up to this. LLVM splits such a one into as many registers
# as the processor needs, but takes one of any other width apart, value by value, inside loops.
LANES = 16
_MOST_BLOCKS_UNROLLED = 16
FUSABLE = ("contract",)
CACHE_LINE = 64
# Past this, the processor's own prefetcher has picked up the stream.
_MOST_LINES_PREFETCHED = 17


class RowOrigin(NamedTuple):
    key: Any
    id_factor: Any
    first_column: Any
    low: Any
    spacing: Any

    def row_key(self, builder: Any, id_: Any) -> Any:
        return _mix(builder, builder.add(self.key, builder.mul(id_, self.id_factor)))


class Tile:
    """`width` adjacent columns of a row, from column `first`. Values are float32 vectors.

    A row's last tile ends where the row does, so its first `repeated` columns may belong to the
    tile before it too. That needs no masks, which AVX2 has only for some types and NEON for none.
    In a *total*, a float32 row of a kernel's own, the tiles lie end to end instead.
    """

    def __init__(self, builder: Any, width: int, first: Any = None, repeated: int = 0) -> None:
        self.builder, self.width, self.repeated = builder, width, repeated
        self.first = I64(0) if first is None else first

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.width)

    def constant(self, element: Any, number: float) -> Any:
        return self.vector(element)([element(number)] * self.width)

    def splat(self, scalar: Any) -> Any:
        one = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
        return self.builder.shuffle_vector(one, one, self.vector(I32)(None))

    def load(self, row: Any, dtype: torch.dtype = torch.float32) -> Any:
        """`row` is an address or a pointer."""
        stored = self.builder.load(self._at(row, dtype), align=dtype.itemsize)
        return rounding.widen(self.builder, stored, dtype)

    def store(
        self, row: Any, value: Any, dtype: torch.dtype = torch.float32, noise: Any = None
    ) -> None:
        narrowed = rounding.narrow(self.builder, value, dtype, noise)
        self.builder.store(narrowed, self._at(row, dtype), align=dtype.itemsize)

    def load_total(self, total: Any) -> Any:
        return self.load(self.builder.gep(total, [I64(self.repeated)]))

    def store_total(self, total: Any, value: Any) -> None:
        self.store(self.builder.gep(total, [I64(self.repeated)]), value)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        """Fused wherever the processor can, so that every kernel rounds it alike."""
        kind = ir.FunctionType(left.type, [left.type] * 3)
        name = f"llvm.fmuladd.v{self.width}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, [left, right, addend])

    def totals(self, values: list[Any]) -> Any:
        """Each value's total, in one vector. There are `width` values, a power of two."""
        while len(values) > 1:
            # Lanes whose numbers differ in this bit are added, and two values share the result.
            bit = len(values) // 2
            low = [lane + self.width - bit if lane & bit else lane for lane in range(self.width)]
            masks = [self.vector(I32)([I32(at + step) for at in low]) for step in (0, bit)]
            values = [
                self.builder.fadd(*[self.builder.shuffle_vector(a, b, mask) for mask in masks])
                for a, b in zip(values[:bit], values[bit:], strict=True)
            ]
        return values[0]

    def random_bits(self, key: Any, first_column: Any) -> Any:
        builder, ints = self.builder, self._ints

        def folded(x: Any, shift: int) -> Any:
            return builder.xor(x, builder.lshr(x, ints(shift)))

        low = self.splat(builder.trunc(key, I32))
        high = self.splat(builder.trunc(builder.lshr(key, I64(32)), I32))
        lanes = self.vector(I32)([I32(lane) for lane in range(self.width)])
        first = builder.trunc(builder.add(self.first, first_column), I32)
        columns = builder.add(self.splat(first), lanes)
        x = builder.add(low, builder.mul(columns, ints(generator.GOLDEN_32)))
        x = builder.xor(builder.mul(folded(x, 16), ints(generator.COLUMN_MIX_1)), high)
        return folded(builder.mul(folded(x, 15), ints(generator.COLUMN_MIX_2)), 15)

    def half_of(self, bits: Any, half: int) -> Any:
        if half == 0:
            return self.builder.and_(bits, self._ints(0xFFFF))
        return self.builder.lshr(bits, self._ints(16))

    def first_values(self, row_key: Any, origin: RowOrigin) -> Any:
        builder = self.builder
        draw = builder.lshr(self.random_bits(row_key, origin.first_column), self._ints(8))
        offset = builder.fmul(builder.sitofp(draw, self.vector(F64)), self.splat(origin.spacing))
        return builder.fptrunc(builder.fadd(offset, self.splat(origin.low)), self.vector(F32))

    def _ints(self, number: int) -> Any:
        return self.constant(I32, generator.signed(number, 32))

    def _at(self, row: Any, dtype: torch.dtype) -> Any:
        element = _STORED[dtype]
        convert = self.builder.inttoptr if row.type == I64 else self.builder.bitcast
        start = self.builder.gep(convert(row, element.as_pointer()), [self.first])
        return self.builder.bitcast(start, self.vector(element).as_pointer())


@helper
def _lanes(dim: int) -> int:
    lanes = LANES
    while lanes > dim:
        lanes //= 2
    return lanes


@helper
def total_size(dim: int) -> int:
    """The bytes from one total to the next, so that none straddles more lines than it must."""
    return 4 * (dim + -dim % _lanes(dim))


def whole_tiles(builder: Any, dim: int) -> Iterator[Tile]:
    """The body of the caller's loop is emitted for each tile, or once inside a loop."""
    lanes = _lanes(dim)
    if dim // lanes <= _MOST_BLOCKS_UNROLLED:
        yield from (Tile(builder, lanes, I64(at * lanes)) for at in range(dim // lanes))
        return
    with cgutils.for_range(builder, I64(dim // lanes)) as loop:
        yield Tile(builder, lanes, builder.mul(loop.index, I64(lanes)))


def last_tiles(builder: Any, dim: int) -> list[Tile]:
    """One tile for the columns that the whole ones leave, if there are any."""
    rest = dim % _lanes(dim)
    width = 1 << (rest - 1).bit_length()
    return [Tile(builder, width, I64(dim - width), width - rest)] if rest else []


def tiles(builder: Any, dim: int) -> Iterator[Tile]:
    """Covers a row."""
    yield from whole_tiles(builder, dim)
    yield from last_tiles(builder, dim)


class RowSum:
    """Adds up a value for each column of a row: lane by lane, and across the lanes at the end."""

    def __init__(self, builder: Any, dim: int) -> None:
        self._builder, self._lanes = builder, Tile(builder, _lanes(dim))
        self._sums = cgutils.alloca_once_value(builder, self._lanes.constant(F32, -0.0))

    def add(self, tile: Tile, value: Any) -> None:
        builder, lanes = self._builder, self._lanes
        if tile.width != lanes.width or tile.repeated:
            own = range(tile.repeated, tile.width)
            mask = [I32(lane if lane in own else tile.width) for lane in range(lanes.width)]
            value = builder.shuffle_vector(value, value.type(None), lanes.vector(I32)(mask))
        builder.store(builder.fadd(builder.load(self._sums), value, flags=FUSABLE), self._sums)

    def result(self) -> Any:
        builder, sums = self._builder, self._builder.load(self._sums)
        while half := sums.type.count // 2:
            masks = [[I32(start + lane) for lane in range(half)] for start in (0, half)]
            low, high = (
                builder.shuffle_vector(sums, sums, ir.VectorType(I32, half)(mask)) for mask in masks
            )
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, I32(0))


def rounding_key(builder: Any, row_key: Any, step: Any, draw: int) -> Any:
    counter = builder.add(builder.mul(step, I64(generator.DRAWS_A_STEP)), I64(draw))
    spread = builder.mul(counter, I64(generator.signed(generator.GOLDEN_64)))
    return _mix(builder, builder.add(row_key, spread))


def _mix(builder: Any, x: Any) -> Any:
    def times(x: Any, factor: int) -> Any:
        return builder.mul(x, I64(generator.signed(factor)))

    def folded(x: Any, shift: int) -> Any:
        return builder.xor(x, builder.lshr(x, I64(shift)))

    x = times(folded(x, 30), generator.ROW_MIX_1)
    return folded(times(folded(x, 27), generator.ROW_MIX_2), 31)


def prefetch_bytes(builder: Any, address: Any, size: int) -> None:
    """Prefetches one of an aligned array's items of `size` bytes."""
    starts = list(range(0, size, CACHE_LINE))
    if size % CACHE_LINE and CACHE_LINE % size:
        starts.append(size - 1)  # Such items straddle lines.
    for start in starts[:_MOST_LINES_PREFETCHED]:
        emit_prefetch(builder, builder.add(address, I64(start)))
