"""Moves records between a cache and what lies behind it, while training goes on."""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from longtail.core.errors import InputError, StorageError
from longtail.kernels.memory import CPU
from longtail.stores.signals import signals_deferred

Result = TypeVar("Result")

# Rows on their way out take memory, so training waits when the disk falls this far behind.
_MOST_WRITES_WAITING = 4


class Job(Generic[Result]):
    """Not a `Future`, whose lock stays taken if Ctrl-C comes at the wrong moment."""

    result: Result
    """There is none if the traffic has failed."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.work, self.unfinished = work, threading.Lock()
        self.unfinished.acquire()

    def wait(self) -> None:
        with self.unfinished:
            pass


class Traffic:
    """One background thread, which works in order: a read never overtakes an earlier write."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = os.getpid()
        self._writes: deque[Job[None]] = deque()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.failure: BaseException | None = None
        """Once set, rows have been lost, and nothing more is read or written."""
        self.failure_is_known = False
        # An executor would not do: a module is also closed by the garbage collector, which may
        # run inside the executor's lock, and at exit, when executors have already stopped.
        self._jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="longtail-cache", daemon=True)
        self._thread.start()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def read(self, work: Callable[[], Result]) -> Job[Result]:
        self._jobs.put(job := Job(work))
        return job

    def write(self, work: Callable[[], None]) -> None:
        self._writes.append(self.read(work))

    def wait(self, writes_left: int = _MOST_WRITES_WAITING) -> None:
        """Waits for earlier writes, and raises if anything has failed."""
        self.check()
        while len(self._writes) > writes_left:
            self._writes[0].wait()
            self._writes.popleft()
        self.check()

    def check(self) -> None:
        if self.is_forked:
            raise InputError(
                "Tables behind a cache cannot be used in a forked process, such as a DataLoader's "
                "worker. Call the module, and prefetch, in the process that built it."
            )
        if self.failure is not None:
            self.failure_is_known = True
            raise StorageError(
                f"The cache has lost rows, after this: {str(self.failure) or repr(self.failure)}\n"
                "Build the module again, with fresh=True for an SSD, and load a checkpoint."
            ) from self.failure

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Surrounds a change that leaves the cache wrong if it stops halfway."""
        with signals_deferred():
            try:
                yield
            except BaseException as error:
                self.failure, self.failure_is_known = self.failure or error, True
                raise

    def stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def to_host(self, records: Tensor) -> Callable[[], Tensor]:
        """Starts a copy. The result waits for it, and is meant for the background thread."""
        if self._stream is None:
            return lambda: records
        pinned = torch.empty_like(records, device=CPU, pin_memory=True)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            pinned.copy_(records, non_blocking=True)
        records.record_stream(self._stream)
        copied: Any = self._stream.record_event()
        return lambda: (copied.synchronize(), pinned)[1]

    def to_device(self, records: Tensor) -> Callable[[], Tensor]:
        """Starts a copy, from the background thread. The result makes the current stream wait."""
        if self._stream is None:
            return lambda: records
        with torch.cuda.stream(self._stream):
            on_device = records.pin_memory().to(self._device, non_blocking=True)
        copied: Any = self._stream.record_event()

        def arrived() -> Tensor:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            on_device.record_stream(stream)
            return on_device

        return arrived

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if self.failure is None:
                    job.result = job.work()
            except BaseException as error:
                self.failure = self.failure or error
            del job.work  # It holds the rows that it moved.
            job.unfinished.release()
