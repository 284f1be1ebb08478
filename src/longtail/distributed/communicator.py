"""The collectives that sharded tables use, and how one rank's error reaches the others."""

import contextlib
import hashlib
import io
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.distributed as dist

from longtail.core.connections import connecting
from longtail.core.errors import InputError, PeerError, account_of, relayed
from longtail.core.team import keeping_in_touch
from longtail.distributed.transport import Transport, timeout_of

Call = Literal[
    "the constructor",
    "prefetch",
    "forward",
    "backward",
    "clip_grad_norm_",
    "step",
    "step with no gradient",
    "read_rows",
    "write_rows",
    "learnt_ids",
    "set_trainable",
    "prune",
    "stats",
]
_CALLS: tuple[Call, ...] = get_args(Call)
_MOST_NUMBERS = 5

# Both by process group, so that they end with it.
_own_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_module_counts: "weakref.WeakKeyDictionary[Any, Iterator[int]]" = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class Meeting:
    own: Sequence[int | np.ndarray] = ()
    """A few numbers for the other ranks. An array has one for each."""
    numbers: Sequence[Sequence[int]] = ()
    """Afterwards: for each of those numbers, every rank's."""


class Communicator(Transport):
    """Every call starts with `agree`, whose message has one size whatever the call.

    Ranks that are doing different things can therefore still read each other, and say so.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.device, self.step_failed = device, False
        self._module = next(_module_counts.setdefault(group, itertools.count()))
        self._all_know = False

    def gather(self, numbers: Sequence[int | np.ndarray]) -> list[list[int]]:
        """Every rank's numbers. Each rank gives as many, and an array has one for each rank."""
        sent = np.empty((self.size, len(numbers)), np.int64)
        for at, number in enumerate(numbers):
            sent[:, at] = number
        return self.swap(sent).tolist()  # type: ignore[no-any-return]

    def exchange(self, objects: Sequence[Any]) -> list[Any]:
        """Sends plain data and host tensors, an object to each rank, and returns one from each."""
        buffer, sizes_out = io.BytesIO(), []
        for item in objects:
            own = io.BytesIO()
            torch.save(item, own)
            sizes_out.append(buffer.write(own.getbuffer()))
        ones = [1] * self.size
        sizes_in = self.send(torch.tensor(sizes_out, device="cpu"), ones, ones).wait().tolist()
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        arrival = self.send(payload, sizes_out, sizes_in, is_rare=True)
        parts = arrival.wait().split_with_sizes(sizes_in)
        return [torch.load(io.BytesIO(part.numpy().tobytes()), weights_only=True) for part in parts]

    def share(self, item: Any) -> list[Any]:
        return self.exchange([item] * self.size)

    def agree(
        self,
        call: Call,
        mode: int = 0,
        error: Exception | None = None,
        numbers: Sequence[int | np.ndarray] = (),
    ) -> list[tuple[int, ...]]:
        """Raises on every rank if any has an error, or another call or `mode`.

        Otherwise it gathers the numbers, as in `Meeting`.
        """
        padding = [0] * (_MOST_NUMBERS - len(numbers))
        reports = self.gather(
            [error is not None, _CALLS.index(call), self._module, mode, *numbers, *padding]
        )
        failed, calls, modules, modes, *columns = zip(*reports, strict=True)
        doings = list(zip(calls, modules, modes, strict=True))
        if not any(failed) and len(set(doings)) == 1:
            return columns[: len(numbers)]
        self._all_know = True
        self.step_failed |= _CALLS.index("step") in calls
        if not any(failed):
            raise _out_of_step(doings)
        accounts = self.share(error and account_of(error))
        if error is not None:
            raise error
        raise next(relayed(own, rank) for rank, own in enumerate(accounts) if own)

    @contextlib.contextmanager
    def together(self, call: Call, mode: int = 0) -> Iterator[Meeting]:
        """Surrounds local work. If it fails on any rank, it raises on all.

        A collective inside it must come right after an `agree` of its own.
        """
        meeting, self._all_know = Meeting(), False
        try:
            yield meeting
        except Exception as error:
            if self._all_know or isinstance(error, PeerError):
                raise
            self.agree(call, mode, error)
        meeting.numbers = self.agree(call, mode, None, meeting.own)


def digest(value: object) -> int:
    """A number by which ranks can tell whether they were given the same."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def _out_of_step(doings: Sequence[tuple[int, int, int]]) -> PeerError:
    rank = next(rank for rank, own in enumerate(doings) if own != doings[0])
    first, other, how = _CALLS[doings[0][0]], _CALLS[doings[rank][0]], ""
    if doings[0][1] != doings[rank][1]:
        how = " of another module"
    elif first == other:
        how = " in another mode, or for other lookups"
    remedy = (
        "Every rank's loss must use the output of every lookup; where it does not, add "
        "0 * out.pooled.sum() to it."
        if "backward" in (first, other)
        else "All must make the same calls in the same order and mode (train or eval, with or "
        "without gradients); a rank that has run out of data passes an empty batch."
    )
    return PeerError(
        f"The ranks are not making the same call: rank 0 is in {first}, and rank {rank} in "
        f"{other}{how}. {remedy}"
    )


def communicator_for(group: dist.ProcessGroup | None, device: torch.device) -> Communicator:
    if not dist.is_available() or not dist.is_initialized():
        raise InputError(
            "ShardedEmbeddings needs a process group: start the program with torchrun and call "
            "torch.distributed.init_process_group(), or use Embeddings in a single process."
        )
    if not isinstance(group, dist.ProcessGroup | None):
        raise InputError(
            "process_group is not a group of which this rank is a member; build ShardedEmbeddings "
            "only on that group's ranks."
        )
    if device.type == "cpu" and dist.get_backend(group) == "nccl":
        raise InputError("NCCL carries only tensors on a GPU; give device='cuda', or use gloo.")
    return Communicator(group or _own_group(), device)


def _own_group() -> Any:
    """All ranks, apart from DDP, whose all-reduces may start at another point on each rank."""
    world: Any = dist.group.WORLD
    if world not in _own_groups:
        with keeping_in_touch(), connecting():
            _own_groups[world] = dist.new_group(timeout=timeout_of(world))
    return _own_groups[world]
