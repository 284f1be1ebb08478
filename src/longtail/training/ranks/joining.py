"""Joins the ranks that a launcher started."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from longtail.core.connections import connecting
from longtail.core.errors import PeerError
from longtail.core.team import Team

# Some ranks wait while others read the input or write the model. One that dies is noticed all
# the same, by its connections.
_PATIENCE = timedelta(days=7)


def launched_ranks() -> int | None:
    """How many ranks a launcher such as torchrun started, if one started this process."""
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in names) else None


def is_leader() -> bool:
    return launched_ranks() is None or os.environ["RANK"] == "0"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def start_process_group(device: torch.device, store: Path | None = None) -> None:
    """The ranks meet through the file `store`, or else where the launcher says."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = None if store is None else FileStore(str(store), size)
    with connecting():
        dist.init_process_group(backend, store=meeting, rank=rank, world_size=size)


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    """The team's messages are small, and travel apart from the model's."""
    if (launched_ranks() or 1) == 1:
        yield Team()
        return
    is_ours = not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_ours:
        start_process_group(device)
    try:
        with connecting():
            group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        yield Team(group)
    except RuntimeError as error:
        # gloo reports a closed connection as a bare RuntimeError.
        cause = error.__cause__ if isinstance(error, PeerError) else error
        is_lost = isinstance(cause, dist.DistError | ConnectionError) or "gloo" in str(cause)
        if not is_lost:
            raise
        peer = re.search(r"\[(?!127\.|::1\])([\da-f.:]+)\]:\d+", str(cause))
        raise PeerError(
            f"Another rank{f', at {peer[1]},' if peer else ''} ended or cannot be reached. Look "
            "for its message, then go on with --resume, on any number of hosts."
        ) from error
    if is_ours:
        dist.destroy_process_group()
