"""How much of the machine this process really has."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# In seconds: what a team may lose before it stops, and what its earlier gains can make up for.
_MOST_LOST, _MOST_CREDIT = 0.01, 0.04
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 1.6


class Contention:
    """Notices that a team of threads is slower than one thread would be, and pauses it.

    A team waits for its last member, so when one loses its core to another process, each kernel
    lasts a time slice. While that goes on, each pause is twice as long as the one before.
    """

    def __init__(self) -> None:
        self._lost, self._pause, self._resumes = 0.0, _SHORTEST_PAUSE, -math.inf

    def is_high(self) -> bool:
        return time.monotonic() < self._resumes

    def record(self, elapsed: float, busy: float) -> None:
        """`busy` is the processor time of all the members, and so about what one would take."""
        self._lost = max(self._lost + elapsed - busy, -_MOST_CREDIT)
        if self._lost == -_MOST_CREDIT:
            self._pause = _SHORTEST_PAUSE
        elif self._lost > _MOST_LOST:
            self._lost, self._resumes = 0.0, time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)


@functools.cache
def quota(root: Path = Path("/")) -> int:
    """The cores that a container's limit is worth. torch counts those that it can see."""
    shares = []
    for folder in _control_groups(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # With no limit, the first number is "max" or -1.
            with contextlib.suppress(OSError, ValueError):
                allowed, period = " ".join((folder / name).read_text() for name in names).split()
                shares.append(int(allowed) / int(period))
    return min((math.ceil(share) for share in shares if share > 0), default=sys.maxsize)


def _control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and all above them. A container may see its own as the top one."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                top = root / "sys/fs/cgroup" / controllers
                yield from (top / own for own in (group, *group.parents))
