"""The threads that move records between caches and their backings, while training goes on."""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from longtail.core.errors import InputError, StorageError
from longtail.kernels.memory import CPU
from longtail.stores.signals import signals_deferred

Result = TypeVar("Result")

# Rows on their way out take memory, so training waits when the disk falls this far behind.
_MOST_WRITES_WAITING = 4


class Request(Generic[Result]):
    """Not a `Future`, whose lock stays taken if Ctrl-C comes at the wrong moment."""

    result: Result
    """There is none if anything has failed."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.work, self.unfinished = work, threading.Lock()
        self.unfinished.acquire()

    def wait(self) -> None:
        with self.unfinished:
            pass

    @property
    def is_done(self) -> bool:
        return not self.unfinished.locked()


_Queue = queue.SimpleQueue[Request[Any] | None]


class IoThreads:
    """One thread that writes, in order, and others that read. A read may overtake a write."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = os.getpid()
        self._unawaited: deque[Request[None]] = deque()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.failure: BaseException | None = None
        """Once set, rows have been lost, and nothing more is read or written."""
        self.failure_is_known = False
        # An executor would not do: a module is also closed by the garbage collector, which may
        # run inside the executor's lock, and at exit, when executors have already stopped.
        self._reads, self._writes = _Queue(), _Queue()
        self._threads: dict[threading.Thread, _Queue] = {}
        self._start(self._writes)
        self._start(self._reads)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def read(self, works: Sequence[Callable[[], Result]]) -> list[Request[Result]]:
        """Runs them side by side."""
        with contextlib.suppress(RuntimeError):  # Those that there are will do.
            while len(self._threads) <= len(works):
                self._start(self._reads)
        requests = list(map(Request, works))
        for request in requests:
            self._reads.put(request)
        return requests

    def write(self, work: Callable[[], None]) -> Request[None]:
        self._writes.put(request := Request(work))
        self._unawaited.append(request)
        return request

    def wait(self, writes_left: int = _MOST_WRITES_WAITING) -> None:
        """Waits for earlier writes, and raises if anything has failed."""
        self.check()
        while len(self._unawaited) > writes_left:
            self._unawaited[0].wait()
            self._unawaited.popleft()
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
        for requests in self._threads.values():
            requests.put(None)
        for thread in self._threads:
            thread.join()

    def to_host(self, records: Tensor) -> Callable[[], Tensor]:
        """Starts a copy. The result waits for it, and is meant for a background thread."""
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
        """Starts a copy, from a background thread. The result makes the current stream wait."""
        if self._stream is None:
            return lambda: records
        torch.cuda.set_device(self._device)  # or this thread would open a context on GPU 0
        with torch.cuda.stream(self._stream):
            on_device = records.pin_memory().to(self._device, non_blocking=True)
        copied: Any = self._stream.record_event()

        def arrived() -> Tensor:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            on_device.record_stream(stream)
            return on_device

        return arrived

    def _start(self, requests: _Queue) -> None:
        thread = threading.Thread(
            target=self._serve, args=[requests], name="longtail-cache", daemon=True
        )
        thread.start()
        self._threads[thread] = requests

    def _serve(self, requests: _Queue) -> None:
        while (request := requests.get()) is not None:
            try:
                if self.failure is None:
                    request.result = request.work()
            except BaseException as error:
                self.failure = self.failure or error
            del request.work  # It holds the rows that it moved.
            request.unfinished.release()
