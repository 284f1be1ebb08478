"""Turns Ctrl-C and SIGTERM into a request to stop, which training answers between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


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

    def _handle(self, number: int, _: object) -> None:
        # Schedulers and launchers may repeat SIGTERM, but a second Ctrl-C is someone's choice.
        insists = self.number == number == signal.SIGINT
        self.number = self.number or number
        if insists or not self.waits:
            raise Interrupted(number, saved=False)


@contextmanager
def catching_signals() -> Iterator[Stop]:
    """Leaves alone a signal that is ignored, and all of them outside the main thread."""
    stop = Stop()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, stop._handle))
        yield stop
