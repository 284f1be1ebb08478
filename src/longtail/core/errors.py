"""The errors that a user can cause. Each message names the cause and the remedy."""

from typing import Any


class LongtailError(Exception):
    """Base of every error that longtail raises on purpose."""


class InputError(LongtailError, ValueError):
    """A setting, an argument or a file cannot be used as given."""


class IdError(InputError, IndexError):
    """An id lies outside its fixed table."""


class CapacityError(LongtailError, MemoryError):
    """A table does not fit where it was placed."""

    # For callers that word a remedy of their own.
    shortage: str | None = None
    least_cache: int | None = None
    """Set if a cache is too small: the bytes that would do, or 0 if that is not known."""
    most_cache: int | None = None
    """Set if a cache is larger than its device."""

    @classmethod
    def of(cls, shortage: str, remedy: str, **numbers: float) -> "CapacityError":
        error = cls(f"{shortage} {remedy}")
        vars(error).update(numbers, shortage=shortage)
        return error


class NonFiniteGradientError(LongtailError, FloatingPointError):
    """A step was refused because its gradient holds NaN or infinity."""


class StorageError(LongtailError, OSError):
    """A folder of rows or a checkpoint cannot be opened, read or written."""


class PeerError(LongtailError, RuntimeError):
    """Another rank failed, died, or is not doing what this one does."""


Account = tuple[str, str, dict[str, Any]]
"""An error as plain data, for another process: its class, its text and its numbers."""


def account_of(error: Exception) -> Account:
    if isinstance(error, LongtailError):
        return type(error).__name__, str(error), vars(error)
    name = "StorageError" if isinstance(error, OSError) else type(error).__name__
    return "CapacityError" if name == "OutOfMemoryError" else name, str(error), {}


def relayed(account: Account, rank: int | None = None) -> LongtailError:
    """It keeps its class, so that ranks which catch it stay in step."""
    name, text, numbers = account
    if name not in globals():
        return PeerError(f"Rank {rank} failed with {name}: {text}")
    error: LongtailError = globals()[name](text if rank is None else f"On rank {rank}: {text}")
    vars(error).update(numbers)
    return error
