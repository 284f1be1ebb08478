"""Sends a batch's ids to the shards that hold their rows."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.ids import as_ids
from longtail.distributed import messages
from longtail.distributed.communicator import Call, Communicator
from longtail.distributed.dealing import Dealt, HostBatch
from longtail.distributed.links import POOLED, REPLICA, ROWS, LinkChoices
from longtail.distributed.transport import Arrival, Scratch
from longtail.embeddings.selection import Selection
from longtail.kernels.memory import CPU, on_device
from longtail.kernels.routing import FLOATS_A_CACHE_LINE, TableRead

_MOST_PREFETCHES = 4


class Requests(NamedTuple):
    """What all ranks ask of this one's shards."""

    counts: np.ndarray
    """[ranks, links]"""
    lengths: Tensor | None
    """[ranks, pooled links, bags]"""
    ids: list[Tensor]
    """Each rank's, link after link."""
    layouts: messages.Layouts


class Dispatch:
    """Building it is collective, and sends each rank one message. An early one is not awaited.

    It has its links' counts, the pooled ones' bag lengths, and their ids. Batches are padded with
    empty bags to the largest of any rank. It goes from host to host if ids are resolved there.
    """

    def __init__(
        self,
        dealt: Dealt,
        comm: Communicator,
        largest_batch: int,
        ids_in: Sequence[int],
        is_early: bool,
    ) -> None:
        self.dealt, self.links, links = dealt, dealt.links, dealt.links
        self.bags = bags = largest_batch + -largest_batch % FLOATS_A_CACHE_LINE
        lengths = dealt.lengths
        if bags > dealt.batch.size:
            lengths = np.pad(lengths, ((0, 0), (0, bags - dealt.batch.size)))
        lists, is_pooled = links.all["list"], links.all["kind"] == POOLED
        pieces, sizes = [], []
        for rank in range(comm.size):
            own = slice(links.bounds[rank], links.bounds[rank + 1])
            head = [dealt.counts[own], lengths[lists[own][is_pooled[own]]].ravel().view(np.int64)]
            pieces += head + self._lists(dealt.ids, own)
            sizes.append(len(head[0]) + len(head[1]) + int(dealt.by_rank[rank]))
        self._head = len(links.own) + int(links.of_kind[ROWS]) * bags // 2
        self._sizes_in = [self._head + count for count in ids_in]
        message, self._counts = torch.from_numpy(np.concatenate(pieces)), None
        if comm.device != CPU and not links.needs_host:
            # The host needs the counts all the same, and must not wait for its GPU to get them.
            message, self._counts = on_device(message, comm.device), _counts_in(dealt, comm)
        both = message, sizes, self._sizes_in
        self.arrival = comm.send(*both) if is_early else Arrival(comm.carry(*both))
        self.layouts = messages.asking(links, dealt.counts, bags)

    @functools.cached_property
    def requests(self) -> Requests:
        links, pooled = len(self.links.own), self.links.of_kind[ROWS]
        parts, lengths = self.arrival.wait().split_with_sizes(self._sizes_in), None
        heads = torch.stack([part[: self._head] for part in parts])
        counts = np.ascontiguousarray(
            heads[:, :links].numpy() if self._counts is None else self._counts
        )
        if pooled and self.bags:
            lengths = heads[:, links:].view(torch.int32).view(len(parts), pooled, self.bags)
        layouts = messages.answering(self.links, counts, self.bags)
        return Requests(counts, lengths, [part[self._head :] for part in parts], layouts)

    def weighted(self) -> tuple[Tensor | None, list[int], list[int]]:
        """The origins of the ids that go to shards but not replicas, and the sizes out and in."""
        dealt, links = self.dealt, self.links
        hosted = links.all["kind"] != REPLICA
        sizes_out = np.bincount(links.all["rank"], dealt.counts * hosted, len(self._sizes_in))
        sizes_in = self.requests.counts[:, : links.of_kind[REPLICA]].sum(axis=1)
        origins = dealt.origins
        if origins is not None:
            origins = torch.from_numpy(np.concatenate(self._lists(origins.numpy(), hosted)))
        return origins, sizes_out.astype(np.int64).tolist(), sizes_in.tolist()

    def _lists(self, values: np.ndarray, links: slice | np.ndarray) -> list[np.ndarray]:
        starts, counts = self.dealt.starts[links].tolist(), self.dealt.counts[links].tolist()
        return [values[start : start + count] for start, count in zip(starts, counts, strict=True)]


