"""Compiles kernels on first use and keeps them on disk."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import cfunc, types
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from longtail.kernel_cache import KernelCache, digest_of, without_reference_counts

Function = TypeVar("Function", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
# Read now, beside the import, since an upgrade may replace the files while this process runs.
_SOURCES = digest_of(*sorted([*_FOLDER.glob("*.py"), *_FOLDER.parent.glob("*.py")]))

_OPTIONS = {"error_model": "numpy", **without_reference_counts()}

_specs: dict[str, Any] = {}
_lock = threading.RLock()


def helper(function: Function) -> Function:
    """Marks a function that kernels call. It is compiled into each of them."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def target_has(*features: str) -> bool:
    """Whether the processor that Numba compiles for has these, by LLVM's names."""
    triple, _, listed = cpu_target.target_context.codegen().magic_tuple()
    present = {name[1:] for name in listed.split(",") if name.startswith("+")}
    return present.union(["neon"] * triple.startswith(("aarch64", "arm64"))).issuperset(features)


def token_for(spec: object) -> str:
    """A name for `spec` that is the same in every process.

    The disk cache hits only for closures over plain values, so a kernel holds this token and
    its intrinsics look the spec up.
    """
    token = hashlib.blake2b(repr(spec).encode(), digest_size=8).hexdigest()
    _specs[token] = spec
    return token


def spec_for(token: Any) -> Any:
    return _specs[token.literal_value]


def compile_kernel(function: Callable[..., None], token: str = "") -> Any:
    """Compiles a function of int64 arguments into a C function, with `address` and `ctypes`."""
    signature = (types.int64,) * function.__code__.co_argcount, types.void
    with _lock:
        # Specializations of one function, loaded from different processes, need distinct symbols.
        function.__qualname__ = f"{function.__name__}_{token}"
        try:
            from numba.core.ccallback import CFunc
        except ImportError:  # The public way compiles at once, and so cannot be given our cache.
            return cfunc(types.void(*signature[0]), **_OPTIONS)(function)
        kernel: Any = CFunc(function, signature, {}, dict(_OPTIONS))
        kernel._cache = KernelCache(function, _SOURCES)
        kernel.compile()
    return kernel


compiled = functools.cache(compile_kernel)
"""`compile_kernel`, once, for a function that needs no specializing."""
