"""What lies behind a cache: host memory, RocksDB or the log. Nothing above knows which.

A row's key is a prefix, which stands for its table, and an id. Its value is a record, and all the
records of a prefix have one width. `prefixes` and `ids` are contiguous int64 arrays of one length.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Protocol

import numpy as np

from longtail.core.disk import allow_many_open_files
from longtail.core.errors import StorageError
from longtail.stores.records import RowBuffer

Widths = Mapping[int, int]
"""The bytes of each prefix's records."""
Pieces = Iterator[tuple[np.ndarray, np.ndarray]]
"""Ids, and their records as uint8 `[ids, width]`."""


class Backing(Protocol):
    """Gets may run on many threads, and beside a `put`. All else is done by one at a time."""

    readers: int
    """How many threads should share a large `get`."""

    def get(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        """Fills in the rows that it has, and returns a mask of them."""

    def get_ready(self, prefixes: np.ndarray, ids: np.ndarray, into: RowBuffer) -> np.ndarray:
        """As `get`, for training's own thread: only rows that it can give fast, with no waiting."""
        return np.zeros(len(ids), bool)

    def put(self, prefixes: np.ndarray, ids: np.ndarray, records: np.ndarray) -> None:
        """The keys are distinct."""

    def remove(self, prefix: int, ids: np.ndarray) -> None: ...

    def clear(self, prefix: int) -> None: ...

    def scan(self, prefix: int, rows_at_once: int, ascending: bool = False) -> Pieces: ...

    def bytes_in_memory(self, prefix: int) -> int:
        """What it keeps for a prefix's rows, where it can tell."""


class DiskEngine(Backing, Protocol):
    """A backing in a folder. Its data files never change, so a snapshot can link them."""

    METADATA: ClassVar[tuple[str, ...]]
    """Patterns for the other files that a folder needs. The first is a file that all have."""
    DATA_SUFFIX: ClassVar[str]

    def __init__(self, folder: Path, widths: Widths, create: bool) -> None: ...

    @property
    def sequence(self) -> int:
        """The number of writes that the folder has ever taken."""

    def flush(self) -> None:
        """Makes the folder whole on disk."""

    def snapshot(self, staging: Path) -> contextlib.AbstractContextManager[list[Path]]:
        """Flushes, and lends the files of a copy of the folder, once it has seen that they open.

        It may use the path `staging`.
        """

    def close(self) -> None: ...

    @staticmethod
    def is_damaged(data_file: Path) -> bool:
        """Reads the file through, against its own checksums."""

    @staticmethod
    def scan_snapshot(folder: Path, prefix: int, width: int, rows_at_once: int) -> Pieces:
        """Reads a copy of a folder, which stays exactly as it is."""


def engine_named(name: str) -> type[DiskEngine]:
    """Each engine is loaded only when it is used, and keeps all its files open."""
    allow_many_open_files()
    if name == "log":
        if sys.platform == "win32":
            raise StorageError("The log engine's rows need Linux or macOS. On Windows, use WSL.")
        from longtail.stores.log import Log

        return Log
    from longtail.stores.rocks import Database

    return Database
