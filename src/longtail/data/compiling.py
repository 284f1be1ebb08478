"""How the readers' loops are compiled: serial, cached on disk, and free of the GIL."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, **options: Any) -> F:
    """Kernels allocate nothing, so they do without reference counts, which cost more than a cell.

    Numba's cache misses a change in another file, so a kernel calls only those in its own.
    """
    options |= {"nogil": True, "_nrt": False}
    try:
        return cast(F, njit(cache=True, **options)(function))
    except RuntimeError:  # there is no folder that the cache can be written to
        return cast(F, njit(**options)(function))


def inlined(function: F) -> F:
    return kernel(function, inline="always")
