"""Emits LLVM vector code for the columns of a row: loads, stores, rounding and random bits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from longtail.kernels import generator
from longtail.kernels.cpu.pointers import I32, I64, emit_prefetch

I16, F16, F32, F64 = ir.IntType(16), ir.HalfType(), ir.FloatType(), ir.DoubleType()
_STORED = {torch.float32: F32, torch.bfloat16: I16, torch.float16: F16}

# The widest vector that is emitted: about as much as the registers hold.
BLOCK_COLUMNS = 128
CACHE_LINE = 64
# Past this, the processor's own prefetcher has picked up the stream.
_MOST_LINES_PREFETCHED = 16
_SMALLEST_NORMAL_HALF = 2.0**-14


class Origin(NamedTuple):
    key: Any
    id_factor: Any
    first_column: Any
    low: Any
    spacing: Any

    def row_key(self, builder: Any, id_: Any) -> Any:
        return _mix(builder, builder.add(self.key, builder.mul(id_, self.id_factor)))


class Block:
    """`width` adjacent columns of a row, from column `first`. Values are float32 vectors."""

    def __init__(self, builder: Any, width: int, first: Any = None) -> None:
        self.builder, self.width = builder, width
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
        return self.widen(self.builder.load(self._at(row, dtype), align=dtype.itemsize), dtype)

    def store(
        self, row: Any, value: Any, dtype: torch.dtype = torch.float32, noise: Any = None
    ) -> None:
        narrowed = self.narrow(value, dtype, noise)
        self.builder.store(narrowed, self._at(row, dtype), align=dtype.itemsize)

    def widen(self, stored: Any, dtype: torch.dtype) -> Any:
        builder = self.builder
        if dtype == torch.bfloat16:
            bits = builder.shl(builder.zext(stored, self.vector(I32)), self._ints(16))
            return builder.bitcast(bits, self.vector(F32))
        return builder.fpext(stored, self.vector(F32)) if dtype == torch.float16 else stored

    def narrow(self, value: Any, dtype: torch.dtype, noise: Any = None) -> Any:
        """Rounds to nearest, or stochastically if `noise` gives 16 random bits a column."""
        if dtype == torch.bfloat16:
            return self._to_bfloat16(value, noise)
        if dtype == torch.float16:
            value = value if noise is None else self._onto_float16_grid(value, noise)
            return self.builder.fptrunc(value, self.vector(F16))
        return value

    def total(self, value: Any) -> Any:
        kind = ir.FunctionType(F32, [F32, value.type])
        name = f"llvm.vector.reduce.fadd.v{self.width}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, [F32(-0.0), value], fastmath=("reassoc",))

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

    def first_values(self, row_key: Any, origin: Origin) -> Any:
        builder = self.builder
        draw = builder.lshr(self.random_bits(row_key, origin.first_column), self._ints(8))
        offset = builder.fmul(builder.sitofp(draw, self.vector(F64)), self.splat(origin.spacing))
        return builder.fptrunc(builder.fadd(offset, self.splat(origin.low)), self.vector(F32))

    def _to_bfloat16(self, value: Any, noise: Any) -> Any:
        builder, ints = self.builder, self._ints
        bits = builder.bitcast(value, self.vector(I32))
        if noise is None:  # Ties go to the even neighbour.
            noise = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
        rounded = builder.lshr(builder.add(bits, noise), ints(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, ints(0x7FC0), rounded), self.vector(I16))

    def _onto_float16_grid(self, value: Any, noise: Any) -> Any:
        builder, ints = self.builder, self._ints
        floats = self.vector(F32)
        bits = builder.bitcast(value, self.vector(I32))
        size = builder.bitcast(builder.and_(bits, ints(0x7FFFFFFF)), floats)
        # Subnormals are spaced like the smallest normals, so they are lifted there and back.
        smallest = self.constant(F32, _SMALLEST_NORMAL_HALF)
        lift = builder.select(builder.fcmp_ordered("<", size, smallest), smallest, floats(None))
        lifted = builder.bitcast(builder.fadd(size, lift), self.vector(I32))
        cut = builder.and_(builder.add(lifted, builder.lshr(noise, ints(3))), ints(~0x1FFF))
        size = builder.bitcast(builder.fsub(builder.bitcast(cut, floats), lift), self.vector(I32))
        rounded = builder.bitcast(builder.or_(size, builder.and_(bits, ints(1 << 31))), floats)
        return builder.select(builder.fcmp_unordered("uno", value, value), value, rounded)

    def _ints(self, number: int) -> Any:
        return self.constant(I32, generator.signed(number, 32))

    def _at(self, row: Any, dtype: torch.dtype) -> Any:
        element = _STORED[dtype]
        convert = self.builder.inttoptr if row.type == I64 else self.builder.bitcast
        start = self.builder.gep(convert(row, element.as_pointer()), [self.first])
        return self.builder.bitcast(start, self.vector(element).as_pointer())


def blocks(builder: Any, dim: int, width: int = BLOCK_COLUMNS) -> Iterator[Block]:
    """Covers a row. The body of the caller's loop is emitted for each block, or inside a loop."""
    whole, rest = divmod(dim, width)
    if whole == 1:
        yield Block(builder, width)
    elif whole > 1:
        with cgutils.for_range(builder, I64(whole)) as loop:
            yield Block(builder, width, builder.mul(loop.index, I64(width)))
    if rest:
        yield Block(builder, rest, I64(whole * width))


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
