"""One file of the log: frames of one width and, once it is sealed, their keys. See docs/ssd.md."""

import contextlib
import ctypes
import os
import struct
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.disk import start_writing
from longtail.core.errors import StorageError
from longtail.kernels.cpu import log_rows, threads
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.log_index import ROW_BITS, ROW_MASK
from longtail.kernels.cpu.log_rows import CHECKSUM_BYTES
from longtail.stores.records import RowBuffer

KEY_BYTES = 10
_SHAPE, _CRC = struct.Struct("<II"), struct.Struct("<I")
_BYTES_A_READ, _BYTES_A_WRITEBACK = 128 << 10, 8 << 20
# A call to the system costs about as much as moving this many values.
_COST_OF_A_READ = 512
_TASKS_A_THREAD = 4


def _c_function(name: str, is_usable: bool = True) -> int:
    function = getattr(ctypes.CDLL(None), name, None) if is_usable else None
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


_SYSTEM_CALLS = {
    "pread": _c_function("pread"),
    "preadv2": _c_function("preadv2", sys.platform == "linux"),
    "fadvise": _c_function("posix_fadvise", sys.platform == "linux"),
}


class Damaged(StorageError):
    def __init__(self, path: Path | str, cause: str = "does not match its checksum") -> None:
        super().__init__(f"{path} {cause}")


