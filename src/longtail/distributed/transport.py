"""How a tensor gets from rank to rank: by shared memory, by gloo, or between GPUs by NCCL."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longtail.core.connections import connecting
from longtail.core.team import Team, keeping_in_touch
from longtail.distributed.shared_memory import SharedMemory, shared_memory_of
from longtail.kernels.memory import CPU, Buffer
from longtail.planner.rates import MOST_DIRECT_RANKS

_SMALL_SUM_BYTES = 1 << 20
_TAG = 0x6C74  # Apart from any messages of the user's own in the group.

# By process group, so that they end with it. Nothing in them may refer to that group.
_host_ways: "weakref.WeakKeyDictionary[Any, tuple[Any, SharedMemory | None]]"
_host_ways = weakref.WeakKeyDictionary()


class Arrival:
    """A tensor on its way here."""

    def __init__(self, tensor: Tensor, finish: Callable[[], object] = lambda: None) -> None:
        self._tensor, self._finish = tensor, finish

    def wait(self) -> Tensor:
        """For a tensor on a GPU, it is the stream that waits."""
        with keeping_in_touch():
            self._finish()
        return self._tensor


class Scratch:
    """Memory for one large message at a time. Fresh host memory faults in page by page."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.device, self._tensor = device, Buffer((0,), dtype, device).tensor

    def take(self, size: int) -> Tensor:
        if self.device != CPU:
            return self._tensor.new_empty(size)  # A GPU's allocator already reuses memory.
        if size > self._tensor.numel():
            self._tensor = Buffer((size + size // 8,), self._tensor.dtype).tensor
        return self._tensor[:size]


class Transport:
    """Building it is collective, as is each method. The host's tensors never pass through a GPU."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if group not in _host_ways:
            with keeping_in_touch():
                lacks_gloo = device != CPU and "gloo" not in dist.get_backend(group)
                twin = _gloo_twin(group) if lacks_gloo else None
                team, timeout = Team(group), timeout_of(group)
                team.group = twin or group
                shared = shared_memory_of(team, timeout and timeout.total_seconds())
            _host_ways[group] = twin, shared
        twin, self._shared = _host_ways[group]
        self._host_group = twin or group

    def send(
        self,
        tensor: Tensor,
        sizes_out: Sequence[int],
        sizes_in: Sequence[int],
        into: Tensor | None = None,
        is_rare: bool = False,
    ) -> Arrival:
        """Starts an all-to-all of a flat tensor. Sizes count elements, for each rank in turn.

        A rare message stays out of shared memory, which would keep its size for good.
        """
        tensor = tensor.view(-1)
        received = tensor.new_empty(sum(sizes_in)) if into is None else into
        with keeping_in_touch():
            if tensor.is_cpu and self._shared is not None and not is_rare:
                delivery = self._shared.start(tensor, sizes_out, sizes_in, received)
                return Arrival(received, functools.partial(self._shared.finish, delivery))
            work: Any = dist.all_to_all_single(
                *(received, tensor, list(sizes_in), list(sizes_out), self._group_for(tensor)),
                async_op=True,
            )
        return Arrival(received, work.wait)

    def swap(self, rows: np.ndarray) -> np.ndarray:
        """An all-to-all of a few int64 for each rank, between hosts."""
        size, sizes = self.size, [rows.shape[1]] * self.size
        if self._shared is not None or size <= MOST_DIRECT_RANKS:
            arrived = self.send(torch.from_numpy(rows), sizes, sizes).wait()
            return arrived.numpy().reshape(rows.shape)
        # Bruck's algorithm: row `at` has `at` ranks to go, and each round takes one bit of that.
        rows, distances, way = np.roll(rows, -self.rank, 0), np.arange(size), self._host_group
        for bit in range((size - 1).bit_length()):
            hop, moving = 1 << bit, distances >> bit & 1 == 1
            arrived = torch.empty_like(leaving := torch.from_numpy(rows[moving]))
            with keeping_in_touch():
                works = (
                    dist.irecv(arrived, group=way, tag=_TAG, group_src=(self.rank - hop) % size),
                    dist.isend(leaving, group=way, tag=_TAG, group_dst=(self.rank + hop) % size),
                )
                for work in filter(None, works):
                    work.wait()
            rows[moving] = arrived.numpy()
        return np.asarray(rows[(self.rank - distances) % size])

    def stage(self, size: int, scratch: Scratch) -> Tensor:
        """Room for the next large message of float32, from which it is sent soonest."""
        if self._shared is None or scratch.device != CPU:
            return scratch.take(size)
        with keeping_in_touch():
            return self._shared.stage(4 * size).view(torch.float32)

    def carry(
        self,
        tensor: Tensor,
        sizes_out: Sequence[int],
        sizes_in: Sequence[int],
        into: Tensor | None = None,
    ) -> Tensor:
        """As `send`, for a large message that is awaited at once."""
        if self._shared is not None or not tensor.is_cpu:
            return self.send(tensor, sizes_out, sizes_in, into).wait()
        # gloo's own sends first. Its word that it is ready to receive then waits behind its data,
        # and a link carries one direction at a time.
        into = tensor.new_empty(sum(sizes_in)) if into is None else into
        leaving, coming = tensor.split_with_sizes(sizes_out), into.split_with_sizes(sizes_in)
        peers, way = [(self.rank + at) % self.size for at in range(1, self.size)], self._host_group
        with keeping_in_touch():
            works = [
                dist.irecv(coming[at], group=way, tag=_TAG, group_src=at)
                for at in peers
                if sizes_in[at]
            ]
            works += [
                dist.isend(leaving[at], group=way, tag=_TAG, group_dst=at)
                for at in peers
                if sizes_out[at]
            ]
            coming[self.rank].copy_(leaving[self.rank])
            for work in filter(None, works):
                work.wait()
        return into

    def borrow(
        self, tensor: Tensor, sizes_out: Sequence[int], sizes_in: Sequence[int], scratch: Scratch
    ) -> Sequence[Tensor]:
        """As `carry`, but each rank's part lasts only until the next message or `stage`."""
        if self._shared is None or not tensor.is_cpu:
            arrived = self.carry(tensor, sizes_out, sizes_in, scratch.take(sum(sizes_in)))
            return arrived.split_with_sizes(sizes_in)
        with keeping_in_touch():
            delivery = self._shared.start(tensor, sizes_out, sizes_in, None)
            self._shared.finish()
        return [part.view(tensor.dtype) for part in delivery.parts]

    def add_up(self, flat: Tensor) -> None:
        """An all-reduce in place. Every rank gets the same bits."""
        if not flat.is_cpu or self._shared is None:
            with keeping_in_touch():
                dist.all_reduce(flat, group=self._group_for(flat))
            return
        if self.size * flat.nbytes <= _SMALL_SUM_BYTES:  # One message: each rank adds it all up.
            whole = [len(flat)] * self.size
            flat.copy_(self._sum_of(flat.repeat(self.size), whole))
            return
        shares = [len(own) for own in torch.tensor_split(flat, self.size)]
        own = self._sum_of(flat, shares)
        self.send(own.repeat(self.size), [len(own)] * self.size, shares, flat).wait()

    def _sum_of(self, flat: Tensor, shares: Sequence[int]) -> Tensor:
        """Of this rank's share of every rank's `flat`, in the order of the ranks."""
        own = shares[self.rank]
        parts = self.send(flat, shares, [own] * self.size).wait().view(self.size, own)
        return functools.reduce(Tensor.add_, parts[1:], parts[0])

    def _group_for(self, tensor: Tensor) -> Any:
        return self._host_group if tensor.is_cpu else self.group


def timeout_of(group: Any) -> Any:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def _gloo_twin(group: Any) -> Any:
    """Its ranks meet in the group's own store, and torch's lists of groups do not have it.

    `new_group` needs ranks outside the group too, or else that all have made as many groups.
    """
    store = dist.PrefixStore("longtail", group.get_group_store())  # type: ignore[attr-defined]
    twin: Any = dist.ProcessGroup(store, group.rank(), group.size())
    timeout, kind = timeout_of(group) or dist.default_pg_timeout, dist.ProcessGroup.BackendType.GLOO
    with connecting():
        backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    twin._set_default_backend(kind)
    twin._register_backend(CPU, kind, backend)
    return twin
