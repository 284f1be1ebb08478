"""Keeps what Numba compiles on disk, one file a kernel, named by all that it depends on.

Numba's own cache will not do. It writes into the package, where files outlive an uninstall. It
misses a change to a callee in another file, and loads a damaged file unchecked. And two processes
that add to one of its indexes at once can leave a signature pointing at another's code.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from longtail.core.disk import replacing

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
_SECONDS_KEPT_UNUSED = 30 * 24 * 3600
_VERSIONS = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
# How it shows that a later Numba has moved or changed the private parts that are used here.
_CHANGED = ImportError, AttributeError, TypeError


@functools.cache
def digest_of(*sources: Path) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for path in (Path(__file__), *sources):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def without_reference_counts() -> dict[str, bool]:
    """Numba's option for that, if it still has it."""
    with contextlib.suppress(*_CHANGED):
        from numba.core.cpu import CPUTargetOptions

        if hasattr(CPUTargetOptions, "_nrt"):
            return {"_nrt": False}
    return {}


class KernelCache:
    """Takes the place of a Numba function's `_cache`. A kernel that it cannot give is compiled.

    `sources` is `digest_of` the files, beside the function's own, that decide its machine code.
    """

    cache_path = None

    def __init__(self, function: Callable[..., Any], sources: str) -> None:
        self._function, code = function, function.__code__
        self._source = sources, digest_of(Path(code.co_filename)), code.co_firstlineno

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(*_CHANGED):
            return self._load(signature, context)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(*_CHANGED):
            self._save(signature, result)

    def _load(self, signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult

        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in _folders(to_write=False):
            if (payload := _read(folder / name)) is not None:
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def _save(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        if result.library.has_dynamic_globals:  # Unoptimized, it holds this process's addresses.
            return
        name, payload = self._file_name(signature, result.codegen), dumps(result._reduce())
        for folder in _folders(to_write=True):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                with replacing(folder / name, f"draft-{secrets.token_hex(8)}{_SUFFIX}") as file:
                    file.write(_checksum(name, payload) + payload)
                _drop_unused(folder)
                return

    def _file_name(self, signature: Any, codegen: Any) -> str:
        from numba.core.serialize import dumps

        function = self._function
        key = _VERSIONS, codegen.magic_tuple(), self._source, function.__qualname__, str(signature)
        closure = dumps([cell.cell_contents for cell in function.__closure__ or ()])
        digest = hashlib.blake2b(repr(key).encode() + closure, digest_size=16)
        return f"{function.__name__}-{digest.hexdigest()}{_SUFFIX}"


def _folders(to_write: bool) -> Iterator[Path]:
    """All are read, so one may be part of a read-only image. The first that can be is written."""
    if chosen := os.environ.get("LONGTAIL_CACHE_DIR"):
        yield Path(chosen).expanduser()
        return
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    with contextlib.suppress(RuntimeError):  # This user has no home.
        usual = usual.expanduser()
    if usual.is_absolute():
        yield usual / "longtail"
    if (temporary := _private_temporary_folder(to_write)) is not None:
        yield temporary


def _private_temporary_folder(create: bool) -> Path | None:
    """Its files are run, so it must not be one that another user made or can write to."""
    if sys.platform == "win32":
        return None
    try:
        folder = Path(tempfile.gettempdir(), f"longtail-kernels-{os.getuid()}")
        if create:
            folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.blake2b(name.encode() + payload, digest_size=_CHECKSUM_BYTES).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path.name, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return payload


@functools.cache
def _drop_unused(folder: Path) -> None:
    """An upgrade leaves its old kernels behind, though another environment may still use them."""
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _SECONDS_KEPT_UNUSED:
                path.unlink()
