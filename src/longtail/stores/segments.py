"""Segments, which give the host's kernels some of a table's ids and slots by address."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu import admission, index, threads
from longtail.kernels.cpu.cache import UNLEARNT
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.records import batch_fields
from longtail.kernels.interface import KernelBatch


def chosen_among(table_count: int, tables: Sequence[int]) -> np.ndarray:
    """Some tables, as `segments_of` takes them."""
    return np.bincount(tables, minlength=table_count).astype(np.int64)


def segments_of(
    batches: Sequence[KernelBatch], chosen: np.ndarray, only_trained: bool = False
) -> np.ndarray:
    """The ids and slots that host batches have for the chosen tables, ordered by table."""
    segments = np.empty(sum(len(batch.routing.routes) for batch in batches), index.SEGMENT)
    start, tables, count = segments.ctypes.data, chosen.ctypes.data, 0
    for batch in batches:
        assert batch.ids is not None
        job = threads.Job(
            index.SEGMENTS_JOB,
            segments=start,
            count=count,
            route_count=len(batch.routing.routes),
            chosen=tables,
            only_trained=only_trained,
            ids=batch.ids.data_ptr(),
            **batch_fields(batch, packed=0),
        )
        threads.run(compiled(index.list_segments), job, 1)
        count = job["count"]
    segments = segments[:count]
    return segments[segments["table"].argsort(kind="stable")] if len(batches) > 1 else segments


def segment_of(table: int, ids: Tensor, slots: Tensor) -> np.ndarray:
    return np.array([(table, ids.data_ptr(), slots.data_ptr(), len(ids))], index.SEGMENT)


def draw_admission(catalog: Catalog, segments: np.ndarray, notes: int = 0) -> None:
    """Turns away the ids that lose their draw. `notes` is the address of a cache's."""
    if catalog.has_admission:
        listed = segments.ctypes.data, len(segments)
        compiled(admission.draw).ctypes(catalog.entries.ctypes.data, *listed, notes, UNLEARNT)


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
