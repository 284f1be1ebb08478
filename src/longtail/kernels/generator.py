"""The counter-based generator behind first values, stochastic rounding and admission.

Rows that were never stored are regenerated, so every constant here is part of the stored format.
With `mix` as SplitMix64's finalizer, and all arithmetic wrapping:

    row key      = mix(table key + id * GOLDEN_64)
    rounding key = mix(row key + (step * DRAWS_A_STEP + draw) * GOLDEN_64)
    bits(key, column):
        x = low32(key) + column * GOLDEN_32
        x = (x ^ x >> 16) * COLUMN_MIX_1 ^ high32(key)
        x = (x ^ x >> 15) * COLUMN_MIX_2
        return x ^ x >> 15
    first value  = float32(low + (bits(row key, column) >> 8) * spacing)

The narrow fields of a row take 16 rounding bits each, in order: the low half of draw 0, its high
half, the low half of draw 1, and so on. They never reach `ADMISSION_DRAW`. An id is admitted if
that draw's key, unsigned, is a multiple of `admit_after`; its `step` is the count before the step.
"""

import hashlib
import struct

from longtail.core.table import Uniform

VERSION = 1

GOLDEN_64 = 0x9E3779B97F4A7C15
ROW_MIX_1 = 0xBF58476D1CE4E5B9
ROW_MIX_2 = 0x94D049BB133111EB
GOLDEN_32 = 0x9E3779B9
COLUMN_MIX_1 = 0x21F0AAAD
COLUMN_MIX_2 = 0x735A2D97
DRAWS_A_STEP = 4
ADMISSION_DRAW = 3


def signed(number: int, bits: int = 64) -> int:
    """The two's complement reading of the low bits of `number`."""
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def table_key(seed: int, name: str) -> int:
    text = struct.pack("<q", signed(seed)) + name.encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def spacing(init: Uniform) -> float:
    """The gap between first values.

    Rounded to float32 so that its product with 24 bits is exact in float64. The result is then
    the same whether or not a backend fuses the multiplication with the addition.
    """
    return float(struct.unpack("f", struct.pack("f", (init.high - init.low) / 2**24))[0])
