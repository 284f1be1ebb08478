"""Settings for the threads and sockets of a new process group, which torch gives no way to pass."""

import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from longtail.core.errors import InputError

_TIMEOUT, _SECONDS_OF_SILENCE = "LONGTAIL_HOST_TIMEOUT", 60


@contextmanager
def connecting() -> Iterator[None]:
    """Surrounds the making of a process group."""
    seconds, before = _seconds_of_silence(), _sockets()
    with ExitStack() as stack:
        # gloo's thread spins on a lock that the thread which it has just preempted holds, for a
        # whole time slice. Threads inherit this policy, under which waking preempts nobody.
        if sys.platform == "linux":
            with suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, level := os.sched_param(0))
                    stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, level)
        yield
    for descriptor, _ in _sockets() - before:
        with suppress(OSError):  # It is not TCP, or has been closed.
            _keep_alive(descriptor, seconds)


def _seconds_of_silence() -> int:
    given = os.environ.get(_TIMEOUT) or str(_SECONDS_OF_SILENCE)
    if not (given.isdecimal() and 2 <= int(given) <= 86_400):
        raise InputError(f"{_TIMEOUT} is {given!r}. Set it to whole seconds, from 2 to 86400.")
    return int(given)


def _sockets() -> set[tuple[int, int]]:
    """This process's, each as its descriptor and its inode."""
    found, folder = set(), Path("/dev/fd")
    for path in folder.iterdir() if folder.is_dir() else ():
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(path.name))).st_mode):
                found.add((int(path.name), status.st_ino))
    return found


def _keep_alive(descriptor: int, seconds: int) -> None:
    """A host that loses power or its network closes nothing, and its peers would wait for good.

    The other host's kernel answers these probes, so a rank that is only busy never seems lost.
    """
    interval, blocks = max(1, seconds // 6), os.get_blocking(descriptor)
    options = {"TCP_KEEPIDLE": interval, "TCP_KEEPALIVE": interval, "TCP_KEEPINTVL": interval}
    options |= {"TCP_KEEPCNT": seconds // interval - 1, "TCP_USER_TIMEOUT": 1000 * seconds}
    with socket.socket(fileno=os.dup(descriptor)) as own:
        os.set_blocking(descriptor, blocks)  # Python changes it if there is a default time-out.
        for name in options.keys() & vars(socket).keys():
            own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), options[name])
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
