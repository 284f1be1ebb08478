"""Sends a batch's ids to the shards that hold their rows."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.ids import Ids, as_ids
from longtail.distributed.communicator import Call, Communicator
from longtail.distributed.links import Links
from longtail.embeddings.router import positions_of
from longtail.embeddings.selection import Selection
from longtail.kernels import faults
from longtail.kernels.cpu import buckets, threads
from longtail.kernels.cpu.backend import checked_offsets
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.memory import CPU, address_of
from longtail.kernels.routing import TableRead

_COST_OF_AN_ID = 8
_MOST_PREFETCHES = 4


class Dispatch:
    """One batch, checked and sorted out on the host, and then sent.

    The host has to know the sizes of an all-to-all in any case, so it does the sorting too.
    """

    def __init__(self, links: Links, names: Sequence[str], ids: Ids) -> None:
        self.links, self.features, self.batch_size = links, ids.features, ids.batch_size
        self.positions = positions_of(names, ids.features)
        self.ids = ids.values.to(CPU, torch.int64, copy=True).contiguous()
        self.offsets = checked_offsets(ids.offsets, len(self.ids))
        self._records = links.records.copy()
        self._records["position"] = self.positions
        self._lengths = torch.zeros(len(links.all), self.batch_size, dtype=torch.int32, device=CPU)
        self.counts = np.zeros(len(links.all), np.int64)
        self.starts = self.counts
        self.origins: Tensor | None = None
        """For each id that is sent, its place in the batch. Only weights and sequences need it."""
        if (bad := self._run(buckets.count_ids)) >= 0:
            feature, own = links.features[bad], self.ids[self.span_of(bad)]
            stray = own[(own < 0) | (own >= int(self._records["rows"][bad]))][0]
            raise faults.bad_id(feature.table, feature.reading.feature, int(stray))
        self.starts = self.counts.cumsum() - self.counts
        self._sent = torch.empty(int(self.counts.sum()), dtype=torch.int64, device=CPU)
        if links.has_sequences or ids.weights is not None:
            self.origins = torch.empty_like(self._sent)
        self._run(buckets.deal_ids, self._sent)

    def is_for(self, links: Links, ids: Ids) -> bool:
        return (
            links is self.links
            and ids.features == self.features
            and (ids.weights is None or self.origins is not None)
            and torch.equal(ids.offsets.to(CPU, torch.int64), self.offsets)
            and torch.equal(ids.values.to(CPU, torch.int64), self.ids)
        )

    def offsets_of(self, feature: int) -> Tensor:
        first = self.positions[feature] * self.batch_size
        return self.offsets[first : first + self.batch_size + 1]

    def span_of(self, feature: int) -> slice:
        first, offsets = self.positions[feature] * self.batch_size, self.offsets.numpy()
        return slice(int(offsets[first]), int(offsets[first + self.batch_size]))

    def send(self, comm: Communicator, padded_size: int) -> None:
        """Collective. Batches are padded with empty bags to the largest of any rank."""
        links, lengths = self.links, self._lengths
        own_count = len(links.to[comm.rank])
        if padded_size > self.batch_size:
            lengths = torch.nn.functional.pad(lengths, (0, padded_size - self.batch_size))
        sizes_out = (np.diff(links.bounds) * padded_size).tolist()
        lengths = comm.send(lengths, sizes_out, [own_count * padded_size] * comm.size).wait()
        self.padded_size = padded_size
        self.offsets_in = lengths.new_zeros(len(lengths) + 1, dtype=torch.int64)
        torch.cumsum(lengths, 0, out=self.offsets_in[1:])
        first_bags = torch.arange(comm.size * own_count + 1, device=comm.device) * padded_size
        self.bounds_in = self.offsets_in[first_bags].cpu().numpy()
        """Where the ids of each of this rank's links start, for one sender after another."""
        counts_in = np.diff(self.bounds_in).reshape(comm.size, own_count)
        self.ids_out, self.ids_in = self._by_rank(self.counts), counts_in.sum(axis=1).tolist()
        own_widths = links.sequence_widths[links.bounds[comm.rank] : links.bounds[comm.rank + 1]]
        self.sequences_asked = self._by_rank(self.counts * links.sequence_widths)
        self.sequences_answered = (counts_in @ own_widths).tolist()
        self.arrival = comm.send(self._sent, self.ids_out, self.ids_in)

    def _by_rank(self, counts: np.ndarray) -> list[int]:
        return np.diff(np.append(0, counts.cumsum())[self.links.bounds]).tolist()  # type: ignore[no-any-return]

    def _run(self, worker: object, sent: Tensor | None = None) -> int:
        """Returns a feature with an id out of range, or -1."""
        cursors = self.starts[self.links.by_feature]
        job = threads.Job(
            buckets.JOB,
            feature_count=len(self._records),
            features=self._records.ctypes.data,
            links=self.links.by_feature.ctypes.data,
            batch_size=self.batch_size,
            ids=self.ids.data_ptr(),
            offsets=self.offsets.data_ptr(),
            lengths=self._lengths.data_ptr(),
            counts=self.counts.ctypes.data,
            bad_feature=-1,
            cursors=cursors.ctypes.data,
            sent_ids=address_of(sent),
            origins=address_of(self.origins),
        )
        count = threads.thread_count(len(self.ids) * _COST_OF_AN_ID)
        threads.run(compiled(worker), job, count)
        return job["bad_feature"]


class Dispatcher:
    """Keeps the ranks in step, and remembers the batches that are already on their way."""

    def __init__(
        self, links_for: Callable[[tuple[TableRead, ...]], Links], comm: Communicator
    ) -> None:
        self._links_for, self._comm = links_for, comm
        self._prefetched: list[Dispatch] = []
        self.held_errors: list[Exception] = []
        """The next batch raises them, on every rank."""

    def prefetch(self, selection: Selection, batch: object) -> Dispatch:
        dispatch, _, _ = self._send(selection, batch, "prefetch", 0, [])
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
        links = self._links_for(selection.readings)
        with self._comm.together(call, 4 * links.digest + mode) as meeting:
            if self.held_errors:
                raise self.held_errors.pop()
            ids = as_ids(batch)
            # All that match: a rank's batches may be alike, as empty ones are.
            matches = [at for at, own in enumerate(earlier) if own.is_for(links, ids)]
            dispatch = (
                copy.copy(earlier[matches[0]]) if matches else Dispatch(links, selection.names, ids)
            )
            weights = ids.weights
            learns = weights is not None and weights.requires_grad and torch.is_grad_enabled()
            mask = sum(1 << at for at in matches)
            meeting.own = mask, ids.batch_size, weights is not None, learns
        masks, sizes, weighted, learning = meeting.numbers
        # A prefetch is only a hint: it is used when every rank has come back with its batch.
        if common := functools.reduce(operator.and_, masks):
            dispatch = earlier.pop((common & -common).bit_length() - 1)
        else:
            dispatch.send(self._comm, max(sizes))
        return dispatch, any(weighted), any(learning)
