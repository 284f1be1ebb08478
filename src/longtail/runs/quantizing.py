"""A table's vectors in fewer bits. Each row is rounded alone, so an unchanged one keeps its bits.

int8    weight * scale
int4    (nibble - 8) * scale, with an even column in the low half of its byte
"""

import numpy as np

from longtail.core.errors import InputError
from longtail.runs.keyed_rows import KeyedRows

# What each is stored as.
DTYPES = {"float32": "float32", "float16": "float16", "int8": "int8", "int4": "uint8"}
_LARGEST_LEVEL = {"int8": 127, "int4": 7}


def value_bits(array: np.ndarray) -> int:
    return 4 if array.dtype == DTYPES["int4"] else 8 * array.itemsize


def converted(rows: KeyedRows, dim: int, dtype: str) -> KeyedRows:
    """With `weight`, of `dim` columns, in `dtype`, and a `scale` if that has one."""
    if rows["weight"].dtype == DTYPES[dtype]:
        return rows
    others = {key: own for key, own in rows.items() if key != "scale"}
    return others | _narrowed(_widened(rows, dim), dtype)


def _widened(rows: KeyedRows, dim: int) -> np.ndarray:
    stored = rows["weight"]
    if value_bits(stored) == 4:
        levels = np.empty((len(stored), 2 * stored.shape[1]), np.int8)
        levels[:, ::2], levels[:, 1::2] = stored & 15, stored >> 4
        stored = levels[:, :dim] - 8
    vectors = stored.astype(np.float32, copy=False)
    return vectors * rows["scale"] if "scale" in rows else vectors


def _narrowed(vectors: np.ndarray, dtype: str) -> KeyedRows:
    if (largest := _LARGEST_LEVEL.get(dtype)) is None:
        if np.abs(vectors).max(initial=0) > np.finfo(dtype).max:
            raise InputError(f"The weights are too large for {dtype}. Use int8 or float32.")
        return {"weight": vectors.astype(dtype)}
    scale = np.abs(vectors).max(axis=1, keepdims=True) / largest
    levels = np.rint(vectors / np.where(scale > 0, scale, 1)).clip(-largest, largest)
    if dtype == "int8":
        return {"weight": levels.astype(np.int8), "scale": scale}
    nibbles = (np.pad(levels, ((0, 0), (0, levels.shape[1] % 2))) + 8).astype(np.uint8)
    return {"weight": nibbles[:, ::2] | nibbles[:, 1::2] << 4, "scale": scale}
