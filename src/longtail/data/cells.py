"""Compiled parsers from text cells to numbers and ids.

Saved runs hold the ids made here, so what a cell maps to is part of the stored format.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.compiling import inlined, kernel

MISSING_ID = np.iinfo(np.int64).min
MISSING_WORDS = ("", "?", "-", "na", "n/a", "nan", "null", "none", "\\n", "#n/a", "<na>")

# What a cell turned out to be.
VALUE, MISSING, BAD, TEXT = 0, 1, 2, 3


def _packed(*words: str) -> NDArray[np.int64]:
    return np.array([int.from_bytes(b"\1" + word.encode()) for word in words], np.int64)


_MISSING = _packed(*MISSING_WORDS)
_INFINITE = _packed("inf", "+inf", "-inf")
_FALSE, _TRUE = _packed("false", "true")
_LONGEST_WORD = 5
_PLUS, _MINUS, _POINT, _COMMA, _SPACE, _ZERO, _NINE, _E, _HASH, _BANG = b"+-., 09e#!"
_POWERS = np.array([float(10**k) for k in range(309)])
_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
# Spreadsheets write numbers of 12 digits or more with an exponent, and drop digits to do so.
_ROUNDED = 1e11

_LARGE_STRING = pa.large_string()

Kinds = NDArray[np.uint8]


def parse_numbers(cells: pa.Array, decimal: str = ".") -> tuple[NDArray[np.float64], Kinds]:
    """Each cell's number, or NaN, and whether it is a VALUE, MISSING or BAD."""
    values, kinds = np.empty(len(cells), np.float64), np.empty(len(cells), np.uint8)
    _parse_numbers(*_buffers(cells), ord(decimal), values, kinds)
    return values, kinds


def parse_ids(cells: pa.Array) -> tuple[NDArray[np.int64], Kinds]:
    """Each cell's id, and whether it is an integer VALUE, hashed TEXT, MISSING or BAD."""
    ids, kinds = np.empty(len(cells), np.int64), np.empty(len(cells), np.uint8)
    _parse_ids(*_buffers(cells), ids, kinds)
    return ids, kinds


def contains(cells: pa.Array, mark: str) -> bool:
    """Whether any cell holds an ASCII character."""
    data, bounds = _buffers(cells)
    return bool((data[bounds[0] : bounds[-1]] == ord(mark)).any())


def composed(cells: pa.Array) -> pa.Array:
    """The cells in Unicode's NFC, so that é is one id however it was typed."""
    data, bounds = _buffers(cells)
    if data[bounds[0] : bounds[-1]].max(initial=0) < 0xCC:  # NFC changes nothing below U+0300
        return cells
    return pc.utf8_normalize(cells, "NFC")


