"""Segments, which give the host's kernels some of a table's ids and slots by address."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from longtail.kernels.cpu import index, threads
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.records import batch_fields
from longtail.kernels.interface import Batch


def segments_of(batches: Sequence[Batch], routes: np.ndarray) -> np.ndarray:
    """The ids and slots of some routes of host batches, ordered by table."""
    segments = np.empty((len(routes), len(batches)), index.SEGMENT)
    start, chosen = segments.ctypes.data, np.ascontiguousarray(routes, np.int64)
    for at, batch in enumerate(batches):
        assert batch.ids is not None
        job = threads.Job(
            index.SEGMENTS_JOB,
            segments=start + at * segments.itemsize,
            stride=len(batches),
            chosen=chosen.ctypes.data,
            count=len(chosen),
            ids=batch.ids.data_ptr(),
            **batch_fields(batch, packed=0),
        )
        threads.run(compiled(index.list_segments), job, 1)
    return segments.reshape(-1)


def segment_of(table: int, ids: Tensor, slots: Tensor) -> np.ndarray:
    return np.array([(table, ids.data_ptr(), slots.data_ptr(), len(ids))], index.SEGMENT)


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
