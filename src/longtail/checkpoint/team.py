"""The ranks of one save or load."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from longtail.core.errors import InputError, LongtailError, StorageError
from longtail.core.team import Team


@contextmanager
def team_for(group: Any, action: Literal["save", "load"], folder: Path) -> Iterator[Team]:
    """It also says what to do about a disk's failure."""
    is_joined = dist.is_available() and dist.is_initialized()
    team = Team((group or dist.group.WORLD) if is_joined else None)
    if team.rank < 0:
        raise InputError(f"This rank is not in `process_group`; call {action} only on its ranks.")
    try:
        yield team
    except LongtailError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if full else "Check the folder and its disk"
        kept = " What was saved there before is unharmed." if action == "save" else ""
        failure = StorageError(
            f"Could not {action} the checkpoint at {folder}: {error}. {remedy}, and {action} "
            f"again.{kept}"
        )
        vars(failure).update(vars(error))  # Its notes.
        raise failure from error


def require_alike(team: Team, what: str, value: object) -> None:
    values = team.gather(value)
    if differing := [rank for rank, other in enumerate(values) if other != values[0]]:
        raise InputError(
            f"The ranks disagree on {what}: rank 0 has {values[0]!r}, and rank {differing[0]} "
            f"has {values[differing[0]]!r}. Make the same call on every rank."
        )
