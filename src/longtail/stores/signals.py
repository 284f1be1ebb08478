"""Keeps Ctrl-C and its like out of the few stretches that must not stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Those whose handlers commonly raise. A DataLoader's does on SIGCHLD, when a worker dies.
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGCHLD", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python's handlers of signals that come inside this run at its end."""
    caught: dict[int, FrameType | None] = {}
    # Handlers run in the main thread only.
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: own for number in numbers if callable(own := signal.getsignal(number))}
    is_inside = True

    def catch(number: int, frame: FrameType | None) -> None:
        if is_inside:
            caught[number] = frame
        else:  # Another signal's handler raised while they were being put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, catch)
        yield
    finally:
        is_inside = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in caught.items():
            handlers[number](number, frame)
