"""Emits the conversions between float32 vectors and the 16 bits of bfloat16 and float16."""

from typing import Any

import torch
from llvmlite import ir

from longtail.kernels.cpu.compiling import target_has
from longtail.kernels.cpu.pointers import F32, I16, I32
from longtail.kernels.generator import signed

_SIGN, _SIZE = 1 << 31, (1 << 31) - 1
# float32's bits for float16's smallest normal value, and for the first that is beyond it.
_SMALLEST_HALF, _BEYOND_HALF = 113 << 23, 143 << 23
_HALF_EXPONENT_GAP = 112 << 23
_INFINITY, _ONE_HALF = 255 << 23, 126 << 23


def widen(builder: Any, stored: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.float32:
        return stored
    bits = _Bits(builder, stored.type.count)
    if dtype == torch.bfloat16:
        return bits.as_floats(builder.shl(bits.extended(stored), bits(16)))
    if _converts_float16():
        return builder.fpext(builder.bitcast(stored, bits.halves), bits.floats)
    return bits.from_float16(stored)


def narrow(builder: Any, value: Any, dtype: torch.dtype, noise: Any = None) -> Any:
    """Rounds to nearest, or stochastically if `noise` gives 16 random bits a column."""
    if dtype == torch.float32:
        return value
    bits = _Bits(builder, value.type.count)
    if dtype == torch.bfloat16:
        return builder.trunc(bits.to_bfloat16(value, noise), bits.shorts)
    value = value if noise is None else bits.onto_float16_grid(value, noise)
    if _converts_float16():
        return builder.bitcast(builder.fptrunc(value, bits.halves), bits.shorts)
    return builder.trunc(bits.to_float16(value), bits.shorts)


def _converts_float16() -> bool:
    """Elsewhere LLVM would call a routine of the C compiler's, which Numba does not link."""
    return target_has("neon") or target_has("avx", "f16c")


class _Bits:
    """Integer arithmetic on vectors of floats. Calling it gives a constant."""

    def __init__(self, builder: Any, width: int) -> None:
        self._builder = builder
        self.shorts, self.ints, self.halves, self.floats = (
            ir.VectorType(element, width) for element in (I16, I32, ir.HalfType(), F32)
        )

    def __call__(self, number: int) -> Any:
        return self.ints([I32(signed(number, 32))] * self.ints.count)

    def extended(self, stored: Any) -> Any:
        return self._builder.zext(stored, self.ints)

    def as_floats(self, bits: Any) -> Any:
        return self._builder.bitcast(bits, self.floats)

    def to_bfloat16(self, value: Any, noise: Any) -> Any:
        builder, bits = self._builder, self._of(value)
        noise = self._to_nearest(bits, 16) if noise is None else noise
        rounded = builder.lshr(builder.add(bits, noise), self(16))
        return builder.select(self._is_nan(value), self(0x7FC0), rounded)

    def onto_float16_grid(self, value: Any, noise: Any) -> Any:
        builder, bits = self._builder, self._of(value)
        size = builder.and_(bits, self(_SIZE))
        # Subnormals are spaced like the smallest normals, so they are lifted there and back.
        is_small = self._is_below(size, _SMALLEST_HALF)
        lift = self.as_floats(builder.select(is_small, self(_SMALLEST_HALF), self(0)))
        lifted = self._of(builder.fadd(self.as_floats(size), lift))
        cut = builder.and_(builder.add(lifted, builder.lshr(noise, self(3))), self(~0x1FFF))
        size = self._of(builder.fsub(self.as_floats(cut), lift))
        rounded = self.as_floats(builder.or_(size, builder.and_(bits, self(_SIGN))))
        return builder.select(self._is_nan(value), value, rounded)

    def to_float16(self, value: Any) -> Any:
        builder, bits = self._builder, self._of(value)
        size = builder.and_(bits, self(_SIZE))
        normal = builder.add(size, self._to_nearest(size, 13))
        normal = builder.lshr(builder.sub(normal, self(_HALF_EXPONENT_GAP)), self(13))
        # Beside a half, float32 is spaced as float16's subnormals are, so adding one rounds.
        small = self._of(builder.fadd(self.as_floats(size), self.as_floats(self(_ONE_HALF))))
        small = builder.sub(small, self(_ONE_HALF))
        large = builder.select(self._is_nan(value), self(0x7E00), self(0x7C00))
        result = builder.select(self._is_below(size, _BEYOND_HALF), normal, large)
        result = builder.select(self._is_below(size, _SMALLEST_HALF), small, result)
        return builder.or_(result, builder.lshr(builder.and_(bits, self(_SIGN)), self(16)))

    def from_float16(self, stored: Any) -> Any:
        builder, bits = self._builder, self.extended(stored)
        size = builder.and_(bits, self(0x7FFF))
        normal = builder.add(builder.shl(size, self(13)), self(_HALF_EXPONENT_GAP))
        half = self(_ONE_HALF)
        small = self._of(
            builder.fsub(self.as_floats(builder.or_(size, half)), self.as_floats(half))
        )
        large = builder.or_(normal, self(_INFINITY))
        result = builder.select(self._is_below(size, 0x7C00), normal, large)
        result = builder.select(self._is_below(size, 0x0400), small, result)
        sign = builder.and_(builder.shl(bits, self(16)), self(_SIGN))
        return self.as_floats(builder.or_(result, sign))

    def _to_nearest(self, bits: Any, dropped: int) -> Any:
        """What to add before the lowest bits are dropped, so that a tie goes to the even side."""
        last = self._builder.and_(self._builder.lshr(bits, self(dropped)), self(1))
        return self._builder.add(last, self((1 << dropped - 1) - 1))

    def _of(self, value: Any) -> Any:
        return self._builder.bitcast(value, self.ints)

    def _is_below(self, size: Any, limit: int) -> Any:
        return self._builder.icmp_signed("<", size, self(limit))

    def _is_nan(self, value: Any) -> Any:
        return self._builder.fcmp_unordered("uno", value, value)
