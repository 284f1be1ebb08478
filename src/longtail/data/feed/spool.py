"""Encoded rows on disk, so that text is parsed once and any amount is shuffled in bounded memory.

Rows are written in chunks, each shuffled and cut into pieces. An epoch fills a window with pieces
taken evenly from all the chunks, and shuffles that. So each window is a fair sample of the whole
input, even of one that is sorted.
"""

import os
import secrets
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from longtail.core.disk import opened_to_write
from longtail.core.errors import PeerError, StorageError
from longtail.data.feed.hashing import checksum
from longtail.data.schema.rows import EncodedRows, RecordLayout

WINDOW_BYTES = 32 << 20
_PIECES = 256  # in a full chunk, and so in a window
_PIECES_AT_ONCE = 8  # are written, while they are in cache


@dataclass(frozen=True)
class Chunk:
    rows: int
    checksum: int  # of all that its writer wrote, up to this chunk's end
    file: str
    bounds: NDArray[np.int64]  # of its pieces in the file, in words
    piece_rows: int  # in each but the last


def count_rows(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.rows for chunk in chunks)


class Spool:
    """Files of chunks, which threads may read while another writes more.

    If it `is_shared`, each process appends to a file of its own until it `publish`es that, and only
    then may any read it. Otherwise it is one file, which not even a kill leaves behind.
    """

    def __init__(self, folder: Path, layout: RecordLayout, is_shared: bool = False) -> None:
        self.layout, self._folder, self._is_shared = layout, folder, is_shared
        self._name, self._lock = "", threading.Lock()
        self._file: IO[bytes] | None = None

    def append(self, words: NDArray[np.int64]) -> tuple[str, int]:
        """Returns their file, and their place in it."""
        with self._lock:
            if self._file is None and self._is_shared:
                self._name = f"rows-{secrets.token_hex(8)}"
                self._file = opened_to_write(self._folder / self._name)
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(words.data)
            self._file.flush()
            return self._name, start // 8

    def publish(self) -> None:
        if self._is_shared:
            self.close()

    def windows(
        self, chunks: Sequence[Chunk], rng: np.random.Generator | None = None
    ) -> Iterator[EncodedRows]:
        """Every row of `chunks` once: shuffled by `rng`, or as stored."""
        if chunks:
            pieces = Pieces(self, chunks, rng)
            for numbers in np.array_split(np.arange(len(pieces)), pieces.window_count):
                rows = pieces.read(numbers)
                yield rows if rng is None else rows[rng.permutation(len(rows))]

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def read(self, spans: Sequence[tuple[str, int, int]]) -> NDArray[np.int64]:
        """One after another. Each is a file, a start and a size, in words."""
        ends = [0, *accumulate(size for _, _, size in spans)]
        words, by_file = np.empty(ends[-1], np.int64), defaultdict(list)
        for (name, start, size), end in zip(spans, ends[1:], strict=True):
            by_file[name].append((start, words[end - size : end]))
        for name, parts in by_file.items():
            with self._opened(name) as file:
                for start, own in parts:
                    file.seek(8 * start)
                    if file.readinto(own.data) != own.nbytes:
                        raise StorageError("The parsed rows in --out were cut short. Run again.")
        return words

    @contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        if not self._is_shared:
            with self._lock:
                yield self._file
            return
        try:
            with (self._folder / name).open("rb") as file:
                yield file
        except FileNotFoundError as error:
            raise PeerError(
                f"The parsed rows in {self._folder} are gone: another rank has ended, or they were "
                "deleted. Go on with --resume."
            ) from error


class Pieces:
    """The pieces of some chunks in one order: as stored, or taken evenly from all by `rng`."""

    def __init__(
        self, spool: Spool, chunks: Sequence[Chunk], rng: np.random.Generator | None
    ) -> None:
        self._spool, self._chunks, self.rows = spool, chunks, count_rows(chunks)
        counts = np.array([len(chunk.bounds) - 1 for chunk in chunks], np.int64)
        owners = np.repeat(np.arange(len(chunks)), counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        if rng is not None and chunks:
            turns = [(rng.permutation(count) + rng.random(count)) / count for count in counts]
            order = np.concatenate(turns).argsort()
            owners, within = owners[order], within[order]
        rows, each = np.array([(own.rows, own.piece_rows) for own in chunks], int).reshape(-1, 2).T
        lengths = np.minimum(each[owners], rows[owners] - within * each[owners])
        self._owners, self._within, self._firsts = owners, within, np.append(0, lengths.cumsum())

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def window_count(self) -> int:
        return -(-len(self) // _PIECES)

    def read(self, numbers: NDArray[np.int64]) -> EncodedRows:
        spans = []
        for owner, at in zip(self._owners[numbers], self._within[numbers], strict=True):
            start, end = (chunk := self._chunks[owner]).bounds[at : at + 2].tolist()
            spans.append((chunk.file, start, end - start))
        return EncodedRows.laid_out(self._spool.layout, self._spool.read(spans))

    def stretch(self, start: int, stop: int) -> EncodedRows:
        """Those rows, for which only their own pieces are read."""
        first, last = self._firsts.searchsorted([start + 1, stop])
        rows = self.read(np.arange(first - 1, last if start < stop else 0))
        return rows[start - self._firsts[first - 1] : stop - self._firsts[first - 1]]


class SpoolWriter:
    """Fills a spool with chunks, which `rng` shuffles if it is given."""

    def __init__(
        self, spool: Spool, rng: np.random.Generator | None, window_bytes: int = WINDOW_BYTES
    ) -> None:
        self._spool, self._rng, self._window_bytes = spool, rng, window_bytes
        self._chunks: list[Chunk] = []
        self._checksum = 0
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
        step, ends = -(-len(rows) // pieces), rows.sizes().cumsum(dtype=np.int64)
        bounds, places = np.concatenate([[0], ends[step - 1 : -1 : step], ends[-1:]]), []
        for start in range(0, len(rows), _PIECES_AT_ONCE * step):
            words = rows[start : start + _PIECES_AT_ONCE * step].compact()
            self._checksum = checksum(words, self._checksum)
            places.append(self._spool.append(words))
        file, first = places[0]
        self._chunks.append(Chunk(len(rows), self._checksum, file, first + bounds, step))
        self._pending_words = self._pending_bytes = 0


def _nominal_bytes(rows: EncodedRows) -> NDArray[np.int64]:
    """Eight for each value. The order that a checkpoint resumes follows from these."""
    layout = rows.layout
    columns = len(layout.singles) + layout.numbers + len(layout.jagged) + layout.targets
    return np.asarray(8 * (columns + rows.lengths().sum(axis=0, dtype=np.int64)))
