"""The processes of one run. A single process is a team of one, and communicates nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from longtail.core.errors import LongtailError, PeerError

T = TypeVar("T")

# The others wait while the leader reads the input or writes the model. A rank that dies is
# noticed at once all the same, by its closed connections.
_PATIENCE = timedelta(days=7)


def launched_ranks() -> int | None:
    """How many ranks a launcher such as torchrun started, if one started this process."""
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in names) else None


def is_leader() -> bool:
    return launched_ranks() is None or os.environ["RANK"] == "0"


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


class Team:
    """Every method is collective. Its messages are small, and travel apart from the model's."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def lead(self, stage: Callable[..., T], *args: Any) -> T:
        """Runs `stage` on rank 0 alone. Its result, or a user's mistake, reaches every rank."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = stage(*args)
            except (LongtailError, OSError) as error:
                self.tell(error)
                raise
        outcome = self.tell(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def tell(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, self.group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def largest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def send_to_leader(self, value: object) -> None:
        dist.send_object_list([value], 0, self.group)

    def receive_from(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, rank, self.group)
        return box[0]


def start_process_group(device: torch.device, store: Path | None = None) -> None:
    """The ranks meet through the file `store`, or else where the launcher says."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    meeting = None if store is None else FileStore(str(store), size)
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size)


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    """Joins the ranks that a launcher started, if it started several."""
    if (launched_ranks() or 1) == 1:
        yield Team()
        return
    is_ours = not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_ours:
        start_process_group(device)
    try:
        yield Team(dist.new_group(backend="gloo", timeout=_PATIENCE))
    except RuntimeError as error:
        # gloo reports a closed connection as a bare RuntimeError.
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise PeerError(
            "Another rank ended or cannot be reached. Look for its message, then go on with "
            "--resume."
        ) from error
    if is_ours:
        dist.destroy_process_group()
