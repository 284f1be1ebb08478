"""Compiled parsers from text cells to numbers and ids.

Saved runs hold the ids made here, so what a cell maps to is part of the stored format.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.compiling import inlined, kernel
from longtail.data.formats.records import NO_CELL, TextColumns
from longtail.data.intrinsics import load_word

MISSING_ID = np.iinfo(np.int64).min
FLOAT32_MAX = float(np.finfo(np.float32).max)
MISSING_WORDS = ("", "?", "-", "na", "n/a", "nan", "null", "none", "\\n", "#n/a", "<na>")

# What a cell turned out to be.
VALUE, MISSING, BAD, TEXT = 0, 1, 2, 3
ROUNDED_WITH_COMMA = 4  # an id such as 9,78E+12. It is hashed, as the first release needs.


def _packed(*words: str) -> NDArray[np.int64]:
    return np.array([int.from_bytes(b"\1" + word.encode()) for word in words], np.int64)


_MISSING = _packed(*MISSING_WORDS)
_INFINITE = _packed("inf", "+inf", "-inf")
_FALSE, _TRUE = _packed("false", "true")
_LONGEST_WORD = 5
_PLUS, _MINUS, _POINT, _COMMA, _SPACE, _ZERO, _NINE, _E, _HASH, _BANG = b"+-., 09e#!"
_APOSTROPHE = ord("'")
_BETWEEN_NUMBERS = np.isin(np.arange(256), [*range(_SPACE + 1), *b",;|[]{}"])
# Characters of three bytes in UTF-8: the true minus sign, and the marks between thousands.
_WIDE_MINUS = int.from_bytes("\u2212".encode())
_WIDE_GROUP_MARKS = np.array([int.from_bytes(mark.encode()) for mark in "\u2009\u2019\u202f"])
_POWERS = np.array([float(10**k) for k in range(309)])
_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
# Spreadsheets write numbers of 12 digits or more with an exponent, and drop digits to do so.
_ROUNDED = 1e11

_FIRST_COMBINING = 0xCC  # NFC changes nothing below U+0300, whose UTF-8 starts with this
_TILE = 64  # rows, whose text stays in cache while one column after another is parsed
_IF_EMPTY = np.array([0, np.nan])
_EACH_BYTE = np.uint64(0x0101010101010101)
_ZEROS, _TOP_BITS = _EACH_BYTE * np.uint64(_ZERO), _EACH_BYTE * np.uint64(0x80)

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


def hash_bytes(cells: pa.Array) -> NDArray[np.int64]:
    """Each cell's id, from all its bytes. Only an empty cell is missing."""
    ids = np.empty(len(cells), np.int64)
    _hash_cells(*_buffers(cells), ids)
    return ids


