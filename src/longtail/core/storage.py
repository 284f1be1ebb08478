"""Where a table's rows lie when they are not all in its device's memory."""

import os
from dataclasses import dataclass
from pathlib import Path

from longtail.core.errors import InputError
from longtail.core.sizes import parse_bytes


@dataclass(frozen=True, init=False)
class SSD:
    """Rows in a RocksDB folder, behind a cache in the device's memory.

    Tables that are given equal `SSD`s share the folder and the cache.

    Args:
        cache: Bytes, or text such as `"2GB"`. The cache's index counts towards it.
        offload_state: `False` keeps only weights on disk, and the rule's state in host memory.
        fresh: Starts with no rows, deleting those that an earlier module left in the folder.
    """

    path: Path
    cache: int
    offload_state: bool
    fresh: bool

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache: int | str,
        offload_state: bool = True,
        fresh: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"SSD: path is {path!r}; give the folder in which to keep the rows.")
        if not (isinstance(offload_state, bool) and isinstance(fresh, bool)):
            raise InputError("SSD: give True or False for offload_state and for fresh.")
        vars(self).update(
            path=Path(path).expanduser().resolve(),
            cache=parse_bytes(cache),
            offload_state=offload_state,
            fresh=fresh,
        )


@dataclass(frozen=True, init=False)
class HostMemory:
    """Rows in the host's memory, behind a cache of `cache` bytes on the GPU.

    Tables that are given equal `HostMemory`s share the cache.
    """

    cache: int

    def __init__(self, *, cache: int | str) -> None:
        vars(self).update(cache=parse_bytes(cache))


Storage = SSD | HostMemory
