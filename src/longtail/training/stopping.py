"""Turns Ctrl-C and SIGTERM into a request to stop, which training answers between two steps."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_SECONDS_TO_RETRY = 0.05


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal. `saved` says whether a checkpoint holds all that it did."""

    def __init__(self, number: int, saved: bool) -> None:
        super().__init__(number, saved)
        self.number, self.saved = number, saved


class Stop:
    def __init__(self) -> None:
        self.number = 0
        """The signal that asked to stop, or 0."""
        self.waits = False
        """Until this is set there is nothing to save, and a signal raises at once."""
        self._fragile = _fragile_calls(sys._getframe())
        self._retry: threading.Timer | None = None

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Schedulers and launchers may repeat SIGTERM, but a second Ctrl-C is someone's choice.
        insists = self.number == number == signal.SIGINT
        self.number = self.number or number
        if self.waits and not insists:
            return
        self._cancel_retry()
        if _fragile_calls(frame) <= self._fragile:
            raise Interrupted(number, saved=False)
        self._retry = threading.Timer(_SECONDS_TO_RETRY, os.kill, (os.getpid(), number))
        self._retry.start()

    def _cancel_retry(self) -> None:
        if self._retry:
            self._retry.cancel()


def _fragile_calls(frame: FrameType | None) -> int:
    """Imports, finalizers and the compiler may swallow an exception, or turn it into a crash."""
    count = 0
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        count += package in ("importlib", "numba", "llvmlite") or frame.f_code.co_name == "__del__"
        frame = frame.f_back
    return count


@contextmanager
def catching_signals() -> Iterator[Stop]:
    """Leaves alone a signal that is ignored, and all of them outside the main thread."""
    stop = Stop()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, stop._handle))
        stack.callback(stop._cancel_retry)
        yield stop
