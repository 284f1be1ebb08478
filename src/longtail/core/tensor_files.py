"""The layout of a safetensors file, for writers that stream one.

The library's writer would copy every tensor, refuse those that share memory, hide the cause of a
failed write, and leave the file to be read again for its checksum.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

# The dtypes that every release of safetensors reads, by their names in numpy and torch.
CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"}
CODES |= {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8"}


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def laid_out(shapes: Mapping[str, tuple[Any, Sequence[int]]]) -> tuple[bytes, dict[str, range]]:
    """The header for arrays of these dtypes and shapes, and each one's bytes after it, in order."""
    entries, spans, end = {}, {}, 0
    # The widest go first, so that every array is aligned.
    for key, (dtype, shape) in sorted(shapes.items(), key=lambda entry: -entry[1][0].itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        code, spans[key] = CODES[dtype_name(dtype)], range(start, end)
        entries[key] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, spans
