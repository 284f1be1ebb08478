"""Compiles kernels on first use and keeps them on disk."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_specs: dict[str, Any] = {}
_lock = threading.RLock()


def helper(function: Function) -> Function:
    """Marks a function that kernels call. It is compiled into each of them."""
    return cast(Function, register_jitable(_nrt=False, error_model="numpy")(function))


def token_for(spec: object) -> str:
    """A name for `spec` that is the same in every process.

    Numba's disk cache hits only for closures over plain values, so a kernel holds this token and
    its intrinsics look the spec up.
    """
    token = hashlib.blake2b(repr(spec).encode(), digest_size=8).hexdigest()
    _specs[token] = spec
    return token


def spec_for(token: Any) -> Any:
    return _specs[token.literal_value]


def compile_kernel(function: Callable[..., None], token: str = "") -> Any:
    """Compiles a function of int64 arguments into a C function, with `address` and `ctypes`."""
    signature = types.void(*[types.int64] * function.__code__.co_argcount)
    options = {"error_model": "numpy", "_nrt": False}
    with _lock:
        # The name keys the cache. Numba does not notice a change to a callee in another file.
        function.__qualname__ = f"{function.__name__}_{token}_{_source_digest()}"
        try:
            return numba.cfunc(signature, cache=True, **options)(function)
        except (OSError, RuntimeError):  # No cache folder can be written.
            return numba.cfunc(signature, **options)(function)


compiled = functools.cache(compile_kernel)
"""`compile_kernel`, once, for a function that needs no specializing."""


@functools.cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    digest = hashlib.blake2b(digest_size=6)
    for path in sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
