"""Replicated tables: each rank looks its own batch up, and all apply every rank's gradients."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longtail.core.table import Table, Uniform
from longtail.distributed.dispatch import Dispatch
from longtail.distributed.wire import Wire
from longtail.embeddings.operator import Operator
from longtail.kernels.catalog import MAX_SLOTS
from longtail.kernels.routing import Outputs
from longtail.rules import SGD, Rule
from longtail.stores.store import Lookup


class Summed(NamedTuple):
    """Each rank's distinct rows and their gradients: table by table, and then rank by rank."""

    ids: Tensor
    rows: Tensor
    counts: list[list[int]]
    """[ranks, tables that train]"""


class Replicas:
    """`features` are the numbers of these tables' features among all the module's."""

    def __init__(
        self,
        tables: Sequence[Table],
        rules: Sequence[Rule | None],
        features: Sequence[int],
        seed: int,
        wire: Wire,
    ) -> None:
        self._features, self._wire = features, wire
        self._trained = [index for index, rule in enumerate(rules) if rule is not None]
        # Each table gains a last feature, a sequence, by which the ranks' gradients come in.
        widened = [
            dataclasses.replace(
                table, features={**table.features, "\0".join(("", *table.features)): None}
            )
            for table in tables
        ]
        self.operator = Operator(widened, rules, seed, wire.device)
        # Empty tables of zeros: one step of SGD leaves each distinct row's summed gradient in them.
        blank = [
            Table(table.name, table.dim, features=table.features, init=Uniform(0, 0))
            for table in tables
        ]
        self._sums = Operator(blank, [rule and SGD(1.0) for rule in rules], 0, wire.device)

    def resolve(self, dispatch: Dispatch, weights: Tensor | None) -> Lookup:
        positions = iter(dispatch.positions[at] for at in self._features)
        unused = len(dispatch.features)
        widened = [
            position
            for table in self._sums.tables
            for position in (*(next(positions) for _ in table.features), unused)
        ]
        offsets = torch.cat([dispatch.offsets, dispatch.offsets[-1:].expand(dispatch.batch_size)])
        return _resolve(self.operator, widened, dispatch.batch_size, dispatch.ids, offsets, weights)

    def share(self, ids: list[Tensor], rows: list[Tensor]) -> Summed:
        """Collective. Every rank gets the same gradient, so the replicas stay the same."""
        counts = self._wire.gather([len(own) for own in ids])
        dims = [self._sums.tables[index].dim for index in self._trained]
        sizes = [[count * dim for count, dim in zip(own, dims, strict=True)] for own in counts]
        return Summed(self._from_all(ids, counts), self._from_all(rows, sizes), counts)

    def pack(self, summed: Summed, health: Tensor) -> tuple[Lookup, Tensor]:
        tables, (all_ids, all_rows, counts) = self._sums.tables, summed
        # A batch of one sample: a bag for each trained table, and an empty one for all else.
        empty = len(self._trained)
        bags = {index: place for place, index in enumerate(self._trained)}
        positions = [
            position
            for index, table in enumerate(tables)
            for position in (*[empty] * len(table.features), bags.get(index, empty))
        ]
        lengths = [0, *map(sum, zip(*counts, strict=True)), 0]
        offsets = torch.tensor(lengths, device="cpu").cumsum(0)
        lookup = _resolve(self.operator, positions, 1, all_ids, offsets, None)
        pooled = all_rows.new_zeros(1, lookup.batch.routing.pooled_width)
        return lookup, self.operator.kernels.pack(lookup.batch, Outputs(pooled, all_rows), health)

    def sum_by_row(
        self, dispatch: Dispatch, weights: Tensor | None, grads: Outputs
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each table that trains, this rank's distinct ids and their flat gradients."""
        sums, device = self._sums, self._wire.device
        positions = [dispatch.positions[at] for at in self._features]
        lookup = _resolve(
            sums, positions, dispatch.batch_size, dispatch.ids, dispatch.offsets, weights
        )
        # What is not finite travels on, and is found on every rank.
        one = torch.ones(1, dtype=torch.float32, device=device)
        packed = sums.kernels.pack(lookup.batch, grads, one.clone())
        sums.step([(lookup, packed)], -one, raises=False)
        ids, rows = [], []
        for index in self._trained:
            store, none = sums.store_of[index], one[:0]
            own_ids, fields = next(store.scan(index, MAX_SLOTS), (none.long(), {"weight": none}))
            ids.append(own_ids.to(device))
            rows.append(fields["weight"].view(-1))
            store.reset(index)
        return ids, rows

    def _from_all(self, parts: list[Tensor], sizes: list[list[int]]) -> Tensor:
        """Every rank's parts, table by table."""
        wire, own = self._wire, torch.cat(parts)
        arrival = wire.send(own.repeat(wire.size), [len(own)] * wire.size, list(map(sum, sizes)))
        pieces = arrival.wait().split_with_sizes([size for rank in sizes for size in rank])
        return torch.cat(
            [piece for table in range(len(parts)) for piece in pieces[table :: len(parts)]]
        )


def _resolve(
    operator: Operator,
    positions: Sequence[int],
    batch_size: int,
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
) -> Lookup:
    routing = operator.router.route_by_position(tuple(positions), batch_size, offsets, len(ids))
    return operator.resolve(routing, ids, offsets, weights)
