"""Replicated tables: each rank looks its own batch up, and all apply every rank's gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longtail.core.table import Table, Uniform
from longtail.distributed.communicator import Communicator
from longtail.distributed.dispatch import Dispatch
from longtail.embeddings.operator import Operator
from longtail.kernels.catalog import MAX_SLOTS
from longtail.kernels.routing import SEQUENCE, UNDECLARED, Outputs, TableRead
from longtail.rules import SGD, Rule
from longtail.stores.store import Lookup


class RankSums(NamedTuple):
    """For each table that a lookup trains, one rank's distinct ids and their flat gradients."""

    tables: list[int]
    ids: list[Tensor]
    rows: list[Tensor]


class Summed(NamedTuple):
    """Each rank's distinct rows and their gradients: table by table, and then rank by rank."""

    tables: list[int]
    ids: Tensor
    rows: Tensor
    counts: list[list[int]]
    """[ranks, tables]"""


class Replicas:
    def __init__(
        self, tables: Sequence[Table], rules: Sequence[Rule | None], seed: int, comm: Communicator
    ) -> None:
        self._comm = comm
        self._numbers = {table.name: number for number, table in enumerate(tables)}
        self.operator = Operator(tables, rules, seed, comm.device)
        # Empty tables of zeros: one step of SGD leaves each distinct row's summed gradient in them.
        blank = [Table(table.name, table.dim, init=Uniform(0, 0)) for table in tables]
        self._sums = Operator(blank, [SGD(1.0)] * len(blank), 0, comm.device)

    def resolve(self, dispatch: Dispatch, weights: Tensor | None) -> Lookup:
        return self._resolve(self.operator, dispatch, weights)

    def sum_by_row(self, dispatch: Dispatch, weights: Tensor | None, grads: Outputs) -> RankSums:
        sums, device = self._sums, self._comm.device
        lookup = self._resolve(sums, dispatch, weights)
        # What is not finite travels on, and is found on every rank.
        one = torch.ones(1, dtype=torch.float32, device=device)
        packed = sums.kernels.pack(lookup.batch, grads, one.clone())
        sums.step([(lookup, packed)], -one, raises=False)
        own = RankSums(lookup.batch.routing.trains.nonzero()[0].tolist(), [], [])
        for index in own.tables:
            store, none = sums.store_of[index], one[:0]
            ids, fields = next(store.scan(index, MAX_SLOTS), (none.long(), {"weight": none}))
            own.ids.append(ids.to(device))
            own.rows.append(fields["weight"].view(-1))
            store.reset(index)
        return own

    def share(self, own: RankSums) -> Summed:
        """Collective. Every rank gets the same gradient, so the replicas stay the same."""
        counts = self._comm.gather([len(ids) for ids in own.ids])
        dims = [self._sums.tables[index].dim for index in own.tables]
        sizes = [[count * dim for count, dim in zip(rank, dims, strict=True)] for rank in counts]
        ids, rows = self._from_all(own.ids, counts), self._from_all(own.rows, sizes)
        return Summed(own.tables, ids, rows, counts)

    def pack(self, summed: Summed, health: Tensor) -> tuple[Lookup, Tensor]:
        """The ranks' gradients come in as a batch of one sample, with a sequence for each table."""
        operator, (tables, ids, rows, counts) = self.operator, summed
        readings = tuple(TableRead(table, UNDECLARED, SEQUENCE, True) for table in tables)
        offsets = torch.tensor([0, *map(sum, zip(*counts, strict=True))], device="cpu").cumsum(0)
        positions = tuple(range(len(tables)))
        routing = operator.router.route_by_position(readings, positions, 1, offsets, len(ids))
        lookup = operator.resolve(routing, ids, offsets, None)
        return lookup, operator.kernels.pack(lookup.batch, Outputs(rows[:0], rows), health)

    def _resolve(self, operator: Operator, dispatch: Dispatch, weights: Tensor | None) -> Lookup:
        links, ids, offsets = dispatch.links, dispatch.ids, dispatch.offsets
        readings = tuple(
            links.features[at].reading._replace(table=self._numbers[shard.table])
            for at, shard in links.to[-1]
        )
        shape = readings, tuple(dispatch.positions[at] for at, _ in links.to[-1])
        routing = operator.router.route_by_position(*shape, dispatch.batch_size, offsets, len(ids))
        return operator.resolve(routing, ids, offsets, weights)

    def _from_all(self, parts: list[Tensor], sizes: list[list[int]]) -> Tensor:
        """Every rank's parts, table by table."""
        comm, own = self._comm, torch.cat(parts)
        arrival = comm.send(own.repeat(comm.size), [len(own)] * comm.size, list(map(sum, sizes)))
        pieces = arrival.wait().split_with_sizes([size for rank in sizes for size in rank])
        return torch.cat(
            [piece for table in range(len(parts)) for piece in pieces[table :: len(parts)]]
        )
