"""Adds up a rule's sums over the row, among the shards that hold the same rows' columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from longtail.distributed.communicator import Communicator
from longtail.kernels.interface import Kernels, strips_of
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
        pairs = [
            (index, shard, peer)
            for index, shard in self._own.items()
            for peer in split[shard.table, shard.part]
        ]

        def in_order(is_leaving: bool) -> np.ndarray:
            def route(pair: tuple[int, Shard, Shard]) -> tuple[int, str, int, int, int]:
                sender, receiver = pair[1:] if is_leaving else pair[:0:-1]
                columns = sender.first_column, receiver.first_column
                return pair[2].rank, sender.table, sender.part, *columns

            listed = [
                (at, peer.rank, peer.first_column) for at, _, peer in sorted(pairs, key=route)
            ]
            return np.array(listed, np.int64).reshape(-1, 3).T

        self._leaving, self._coming = in_order(True), in_order(False)
        """The local shard, and its peer's rank and first column, as a message has them."""

    def add(self, sums: Tensor, stage: int, spans: np.ndarray, kernels: Kernels) -> None:
        """Collective. `spans` is `ShardHost.spans`, for the ids in `sums`.

        Shards of the same rows were sent the same ids in the same order, so their places match.
        """
        wanted = [
            (index, row)
            for index, shard in self._own.items()
            for row in self._programs[shard.table].sums_of_stage(stage)
        ]
        owners, rows = np.array(wanted, np.int64).reshape(-1, 2).T
        # A piece is one sum of one span.
        of_sum, of_span = np.nonzero(owners[:, None] == spans[0])
        places, counts = rows[of_sum] * sums.shape[1] + spans[1][of_span], spans[2][of_span]

        def message(shards: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Each of its pieces' pair, number and start."""
            pairs, pieces = np.nonzero(shards[:, None] == owners[of_sum])
            return pairs, pieces, counts[pieces].cumsum() - counts[pieces]

        pairs, pieces, starts = message(self._leaving[0])
        by_rank = np.bincount(self._leaving[1][pairs], counts[pieces], self._comm.size)
        sizes = by_rank.astype(np.int64).tolist()
        sent = sums.new_empty(sum(sizes))
        if len(pieces):
            strips = strips_of(source=places[pieces], target=starts, rows=1, width=counts[pieces])
            kernels.copy_strips(sums, sent, strips)
        received = self._comm.carry(sent, sizes, sizes)
        if len(pieces):
            pairs, pieces, starts = message(self._coming[0])
            # In the order of the columns, so that every shard gets the same bits.
            order = np.lexsort((columns := self._coming[2][pairs], pieces))
            strips = strips_of(
                source=starts, target=places[pieces], rows=1, width=counts[pieces], adds=columns > 0
            )
            kernels.copy_strips(received, sums, strips[order])
