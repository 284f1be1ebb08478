"""Checks one rank's batch on the host, and sorts its ids out by shard.

The host has to know the sizes of an all-to-all in any case, so it does the sorting too.
"""

from collections.abc import Sequence

import numpy as np
import torch

from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.distributed.links import LinkChoices, Links
from longtail.distributed.transport import Scratch
from longtail.embeddings.router import positions_of
from longtail.kernels import faults
from longtail.kernels.catalog import MAX_SLOTS
from longtail.kernels.cpu import buckets, threads
from longtail.kernels.cpu.backend import checked_offsets
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.memory import CPU, address_of, with_memory

_COST_OF_AN_ID = 16


class HostBatch:
    """`ids` may still be the caller's tensor."""

    def __init__(self, choices: LinkChoices, names: Sequence[str], ids: Ids) -> None:
        self.choices, self.features, self.size = choices, ids.features, ids.batch_size
        self.positions = positions_of(names, ids.features)
        self.ids = with_memory(ids.values.to(CPU, torch.int64))
        self.offsets = checked_offsets(ids.offsets, len(self.ids))
        self.is_weighted = ids.weights is not None
        if len(self.ids) > MAX_SLOTS:
            raise InputError(f"A batch can hold at most {MAX_SLOTS:,} ids; use smaller batches.")
        # Weights that cannot be read have to fail now, while the other ranks will hear of it.
        if ids.weights is not None and with_memory(ids.weights.detach()).shape != self.ids.shape:
            raise InputError(
                f"There are {ids.weights.numel()} weights for {len(self.ids)} ids; give one each."
            )
        first_bags, offsets = np.array(self.positions) * self.size, self.offsets.numpy()
        self.id_starts = offsets[first_bags]
        self.id_counts = offsets[first_bags + self.size] - self.id_starts
        self.wishes = choices.wishes(self.id_counts, self.size)

    def serves(self, other: "HostBatch") -> bool:
        return (
            other.choices is self.choices
            and other.features == self.features
            and self.is_weighted >= other.is_weighted
            and torch.equal(other.offsets, self.offsets)
            and torch.equal(other.ids, self.ids)
        )

    def bad_id(self, feature: int) -> Exception:
        table, start = self.choices.tables[feature], self.id_starts[feature]
        own = self.ids[start : start + self.id_counts[feature]]
        if not len(strays := own[(own < 0) | (own >= (table.rows or 0))]):
            return InputError(
                "The ids changed while they were being read; give each thread its own."
            )
        return faults.bad_id(table, self.choices.readings[feature].feature, int(strays[0]))


class Dealt:
    """The lists of `buckets`, and for each link where its list starts and how long it is."""

    def __init__(self, batch: HostBatch, links: Links, scratch: Scratch, may_learn: bool) -> None:
        self.batch, self.links = batch, links
        self.sources = sources = links.sources.view(np.int64).copy().view(buckets.SOURCE)
        sizes = np.add.reduceat(batch.id_counts[links.members], sources["first_member"])
        sources["id_count"], sources["start"], total = sizes, sizes.cumsum() - sizes, sizes.sum()
        self.ids = np.empty(total, np.int64)
        self.lengths = np.zeros((links.pooled_lists, batch.size), np.int32)
        self.slots = torch.empty(len(batch.ids), dtype=torch.int32, device=CPU)
        self.origins = None
        """For a pooled list's ids their places in the batch, and for others the place after."""
        if batch.is_weighted and links.pooled_lists:
            self.origins = torch.full((total,), len(batch.ids), device=CPU)
        starts, counts = np.empty((2, links.list_count), np.int64)
        positions = np.array(batch.positions)[links.members]
        count = threads.thread_count(total * _COST_OF_AN_ID)
        most_ids = int(sizes.max(where=sources["is_pooled"] == 0, initial=0))
        room = buckets.scratch_bytes(most_ids, int(sources["parts"].max()))
        job = threads.Job(
            buckets.JOB,
            source_count=len(sources),
            sources=sources.ctypes.data,
            scratch=scratch.take(count * room).data_ptr(),
            scratch_bytes=room,
            positions=positions.ctypes.data,
            batch_size=batch.size,
            ids=batch.ids.data_ptr(),
            offsets=batch.offsets.data_ptr(),
            bad_member=-1,
            dealt=self.ids.ctypes.data,
            starts=starts.ctypes.data,
            counts=counts.ctypes.data,
            lengths=self.lengths.ctypes.data,
            origins=address_of(self.origins),
            slots=self.slots.data_ptr(),
        )
        threads.run(compiled(buckets.deal_ids), job, count)
        if job["bad_member"] >= 0:
            raise batch.bad_id(links.members[job["bad_member"]])
        # Other ranks' replicas need the ids only for the gradient.
        lists, is_sent = links.all["list"], links.answers | (may_learn & (links.all["trains"] != 0))
        self.starts, self.counts = starts[lists], counts[lists] * is_sent
        self.listed = np.add.reduceat(counts, sources["first_list"])
        """The ids in each source's lists."""
        self.by_rank = np.diff(np.append(0, self.counts.cumsum())[links.bounds])