def _counts_in(dealt: Dealt, comm: Communicator) -> np.ndarray:
    """Collective. As `Requests.counts`, but between hosts and apart from the ids."""
    bounds, ranks = dealt.links.bounds, dealt.links.all["rank"]
    counts = np.zeros((comm.size, np.diff(bounds).max()), np.int64)
    counts[ranks, np.arange(len(ranks)) - bounds[ranks]] = dealt.counts
    return comm.swap(counts)[:, : len(dealt.links.own)]


class Dispatcher:
    """Keeps the ranks in step, and remembers the batches that are already on their way."""

    def __init__(
        self, choices_for: Callable[[tuple[TableRead, ...]], LinkChoices], comm: Communicator
    ) -> None:
        self._choices_for, self._comm = choices_for, comm
        self._prefetched: list[Dispatch] = []
        self._scratch = Scratch(torch.uint8, CPU)
        self.held_errors: list[Exception] = []
        """The next batch raises them, on every rank."""

    def prefetch(self, selection: Selection, batch: object) -> Dispatch:
        dispatch, _, _ = self._send(selection, batch, "prefetch", 0, [])
        kept = dispatch.dealt.batch
        kept.ids = kept.ids.clone()  # The caller may refill its tensor.
        self._prefetched.append(dispatch)
        if len(self._prefetched) > _MOST_PREFETCHES:
            self._prefetched.pop(0).arrival.wait()
        return dispatch

    def send(
        self, selection: Selection, batch: object, training: bool
    ) -> tuple[Dispatch, bool, bool]:
        """Also returns whether any rank has weights, and whether any needs their gradient."""
        mode = 2 * training + torch.is_grad_enabled()
        return self._send(selection, batch, "forward", mode, self._prefetched)

    def _send(
        self, selection: Selection, batch: object, call: Call, mode: int, earlier: list[Dispatch]
    ) -> tuple[Dispatch, bool, bool]:
        comm, choices = self._comm, self._choices_for(selection.readings)
        mode, dealt = 4 * choices.digest + mode, None
        may_learn = call == "prefetch" or torch.is_grad_enabled()
        with comm.together(call, mode) as meeting:
            if self.held_errors:
                raise self.held_errors.pop()
            ids = as_ids(batch)
            own, weights = HostBatch(choices, selection.names, ids), ids.weights
            learns = weights is not None and weights.requires_grad and torch.is_grad_enabled()
            # All that match: a rank's batches may be alike, as empty ones are.
            mask = sum(other.dealt.batch.serves(own) << at for at, other in enumerate(earlier))
            if not mask:
                dealt = Dealt(own, choices.links(own.wishes), self._scratch, may_learn)
            wish, by_rank = (dealt.links.digest, dealt.by_rank) if dealt else (-1, 0)
            meeting.own = mask, own.size, own.is_weighted + learns, wish, by_rank
        masks, sizes, weighting, wishes, ids_in = meeting.numbers
        of_weights = max(weighting) > 0, max(weighting) > 1
        # A prefetch is only a hint: it is used when every rank has come back with its batch.
        if common := functools.reduce(operator.and_, masks):
            return earlier.pop((common & -common).bit_length() - 1), *of_weights
        if dealt is None or len(set(wishes)) > 1:
            by_rows = np.all(comm.gather(own.wishes.tolist()), axis=0)
            with comm.together(call, mode) as meeting:
                if dealt is None or (by_rows != own.wishes).any():
                    dealt = Dealt(own, choices.links(by_rows), self._scratch, may_learn)
                meeting.own = [dealt.by_rank]
            (ids_in,) = meeting.numbers
        return Dispatch(dealt, comm, max(sizes), ids_in, call == "prefetch"), *of_weights
