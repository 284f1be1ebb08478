"""Runs a worker on several threads.

The threads are torch's own. A second pool, such as Numba's, would fight them for the cores: they
keep spinning for a while after each dense operation. No result depends on how many there are.
"""

import array
import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.cores import Contention, quota
from longtail.kernels.cpu.pointers import add_to, call, int64_record, record_reader, thread_time

# Waking threads costs about as much as moving this many values.
_SMALLEST_SHARED_WORK = 1 << 16

_TIMED_JOB = int64_record("busy", "worker", "job", "clock_gettime", "clock")
_timed_job_at = record_reader(_TIMED_JOB)
_contention = Contention()


class Job:
    """The int64 record that a worker gets. A field that is not given is 0.

    Building it with numpy takes several times as long.
    """

    def __init__(self, record: np.dtype, **fields: int) -> None:
        self._places = places = _places(record.names)
        self._fields = values = array.array("q", bytes(record.itemsize))
        for name, value in fields.items():
            values[places[name]] = value
        self.address = values.buffer_info()[0]

    def __getitem__(self, name: str) -> int:
        return self._fields[self._places[name]]

    def __setitem__(self, name: str, value: int) -> None:
        self._fields[self._places[name]] = value


@functools.cache
def _places(names: tuple[str, ...]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


def thread_count(work: int) -> int:
    """All that may run at once, or one: OpenMP ends the threads that a smaller team leaves out."""
    if work < _SMALLEST_SHARED_WORK or _contention.is_high():
        return 1
    return min(torch.get_num_threads(), quota())


def run(worker: Any, job: Job, threads: int) -> None:
    """Calls the worker on each thread, without the GIL. Workers share out the job's tasks."""
    address = job.address
    if threads == 1:
        worker.ctypes(address)
    elif (parallel := _openmp_parallel()) is not None:
        timer, timed = compiled(_time_worker), Job(_TIMED_JOB, **_thread_clock())
        timed["worker"], timed["job"], started = worker.address, address, time.perf_counter()
        parallel(timer.address, timed.address, threads, 0)
        _contention.record(time.perf_counter() - started, timed["busy"] / 1e9)
    else:
        helpers = [_pool(threads - 1).submit(worker.ctypes, address) for _ in range(threads - 1)]
        try:
            worker.ctypes(address)
        finally:  # The job's memory must outlive every thread that reads it.
            for future in helpers:
                future.result()


def _time_worker(address: int) -> None:
    timed = _timed_job_at(address, 0)
    started = thread_time(timed.clock_gettime, timed.clock)
    call(timed.worker, (timed.job,))
    add_to(address, thread_time(timed.clock_gettime, timed.clock) - started)


@functools.cache
def _thread_clock() -> dict[str, int]:
    address = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0
    return {"clock_gettime": address, "clock": time.CLOCK_THREAD_CPUTIME_ID}


@functools.cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """The entry point of the OpenMP runtime that torch is linked to, if it has one."""
    for library in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        try:
            parallel = ctypes.CDLL(str(library)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
        return parallel
    return None


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="longtail")
