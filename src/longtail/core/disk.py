"""What SSD folders, checkpoints and runs need of the file system."""

import contextlib
import ctypes
import errno
import io
import math
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from longtail.core.errors import InputError

if sys.platform != "win32":
    import fcntl
    import resource
if sys.platform == "linux":
    _sync_file_range, _SYNC_FILE_RANGE_WRITE = ctypes.CDLL(None).sync_file_range, 2
    _sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint

# What a file system or a file manager puts in a folder that its owner sees as empty.
_LITTER = re.compile(
    r"lost\+found|\._.*|\.(DS_Store|fseventsd|Spotlight-V100|TemporaryItems|Trashes)", re.DOTALL
)
# The most that every release of macOS grants, even where it says that there is no limit.
_OPEN_FILES = 10_240
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY


def as_path(given: str | Path) -> Path:
    """With `~` expanded, as a shell would have done outside quotes."""
    if given == "":  # an unset variable, most likely, which `Path` would take for "."
        raise InputError("A path is empty. Name the file or folder.")
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises on an unknown user


def is_litter(path: Path) -> bool:
    return bool(_LITTER.fullmatch(path.name))


def contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not is_litter(path)]


def allow_many_open_files() -> None:
    """Raises the soft limit, which on macOS is 256. Each mapped table or segment takes one."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_visible(path: Path) -> bool:
    """Whether what another host has made exists here.

    A network file system remembers that a name did not exist, until its folder is opened again.
    """
    for folder in () if path.exists() else reversed(path.absolute().parents):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)
    return path.exists()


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
        if sys.platform == "darwin":  # There, the drive may still lose the data, or reorder it.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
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
        if not (path.is_dir() and error.errno in _UNSUPPORTED):
            raise


def link_or_copy(source: Path, target: Path, linkable: Sequence[Path]) -> None:
    """Links to the first of `linkable`, which all hold `source`'s bytes, that the system allows."""
    for path in linkable:
        with contextlib.suppress(OSError):
            # A link to a symbolic link would lead nowhere from its new folder.
            target.hardlink_to(path.resolve())
            return
    shutil.copyfile(source, target)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def opened_to_write(path: Path, shown: Path | None = None) -> IO[bytes]:
    """A file whose errors name it, or `shown`. Those of a plain `write` name nothing."""

    class Named(io.FileIO):
        def write(self, data: Any) -> int:
            with _naming(shown or path):
                return super().write(data)

    with _naming(shown or path):
        return io.BufferedWriter(Named(path, "w"))


@contextlib.contextmanager
def replacing(path: Path, draft_name: str | None = None) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place only once it is whole, and on the disk."""
    draft = path.with_name(draft_name) if draft_name else _new_draft(path)
    with contextlib.ExitStack() as stack:
        stack.callback(draft.unlink, missing_ok=True)
        with opened_to_write(draft, path) as file:
            stack.enter_context(locked(draft, "write"))
            yield file
        with _naming(path):
            sync(draft)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)


def _new_draft(path: Path) -> Path:
    """Removes the drafts of writers that were killed. A living writer holds a lock on its own."""
    stem = f".{path.name[:50]}."
    is_draft = re.compile(re.escape(stem) + r"[0-9a-f]{8}\.partial").fullmatch
    with contextlib.suppress(OSError):
        for old in (own for own in path.parent.iterdir() if is_draft(own.name) and own.is_file()):
            with contextlib.suppress(OSError), locked(old, "write") as is_abandoned:
                if is_abandoned:
                    old.unlink()
    return path.with_name(f"{stem}{secrets.token_hex(4)}.partial")


@contextlib.contextmanager
def locked(folder: Path, purpose: Literal["read", "write"]) -> Iterator[bool]:
    """Readers share a lock, and wait for it. A writer gets False if anyone else holds it."""
    if sys.platform == "win32":
        yield True
        return
    descriptor, held = None, True
    try:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
            mode = fcntl.LOCK_SH if purpose == "read" else fcntl.LOCK_EX | fcntl.LOCK_NB
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            held = False
        except OSError:
            pass  # The folder has gone, or its file system has no locks.
        yield held
    finally:
        if descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
            os.close(descriptor)
