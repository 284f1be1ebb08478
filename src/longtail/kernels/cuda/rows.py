"""Loads, stores, rounding and random bits for a tile of rows. They mirror the CPU's, bit for bit.

bfloat16 is handled as its bits, which every card and the interpreter treat alike.
"""

import torch
import triton
import triton.language as tl

from longtail.kernels import generator
from longtail.kernels.cuda.records import FIRST_COLUMN, ID_FACTOR, INIT_LOW, INIT_SPACING, KEY

FLOAT32, BFLOAT16, FLOAT16 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
KINDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

GOLDEN_64 = tl.constexpr(generator.signed(generator.GOLDEN_64))
ROW_MIX_1 = tl.constexpr(generator.signed(generator.ROW_MIX_1))
ROW_MIX_2 = tl.constexpr(generator.signed(generator.ROW_MIX_2))
GOLDEN_32 = tl.constexpr(generator.signed(generator.GOLDEN_32, 32))
COLUMN_MIX_1 = tl.constexpr(generator.COLUMN_MIX_1)
COLUMN_MIX_2 = tl.constexpr(generator.COLUMN_MIX_2)
DRAWS_A_STEP = tl.constexpr(generator.DRAWS_A_STEP)
SMALLEST_NORMAL_HALF = tl.constexpr(2.0**-14)


@triton.jit
def typed(address: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A pointer to stored values, from an address or from another pointer."""
    if KIND == FLOAT32:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif KIND == BFLOAT16:
        pointer = address.to(tl.pointer_type(tl.int16))
    else:
        pointer = address.to(tl.pointer_type(tl.float16))
    return pointer


@triton.jit
def plane_at(place: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The plane whose address is kept at `place`. Saying it is aligned allows wide loads."""
    if KIND == FLOAT32:
        pointer = tl.multiple_of(tl.load(place).to(tl.pointer_type(tl.float32)), 16)
    elif KIND == BFLOAT16:
        pointer = tl.multiple_of(tl.load(place).to(tl.pointer_type(tl.int16)), 16)
    else:
        pointer = tl.multiple_of(tl.load(place).to(tl.pointer_type(tl.float16)), 16)
    return pointer


@triton.jit
def widen(stored: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == BFLOAT16:
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def load_rows(pointers: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers, mask=mask, other=0), KIND)


@triton.jit
def _to_bfloat16(value: tl.tensor, noise: tl.tensor) -> tl.tensor:
    rounded = (value.to(tl.int32, bitcast=True) + noise) >> 16
    return tl.where(value != value, 0x7FC0, rounded).to(tl.int16)


@triton.jit
def to_nearest(value: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == BFLOAT16:
        stored = _to_bfloat16(value, (value.to(tl.int32, bitcast=True) >> 16 & 1) + 0x7FFF)
    elif KIND == FLOAT16:
        stored = value.to(tl.float16)
    else:
        stored = value
    return stored


@triton.jit
def at_random(value: tl.tensor, noise: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Rounds a value to a narrow kind, up or down as 16 random bits decide."""
    if KIND == BFLOAT16:
        stored = _to_bfloat16(value, noise)
    else:
        # Subnormals are spaced like the smallest normals, so they are lifted there and back.
        size = tl.abs(value)
        lift = tl.where(size < SMALLEST_NORMAL_HALF, SMALLEST_NORMAL_HALF, 0.0)
        cut = ((size + lift).to(tl.int32, bitcast=True) + (noise >> 3)) & -0x2000
        bits = (cut.to(tl.float32, bitcast=True) - lift).to(tl.int32, bitcast=True)
        sign = value.to(tl.int32, bitcast=True) >> 31 << 31
        rounded = (bits | sign).to(tl.float32, bitcast=True)
        stored = tl.where(value != value, value, rounded).to(tl.float16)
    return stored


@triton.jit
def _fold64(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return x ^ (x.to(tl.uint64) >> SHIFT).to(tl.int64)


@triton.jit
def _fold32(x: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return x ^ (x.to(tl.uint32) >> SHIFT).to(tl.int32)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    return _fold64(_fold64(_fold64(x, 30) * ROW_MIX_1, 27) * ROW_MIX_2, 31)


@triton.jit
def row_keys(entry: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return _mix(tl.load(entry + KEY) + ids.to(tl.int64) * tl.load(entry + ID_FACTOR))


@triton.jit
def random_bits(keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    x = keys.to(tl.int32) + columns * GOLDEN_32
    x = _fold32(x, 16) * COLUMN_MIX_1 ^ (keys >> 32).to(tl.int32)
    return _fold32(_fold32(x, 15) * COLUMN_MIX_2, 15)


@triton.jit
def rounding_noise(
    keys: tl.tensor, step: tl.tensor, columns: tl.tensor, NTH_NARROW: tl.constexpr
) -> tl.tensor:
    bits = random_bits(_mix(keys + (step * DRAWS_A_STEP + NTH_NARROW // 2) * GOLDEN_64), columns)
    return bits >> 16 * (NTH_NARROW % 2) & 0xFFFF


@triton.jit
def table_columns(entry: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return columns + tl.load(entry + FIRST_COLUMN).to(tl.int32)


@triton.jit
def first_rows(
    entry: tl.tensor, ids: tl.tensor, columns: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """The rows that `ids` would be created with, as they would be stored."""
    draw = random_bits(row_keys(entry, ids), table_columns(entry, columns)) >> 8 & 0xFFFFFF
    low = tl.load(entry + INIT_LOW).to(tl.float64, bitcast=True)
    spacing = tl.load(entry + INIT_SPACING).to(tl.float64, bitcast=True)
    return to_nearest((draw.to(tl.float64) * spacing + low).to(tl.float32), KIND)