def parse_number_lists(
    cells: pa.Array,
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.bool_]]:
    """All the cells' numbers, how many each cell has, and which cells hold something else."""
    data, bounds = _buffers(cells)
    values = np.empty((bounds[-1] - bounds[0]) // 2 + len(cells))
    lengths, bad = np.zeros(len(cells), np.int64), np.zeros(len(cells), np.bool_)
    _parse_number_lists(data, bounds, values, lengths, bad)
    return values[: lengths.sum()], lengths, bad


def parse_id_columns(text: TextColumns, names: Sequence[str], ids: NDArray[np.int64]) -> list[str]:
    """Fills a row of `ids` for each column. Returns those that need `parse_ids` and `composed`."""
    places, doubtful = _places(text, names), np.zeros(len(names), np.bool_)
    _parse_id_columns(text.records.text, text.records.bounds, text.first, places, ids, doubtful)
    return list(compress(names, doubtful))


def parse_number_columns(
    text: TextColumns, names: Sequence[str], marks: Sequence[str], numbers: NDArray[np.float32]
) -> list[str]:
    """Fills a row of `numbers` for each column. Returns those that need `parse_numbers`."""
    places, doubtful = _places(text, names), np.zeros(len(names), np.bool_)
    decimals, records = np.array([ord(mark) for mark in marks], np.int64), text.records
    _parse_number_columns(
        records.text, records.bounds, text.first, places, decimals, numbers, doubtful
    )
    return list(compress(names, doubtful))


def _places(text: TextColumns, names: Sequence[str]) -> NDArray[np.int64]:
    return np.array([text.places[name] for name in names], np.int64)


def contains(cells: pa.Array, mark: str) -> bool:
    """Whether any cell holds an ASCII character."""
    data, bounds = _buffers(cells)
    return bool((data[bounds[0] : bounds[-1]] == ord(mark)).any())


def composed(cells: pa.Array) -> pa.Array:
    """The cells in Unicode's NFC, so that é is one id however it was typed."""
    data, bounds = _buffers(cells)
    if data[bounds[0] : bounds[-1]].max(initial=0) < _FIRST_COMBINING:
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


@inlined
def _three_bytes(data: Any, at: int, b: int) -> Any:
    return np.int64(data[at]) << 16 | data[at + 1] << 8 | data[at + 2] if at + 2 < b else 0


@inlined
def _sign(data: Any, at: int, b: int) -> tuple[int, int]:
    """The sign at `at`, as 1 or -1, and where the digits start."""
    if data[at] == _MINUS:
        return -1, at + 1
    if data[at] == _PLUS:
        return 1, at + 1
    if data[at] > _NINE and _three_bytes(data, at, b) == _WIDE_MINUS:
        return -1, at + 3
    return 1, at


@kernel
def _group_mark(data: Any, at: int, b: int, decimal: int) -> int:
    """The length of the mark between thousands at `at`, or 0. Three digits must follow it."""
    length = 0
    if data[at] == _SPACE or data[at] == _APOSTROPHE or data[at] == _POINT + _COMMA - decimal:
        length = 1
    elif at + 2 < b and data[at] == 0xC2 and data[at + 1] == 0xA0:
        length = 2
    elif _among(_three_bytes(data, at, b), _WIDE_GROUP_MARKS):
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
    sign, a = _sign(data, a, b)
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
        exponent_sign, at = _sign(data, at + 1, b)
        if not 1 <= b - at <= 3:
            return np.nan
        exponent = 0
        for k in range(at, b):
            if not _ZERO <= data[k] <= _NINE:
                return np.nan
            exponent = exponent * 10 + (data[k] - _ZERO)
        power += exponent_sign * exponent
    while mantissa > 2**53 and mantissa % 10 == 0:
        mantissa //= 10
        power += 1
    scale = _POWERS[min(abs(power), 308)]
    return float(sign * (mantissa / scale if power < 0 else mantissa * scale))


@kernel
def _any_number(data: Any, a: int, b: int, decimal: int) -> tuple[float, int]:
    a, b = _trim(data, a, b)
    value = _number(data, a, b, decimal)
    if np.isinf(value):
        return np.nan, MISSING
    if not np.isnan(value):
        return value, VALUE
    word = _word(data, a, b)
    if word in (_TRUE, _FALSE):
        return (1.0 if word == _TRUE else 0.0), VALUE
    if _among(word, _MISSING) or _among(word, _INFINITE):
        return np.nan, MISSING
    # A spreadsheet's #DIV/0! or #VALUE! is no value either.
    return np.nan, MISSING if data[a] == _HASH and data[b - 1] == _BANG else BAD


@inlined
def _short_integer(data: Any, a: int, b: int) -> Any:
    """The value of up to eight digits, or -1. It does not branch on their number. None give 0."""
    if b - a > 8 or a + 8 > len(data):
        return -1
    half = np.uint64(32 - 4 * (b - a))  # twice, since a shift by 64 is undefined
    digits = (load_word(data, a) ^ _ZEROS) << half << half
    if (digits | (digits + _EACH_BYTE * np.uint64(0x80 - 10))) & _TOP_BITS:
        return -1
    digits = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    digits = (digits * np.uint64(100) + (digits >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    return np.int64((digits * np.uint64(10_000) + (digits >> np.uint64(32))) & np.uint64(2**32 - 1))


@inlined
def _cell_number(data: Any, a: int, b: int, decimal: int) -> tuple[float, int]:
    whole = _short_integer(data, a, b)
    if whole < 0:
        return _any_number(data, a, b, decimal)
    empty = np.uint64(a == b)  # looked up, since a branch on it would often be guessed wrong
    return whole + _IF_EMPTY[empty], MISSING * (a == b)


@kernel
def _parse_numbers(data: Any, bounds: Any, decimal: int, values: Any, kinds: Any) -> None:
    for row in range(len(values)):
        values[row], kinds[row] = _cell_number(data, bounds[row], bounds[row + 1], decimal)


@kernel
def _parse_number_columns(
    data: Any, bounds: Any, first: Any, places: Any, decimals: Any, numbers: Any, doubtful: Any
) -> None:
    for tile in range(0, len(first), _TILE):
        own = first[tile : tile + _TILE]
        for column in range(len(places)):
            out, place, decimal, bad = numbers[column, tile:], places[column], decimals[column], 0
            for row in range(len(own)):
                if own[row] != NO_CELL:
                    cell = np.uint64(own[row] + place)
                    a, b = np.int64(bounds[cell, 0]), np.int64(bounds[cell, 1])
                    value, kind = _cell_number(data, a, b, decimal)  # type: ignore[arg-type]
                    out[row] = value
                    bad |= (kind == BAD) | (abs(value) > FLOAT32_MAX)
            doubtful[column] |= bad != 0


@kernel
def _parse_number_lists(data: Any, bounds: Any, values: Any, lengths: Any, bad: Any) -> None:
    count = 0
    for row in range(len(lengths)):
        at, end, first, commas, kind = bounds[row], bounds[row + 1], count, 0, VALUE
        while at < end:
            start = at
            while at < end and not _BETWEEN_NUMBERS[data[at]]:
                at += 1
            if at > start:
                values[count], kind = _any_number(data, start, at, _POINT)
                bad[row] |= kind == BAD
                count += 1
            commas += at < end and data[at] == _COMMA
            at += 1
        if count == first + 1 and kind == MISSING:
            count = first
        lengths[row] = count - first
        # Commas between only some of the numbers are decimal ones, or stand around a gap.
        bad[row] |= commas != 0 and commas != count - first - 1


@inlined
def _hash(data: Any, a: int, b: int) -> Any:
    state = _FNV_BASIS
    for at in range(a, b):
        state = (state ^ np.uint64(data[np.uint64(at)])) * _FNV_PRIME
    return np.int64(state)


@kernel
def _hash_cells(data: Any, bounds: Any, ids: Any) -> None:
    for row in range(len(ids)):
        a, b = bounds[row], bounds[row + 1]
        ids[row] = _hash(data, a, b) if a < b else MISSING_ID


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
            if abs(_number(data, a, b, _COMMA)) >= _ROUNDED:
                return _hash(data, a, b), ROUNDED_WITH_COMMA
    word = _word(data, a, b)
    if word in (_TRUE, _FALSE):
        return int(word == _TRUE), VALUE
    if word and _among(word, _MISSING):
        return MISSING_ID, MISSING
    return _hash(data, a, b), TEXT


@kernel
def _any_id(data: Any, a: int, b: int) -> tuple[int, int, bool]:
    a, b = _trim(data, a, b)
    state, plain, largest = _FNV_BASIS, True, 0
    # Hex ids defeat branch prediction, so sort out the common case without branches.
    for at in range(a, b):
        byte = data[np.uint64(at)]
        state = (state ^ np.uint64(byte)) * _FNV_PRIME
        plain &= byte != _PLUS
        largest = max(largest, byte)
    if plain & (largest > _NINE) & (b - a > _LONGEST_WORD):
        return np.int64(state), TEXT, largest >= _FIRST_COMBINING  # type: ignore[return-value]
    value, kind = _id(data, a, b)
    return value, kind, largest >= _FIRST_COMBINING


@inlined
def _cell_id(data: Any, a: int, b: int) -> tuple[int, int, bool]:
    """A cell's id and kind, and whether NFC might change it."""
    if b - a == 8:
        word = load_word(data, a)
        # ASCII from "0" up, with a letter: such text is hashed as it stands.
        high = (word + _EACH_BYTE * np.uint64(0x80 - _ZERO)) & ~word & _TOP_BITS
        if (high == _TOP_BITS) & ((word & _EACH_BYTE * np.uint64(0x40)) != 0):
            state = _FNV_BASIS
            for k in range(8):
                state = (state ^ np.uint64(data[np.uint64(a + k)])) * _FNV_PRIME
            return np.int64(state), TEXT, False  # type: ignore[return-value]
    if a == b:
        return MISSING_ID, MISSING, False
    whole = _short_integer(data, a, b)
    if whole >= 0 and data[a] != _ZERO:
        return whole, VALUE, False
    return _any_id(data, a, b)


@kernel
def _parse_ids(data: Any, bounds: Any, ids: Any, kinds: Any) -> None:
    for row in range(len(ids)):
        ids[row], kinds[row], _ = _cell_id(data, bounds[row], bounds[row + 1])


@kernel
def _parse_id_columns(
    data: Any, bounds: Any, first: Any, places: Any, ids: Any, doubtful: Any
) -> None:
    for tile in range(0, len(first), _TILE):
        own = first[tile : tile + _TILE]
        for column in range(len(places)):
            out, place, bad = ids[column, tile:], places[column], False
            for row in range(len(own)):
                if own[row] != NO_CELL:
                    cell = np.uint64(own[row] + place)
                    a, b = np.int64(bounds[cell, 0]), np.int64(bounds[cell, 1])
                    out[row], kind, accented = _cell_id(data, a, b)  # type: ignore[arg-type]
                    bad |= (kind == BAD) | (kind == ROUNDED_WITH_COMMA) | accented
            doubtful[column] |= bad
