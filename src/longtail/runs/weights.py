"""A run's safetensors files, written in pieces and mapped, since a table may be larger than RAM."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from longtail.core.errors import InputError
from longtail.core.tensor_files import CODES, laid_out
from longtail.runs.checksums import Section, SectionSummer

_DTYPES = {code: name for name, code in CODES.items()}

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

    def write(self, folder: Path) -> tuple[Section, ...]:
        """Returns its checksums."""
        header, left = laid_out(self.shapes)
        head, arrays = SectionSummer(), {key: SectionSummer() for key in left}
        with weight_path(folder, self.name).open("wb") as file:
            file.write(header)
            head.add(memoryview(header))
            for key, rows in self.pieces:
                assert rows.dtype == self.shapes[key][0]
                data = np.ascontiguousarray(rows).ravel().view(np.uint8).data
                arrays[key].add(data)
                file.seek(len(header) + left[key].start)
                left[key] = left[key][file.write(data) :]
        assert not any(left.values())
        return tuple(summer.section() for summer in (head, *arrays.values()))


def weight_path(weights: Path, name: str) -> Path:
    return weights / f"{name}.safetensors"


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). Copy the run again, or train it again.")


def map_weights(weights: Path, name: str) -> dict[str, np.ndarray]:
    """One file's arrays, mapped read-only: a table may be larger than RAM."""
    path = weight_path(weights, name)
    try:
        # The library checks the header against the file, but would copy each array.
        with safetensors.safe_open(path, "numpy") as file:
            keys = file.keys()
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int(data[:8].view("<u8")[0])
        header = json.loads(data[8:start].tobytes())
        return {
            key: np.ndarray(
                header[key]["shape"],
                _DTYPES[header[key]["dtype"]],
                data,
                start + header[key]["data_offsets"][0],
            )
            for key in keys
        }
    except (safetensors.SafetensorError, FileNotFoundError, KeyError, TypeError) as error:
        raise damaged(path, str(error)) from error


def weight_bytes(weights: Path) -> int:
    return sum(path.stat().st_size for path in weights.glob("*.safetensors"))
