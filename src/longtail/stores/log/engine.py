"""Appends rows to segments, and cleans the segments that are mostly dead."""

import contextlib
import errno
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from longtail.core.errors import StorageError
from longtail.kernels.cpu.log_index import ROW_BITS
from longtail.stores.backing import DiskEngine, Pieces, Widths
from longtail.stores.footprint import LOG_ROW_OVERHEAD, log_bytes
from longtail.stores.log import listing
from longtail.stores.log.index import Index
from longtail.stores.log.segment import Damaged, Segment, read
from longtail.stores.records import RowBuffer

# A segment is a share of the live rows, so that a small table's folder is small too.
_SEGMENTS_OF_LIVE_ROWS = 32
_SMALLEST_SEGMENT, _LARGEST_SEGMENT, _MOST_ROWS = 16 << 10, 256 << 20, 1 << 22
# Each snapshot seals segments early. Beyond this many small ones, half of them are merged.
_MOST_SMALL_SEGMENTS = 32
# Cleaning goes in steps, and after each write through at most this many times its bytes. That
# keeps up, and never holds the next write back for a whole segment.
_BYTES_A_STEP, _CLEANING_PACE = 4 << 20, 8
_REMEDIES = {
    errno.ENOSPC: "Free some space, or use a larger disk.",
    errno.EDQUOT: "Free some space, or use a larger disk.",
    errno.EMFILE: "Raise the limit on open files, with `ulimit -n`.",
    errno.ENOENT: "The folder's files are damaged or incomplete.",
}


class _Head(NamedTuple):
    """What an open segment takes. Rows that outlived one segment seldom change, so they are kept
    apart from new ones, and their segments stay full."""

    width: int
    takes_survivors: bool


class _Step(NamedTuple):
    """Some rows of a segment that is being cleaned, from `start`, and their keys."""

    segment: Segment
    start: int
    prefixes: np.ndarray
    ids: np.ndarray


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(errno.ENOENT if isinstance(error, Damaged) else error.errno or 0)
        raise StorageError(
            f"The log failed in {folder}: {error}. {remedy or 'Check the disk.'} "
            "If rows were lost, go on from a checkpoint, with SSD(..., fresh=True)."
        ) from error