class Segment:
    """Its file stays open while anything refers to it, so a read outlasts its deletion."""

    def __init__(self, path: Path, flags: int, width: int, capacity: int) -> None:
        self.path, self.width, self.capacity = path, width, capacity
        self.rows, self.keys_crc32 = 0, 0
        self.bitmap = np.zeros(-(-capacity // 64) * 8, np.uint8)
        """A bit for each row, set while it is live."""
        self._unsealed: list[tuple[np.ndarray, np.ndarray]] | None = []
        self.descriptor = os.open(path, flags, 0o666)
        if sys.platform == "linux":  # The system would read the neighbours of each row too.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def __del__(self, close: Any = os.close) -> None:
        with contextlib.suppress(AttributeError, OSError):  # It was never opened, or is synced.
            close(self.descriptor)

    @classmethod
    def create(cls, path: Path, width: int, capacity: int) -> "Segment":
        return cls(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, width, capacity)

    @classmethod
    def open_sealed(cls, path: Path) -> "Segment":
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _SHAPE.size - _CRC.size))
            end = file.read().ljust(_SHAPE.size + _CRC.size, b"\0")
        width, rows = _SHAPE.unpack_from(end)
        if not rows or size != rows * (width + CHECKSUM_BYTES + KEY_BYTES) + len(end):
            raise Damaged(path, "is cut short, or its end is damaged")
        segment = cls(path, os.O_RDONLY, width, rows)
        segment.rows, segment._unsealed = rows, None
        (segment.keys_crc32,) = _CRC.unpack_from(end, _SHAPE.size)
        return segment

    @property
    def number(self) -> int:
        return int(self.path.stem)

    def append(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        assert self._unsealed is not None
        frames = np.empty((len(ids), self.width + CHECKSUM_BYTES), np.uint8)
        compiled(log_rows.frame_rows).ctypes(
            *(frames.ctypes.data, records.ctypes.data, records.strides[0], self.width),
            *(prefixes.ctypes.data, ids.ctypes.data, len(ids)),
        )
        self._write_after_frames(frames.reshape(-1).data)
        self._unsealed.append((prefixes.astype("<u2"), ids.copy()))
        before = self._frame_bytes // _BYTES_A_WRITEBACK
        self.rows += len(ids)
        if count := self._frame_bytes // _BYTES_A_WRITEBACK - before:
            start_writing(self.descriptor, before * _BYTES_A_WRITEBACK, count * _BYTES_A_WRITEBACK)

    def seal(self) -> None:
        prefixes, ids = self.keys()
        keys = b"".join([ids.data, prefixes.data, _SHAPE.pack(self.width, self.rows)])
        self.keys_crc32 = zlib.crc32(keys)
        self._write_after_frames(memoryview(keys + _CRC.pack(self.keys_crc32)))
        self._unsealed = None

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The prefix, as uint16, and the id of every row, dead or live."""
        if self._unsealed is not None:
            prefixes, ids = map(np.concatenate, zip(*self._unsealed, strict=True))
            return prefixes, ids
        keys = os.pread(self.descriptor, KEY_BYTES * self.rows + _SHAPE.size, self._frame_bytes)
        if zlib.crc32(keys) != self.keys_crc32:
            raise Damaged(self.path)
        prefixes = np.frombuffer(keys, "<u2", self.rows, 8 * self.rows)
        return prefixes, np.frombuffer(keys, "<i8", self.rows)

    def live_rows(self, start: int = 0, stop: int = ROW_MASK) -> np.ndarray:
        """`start` and `stop` are multiples of 8."""
        bits = np.unpackbits(self.bitmap[start // 8 : stop // 8], bitorder="little")
        return start + np.flatnonzero(bits.view(bool))

    def records_of(self, rows: np.ndarray, prefixes: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """`rows` ascend, and have these keys."""
        records = np.empty((len(rows), self.width), np.uint8)
        descriptors = np.array([self.descriptor], np.int64)
        read({0: self}, descriptors, rows, prefixes, ids, RowBuffer.of_records(records))
        return records

    def scan(self, prefix: int, rows_at_once: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        (prefixes, ids), live = self.keys(), self.live_rows()
        own = live[prefixes[live] == prefix]
        for start in range(0, len(own), rows_at_once):
            rows = own[start : start + rows_at_once]
            yield ids[rows], self.records_of(rows, np.full(len(rows), prefix), ids[rows])

    def check(self) -> None:
        """Reads every frame, dead or live."""
        (prefixes, ids), size = self.keys(), self.width + CHECKSUM_BYTES
        frames = np.empty((max(1, _BYTES_A_READ // size), size), np.uint8)
        damaged = np.zeros(1, np.int64)
        with self.path.open("rb") as file:  # This one is read ahead.
            for start in range(0, self.rows, len(frames)):
                own = prefixes[start : start + len(frames)].astype(np.int64)
                damaged += file.readinto(frames[: len(own)].data) < size * len(own)
                compiled(log_rows.count_damaged).ctypes(
                    *(frames.ctypes.data, self.width, own.ctypes.data, ids[start:].ctypes.data),
                    *(len(own), damaged.ctypes.data),
                )
        if damaged[0]:
            raise Damaged(self.path)

    @property
    def _frame_bytes(self) -> int:
        return self.rows * (self.width + CHECKSUM_BYTES)

    def _write_after_frames(self, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], self._frame_bytes + done)


def read(
    segments: Mapping[int, Segment],
    descriptors: np.ndarray,
    places: np.ndarray,
    prefixes: np.ndarray,
    ids: np.ndarray,
    into: RowBuffer,
    may_wait: bool = True,
) -> np.ndarray:
    """Reads the rows at ascending `places`, and returns a mask of those that it read.

    The first two arguments go by handle. Without `may_wait` it takes only what is in the page
    cache, which is all work and no waiting, and so is shared among torch's threads.
    """
    size, outcomes = into.width + CHECKSUM_BYTES, np.full(len(places), log_rows.UNREAD)
    count = 1 if may_wait else threads.thread_count(len(places) * _COST_OF_A_READ)
    tasks = np.zeros(1 if count == 1 else _TASKS_A_THREAD * count, log_rows.TASK)
    buffers = np.empty((len(tasks), max(size, _BYTES_A_READ)), np.uint8)
    numbers = np.arange(len(tasks) + 1)
    bounds = numbers * len(places) // len(tasks)
    tasks["buffer"] = buffers.ctypes.data + buffers.shape[1] * numbers[:-1]
    tasks["start"], tasks["stop"] = bounds[:-1], bounds[1:]
    arrays = {"tasks": tasks, "descriptors": descriptors, "planes": into.planes, "ids": ids}
    arrays |= {"places": places, "prefixes": prefixes, "slots": into.slots, "outcomes": outcomes}
    job = threads.Job(
        log_rows.JOB,
        task_count=len(tasks),
        buffer_bytes=buffers.shape[1],
        may_wait=may_wait,
        width=into.width,
        plane_count=len(into.planes),
        **{name: array.ctypes.data for name, array in arrays.items()},
        **_SYSTEM_CALLS,
    )
    threads.run(compiled(log_rows.read_rows), job, count)
    for place in places[outcomes == log_rows.FAILED].tolist():
        segment = segments[place >> ROW_BITS]
        # The kernel cannot see `errno`. If the disk failed, this fails too, and says why.
        is_whole = len(os.pread(segment.descriptor, size, (place & ROW_MASK) * size)) == size
        raise Damaged(segment.path) if is_whole else Damaged(segment.path, "is cut short")
    is_read: np.ndarray = outcomes == log_rows.READ
    return is_read
