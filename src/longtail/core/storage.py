"""Where a table's rows lie when they are not all in its device's memory."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from longtail.core.errors import InputError
from longtail.core.sizes import parse_bytes

SsdEngine = Literal["rocksdb", "log"]
SSD_ENGINES: tuple[SsdEngine, ...] = get_args(SsdEngine)


@dataclass(frozen=True, init=False)
class SSD:
    """Rows in a folder, behind a cache in the device's memory.

    Tables that are given equal `SSD`s share the folder and the cache.

    Args:
        cache: Bytes, or text such as `"2GB"`. The cache's index counts towards it.
        engine: `"rocksdb"`, or `"log"`, which is faster and takes up to 20 bytes of host memory a
            row. `None` is the engine that the folder has, and RocksDB for a new one.
        offload_state: `False` keeps only weights on disk, and the rule's state in host memory.
        fresh: Starts with no rows, deleting those that an earlier module left in the folder.
    """

    path: Path
    cache: int
    offload_state: bool
    fresh: bool
    engine: SsdEngine | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache: int | str,
        engine: SsdEngine | None = None,
        offload_state: bool = True,
        fresh: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise InputError(f"SSD: path is {path!r}; give the folder in which to keep the rows.")
        if not (isinstance(offload_state, bool) and isinstance(fresh, bool)):
            raise InputError("SSD: give True or False for offload_state and for fresh.")
        if engine is not None and not (isinstance(engine, str) and engine in SSD_ENGINES):
            raise InputError(f"SSD: engine is {engine!r}; give 'rocksdb', 'log' or None.")
        vars(self).update(
            path=Path(path).expanduser().resolve(),
            cache=parse_bytes(cache),
            offload_state=offload_state,
            fresh=fresh,
            engine=engine,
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
