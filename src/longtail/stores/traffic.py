"""Moves records between a cache and what lies behind it, while training goes on."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from longtail.core.errors import StorageError
from longtail.kernels.memory import CPU

Result = TypeVar("Result")

# Rows on their way out take memory, so training waits when the disk falls this far behind.
_MOST_WRITES_WAITING = 4


class Traffic:
    """One background thread, which works in order: a read never overtakes an earlier write."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="longtail-cache")
        self._writes: deque[Future[None]] = deque()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        self.failure: BaseException | None = None
        """Once set, rows have been lost, and nothing more is read or written."""

    def read(self, work: Callable[[], Result]) -> Future[Result]:
        try:
            return self._thread.submit(self._guarded, work)
        except RuntimeError:  # The interpreter is exiting, and has already ended the thread.
            done: Future[Result] = Future()
            done.set_result(self._guarded(work))
            return done

    def write(self, work: Callable[[], None]) -> None:
        self._writes.append(self.read(work))

    def wait(self, writes_left: int = _MOST_WRITES_WAITING) -> None:
        """Waits for earlier writes, and raises if anything has failed."""
        while len(self._writes) > writes_left:
            self._writes[0].exception()
            self._writes.popleft()
        self.check()

    def check(self) -> None:
        if self.failure is not None:
            raise StorageError(
                f"The cache has lost rows, after this: {str(self.failure) or repr(self.failure)}\n"
                "Build the module again, with SSD(..., fresh=True), and load a checkpoint."
            ) from self.failure

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Surrounds a change that leaves the cache wrong if it stops halfway."""
        try:
            yield
        except BaseException as error:
            self.failure = self.failure or error
            raise

    def stop(self) -> None:
        self._thread.shutdown()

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

    def _guarded(self, work: Callable[[], Result]) -> Result:
        self.check()
        with self.all_or_nothing():
            return work()
