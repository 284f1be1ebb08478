"""Adds up a rule's sums over the row, among the shards that hold the same rows' columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.distributed.communicator import Communicator
from longtail.kernels.memory import on_device
from longtail.planner import Shard
from longtail.rules.program import Program


class RowSums:
    """`shards` are each rank's, and `programs` belong to the tables that train."""

    def __init__(
        self, shards: Sequence[Sequence[Shard]], programs: Mapping[str, Program], comm: Communicator
    ) -> None:
        self._comm, self._programs = comm, programs
        peers = defaultdict(list)
        for shard in (shard for own in shards for shard in own if shard.table in programs):
            peers[shard.table, shard.part].append(shard)
        split = {key: own for key, own in peers.items() if len(own) > 1}
        self.stages = max((programs[table].stages for table, _ in split), default=0)
        self._own = {
            index: shard
            for index, shard in enumerate(shards[comm.rank])
            if (shard.table, shard.part) in split
        }
        self._pairs = [
            (index, shard, peer)
            for index, shard in self._own.items()
            for peer in split[shard.table, shard.part]
        ]

    def add(self, sums: Tensor, stage: int, spans: Sequence[np.ndarray]) -> None:
        """Collective. `spans[i]` has the starts and the stops of local shard `i`'s ids in `sums`.

        Shards of the same rows were sent the same ids in the same order, so their places match.
        """
        places = {}
        for index, shard in self._own.items():
            starts, stops = spans[index]
            counts = stops - starts
            ids = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
            rows = np.array(self._programs[shard.table].sums_of_stage(stage), np.int64)
            own = torch.from_numpy(rows[:, None] * sums.shape[1] + ids).view(-1)
            places[index] = on_device(own, sums.device)
        flat = sums.view(-1)
        parts = {index: flat[own] for index, own in places.items()}

        def route(sender: Shard, receiver: Shard) -> tuple[str, int, int, int]:
            return sender.table, sender.part, sender.first_column, receiver.first_column

        leaving = sorted(self._pairs, key=lambda pair: (pair[2].rank, route(pair[1], pair[2])))
        coming = sorted(self._pairs, key=lambda pair: (pair[2].rank, route(pair[2], pair[1])))
        sizes = [0] * self._comm.size
        for index, _, peer in leaving:
            sizes[peer.rank] += len(parts[index])
        sent = torch.cat([flat[:0], *(parts[index] for index, _, _ in leaving)])
        received = self._comm.send(sent, sizes, sizes).wait()
        pieces = received.split_with_sizes([len(parts[index]) for index, _, _ in coming])

        # In the order of the columns, so that every shard gets the same bits.
        totals = {index: torch.zeros_like(part) for index, part in parts.items()}
        for (index, _, _), piece in sorted(
            zip(coming, pieces, strict=True), key=lambda item: item[0][2].first_column
        ):
            totals[index] += piece
        for index, total in totals.items():
            flat[places[index]] = total
