"""Reads segments, which give the host's kernels some of a table's ids and slots by address."""

import ctypes
from typing import Any

import numpy as np


def segment_array(segment: Any, field: str) -> np.ndarray:
    """A view of a segment's `"ids"` or `"slots"`."""
    element = ctypes.c_int64 if field == "ids" else ctypes.c_int32
    return np.ctypeslib.as_array(
        (element * int(segment["count"])).from_address(int(segment[field]))
    )


def number_rows(segments: np.ndarray) -> tuple[int, list[np.ndarray]]:
    """The count of distinct rows in segments ordered by table, and a number for each id's row."""
    count, numbers = 0, []
    for table in np.unique(segments["table"]):
        own = segments[segments["table"] == table]
        ids = np.concatenate([segment_array(segment, "ids") for segment in own])
        distinct, inverse = np.unique(ids, return_inverse=True)
        numbers += np.split(count + inverse, own["count"].cumsum()[:-1])
        count += len(distinct)
    return count, numbers
