"""Encoded rows on disk, so that text is parsed once and any amount is shuffled in bounded memory.

Rows are written in chunks, each shuffled and cut into pieces. An epoch fills a window with pieces
taken evenly from all the chunks, and shuffles that. So each window is a fair sample of the whole
input, even of one that is sorted.
"""

import os
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

WINDOW_BYTES = 32 << 20
_PIECES = 256  # in a full chunk, and so in a window


class Spool:
    """Takes rows until `finish`, and then gives them any number of times.

    With no `rng` it keeps their order. The file has no name, so not even a kill leaves it behind,
    unless it is given one so that other processes can read it: see `outline`.
    """

    def __init__(
        self,
        folder: Path,
        rng: np.random.Generator | None,
        window_bytes: int = WINDOW_BYTES,
        name: str | None = None,
    ) -> None:
        self.rows = 0
        self.checksum = 0
        """Of the rows' values, in their stored order."""
        self._rng, self._window_bytes = rng, window_bytes
        self._path = None if name is None else folder / name
        self._file = (
            self._path.open("w+b") if self._path else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        )
        self._schema: pa.Schema = None
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._bounds = array("q", [0])  # of the pieces in the file
        self._chunks: list[int] = []  # how many pieces each has

    def outline(self) -> dict[str, Any]:
        """What `reading` needs in order to open this finished spool by its name."""
        assert self._path is not None
        os.fsync(self._file.fileno())  # or another host may not see all of it
        own = ("rows", "checksum", "_schema", "_bounds", "_chunks")
        return {"name": self._path.name, **{key: getattr(self, key) for key in own}}

    @classmethod
    def reading(cls, folder: Path, name: str, **outline: Any) -> "Spool":
        spool = cls.__new__(cls)
        vars(spool).update(outline, _path=None, _file=(folder / name).open("rb"))
        return spool

    def add(self, rows: pa.RecordBatch) -> None:
        self._schema = rows.schema
        self.rows += len(rows)
        # Chunks end at the same rows however the input was cut, so its format changes no result.
        sizes = _row_bytes(rows)
        while len(rows):
            filled = self._pending_bytes + sizes.cumsum()
            taken = min(int(np.searchsorted(filled, self._window_bytes)) + 1, len(rows))
            self._pending.append(rows[:taken])
            self._pending_bytes = int(filled[taken - 1])
            rows, sizes = rows[taken:], sizes[taken:]
            if self._pending_bytes >= self._window_bytes:
                self.finish()

    def finish(self) -> None:
        if not self._pending:
            return
        chunk = _mixed(self._pending, self._rng)
        for column in chunk.columns:
            for values in values_of(column):
                self.checksum = zlib.crc32(values.data, self.checksum)
        pieces = -(-_PIECES * self._pending_bytes // self._window_bytes)
        starts = range(0, len(chunk), -(-len(chunk) // pieces))
        for start in starts:
            written = self._file.write(chunk[start : start + starts.step].serialize())
            self._bounds.append(self._bounds[-1] + written)
        self._file.flush()
        self._chunks.append(len(starts))
        self._pending, self._pending_bytes = [], 0

    def windows(self, rng: np.random.Generator | None = None) -> Iterator[pa.RecordBatch]:
        """Every row once: shuffled by `rng`, or as stored."""
        order = np.arange(len(self._bounds) - 1)
        if rng is not None and self._chunks:
            turns = [(rng.permutation(count) + rng.random(count)) / count for count in self._chunks]
            order = np.concatenate(turns).argsort()
        if len(order):
            for window in np.array_split(order, -(-len(order) // _PIECES)):
                yield _mixed([self._piece(index) for index in window], rng)

    def close(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _piece(self, index: int) -> pa.RecordBatch:
        self._file.seek(self._bounds[index])
        data = self._file.read(self._bounds[index + 1] - self._bounds[index])
        return pa.ipc.read_record_batch(pa.py_buffer(data), self._schema)


def values_of(column: pa.Array) -> list[np.ndarray]:
    """An encoded column's ids or numbers; then any weights, and the lengths of any lists."""
    if pa.types.is_large_list(column.type):
        return [*values_of(column.flatten()), pc.list_value_length(column).to_numpy()]
    if pa.types.is_struct(column.type):
        return [column.field(name).to_numpy() for name in ("id", "weight")]
    return [column.to_numpy()]


def _mixed(parts: list[pa.RecordBatch], rng: np.random.Generator | None) -> pa.RecordBatch:
    order = None if rng is None else pa.array(rng.permutation(sum(map(len, parts))))
    # A column at a time, so that only one is ever held three times over.
    joined = (pa.concat_arrays(column) for column in zip(*(p.columns for p in parts), strict=True))
    columns = [column if order is None else column.take(order) for column in joined]
    return pa.RecordBatch.from_arrays(columns, schema=parts[0].schema)


def _row_bytes(rows: pa.RecordBatch) -> np.ndarray:
    sizes = np.full(len(rows), 8 * rows.num_columns)
    for column in rows.columns:
        if pa.types.is_large_list(column.type):
            sizes += 8 * pc.list_value_length(column).to_numpy()
    return sizes
