"""Encoded rows on disk, so that text is parsed once and any amount is shuffled in bounded memory.

Rows are written in chunks, each shuffled and cut into pieces. An epoch fills a window with pieces
taken evenly from all the chunks, and shuffles that. So each window is a fair sample of the whole
input, even of one that is sorted.
"""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longtail.core.errors import StorageError
from longtail.data.feed.hashing import checksum
from longtail.data.schema.rows import EncodedRows, RecordLayout

WINDOW_BYTES = 32 << 20
_PIECES = 256  # in a full chunk, and so in a window
_PIECES_AT_ONCE = 8  # are written, while they are in cache


@dataclass(frozen=True)
class Chunk:
    rows: int
    checksum: int  # of all the spool's bytes up to this chunk's end
    bounds: NDArray[np.int64]  # of its pieces in the file, in words


def count_rows(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.rows for chunk in chunks)


class Spool:
    """A file of chunks, which one thread may read while another writes more.

    Without a `name`, not even a kill leaves it behind. With one, other processes can `open` it.
    """

    def __init__(self, folder: Path, layout: RecordLayout, name: str | None = None) -> None:
        self.layout, self._lock = layout, threading.Lock()
        self._path = None if name is None else folder / name
        self._file = self._path.open("w+b") if self._path else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    @classmethod
    def open(cls, folder: Path, layout: RecordLayout, name: str) -> "Spool":
        spool = cls.__new__(cls)
        spool.layout, spool._lock, spool._path = layout, threading.Lock(), None
        spool._file = (folder / name).open("rb", buffering=0)  # type: ignore[assignment]
        return spool

    def append(self, words: NDArray[np.int64]) -> None:
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            self._file.write(words.data)
            self._file.flush()

    def publish(self) -> None:
        """Lets other hosts see what has been written."""
        if self._path is not None:
            os.fsync(self._file.fileno())

    def windows(
        self, chunks: Sequence[Chunk], rng: np.random.Generator | None = None
    ) -> Iterator[EncodedRows]:
        """Every row of `chunks` once: shuffled by `rng`, or as stored."""
        return mixed_windows([(self, chunk) for chunk in chunks], rng)

    def close(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def read_into(self, words: NDArray[np.int64], start: int) -> None:
        with self._lock:
            self._file.seek(8 * start)
            if self._file.readinto(words.data) != words.nbytes:
                raise StorageError("The file of parsed rows in --out was cut short. Run again.")


def mixed_windows(
    chunks: Sequence[tuple[Spool, Chunk]], rng: np.random.Generator | None
) -> Iterator[EncodedRows]:
    """As `Spool.windows`, over the chunks of any spools."""
    if not chunks:
        return
    counts = [len(chunk.bounds) - 1 for _, chunk in chunks]
    starts = np.concatenate([chunk.bounds[:-1] for _, chunk in chunks])
    sizes = np.concatenate([np.diff(chunk.bounds) for _, chunk in chunks])
    owners, order = np.repeat(np.arange(len(chunks)), counts), np.arange(len(starts))
    if rng is not None:
        turns = [(rng.permutation(count) + rng.random(count)) / count for count in counts]
        order = np.concatenate(turns).argsort()
    for pieces in np.array_split(order, -(-len(order) // _PIECES)):
        words = np.empty(sizes[pieces].sum(), np.int64)
        for piece, own in zip(pieces, np.split(words, sizes[pieces].cumsum()[:-1]), strict=True):
            chunks[owners[piece]][0].read_into(own, int(starts[piece]))
        rows = EncodedRows.laid_out(chunks[0][0].layout, words)
        yield rows if rng is None else rows[rng.permutation(len(rows))]


class SpoolWriter:
    """Fills a spool with chunks, which `rng` shuffles if it is given."""

    def __init__(
        self, spool: Spool, rng: np.random.Generator | None, window_bytes: int = WINDOW_BYTES
    ) -> None:
        self._spool, self._rng, self._window_bytes = spool, rng, window_bytes
        self._chunks: list[Chunk] = []
        self._written = self._checksum = 0
        self._pending = np.empty(0, np.int64)
        self._pending_words = self._pending_bytes = 0

    def add(self, rows: EncodedRows) -> None:
        # Chunks end at the same rows however the input was cut, so its format changes no result.
        sizes = _nominal_bytes(rows)
        while len(rows):
            filled = self._pending_bytes + sizes.cumsum()
            taken = min(int(np.searchsorted(filled, self._window_bytes)) + 1, len(rows))
            self._hold(rows[:taken])
            self._pending_bytes = int(filled[taken - 1])
            rows, sizes = rows[taken:], sizes[taken:]
            if self._pending_bytes >= self._window_bytes:
                self._write_chunk()

    def take(self) -> list[Chunk]:
        """Writes the rows that wait, and returns the chunks since the last call."""
        self._write_chunk()
        self._spool.publish()
        chunks, self._chunks = self._chunks, []
        return chunks

    def _hold(self, rows: EncodedRows) -> None:
        held = self._pending_words
        if (needed := held + len(rows.words)) > len(self._pending):
            # Memory that is never written to costs nothing, so this seldom has to grow again.
            grown = np.empty(2 * needed + (self._window_bytes // 8 if held else 0), np.int64)
            grown[:held], self._pending = self._pending[:held], grown
        self._pending_words += len(rows.compact(self._pending[held:]))

    def _write_chunk(self) -> None:
        if not self._pending_words:
            return
        rows = EncodedRows.laid_out(self._spool.layout, self._pending[: self._pending_words])
        if self._rng is not None:
            rows = rows[self._rng.permutation(len(rows))]
        pieces = -(-_PIECES * self._pending_bytes // self._window_bytes)
        step, ends = -(-len(rows) // pieces), self._written + rows.sizes().cumsum(dtype=np.int64)
        bounds = np.concatenate([[self._written], ends[step - 1 : -1 : step], ends[-1:]])
        for start in range(0, len(rows), _PIECES_AT_ONCE * step):
            words = rows[start : start + _PIECES_AT_ONCE * step].compact()
            self._checksum = checksum(words, self._checksum)
            self._spool.append(words)
        self._chunks.append(Chunk(len(rows), self._checksum, bounds))
        self._written, self._pending_words, self._pending_bytes = int(ends[-1]), 0, 0


def _nominal_bytes(rows: EncodedRows) -> NDArray[np.int64]:
    """Eight for each value. The order that a checkpoint resumes follows from these."""
    layout = rows.layout
    columns = len(layout.singles) + layout.numbers + len(layout.jagged) + layout.targets
    return np.asarray(8 * (columns + rows.lengths().sum(axis=0, dtype=np.int64)))
