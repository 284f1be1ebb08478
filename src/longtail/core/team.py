"""The processes of one job, which go from stage to stage together or all raise."""

import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from longtail.core.errors import PeerError, account_of, relayed

T = TypeVar("T")


@contextmanager
def keeping_in_touch() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise PeerError(
            "Lost touch with another rank: it died, or did not make the same call in time. Look at "
            f"that rank's own output, and start all ranks again from a checkpoint. ({error})"
        ) from error


def own_host() -> tuple[str, str | None]:
    """Containers may have one name, so torchrun's number for a host counts too."""
    return socket.gethostname(), os.environ.get("GROUP_RANK")


class Team:
    """Every method is collective. Without a group it is a team of one, which sends nothing."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank: int = 0 if group is None else dist.get_rank(group)
        self.size: int = 1 if group is None else dist.get_world_size(group)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with keeping_in_touch():
                dist.all_gather_object(values, value, self.group)
        return values

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Sends a value to each rank, and returns one from each. A rank's own does not travel."""
        if self.size == 1:
            return list(values)
        parts = [b"" if at == self.rank else pickle.dumps(own) for at, own in enumerate(values)]
        sizes = torch.tensor([len(own) for own in parts], device="cpu")
        sent = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
        with keeping_in_touch():
            dist.all_to_all_single(counts := torch.empty_like(sizes), sizes, group=self.group)
            received = sent.new_empty(int(counts.sum()))
            dist.all_to_all_single(received, sent, counts.tolist(), sizes.tolist(), self.group)
        arrived = torch.split(received, counts.tolist())
        return [
            pickle.loads(own.numpy().data) if len(own) else values[self.rank] for own in arrived
        ]

    def each(self, stage: Callable[..., T], *args: Any) -> list[T]:
        """Runs `stage` on every rank, and returns all their results."""
        try:
            result = stage(*args)
        except Exception as error:
            self.gather((account_of(error), None))
            raise
        accounts, results = zip(*self.gather((None, result)), strict=True)
        for rank, account in enumerate(accounts):
            if account:
                raise relayed(account, rank)
        return list(results)

    def run(self, stage: Callable[..., T], *args: Any) -> T:
        """Returns this rank's result, which is not sent, once every rank has one."""
        own: list[T] = []
        self.each(lambda: own.append(stage(*args)))
        return own[0]

    def lead(self, stage: Callable[..., T], *args: Any) -> T:
        """Runs `stage` on rank 0 alone, and returns its result on every rank."""
        return self.each(lambda: None if self.rank else stage(*args))[0]  # type: ignore[return-value]

    def largest(self, *values: int) -> list[int]:
        if self.size == 1:
            return list(values)
        dist.all_reduce(tensor := torch.tensor(values), dist.ReduceOp.MAX, self.group)
        return tensor.tolist()
