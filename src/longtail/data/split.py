"""Splits delimited text into records of cells.

Arrow's CSV reader cannot give a row's line, split on `::`, or tell a stray quote from one that
opens a cell, and there it swallows the rows that follow. So this one step is ours.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.options import MAX_LINE_BYTES

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'
_MAX_QUOTED = 1 << 20  # a quote that stays open for longer is a stray one
_STRAY, _UNDECIDED = -1, -2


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
    out = np.empty(len(data), np.uint8)
    bounds = np.empty(np.count_nonzero(data == mark[0]) + breaks + 2, np.int64)
    table = np.empty((4, breaks + 1), np.int64)
    count, cells, used, line = _split(data, mark, final, line, out, bounds, table)
    array = pa.LargeStringArray.from_buffers(cells, pa.py_buffer(bounds), pa.py_buffer(out))
    return Records(array, *table[:, :count]), used, line


@njit(cache=True, nogil=True, inline="always")  # type: ignore[untyped-decorator]
def _is_separator(data: Any, at: int, mark: Any) -> bool:
    k = 0
    while k < len(mark) and at + k < len(data) and data[at + k] == mark[k]:
        k += 1
    return k == len(mark)


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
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


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _split(
    data: Any, mark: Any, final: bool, line: int, out: Any, bounds: Any, table: Any
) -> tuple[int, int, int, int]:
    size, lead = len(data), mark[0]
    at = written = cell = count = filled = 0
    start, first, first_line = 0, 0, line  # of the record being read
    bounds[0] = 0
    while True:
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
        if written > bounds[cell - 1]:
            filled = cell - first
        if data[at] != _LF and data[at] != _CR:
            at += len(mark)
            continue
        at += 2 if data[at] == _CR and data[at + 1] == _LF else 1
        line += 1
        if filled:
            table[0, count], table[1, count] = first, cell - first
            table[2, count], table[3, count] = filled, first_line
            count += 1
        start, first, first_line, filled = at, cell, line, 0
    return count, first, start, first_line
