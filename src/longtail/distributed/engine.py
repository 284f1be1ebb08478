"""Runs a lookup, its backward pass and a step over all ranks. Every method is collective."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.ids import as_ids
from longtail.core.table import Table
from longtail.distributed.assembly import Assembly
from longtail.distributed.dispatch import Dispatch, Dispatcher
from longtail.distributed.host import ShardHost
from longtail.distributed.links import Links
from longtail.distributed.placement import Storages, local_table
from longtail.distributed.replicas import Replicas
from longtail.distributed.row_sums import RowSums
from longtail.distributed.wire import Wire
from longtail.embeddings.holdings import Holding
from longtail.embeddings.operator import Operator
from longtail.embeddings.pending import MARKER_GRADIENT, PendingGradients, Waiting
from longtail.kernels.routing import Outputs
from longtail.planner import Plan
from longtail.rules.program import trace
from longtail.rules.rule import Rule
from longtail.stores.store import Lookup


@dataclass(slots=True)
class Trip:
    """What a lookup's backward pass needs of it."""

    dispatch: Dispatch
    assembly: Assembly
    training: bool
    weights_learn: bool
    """On any rank: they all take part in returning that gradient."""
    hosted: Lookup | None = None
    replicated: Lookup | None = None


class _Source(NamedTuple):
    """Where a waiting gradient belongs. A rank with no shards still notes that one is waiting."""

    operator: Operator | None
    lookup: Lookup | None = None
    bounds: np.ndarray | None = None