def _buffers(cells: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    if cells.type != _LARGE_STRING:
        cells = cells.cast(_LARGE_STRING)
    _, offsets, text = (cells.fill_null("") if cells.null_count else cells).buffers()
    start = 0 if cells.null_count else cells.offset
    data = np.frombuffer(text or b"", np.uint8)
    bounds = np.frombuffer(offsets or bytes(8), np.int64)[start : start + len(cells) + 1]
    # Numba would compile again for writable arrays.
    data.flags.writeable = bounds.flags.writeable = False
    return data, bounds


@inlined
def _trim(data: Any, a: int, b: int) -> tuple[int, int]:
    while a < b and data[a] <= _SPACE:
        a += 1
    while a < b:
        if data[b - 1] <= _SPACE:
            b -= 1
        elif data[b - 1] == 0xA0 and b - a > 1 and data[b - 2] == 0xC2:  # a no-break space
            b -= 2
        else:
            break
    return a, b


@kernel
def _word(data: Any, a: int, b: int) -> int:
    """A short cell in lower case, packed as `_packed` does it."""
    if b - a > _LONGEST_WORD:
        return 0
    word = 1
    for at in range(a, b):
        word = word << 8 | (data[at] | 0x20 if 65 <= data[at] <= 90 else data[at])
    return word


@inlined
def _among(word: int, words: Any) -> bool:
    found = False
    for k in range(len(words)):
        found |= words[k] == word
    return found


@kernel
def _group_mark(data: Any, at: int, b: int, decimal: int) -> int:
    """The length of the mark between thousands at `at`, or 0. Three digits must follow it."""
    length = 0
    if data[at] == _SPACE or data[at] == _POINT + _COMMA - decimal:
        length = 1
    elif at + 2 < b and data[at] == 0xC2 and data[at + 1] == 0xA0:
        length = 2
    elif at + 2 < b and data[at] == 0xE2 and data[at + 1] == 0x80 and data[at + 2] == 0xAF:
        length = 3
    end = at + length
    while end < b and _ZERO <= data[end] <= _NINE:
        end += 1
    return length if end - at - length == 3 else 0


@kernel
def _number(data: Any, a: int, b: int, decimal: int) -> float:
    """The number in `data[a:b]`, or NaN. Correctly rounded up to 15 digits and 1e±22."""
    if a == b:
        return np.nan
    sign = -1.0 if data[a] == _MINUS else 1.0
    if data[a] == _MINUS or data[a] == _PLUS:
        a += 1
    at, mantissa, digits, power = a, 0, 0, 0
    fraction = grouped = False
    while at < b:
        if _ZERO <= data[at] <= _NINE:
            digits += 1
            if mantissa < 10**17:
                mantissa = mantissa * 10 + (data[at] - _ZERO)
                power -= fraction
            else:
                power += not fraction
            at += 1
        elif fraction or data[at] | 0x20 == _E:
            break
        elif data[at] == decimal:
            fraction = True
            at += 1
        else:
            length = _group_mark(data, at, b, decimal)
            if length == 0 or not (grouped or (1 <= digits <= 3 and data[a] != _ZERO)):
                return np.nan
            grouped = True
            at += length
    if digits == 0:
        return np.nan
    if at < b:
        if data[at] | 0x20 != _E or at + 1 == b:
            return np.nan
        negative = data[at + 1] == _MINUS
        at += 2 if negative or data[at + 1] == _PLUS else 1
        if not 1 <= b - at <= 3:
            return np.nan
        exponent = 0
        for k in range(at, b):
            if not _ZERO <= data[k] <= _NINE:
                return np.nan
            exponent = exponent * 10 + (data[k] - _ZERO)
        power += -exponent if negative else exponent
    while mantissa > 2**53 and mantissa % 10 == 0:
        mantissa //= 10
        power += 1
    scale = _POWERS[min(abs(power), 308)]
    return float(sign * (mantissa / scale if power < 0 else mantissa * scale))


@kernel
def _parse_numbers(data: Any, bounds: Any, decimal: int, values: Any, kinds: Any) -> None:
    for row in range(len(values)):
        a, b = _trim(data, bounds[row], bounds[row + 1])
        value, kind = _number(data, a, b, decimal), VALUE
        if np.isinf(value):
            value, kind = np.nan, MISSING
        elif np.isnan(value):
            word = _word(data, a, b)
            if word in (_TRUE, _FALSE):
                value = 1.0 if word == _TRUE else 0.0
            elif _among(word, _MISSING) or _among(word, _INFINITE):
                kind = MISSING
            else:  # a spreadsheet's #DIV/0! or #VALUE! is no value either
                kind = MISSING if data[a] == _HASH and data[b - 1] == _BANG else BAD
        values[row], kinds[row] = value, kind


@kernel
def _id(data: Any, a: int, b: int) -> tuple[int, int]:
    first = a + 1 if a < b and data[a] == _MINUS else a
    at, magnitude = first, np.uint64(0)
    while at < b and _ZERO <= data[at] <= _NINE:
        magnitude = magnitude * np.uint64(10) + np.uint64(data[at] - _ZERO)
        at += 1
    if at > first and (data[first] != _ZERO or at == first + 1):
        end = at
        if at + 1 < b and data[at] == _POINT:
            end += 1
            while end < b and data[end] == _ZERO:
                end += 1
        if end == b:
            if at - first <= 19 and magnitude < np.uint64(2**63):
                return (-np.int64(magnitude) if first > a else np.int64(magnitude)), VALUE  # type: ignore[return-value]
            b = at  # too long for an integer: hashed, without its ".0"
        elif at == first + 1 and b - at >= 4 and data[b - 3] == _PLUS:
            value = _number(data, a, b, _POINT)  # 1e+05, as R and numpy write whole numbers
            if abs(value) >= _ROUNDED:
                return MISSING_ID, BAD
            if value == np.floor(value):
                return int(value), VALUE
    word = _word(data, a, b)
    if word in (_TRUE, _FALSE):
        return int(word == _TRUE), VALUE
    if word and _among(word, _MISSING):
        return MISSING_ID, MISSING
    state = _FNV_BASIS
    for at in range(a, b):
        state = (state ^ np.uint64(data[np.uint64(at)])) * _FNV_PRIME
    return np.int64(state), TEXT  # type: ignore[return-value]


@kernel
def _parse_ids(data: Any, bounds: Any, ids: Any, kinds: Any) -> None:
    for row in range(len(ids)):
        a, b = _trim(data, bounds[row], bounds[row + 1])
        state, plain, lettered = _FNV_BASIS, True, False
        # Hex ids defeat branch prediction, so sort out the common case without branches.
        for at in range(a, b):
            byte = data[np.uint64(at)]
            state = (state ^ np.uint64(byte)) * _FNV_PRIME
            plain &= byte != _PLUS
            lettered |= byte > _NINE
        if plain & lettered & (b - a > _LONGEST_WORD):
            ids[row], kinds[row] = np.int64(state), TEXT
        else:
            ids[row], kinds[row] = _id(data, a, b)
