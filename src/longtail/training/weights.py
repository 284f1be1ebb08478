"""Writes safetensors files a piece at a time, since a table may be larger than RAM."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "I8": "i1"}

_CODES = {np.dtype(dtype): code for code, dtype in DTYPES.items()}

Shapes = dict[str, tuple[np.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class WeightFile:
    name: str
    shapes: Shapes
    pieces: Iterable[tuple[str, np.ndarray]]
    """Each is an array's name and its next rows. Arrays may take turns."""

    @classmethod
    def of(cls, name: str, arrays: Mapping[str, np.ndarray]) -> "WeightFile":
        return cls(name, {key: (a.dtype, a.shape) for key, a in arrays.items()}, arrays.items())

    def write(self, folder: Path) -> Path:
        entries, spans, end = {}, {}, 0
        # The widest go first, so that every array is aligned.
        for key, (dtype, shape) in sorted(self.shapes.items(), key=lambda e: -e[1][0].itemsize):
            start, end = end, end + math.prod(shape) * dtype.itemsize
            entries[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
            spans[key] = [start, end]
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        path = folder / f"{self.name}.safetensors"
        with path.open("wb") as file:
            data = file.write(len(header).to_bytes(8, "little") + header)
            for key, rows in self.pieces:
                assert rows.dtype == self.shapes[key][0]
                file.seek(data + spans[key][0])
                spans[key][0] += file.write(np.ascontiguousarray(rows).ravel().data)
        assert all(written == end for written, end in spans.values())
        return path
