"""Splits delimited text into records of cells.

Arrow's CSV reader cannot give a row's line, split on `::`, or tell a stray quote from one that
opens a cell, and there it swallows the rows that follow. So this one step is ours.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.compiling import inlined, kernel
from longtail.data.options import MAX_LINE_BYTES

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'
_MAX_QUOTED = 1 << 20  # a quote that stays open for longer is a stray one
_STRAY, _UNDECIDED = -1, -2
_TILE = 32
_SLACK = 8  # bytes after a column's last cell, so that cells can be copied in whole words


@dataclass(frozen=True)
class Records:
    """Records that are not blank. Record `i` is `cells[first[i] : first[i] + widths[i]]`."""

    cells: pa.LargeStringArray
    first: NDArray[np.int64]
    widths: NDArray[np.int64]
    filled: NDArray[np.int64]  # the width without empty cells at the end
    lines: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, which: Any) -> "Records":
        parts = (self.first, self.widths, self.filled, self.lines)
        return Records(self.cells, *(part[which] for part in parts))

    def row(self, index: int) -> list[str]:
        return list(self.cells.slice(self.first[index], self.widths[index]).to_pylist())

    def columns(self, wanted: Sequence[int], blank: NDArray[np.bool_]) -> list[pa.Array]:
        """The cells at each wanted position, which every record has unless it is to be `blank`."""
        _, offsets, text = self.cells.buffers()
        places = np.unique(wanted)
        bounds, first = np.frombuffer(offsets, np.int64), np.where(blank, -1, self.first)
        out = np.empty(text.size + _SLACK * len(places), np.uint8)
        ends = np.empty((len(places), len(self) + 1), np.int64)
        _gather(_words(text), bounds, first, places, _words(out), ends)
        return [_strings(len(self), ends[at], out) for at in np.searchsorted(places, wanted)]


def _strings(count: int, bounds: NDArray[np.int64], text: NDArray[np.uint8]) -> pa.Array:
    return pa.LargeStringArray.from_buffers(count, pa.py_buffer(bounds), pa.py_buffer(text))


def _words(text: Any) -> NDArray[np.uint64]:
    """Word `i` is the eight bytes from byte `i` on."""
    return np.ndarray(len(text) - _SLACK + 1, np.uint64, text, strides=(1,))


def split_stream(
    chunks: Iterable[tuple[bytes, float]], separator: str, origin: str
) -> Iterator[tuple[Records, float]]:
    """The records of a stream of chunks, which may be cut anywhere."""
    pending, line = b"", 1
    for chunk, share in chunks:
        pending += chunk
        records, used, line = split(pending, separator, line=line, final=False)
        pending = pending[used:]
        yield records, share
        if len(pending) > MAX_LINE_BYTES:
            raise InputError(
                f"{origin}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
                "Give a file with one row on each line."
            )
    yield split(pending, separator, line=line, final=True)[0], 1.0


def split(text: bytes, separator: str, *, line: int, final: bool) -> tuple[Records, int, int]:
    """The whole records of `text`, the bytes that they take, and the line that follows them."""
    if final:
        text += b"\n"
    data, mark = np.frombuffer(text, np.uint8), np.frombuffer(separator.encode(), np.uint8)
    breaks = np.count_nonzero(data <= _CR if b"\r" in text else data == _LF)
    out = np.empty(len(data) + _SLACK, np.uint8)
    bounds = np.empty(np.count_nonzero(data == mark[0]) + breaks + 2, np.int64)
    table = np.empty((4, breaks + 1), np.int64)
    count, cells, used, line = _split(data, mark, final, line, out, bounds, table)
    return Records(_strings(cells, bounds, out), *table[:, :count]), used, line


@kernel
def _gather(words: Any, bounds: Any, first: Any, places: Any, out: Any, ends: Any) -> None:
    """Copies cells into columns, a few rows at a time so that they stay in cache.

    Arrow's `take` would sweep all the text once for each column.
    """
    ends[:, 0] = 0
    for tile in range(0, len(first), _TILE):
        for column in range(len(places)):
            size, place = 0, places[column]
            for start in first[tile : tile + _TILE]:
                if start >= 0:
                    size += bounds[np.uint64(start + place + 1)] - bounds[np.uint64(start + place)]
            ends[column, 0] += size
    taken = 0
    for column in range(len(places)):
        ends[column, 0], taken = taken, taken + ends[column, 0] + _SLACK
    for tile in range(0, len(first), _TILE):
        for column in range(len(places)):
            place, own, written = places[column], ends[column, 1:], ends[column, tile]
            for row in range(tile, min(tile + _TILE, len(first))):
                start = first[np.uint64(row)]
                if start >= 0:
                    begin = bounds[np.uint64(start + place)]
                    size = bounds[np.uint64(start + place + 1)] - begin
                    out[np.uint64(written)] = words[np.uint64(begin)]
                    copied = 8
                    while copied < size:
                        out[np.uint64(written + copied)] = words[np.uint64(begin + copied)]
                        copied += 8
                    written += size
                own[np.uint64(row)] = written


@inlined
def _is_separator(data: Any, at: int, mark: Any) -> bool:
    k = 0
    while k < len(mark) and at + k < len(data) and data[at + k] == mark[k]:
        k += 1
    return k == len(mark)


@kernel
def _closing_quote(data: Any, opening: int, mark: Any, final: bool) -> int:
    """A quote opens a cell only if the next lone quote ends one."""
    at = opening + 1
    while at < len(data) - 1:
        if at - opening > _MAX_QUOTED:
            return _STRAY
        if data[at] != _QUOTE:
            at += 1
        elif data[at + 1] == _QUOTE:
            at += 2
        else:
            after = at + 1
            while after < len(data) and data[after] == _SPACE and mark[0] != _SPACE:
                after += 1
            if after + len(mark) > len(data) and not final:
                return _UNDECIDED
            ends = data[after] == _LF or data[after] == _CR or _is_separator(data, after, mark)
            return at if ends else _STRAY
    return _STRAY if final else _UNDECIDED


@kernel
def _split(
    data: Any, mark: Any, final: bool, line: int, out: Any, bounds: Any, table: Any
) -> tuple[int, int, int, int]:
    size, lead = len(data), mark[0]
    at = written = cell = count = 0
    start, first, first_line = 0, 0, line  # of the record being read
    bounds[0] = 0
    while True:
        if len(mark) == 1 and lead != _SPACE:
            # Plain cells are cut without a branch. The first that is not plain is begun again.
            while at < size:
                byte = data[np.uint64(at)]
                if (byte <= _QUOTE) & (byte != lead):
                    break
                out[np.uint64(written)], bounds[np.uint64(cell + 1)] = byte, written
                cell += byte == lead
                written += byte != lead
                at += 1
            at, written = at - (written - bounds[cell]), bounds[cell]
        while at < size and data[at] == _SPACE:
            at += 1
        kept = written
        if at < size and data[at] == _QUOTE:
            closing = _closing_quote(data, at, mark, final)
            if closing == _UNDECIDED:
                break
            if closing != _STRAY:
                at += 1
                while at < closing:
                    byte = data[at]
                    out[written] = byte
                    written += 1
                    line += byte == _LF or (byte == _CR and data[at + 1] != _LF)
                    at += 2 if byte == _QUOTE else 1
                at += 1
                kept = written
        while at < size:
            byte = data[np.uint64(at)]
            if byte in (_LF, _CR) or (byte == lead and _is_separator(data, at, mark)):
                break
            out[np.uint64(written)] = byte
            written += 1
            at += 1
        # A last CR may be the first half of a CRLF.
        if at == size or (at == size - 1 and data[at] == _CR):
            break
        while written > kept and out[written - 1] == _SPACE:
            written -= 1
        cell += 1
        bounds[cell] = written
        if data[at] != _LF and data[at] != _CR:
            at += len(mark)
            continue
        at += 2 if data[at] == _CR and data[at + 1] == _LF else 1
        line += 1
        filled = cell - first
        while filled and bounds[first + filled - 1] == written:
            filled -= 1
        if filled:
            table[0, count], table[1, count] = first, cell - first
            table[2, count], table[3, count] = filled, first_line
            count += 1
        start, first, first_line = at, cell, line
    return count, first, start, first_line
