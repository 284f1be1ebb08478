"""How the readers' loops are compiled: serial, cached on disk, and free of the GIL."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit

from longtail.kernel_cache import KernelCache, digest_of, without_reference_counts

F = TypeVar("F", bound=Callable[..., Any])

_SOURCES = Path(__file__), Path(__file__).with_name("intrinsics.py")


def kernel(function: F, **options: Any) -> F:
    """Kernels allocate nothing, so they do without reference counts, which cost more than a cell.

    The cache would miss a change in another file, so a kernel calls only those in its own, and
    the intrinsics.
    """
    dispatcher = njit(nogil=True, **without_reference_counts(), **options)(function)
    dispatcher._cache = KernelCache(function, digest_of(*_SOURCES))
    return cast(F, dispatcher)


def inlined(function: F) -> F:
    return kernel(function, inline="always")