class ShardedEngine:
    """Implements `Engine`."""

    never_waits = False

    def __init__(
        self,
        tables: Sequence[Table],
        rules: Sequence[Rule | None],
        plan: Plan,
        seed: int,
        wire: Wire,
        exchange_dtype: torch.dtype,
        ssd: str | os.PathLike[str] | None,
    ) -> None:
        self.tables, self.rules, self.wire = tuple(tables), tuple(rules), wire
        self._dtype, self._links = exchange_dtype, Links(tables, plan, wire.rank)
        links, named = self._links, {table.name: table for table in tables}
        rule_of = dict(zip(named, rules, strict=True))
        self._host: ShardHost | None = None
        self._replicas: Replicas | None = None
        self.holdings: list[Holding] = []
        self._copies: dict[str, list[tuple[Operator, int]]] = defaultdict(list)
        if shards := links.shards[wire.rank]:
            self._host = ShardHost(links, rule_of, Storages(shards, ssd, wire, "rank"), seed, wire)
            self._hold(self._host.operator, named, is_primary=True)
        if links.replicas:
            storages = Storages(links.replicas, ssd, wire, "replica")
            own = [(named[shard.table], shard) for shard in links.replicas]
            self._replicas = Replicas(
                [local_table(t, s, dict(t.features), storages.of(t, s))[0] for t, s in own],
                [rule_of[table.name] for table, _ in own],
                [link.feature for link in links.to[-1]],
                seed,
                wire,
            )
            self._hold(self._replicas.operator, named, is_primary=wire.rank == 0)
        programs = {name: trace(rule) for name, rule in rule_of.items() if rule is not None}
        self._row_sums = RowSums(links.shards, programs, wire)
        self._replicas_train = any(shard.table in programs for shard in links.replicas)
        self._dispatcher = Dispatcher(links, wire)
        self._is_closed = False
        with torch.inference_mode(False):
            self.pending = PendingGradients(wire.device, bool(programs))

    def prefetch(self, batch: object) -> None:
        self.check()
        dispatch = self._dispatcher.prefetch(batch)
        if self._host is not None:
            self._host.prefetch(dispatch)

    def start(self, batch: object, training: bool) -> tuple[Trip, Tensor | None]:
        """Sends the ids and their weights. Returns the trip, and the weights that arrived here."""
        self.check()
        dispatch, weighted, weights_learn = self._dispatcher.send(batch, training)
        arrived = None
        if weighted:
            weights, sent = as_ids(batch).weights, torch.ones(1).expand(sum(dispatch.ids_out))
            if weights is not None:
                sent = weights.detach().float()[dispatch.origins]
            arrived = self.wire.send(sent.contiguous(), dispatch.ids_out, dispatch.ids_in).wait()
        assembly = Assembly(self._links, dispatch, self.wire.device)
        return Trip(dispatch, assembly, training, weights_learn), arrived

    def finish(self, trip: Trip, weights: Tensor | None, arrived: Tensor | None) -> Outputs:
        """Answers all ranks' ids, and gathers the answers to this rank's."""
        dispatch, nothing = (
            trip.dispatch,
            torch.empty(0, dtype=self._dtype, device=self.wire.device),
        )
        answers = replicas = Outputs(nothing, nothing)
        dispatch.arrival.wait()
        with self.wire.together():
            if self._host is not None:
                trip.hosted = self._host.resolve(dispatch, arrived)
                answers = self._host.operator.pool(trip.hosted, self._dtype, trip.training)
            if self._replicas is not None:
                trip.replicated = self._replicas.resolve(dispatch, weights)
                replicas = self._replicas.operator.pool(
                    trip.replicated, torch.float32, trip.training
                )
        return trip.assembly.gather(self._carry(trip, answers, to_askers=True), replicas)

    def backward(
        self, trip: Trip, grads: Outputs, tables_learn: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Keeps the shards' gradients. Returns the marker's, and that of this rank's weights."""
        sent, replica_grads = trip.assembly.scatter(grads, self._dtype)
        arrived = self._carry(trip, sent, to_askers=False)
        weight_grad = (
            self._weight_gradient(trip, arrived, replica_grads) if trip.weights_learn else None
        )
        if not tables_learn:
            return None, weight_grad
        health = self.pending.new_health()
        gradients = [(_Source(None), health.new_empty(0))]
        if self._host is not None and trip.hosted is not None:
            packed = self._host.operator.kernels.pack(trip.hosted.batch, arrived, health)
            gradients = [
                (_Source(self._host.operator, trip.hosted, trip.dispatch.bounds_in), packed)
            ]
        if self._replicas is not None and trip.replicated is not None and self._replicas_train:
            weights = trip.replicated.batch.weights
            lookup, packed = self._replicas.pool_gradients(
                trip.dispatch, weights, replica_grads, health
            )
            gradients.append((_Source(self._replicas.operator, lookup), packed))
        # An overflow anywhere has to skip the step everywhere, and lower every rank's loss scale.
        if any(report[0] for report in self.wire.gather([math.isnan(health.item())])):
            health.fill_(math.nan)
        for gradient in gradients:
            self.pending.arrive(gradient, health.clone())
        return torch.full_like(health, MARKER_GRADIENT), weight_grad

    def set_setting(self, table: int, position: int, value: float | Tensor) -> None:
        for operator, index in self._copies[self.tables[table].name]:
            operator.catalog.set_setting(index, position, value)

    def squared_norm(self, waiting: Waiting) -> Tensor:
        def own(owner: ShardHost | Replicas | None) -> Tensor:
            if owner is not None and (gradients := _waiting_for(owner.operator, waiting)):
                return owner.operator.squared_norm(gradients)
            return torch.zeros((), dtype=torch.float64, device=self.wire.device)

        ones = [1] * self.wire.size
        hosted = self.wire.send(own(self._host).repeat(self.wire.size), ones, ones).wait()
        return (hosted.sum() + own(self._replicas)) / self.wire.size**2

    def step(self, waiting: Waiting, scale: Tensor, raises: bool) -> None:
        scale, stages = scale / self.wire.size, self._row_sums.stages
        if self._host is None:
            for stage in range(1, stages + 1):
                self._row_sums.add(scale.new_empty(0, 0), stage, [])
        else:
            operator = self._host.operator
            bounds = [source.bounds for source, _ in waiting if source.operator is operator]
            spans = self._host.spans(bounds) if stages else []
            operator.step(
                *(_waiting_for(operator, waiting), scale, raises, stages),
                lambda sums, stage: self._row_sums.add(sums, stage, spans),
            )
        if self._replicas is not None and self._replicas_train:
            operator = self._replicas.operator
            operator.step(_waiting_for(operator, waiting), scale, raises)

    def check(self) -> None:
        if self._is_closed:
            raise InputError("These embeddings were closed; build them again to use them.")

    def move(self, device: torch.device) -> None:
        raise InputError(f"Sharded tables cannot move; build them with device={str(device)!r}.")

    def close(self) -> None:
        owners = [owner for owner in (self._host, self._replicas) if owner is not None]
        self._is_closed, self._host, self._replicas, self.holdings = True, None, None, []
        self._copies.clear()
        self.pending.drop()
        for owner in owners:
            owner.operator.close()

    def __getstate__(self) -> None:
        raise InputError("Sharded tables cannot be copied or pickled; use longtail.save.")

    def _hold(self, operator: Operator, named: dict[str, Table], is_primary: bool) -> None:
        for index, table in enumerate(operator.tables):
            self.holdings.append(Holding(operator, index, named[table.name], is_primary))
            self._copies[table.name].append((operator, index))

    def _carry(self, trip: Trip, outputs: Outputs, to_askers: bool) -> Outputs:
        """Carries answers to the ranks that asked, or their gradients the other way."""
        dispatch, wire = trip.dispatch, self.wire
        answered = [dispatch.padded_size * self._links.widths[wire.rank]] * wire.size
        pooled = answered, trip.assembly.pooled_sizes
        sequences = dispatch.sequences_answered, dispatch.sequences_asked
        direction = 1 if to_askers else -1
        arrival = wire.send(outputs.pooled, *pooled[::direction])
        if self._links.has_sequences:
            outputs = outputs._replace(
                sequences=wire.send(outputs.sequences, *sequences[::direction]).wait()
            )
        return outputs._replace(pooled=arrival.wait())

    def _weight_gradient(self, trip: Trip, arrived: Outputs, replica_grads: Outputs) -> Tensor:
        dispatch, device = trip.dispatch, self.wire.device
        hosted = torch.empty(0, dtype=torch.float32, device=device)
        if self._host is not None and trip.hosted is not None:
            hosted = self._host.operator.weight_gradient(trip.hosted, arrived, trip.training)
        returned = self.wire.send(hosted, dispatch.ids_in, dispatch.ids_out).wait()
        total = returned.new_zeros(len(dispatch.ids))
        if self._replicas is not None and trip.replicated is not None:
            total = self._replicas.operator.weight_gradient(
                trip.replicated, replica_grads, trip.training
            )
        if dispatch.origins is not None:
            total.index_put_((dispatch.origins.to(device),), returned, accumulate=True)
        return total


def _waiting_for(operator: Operator, waiting: Waiting) -> Waiting:
    return [(source.lookup, packed) for source, packed in waiting if source.operator is operator]
