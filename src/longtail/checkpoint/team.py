"""The ranks of one save or load, which go from stage to stage together or all raise."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch.distributed as dist

from longtail.core.errors import InputError, LongtailError, PeerError, StorageError

_Result = TypeVar("_Result")


class Team:
    """A single process is a team of one."""

    def __init__(self, group: Any, action: Literal["save", "load"], folder: Path) -> None:
        self._group, self._action, self._folder = group, action, folder
        self.rank, self.size = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InputError(
                f"This rank is not in `process_group`; call {action} only on its ranks."
            )

    def run(self, stage: Callable[..., _Result], *args: Any) -> _Result:
        """Returns this rank's result, once every rank has one."""
        result = self._attempt(stage, *args)
        self._exchange(None)
        return result

    def gather(self, stage: Callable[..., _Result], *args: Any) -> list[_Result]:
        """Returns every rank's result."""
        return self._exchange(self._attempt(stage, *args))

    def lead(self, stage: Callable[..., _Result], *args: Any) -> _Result:
        """Runs a stage on rank 0 alone, and returns its result on every rank."""
        result: _Result = self._exchange(self._attempt(stage, *args) if self.rank == 0 else None)[0]
        return result

    def agree(self, what: str, value: object) -> None:
        values = self._exchange(value)
        if differing := [rank for rank, other in enumerate(values) if other != values[0]]:
            raise InputError(
                f"The ranks disagree on {what}: rank 0 has {values[0]!r}, and rank {differing[0]} "
                f"has {values[differing[0]]!r}. Call {self._action} alike on every rank."
            )

    def _attempt(self, stage: Callable[..., _Result], *args: Any) -> _Result:
        try:
            return stage(*args)
        except Exception as error:
            failure = error
            if isinstance(error, OSError) and not isinstance(error, LongtailError):
                failure = self._explained(error)
                failure.__cause__ = error
            self._all_gather(_portable(failure, self.rank))
            raise failure  # noqa: B904

    def _exchange(self, value: Any) -> list[Any]:
        values = self._all_gather(value)
        for other in values:
            if isinstance(other, LongtailError):
                raise other
        return values

    def _all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, self._group)
            except RuntimeError as error:
                raise PeerError(
                    f"Lost touch with another rank: it died, or did not call {self._action} in "
                    f"time. Start all ranks again from the last checkpoint. ({error})"
                ) from error
        return values

    def _explained(self, error: OSError) -> StorageError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if full else "Check the folder and its disk"
        kept = " What was saved there before is unharmed." if self._action == "save" else ""
        return StorageError(
            f"Could not {self._action} the checkpoint at {self._folder}: {error}. "
            f"{remedy}, and {self._action} again.{kept}"
        )


def _portable(error: Exception, rank: int) -> LongtailError:
    """What the other ranks raise. It keeps the class, so that all ranks take the same handler."""
    if isinstance(error, LongtailError):
        return type(error)(f"On rank {rank}: {error}")
    return PeerError(f"Rank {rank} failed with {type(error).__name__}: {error}")
