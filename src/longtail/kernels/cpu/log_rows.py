"""Kernels that write, check and read the log engine's frames: a record, then its checksum.

They call the C library themselves, so that a whole batch is read without the GIL.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.log_index import ROW_BITS, ROW_MASK
from longtail.kernels.cpu.moving import copy_bytes, prefetch_slot, scatter_row
from longtail.kernels.cpu.pointers import (
    I64,
    int32s,
    int64_record,
    int64s,
    intrinsic,
    record_reader,
    take_next,
)

CHECKSUM_BYTES = 4
JOB = int64_record(
    *("next_task", "task_count", "tasks", "buffer_bytes", "may_wait"),
    *("width", "descriptors", "planes", "plane_count"),
    *("places", "prefixes", "ids", "slots", "outcomes"),  # an int64 for each row
    *("pread", "preadv2", "fadvise"),  # the last two are 0 where the system lacks them
)
# Some rows of a job. The first two fields are also the `iovec` of one read.
TASK = int64_record("buffer", "length", "start", "stop")
job_at, task_at = record_reader(JOB), record_reader(TASK)
UNREAD, READ, FAILED = 0, 1, 2

_TASK_BYTES = TASK.itemsize
_RWF_NOWAIT, _FADV_WILLNEED = 8, 3
# Copying this many bytes between two rows costs less than another call.
_WIDEST_GAP = 2048
# After this many more misses than hits, the page cache is taken to lack the rest of a batch too.
_MOST_MISSES = 16
# The checksum is part of the stored format.
_WORD_STEP, _LOW_HALF, _HALF = np.uint64(0x9E3779B1), np.uint64(0xFFFFFFFF), np.uint64(32)
_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of int64, and returns its result."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(I64, [I64] * len(arguments))
        pointer = builder.inttoptr(args[0], kind.as_pointer())
        return builder.call(pointer, cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@helper
def _checksum(record: int, width: int, prefix: int, id_: int) -> Any:
    """A sum of words by odd factors, which vectorizes. The key in it tells a row from another."""
    words, total = int32s(record), np.uint64(0)
    for at in range(width >> 2):
        factor = np.uint64(2 * at + 1) * _WORD_STEP & _LOW_HALF
        total += (np.uint64(words[at]) & _LOW_HALF) * factor
    mixed = (total + np.uint64(id_) * _MIX_1 + np.uint64(prefix + 1) * _MIX_2) * _MIX_1
    return np.int32((mixed ^ mixed >> _HALF) * _MIX_2 >> _HALF)


@helper
def _is_whole(frame: int, width: int, prefix: int, id_: int) -> Any:
    return int32s(frame + width)[0] == _checksum(frame, width, prefix, id_)


def frame_rows(
    frames: int, records: int, stride: int, width: int, prefixes: int, ids: int, count: int
) -> None:
    for at in range(count):
        frame, record = frames + at * (width + CHECKSUM_BYTES), records + at * stride
        copy_bytes(frame, record, width)
        int32s(frame + width)[0] = _checksum(record, width, int64s(prefixes)[at], int64s(ids)[at])


def count_damaged(frames: int, width: int, prefixes: int, ids: int, count: int, total: int) -> None:
    for at in range(count):
        frame = frames + at * (width + CHECKSUM_BYTES)
        int64s(total)[0] += not _is_whole(frame, width, int64s(prefixes)[at], int64s(ids)[at])


@helper
def _extent(job: Any, task: Any, start: int) -> Any:
    """Joins the rows near `start` into one read: where they stop, their file, and their offset."""
    places, size, stop = int64s(job.places), job.width + CHECKSUM_BYTES, start + 1
    while (
        stop < task.stop
        and places[stop] >> ROW_BITS == places[start] >> ROW_BITS
        and (places[stop] - places[stop - 1] - 1) * size <= _WIDEST_GAP
        and (places[stop] - places[start] + 1) * size <= job.buffer_bytes
    ):
        stop += 1
    task.length = (places[stop - 1] - places[start] + 1) * size
    descriptor = int64s(job.descriptors)[places[start] >> ROW_BITS]
    return stop, descriptor, (places[start] & ROW_MASK) * size


@helper
def _deliver(job: Any, task: Any, start: int, stop: int) -> None:
    places, slots, outcomes = int64s(job.places), int64s(job.slots), int64s(job.outcomes)
    for at in range(start, stop):
        prefetch_slot(job.planes, job.plane_count, slots[min(at + 2, task.stop - 1)])
        frame = task.buffer + (places[at] - places[start]) * (job.width + CHECKSUM_BYTES)
        outcomes[at] = FAILED
        if _is_whole(frame, job.width, int64s(job.prefixes)[at], int64s(job.ids)[at]):
            scatter_row(job.planes, job.plane_count, slots[at], frame)
            outcomes[at] = READ


@helper
def _read_cached(job: Any, task: Any, iovec: int) -> None:
    start, misses = task.start, 0
    while start < task.stop and misses < _MOST_MISSES:
        stop, descriptor, offset = _extent(job, task, start)
        arguments = descriptor, iovec, np.int64(1), offset, np.int64(_RWF_NOWAIT)
        if _call(job.preadv2, arguments) == task.length:
            _deliver(job, task, start, stop)
            misses -= 1
        else:
            misses += 1
        start = stop


@helper
def _read_ahead(job: Any, task: Any) -> None:
    start = task.start
    while start < task.stop:
        stop, descriptor, offset = _extent(job, task, start)
        if int64s(job.outcomes)[start] == UNREAD:
            _call(job.fadvise, (descriptor, offset, task.length, np.int64(_FADV_WILLNEED)))
        start = stop


@helper
def _read_the_rest(job: Any, task: Any) -> None:
    start = task.start
    while start < task.stop:
        stop, descriptor, offset = _extent(job, task, start)
        if int64s(job.outcomes)[start] == UNREAD:
            done, more = 0, 1
            while done < task.length and more > 0:
                arguments = descriptor, task.buffer + done, task.length - done, offset + done
                more = _call(job.pread, arguments)
                done += more
            if more <= 0:
                int64s(job.outcomes)[stop - 1] = FAILED
                return
            _deliver(job, task, start, stop)
        start = stop


def read_rows(address: int) -> None:
    """Reads rows, in the order of their places, into their slots.

    Those in the page cache are taken at once. With `may_wait`, all the others are then asked for
    before any is waited for, so that the disk works on them in parallel.
    """
    job = job_at(address, 0)
    while True:
        number = take_next(address)
        if number >= job.task_count:
            return
        task = task_at(job.tasks, number)
        if job.preadv2:
            _read_cached(job, task, job.tasks + _TASK_BYTES * number)
        if job.may_wait:
            if job.fadvise:
                _read_ahead(job, task)
            _read_the_rest(job, task)
