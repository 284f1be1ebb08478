"""Reads the commonest kinds of Python cells directly, since Arrow's calls outweigh a few rows.

Each function gives just what `ValueReader` would, or `None` to leave the column to it. So every
error, and every unusual spelling, is still known in one place.
"""

import struct
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail.data.formats.cells import (
    BAD,
    FLOAT32_MAX,
    MISSING_ID,
    ROUNDED_WITH_COMMA,
    composed,
    parse_ids,
)
from longtail.data.formats.reading import MAX_IDS_IN_CELL
from longtail.data.schema.columns import Column
from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.sequences import last_ids
from longtail.data.schema.times import EARLIEST_EPOCH, TICKS, epoch_unit

Float64s = NDArray[np.float64]

_INT64, _FLOAT64, _TEXT = np.dtype(np.int64), np.dtype(np.float64), pa.large_string()
_NUMBERS, _SPELT_IDS = {int, float, NoneType}, {int, str, NoneType}
_EXACT = 2.0**53
_NAIVE, _ZONED = pa.timestamp("ns"), pa.timestamp("ns", "UTC")
_LONGEST_NAIVE = len("2024-01-31 12:00:00")


def plain_ids(cells: Any) -> Int64s | None:
    if type(cells) is np.ndarray:
        return cells if cells.dtype == _INT64 else _whole(cells)
    if type(cells) is not list:
        return None
    try:  # several times as fast as numpy, which first looks for a type that suits them all
        return np.frombuffer(struct.pack(f"{len(cells)}q", *cells), _INT64)
    except (struct.error, TypeError):
        kinds = set(map(type, cells))
    if not kinds <= _SPELT_IDS:
        numbers = plain_numbers(cells) if kinds <= _NUMBERS else None
        return None if numbers is None else _whole(numbers)
    text = cells if kinds == {str} else list(map(str, cells))  # "None" is a missing value
    try:
        array = pa.array(text, _TEXT)
    except UnicodeError:
        return None
    ids, found = parse_ids(array if "".join(text).isascii() else composed(array))
    marks = found.tobytes()
    return None if BAD in marks or ROUNDED_WITH_COMMA in marks else ids


def _whole(numbers: Float64s) -> Int64s | None:
    missing = np.isnan(numbers)
    if not (missing | (np.abs(numbers) < _EXACT) & (numbers == np.floor(numbers))).all():
        return None
    return np.where(missing, MISSING_ID, numbers).astype(np.int64)


def plain_numbers(cells: Any) -> Float64s | None:
    """With NaN for a missing one. They may be infinite."""
    if type(cells) is np.ndarray:
        return cells.astype(np.float64, copy=False)
    if type(cells) is not list:
        return None
    try:
        return np.frombuffer(struct.pack(f"{len(cells)}d", *cells), _FLOAT64)
    except struct.error:
        if not set(map(type, cells)) <= _NUMBERS:
            return None
    try:
        return np.array(cells, np.float64)
    except OverflowError:
        return None


def plain_seconds(cells: Any) -> Float64s | None:
    """From ticks since 1970, or from ISO 8601."""
    if type(cells) is list and set(map(type, cells)) == {str}:
        try:
            kind = _ZONED if len(cells[0]) > _LONGEST_NAIVE else _NAIVE
            stamps = pa.array(cells, _TEXT).cast(kind).to_numpy().view(np.int64)
        except (pa.ArrowInvalid, UnicodeError):
            return None
        return np.asarray(stamps // TICKS["ns"], np.float64)
    ticks = plain_numbers(cells)
    if ticks is None or not (ticks.min() >= EARLIEST_EPOCH and ticks.max() < _EXACT):
        return None
    return ticks // epoch_unit(ticks)


def plain_vectors(cells: Any, width: int) -> Float64s | None:
    """`[width, rows]`."""
    if type(cells) is not list or set(map(type, cells)) != {list}:
        return None
    if set(map(len, cells)) != {width}:
        return None
    numbers = plain_numbers(list(chain.from_iterable(cells)))
    if numbers is None:
        return None
    return np.where(np.abs(numbers) <= FLOAT32_MAX, numbers, np.nan).reshape(-1, width).T


def plain_lists(cells: Any, column: Column) -> Bags | None:
    if type(cells) is not list:
        return None
    kinds, mark = set(map(type, cells)), column.separator or "|"
    if kinds <= {list, NoneType}:
        cells = [cell or [] for cell in cells] if NoneType in kinds else cells
        items, lengths = list(chain.from_iterable(cells)), list(map(len, cells))
    elif kinds <= {str, NoneType} and len(mark) == 1 and not column.is_wrapped:
        cells = [cell or "" for cell in cells] if NoneType in kinds else cells
        if "[" in (text := mark.join(cells)):
            return None
        items = text.split(mark)
        lengths = list(map((1).__add__, map(str.count, cells, repeat(mark))))
    else:
        return None
    if max(lengths) > MAX_IDS_IN_CELL or (ids := plain_ids(items)) is None:
        return None
    offsets, present = np.array([0, *lengths]).cumsum(), ids != MISSING_ID
    if not present.all():
        ids, offsets = ids[present], np.flatnonzero(present).searchsorted(offsets)
    return last_ids(Bags(ids, offsets)) if column.role == "sequence" else Bags(ids, offsets)
