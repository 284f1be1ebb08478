"""Splits delimited text into records of cells.

Arrow's CSV reader cannot give a row's line, split on `::`, or tell a stray quote from one that
opens a cell, and there it swallows the rows that follow. So this one step is ours.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.compiling import inlined, kernel
from longtail.data.formats.reading import MAX_LINE_BYTES
from longtail.data.formats.records import Records
from longtail.data.intrinsics import LANES, bytes_between, count_bits, lowest_bit

MAX_QUOTED = 1 << 20  # a quote that stays open for longer is a stray one

_LF, _CR, _SPACE, _QUOTE, _COMMA = b'\n\r ",'
_STRAY, _UNDECIDED = -1, -2
_ONE = np.uint64(1)


def split_stream(
    chunks: Iterable[tuple[bytes, float]],
    separator: str,
    origin: str,
    lines_before: Callable[[], int] = int,
) -> Iterator[tuple[Records, float]]:
    """The records of a stream of chunks, which may be cut anywhere."""
    pending, line = b"", 1
    for chunk, share in chunks:
        pending += chunk
        records, used, line = split(pending, separator, line=line, final=False)
        pending = pending[used:]
        yield records, share
        if len(pending) > MAX_LINE_BYTES:
            raise too_long(origin, lines_before() + line)
    if pending:
        yield split(pending, separator, line=line, final=True)[0], 1.0


def too_long(origin: str, line: int) -> InputError:
    return InputError(
        f"{origin}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MB. "
        "Give a file with one row on each line."
    )


def split(text: bytes, separator: str, *, line: int, final: bool) -> tuple[Records, int, int]:
    """The whole records of `text`, the bytes that they take, and the line that follows them."""
    if final:
        text += b"\n"
    data, mark = np.frombuffer(text, np.uint8), np.frombuffer(separator.encode(), np.uint8)
    breaks = _count(data, _LF, _CR)
    bounds = np.empty((_count(data, int(mark[0]), int(mark[0])) + breaks + 1, 2), np.uint32)
    table = np.empty((4, breaks + 1), np.int64)
    # Cells stay where they are. Only a doubled quote changes one, in a copy of the text.
    has_quotes = b'"' in text
    out = data.copy() if has_quotes else np.empty(0, np.uint8)
    count, used, line = _split(data, mark, final, line, out, bounds, table)
    out.flags.writeable = False  # or Numba would compile the parsers twice
    has_commas = b"," in text
    if separator == ",":
        between_cells = int(table[1, :count].sum()) - count
        has_commas = has_quotes and _count(data[:used], _COMMA, _COMMA) > between_cells
    marks = has_commas, has_quotes, b"\0" in text
    records = Records(out if has_quotes else data, bounds, *marks, *table[:, :count])
    return records, used, line


def record_start(text: bytes, separator: str, reach: int) -> int | None:
    """A place up to `reach` where a record surely starts, whatever came before the text.

    A line break lies inside a cell only if the next lone quote could close one. So the text must
    go on for over `MAX_QUOTED` bytes more, or to the end of its file.
    """
    at = text.find(b"\n", 0, reach)
    if b'"' in text:
        data = np.frombuffer(text + b"\n", np.uint8)
        mark = np.frombuffer(separator.encode(), np.uint8)
        while at >= 0 and (closing := _closing_quote(data, at, mark, True)) != _STRAY:
            at = text.find(b"\n", closing, reach)
    return None if at < 0 else at + 1


@kernel
def _count(data: Any, low: int, high: int) -> int:
    count, whole = 0, len(data) // LANES * LANES
    for at in range(0, whole, LANES):
        count += count_bits(bytes_between(data, at, low, high))
    for at in range(whole, len(data)):
        count += low <= data[at] <= high
    return count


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
        if at - opening > MAX_QUOTED:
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
) -> tuple[int, int, int]:
    size, lead = len(data), mark[0]
    at = cell = count = 0
    start, first, first_line = 0, 0, line  # of the record being read
    while True:
        # Plain cells are cut many bytes at a time, up to a quote, a space or a control character.
        window = at if len(mark) == 1 and lead != _SPACE else size
        while window + LANES <= size:
            cuts = bytes_between(data, window, lead, lead)
            stops = bytes_between(data, window, 0, _QUOTE) & ~cuts
            cuts &= (stops - _ONE) & ~stops
            while cuts:
                end = window + lowest_bit(cuts)
                bounds[np.uint64(cell), 0], bounds[np.uint64(cell), 1] = at, end
                at, cell, cuts = end + 1, cell + 1, cuts & (cuts - _ONE)
            window = size if stops else window + LANES
        while at < size and data[at] == _SPACE:
            at += 1
        begin, end = at, -1
        if at < size and data[at] == _QUOTE:
            closing = _closing_quote(data, at, mark, final)
            if closing == _UNDECIDED:
                break
            if closing != _STRAY:
                begin = end = at = at + 1
                while at < closing:
                    byte = out[end] = data[at]
                    end += 1
                    line += byte == _LF or (byte == _CR and data[at + 1] != _LF)
                    at += 2 if byte == _QUOTE else 1
                at += 1
        while at < size:
            byte = data[np.uint64(at)]
            if byte in (_LF, _CR) or (byte == lead and _is_separator(data, at, mark)):
                break
            at += 1
        # A last CR may be the first half of a CRLF.
        if at == size or (at == size - 1 and data[at] == _CR):
            break
        if end < 0:
            end = at
            while end > begin and data[end - 1] == _SPACE:
                end -= 1
        bounds[cell, 0], bounds[cell, 1] = begin, end
        cell += 1
        if data[at] != _LF and data[at] != _CR:
            at += len(mark)
            continue
        at += 2 if data[at] == _CR and data[at + 1] == _LF else 1
        line += 1
        filled = cell - first
        while filled and bounds[first + filled - 1, 0] == bounds[first + filled - 1, 1]:
            filled -= 1
        if filled:
            table[0, count], table[1, count] = first, cell - first
            table[2, count], table[3, count] = filled, first_line
            count += 1
        start, first, first_line = at, cell, line
    return count, start, first_line
