"""A run's safetensors files, written in pieces and mapped, since a table may be larger than RAM."""

import json
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from longtail.core.disk import allow_many_open_files, link_or_copy
from longtail.core.errors import InputError
from longtail.core.tensor_files import CODES, laid_out
from longtail.runs.checksums import PIECE_BYTES, Section, SectionSummer

_DTYPES = {code: name for name, code in CODES.items()}
_HUGE_PAGE = 2 << 20

PATCH = ".patch"  # ends a file's name
Shapes = dict[str, tuple[np.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class WeightFile:
    name: str
    shapes: Shapes
    pieces: Iterable[tuple[str, np.ndarray]]
    """Each is an array's name and its next rows. Arrays may take turns."""
    merged_digest: str | None = None
    """Of a patch: that of the file which it would make with its base, if known."""

    @classmethod
    def of(cls, name: str, arrays: Mapping[str, np.ndarray]) -> "WeightFile":
        pieces = _Sliced(arrays)
        return cls(name, {key: (a.dtype, a.shape) for key, a in arrays.items()}, pieces)

    def checksums(self) -> tuple[Section, ...]:
        """Those that `write` would return. It uses the pieces up, as `write` does."""
        return self._summed(lambda at, data: None)

    def write(self, folder: Path) -> tuple[Section, ...]:
        """Returns its checksums."""
        with weight_path(folder, self.name).open("wb") as file:

            def put(at: int, data: memoryview) -> None:
                file.seek(at)
                file.write(data)

            return self._summed(put)

    def _summed(self, put: Callable[[int, memoryview], None]) -> tuple[Section, ...]:
        header, left = laid_out(self.shapes)
        head, arrays = SectionSummer(), {key: SectionSummer() for key in left}
        put(0, memoryview(header))
        head.add(memoryview(header))
        for key, rows in self.pieces:
            assert rows.dtype == self.shapes[key][0]
            data = np.ascontiguousarray(rows).ravel().view(np.uint8).data
            assert len(data) <= len(left[key])
            arrays[key].add(data)
            put(len(header) + left[key].start, data)
            left[key] = left[key][len(data) :]
        assert not any(left.values())
        return tuple(summer.section() for summer in (head, *arrays.values()))


@dataclass(frozen=True)
class _Sliced:
    """Arrays as pieces, any number of times, so that mapped ones do not fill memory."""

    arrays: Mapping[str, np.ndarray]

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        for key, array in self.arrays.items():
            rows = np.atleast_1d(array)
            step = max(1, PIECE_BYTES * len(rows) // max(rows.nbytes, 1))
            for start in range(0, len(rows), step):
                yield key, (piece := rows[start : start + step])
                release(piece)


@dataclass(frozen=True)
class LinkedFile:
    """A file of other weights, to be shared with them. No weight file ever changes."""

    name: str
    source: Path
    checksums: tuple[Section, ...]
    merged_digest: str | None = None

    def write(self, folder: Path) -> tuple[Section, ...]:
        link_or_copy(self.source, weight_path(folder, self.name), [self.source])
        return self.checksums


@dataclass(frozen=True)
class WrittenFile:
    """A file that some process has put among the new weights already."""

    name: str
    checksums: tuple[Section, ...]
    merged_digest: str | None


def release(rows: np.ndarray) -> None:
    """Stops counting these rows of a mapped file as this process's memory. They stay readable."""
    whole = rows
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if sys.platform != "win32" and isinstance(whole.base, mmap.mmap) and rows.nbytes:
        start = rows.ctypes.data - whole.ctypes.data
        # Touching these may have brought back the end of the rows before them.
        first = max(0, start // _HUGE_PAGE - 1) * _HUGE_PAGE
        if isinstance(whole, np.memmap) and whole.mode == "r":  # private memory would be lost
            whole.base.madvise(mmap.MADV_DONTNEED, first, start + rows.nbytes - first)


def bytes_of(shapes: Shapes) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in shapes.values())


def weight_path(weights: Path, name: str) -> Path:
    return weights / f"{name}.safetensors"


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). Copy the run again, or train it again.")


def map_weights(weights: Path, name: str) -> dict[str, np.ndarray]:
    """One file's arrays, mapped read-only: a table may be larger than RAM."""
    path = weight_path(weights, name)
    allow_many_open_files()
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


def checksums_of(weights: Path, name: str) -> tuple[Section, ...]:
    """For a file that was saved without them, whose arrays may lie in any order."""
    arrays = map_weights(weights, name)
    with weight_path(weights, name).open("rb") as file:
        size = file.read(8)
        header = size + file.read(int.from_bytes(size, "little"))
    entries = json.loads(header[8:])
    order = sorted(arrays, key=lambda key: entries[key]["data_offsets"])
    head, summers = SectionSummer(), {key: SectionSummer() for key in order}
    head.add(memoryview(header))
    for key, rows in _Sliced(arrays):
        summers[key].add(rows.ravel().view(np.uint8).data)
    return tuple(summer.section() for summer in (head, *summers.values()))


def weight_bytes(weights: Path) -> int:
    return sum(path.stat().st_size for path in weights.glob("*.safetensors"))
