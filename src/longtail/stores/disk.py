"""What SSD folders, checkpoints and runs need of the file system."""

import contextlib
import ctypes
import errno
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "linux":
    import resource

    _sync_file_range, _SYNC_FILE_RANGE_WRITE = ctypes.CDLL(None).sync_file_range, 2
    _sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint

# What a file system or a file manager puts in a folder that its owner sees as empty.
LITTER = ("lost+found", ".DS_Store")


def blocks_read() -> float:
    """The blocks of 512 bytes that this thread has read from disks. Only Linux tells; else NaN."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    return math.nan


def start_writing(descriptor: int, offset: int, size: int) -> None:
    """A hint. The system would gather gigabytes, and reads and saves would wait behind them."""
    if sys.platform == "linux":
        _sync_file_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)


def sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    windows = sys.platform == "win32"
    if windows and path.is_dir():
        return
    try:
        sync_and_close(os.open(path, os.O_RDWR if windows else os.O_RDONLY))
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise


def link_or_copy(source: Path, target: Path, linkable: Sequence[Path]) -> None:
    """Links to the first of `linkable`, which all hold `source`'s bytes, that the system allows."""
    for path in linkable:
        with contextlib.suppress(OSError):
            # A link to a symbolic link would lead nowhere from its new folder.
            target.hardlink_to(path.resolve())
            return
    shutil.copyfile(source, target)