class Log(DiskEngine):
    """Only the thread that writes changes anything, and it also cleans."""

    METADATA: ClassVar[tuple[str, ...]] = (listing.NAME,)
    DATA_SUFFIX: ClassVar[str] = listing.SUFFIX
    # Read-ahead keeps the disk busy, so these only share out the system's work.
    readers = 4
    sequence = 0

    def __init__(self, folder: Path, widths: Widths, create: bool) -> None:
        self._folder, self._widths = folder, widths
        self._index = Index(max(widths) + 1)
        self._segments: dict[int, Segment] = {}
        """By handle."""
        self._lock = threading.Lock()
        """Over the index and `_segments`. It is never held while a file is read or written."""
        self._open_handles: dict[_Head, int] = {}
        self._unsynced: set[int] = set()
        self._steps: deque[_Step] = deque()
        self._usages = self._index.usages[:0]
        self._last_number = 0
        self._listed_sequence: int | None = None
        with _explained(folder):
            if create:
                folder.mkdir()
            else:
                self._reopen()

    def get(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        return self._get(prefixes, ids, into, may_wait=True)

    def get_ready(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        return self._get(prefixes, ids, into, may_wait=False)

    def put(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        head = _Head(records.shape[1], takes_survivors=False)
        with _explained(self._folder):
            for rows in self._append(head, prefixes, ids, records):
                self._clean(_CLEANING_PACE * rows * (head.width + LOG_ROW_OVERHEAD))

    def remove(self, prefix: int, ids: np.ndarray) -> None:
        with self._lock:
            self._index.erase(prefix, ids)
        self.sequence += len(ids)
        with _explained(self._folder):
            self._clean(math.inf)

    def clear(self, prefix: int) -> None:
        with self._lock:
            self._index.clear(prefix)
        self.sequence += 1
        with _explained(self._folder):
            self._clean(0)  # The other prefixes are often cleared next.

    def scan(self, prefix: int, rows_at_once: int, ascending: bool = False) -> Pieces:
        width = self._widths[prefix]
        if not ascending:
            yield from _scan(
                self._folder, list(self._segments.values()), prefix, width, rows_at_once
            )
            return
        all_ids = self._index.ids_of(prefix)
        all_ids.sort()
        for start in range(0, len(all_ids), rows_at_once):
            ids = all_ids[start : start + rows_at_once]
            records = np.empty((len(ids), width), np.uint8)
            self.get(np.full(len(ids), prefix), ids, RowBuffer.of_records(records))
            yield ids, records

    def bytes_in_memory(self, prefix: int) -> int:
        return self._index.bytes_of(prefix)

    def flush(self) -> None:
        if self._listed_sequence == self.sequence:
            return
        with _explained(self._folder):
            for head in list(self._open_handles):
                self._seal(head)
            self._delete_dead()
            for handle in self._unsynced:
                os.fsync(self._segments[handle].descriptor)
            self._unsynced.clear()
            listing.write(self._folder, self.sequence, self._segments.values())
        self._listed_sequence = self.sequence

    @contextlib.contextmanager
    def snapshot(self, staging: Path) -> Iterator[list[Path]]:
        self.flush()
        with _explained(self._folder):
            for _ in listing.read(self._folder).segments:
                pass  # Opening one checks it.
        yield [self._folder / listing.NAME, *(own.path for own in self._segments.values())]

    def close(self) -> None:
        self._segments.clear()
        self._steps.clear()
        self._index = Index(max(self._widths) + 1)

    @staticmethod
    def is_damaged(data_file: Path) -> bool:
        try:
            Segment.open_sealed(data_file).check()
        except Damaged:
            return True
        return False

    @staticmethod
    def scan_snapshot(folder: Path, prefix: int, width: int, rows_at_once: int) -> Pieces:
        with _explained(folder):
            segments = list(listing.read(folder).segments)
        return _scan(folder, segments, prefix, width, rows_at_once)

    def _get(
        self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer, may_wait: bool
    ) -> np.ndarray:
        with self._lock:
            places = self._index.locate(prefixes, ids)
            files = self._segments.copy(), self._usages["descriptor"].copy()
        rows = places.argsort()[len(places) - np.count_nonzero(places) :]
        found, keys = np.zeros(len(ids), bool), (prefixes[rows], ids[rows])
        with _explained(self._folder):
            found[rows] = read(*files, places[rows], *keys, into.at(into.slots[rows]), may_wait)
        return found

    def _reopen(self) -> None:
        """Builds the index from the segments' keys. No row is read."""
        self.sequence, opening = listing.read(self._folder)
        self._listed_sequence, segments = self.sequence, list(opening)
        numbers = (path.stem for path in self._folder.glob(f"*{listing.SUFFIX}"))
        self._last_number = max(map(int, filter(str.isdecimal, numbers)), default=0)
        # Counted first, so that no hash table has to grow.
        counts = np.zeros(1 << 16, np.int64)
        for segment in segments:
            own = np.bincount(segment.keys()[0][segment.live_rows()])
            counts[: len(own)] += own
            if any(self._widths.get(at) != segment.width for at in np.flatnonzero(own).tolist()):
                raise Damaged(segment.path, "holds the rows of other tables")
        for prefix in np.flatnonzero(counts).tolist():
            self._index.reserve(prefix, int(counts[prefix]))
        for segment in segments:
            (prefixes, ids), rows = segment.keys(), segment.live_rows()
            segment.bitmap.fill(0)
            places = self._add(segment) << ROW_BITS | rows
            self._index.assign(prefixes[rows].astype(np.int64), ids[rows], places)

    def _add(self, segment: Segment) -> int:
        handle = next(free for free in itertools.count(1) if free not in self._segments)
        usage = segment.descriptor, segment.width, segment.rows, 0, segment.bitmap.ctypes.data
        with self._lock:
            self._index.usages[handle], self._segments[handle] = usage, segment
            self._usages = self._index.usages[: max(self._segments) + 1]
        return handle

    def _append(
        self, head: _Head, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray
    ) -> Iterator[int]:
        """Yields the number of rows that each segment takes, once it has."""
        start = 0
        while start < len(ids):
            if head not in self._open_handles:
                self._last_number += 1
                path = listing.path_of(self._folder, self._last_number)
                size = self._segment_bytes(records[start:].size)
                capacity = max(1, min(size // head.width, _MOST_ROWS))
                self._open_handles[head] = self._add(Segment.create(path, head.width, capacity))
                self._unsynced.add(self._open_handles[head])
            segment = self._segments[handle := self._open_handles[head]]
            first, span = segment.rows, slice(start, start + segment.capacity - segment.rows)
            segment.append(prefixes[span], ids[span], records[span])
            places = handle << ROW_BITS | np.arange(first, segment.rows)
            with self._lock:
                self._index.assign(prefixes[span], ids[span], places)
            self._usages["rows"][handle] = segment.rows
            self.sequence += len(places)
            if segment.rows == segment.capacity:
                self._seal(head)
            start = span.stop
            yield len(places)

    def _segment_bytes(self, arriving: int = 0) -> int:
        live = int(self._usages["live"] @ self._usages["width"]) + arriving
        return max(_SMALLEST_SEGMENT, min(live // _SEGMENTS_OF_LIVE_ROWS, _LARGEST_SEGMENT))

    def _seal(self, head: _Head) -> None:
        self._segments[self._open_handles[head]].seal()
        del self._open_handles[head]

    def _clean(self, effort: float) -> None:
        """Goes through about `effort` bytes of segments, and appends their live rows again."""
        self._delete_dead()
        while effort > 0 and (self._steps or self._plan_cleaning()):
            segment, start, prefixes, ids = self._steps.popleft()
            rows = segment.live_rows(start, start + len(ids) + 7)
            keys = prefixes[rows - start].astype(np.int64), ids[rows - start]
            head = _Head(segment.width, takes_survivors=True)
            list(self._append(head, *keys, segment.records_of(rows, *keys)))
            self._delete_dead()
            effort -= len(ids) * (segment.width + LOG_ROW_OVERHEAD)

    def _plan_cleaning(self) -> bool:
        for handle in self._victims():
            for head in [head for head, own in self._open_handles.items() if own == handle]:
                self._seal(head)
            segment = self._segments[handle]
            prefixes, ids = segment.keys()
            count = max(1, _BYTES_A_STEP // segment.width // 8) * 8
            self._steps.extend(
                _Step(segment, start, prefixes[start : start + count], ids[start : start + count])
                for start in range(0, segment.rows, count)
            )
        return bool(self._steps)

    def _victims(self) -> list[int]:
        """One segment if the folder is too large, or else the smallest if they are many."""
        widths, rows, live = (self._usages[name] for name in ("width", "rows", "live"))
        sealed, size = self._sealed_handles(), self._segment_bytes()
        if rows @ (widths + LOG_ROW_OVERHEAD) > log_bytes(int(live.sum()), int(live @ widths)):
            # With many widths, much of the waste can lie in the segments that are still open.
            handles = np.union1d(sealed, np.flatnonzero(8 * (rows - live) * widths > size))
            # Space for work, by age, since a young segment's rows would soon die by themselves
            # (Rosenblum and Ousterhout, 1992).
            numbers = np.array([self._segments[handle].number for handle in handles.tolist()])
            gains = (rows - live)[handles] / (live[handles] + 1)
            worths = gains * np.sqrt(self._last_number + 1 - numbers)
            if worths.max(initial=0) > 0:
                return [int(handles[worths.argmax()])]
        small = sealed[((4 * rows * widths < size) & (4 * rows < _MOST_ROWS))[sealed]]
        if len(small) > _MOST_SMALL_SEGMENTS + 2 * len(set(self._widths.values())):
            return list(map(int, small[(live * widths)[small].argsort()[: len(small) // 2]]))
        return []

    def _sealed_handles(self) -> np.ndarray:
        is_sealed = self._usages["rows"] > 0
        is_sealed[list(self._open_handles.values())] = False
        return np.flatnonzero(is_sealed)

    def _delete_dead(self) -> None:
        sealed = self._sealed_handles()
        for handle in sealed[self._usages["live"][sealed] == 0].tolist():
            with self._lock:
                segment, self._usages[handle] = self._segments.pop(handle), 0
            self._unsynced.discard(handle)
            segment.path.unlink(missing_ok=True)


def _scan(
    folder: Path, segments: Sequence[Segment], prefix: int, width: int, rows_at_once: int
) -> Pieces:
    """In the order of the files, which is the fastest."""
    with _explained(folder):
        for segment in segments:
            if segment.width == width:
                yield from segment.scan(prefix, rows_at_once)
