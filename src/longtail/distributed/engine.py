"""Runs a lookup, its backward pass and a step over all ranks. Every method is collective."""

import functools
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.block import Block
from longtail.core.errors import InputError, PeerError
from longtail.core.ids import as_ids
from longtail.core.table import Table
from longtail.distributed.assembly import Assembly
from longtail.distributed.communicator import Communicator, Scratch
from longtail.distributed.dispatch import Dispatch, Dispatcher
from longtail.distributed.host import ShardHost
from longtail.distributed.links import Links, Shards
from longtail.distributed.placement import local_tables
from longtail.distributed.replicas import Replicas
from longtail.distributed.row_sums import RowSums
from longtail.embeddings.engine import refuse_state_behind_a_cache
from longtail.embeddings.operator import Operator
from longtail.embeddings.pending import MARKER_GRADIENT, PendingGradients, Waiting
from longtail.embeddings.selection import Selection
from longtail.embeddings.shards import LocalShard
from longtail.kernels.routing import Outputs
from longtail.planner import Plan
from longtail.rules.program import trace
from longtail.rules.rule import Rule
from longtail.stores.store import Lookup

_SELECTIONS_REMEMBERED = 1024


@dataclass(slots=True)
class Trip:
    """What a lookup's backward pass needs of it."""

    number: int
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
        comm: Communicator,
        exchange_dtype: torch.dtype,
        ssd: str | os.PathLike[str] | None,
    ) -> None:
        self.tables, self.rules, self.comm = tuple(tables), tuple(rules), comm
        self._dtype, self._shards = exchange_dtype, Shards.of(tables, plan, comm.rank)
        named = {table.name: table for table in tables}
        rule_of = dict(zip(named, rules, strict=True))
        tables_of = functools.partial(local_tables, named, rule_of, ssd, plan.topology.ssd_engine)
        self._host: ShardHost | None = None
        self._replicas: Replicas | None = None
        self.local_shards: list[LocalShard] = []
        self._copies: dict[str, list[tuple[Operator, int]]] = defaultdict(list)
        with torch.inference_mode(False):
            self.pending = PendingGradients(comm.device, any(rules))
        try:
            if shards := self._shards.by_rank[comm.rank]:
                own = tables_of(shards, f"rank-{comm.rank}")
                blocks = [
                    Block(named[s.table].dim, s.first_column, s.part, s.parts) for s in shards
                ]
                operator = Operator(own, [rule_of[t.name] for t in own], seed, comm.device, blocks)
                self._host = ShardHost(operator, shards, comm, len(tables))
                self._hold(operator, named, is_primary=True)
            if shards := self._shards.replicas:
                own = tables_of(shards, f"replica-{comm.rank}")
                self._replicas = Replicas(own, [rule_of[table.name] for table in own], seed, comm)
                self._hold(self._replicas.operator, named, is_primary=comm.rank == 0)
        except BaseException:
            self.close()
            raise
        self._row_sums = self._new_row_sums()
        links_for = functools.partial(Links, self.tables, self._shards, comm.rank)
        self._dispatcher = Dispatcher(functools.lru_cache(_SELECTIONS_REMEMBERED)(links_for), comm)
        self._answered, self._asked = (Scratch(exchange_dtype, comm.device) for _ in range(2))
        self._trips, self._is_closed = itertools.count(), False

    def prefetch(self, selection: Selection, batch: object) -> None:
        self.check()
        dispatch = self._dispatcher.prefetch(selection, batch)
        if self._host is not None and dispatch.links.to[self.comm.rank]:
            try:
                self._host.prefetch(dispatch)
            except PeerError:
                raise
            except Exception as error:
                # A hint is not worth another wait for all ranks.
                self._dispatcher.held_errors.append(error)

    def start(
        self, selection: Selection, batch: object, training: bool
    ) -> tuple[Trip, Tensor | None]:
        """Sends the ids and their weights. Returns the trip, and the weights that arrived here."""
        self.check()
        dispatch, weighted, weights_learn = self._dispatcher.send(selection, batch, training)
        arrived = None
        if weighted:
            if (weights := as_ids(batch).weights) is not None:
                sent = weights.detach().float()[dispatch.origins]
            else:
                sent = self.pending.probe.new_ones(sum(dispatch.ids_out))
            arrived = self.comm.send(sent, dispatch.ids_out, dispatch.ids_in).wait()
        assembly = Assembly(dispatch, self.comm.device)
        return Trip(next(self._trips), dispatch, assembly, training, weights_learn), arrived

    def finish(self, trip: Trip, weights: Tensor | None, arrived: Tensor | None) -> Outputs:
        """Answers all ranks' ids, and gathers the answers to this rank's."""
        dispatch = trip.dispatch
        nothing = torch.empty(0, dtype=self._dtype, device=self.comm.device)
        answers, replicas = Outputs(nothing, nothing), Outputs(nothing.float(), nothing.float())
        dispatch.arrival.wait()
        with self.comm.together("forward"):
            if self._host is not None and dispatch.links.to[self.comm.rank]:
                trip.hosted = self._host.resolve(dispatch, arrived)
                answers = self._host.pool(trip.hosted, self._answered, trip.training)
            if self._replicas is not None and dispatch.links.to[-1]:
                trip.replicated = self._replicas.resolve(dispatch, weights)
                replicas = self._replicas.operator.pool(
                    trip.replicated, torch.float32, trip.training
                )
        others, own = self._apart(trip, answers.pooled)
        asked = self._asked.take(sum(trip.assembly.pooled_sizes))
        answers = self._carry(trip, Outputs(others, answers.sequences), asked, to_askers=True)
        return trip.assembly.gather(answers, own, replicas)

    def backward(
        self, trip: Trip, grads: Outputs | None, tables_learn: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Keeps the shards' gradients. Returns the marker's, and that of this rank's weights.

        `grads` is `None` where this rank's loss did not use the lookup.
        """
        self.check()
        comm, host, dispatch = self.comm, self._host, trip.dispatch
        replicas_train = trip.replicated is not None and trip.replicated.batch.routing.trains.any()
        replicas = self._replicas if tables_learn and replicas_train else None
        with comm.together("backward", 2 * trip.number + tables_learn) as meeting:
            meeting.own = [grads is not None]
            grads = grads or trip.assembly.with_zeros()
            asked = self._asked.take(sum(trip.assembly.pooled_sizes))
            answered = self._answered.take(comm.size * trip.assembly.own_size)
            others, own = self._apart(trip, answered)
            sent, replica_grads = trip.assembly.scatter(grads, asked, own)
            if replicas is not None and trip.replicated is not None:
                rows = replicas.sum_by_row(dispatch, trip.replicated.batch.weights, replica_grads)
        if not any(meeting.numbers[0]):
            return torch.zeros_like(self.pending.probe) if tables_learn else None, None
        arrived = Outputs(answered, self._carry(trip, sent, others, to_askers=False).sequences)
        summed = None if replicas is None else replicas.share(rows)

        health, weight_grad = self.pending.new_health(), None
        gradients = [(_Source(None), health.new_empty(0))]
        with comm.together("backward") as meeting:
            if trip.weights_learn:
                hosted, weight_grad = self._weight_gradients(trip, arrived, replica_grads)
            if tables_learn and host is not None and trip.hosted is not None:
                packed = host.operator.kernels.pack(trip.hosted.batch, arrived, health)
                gradients = [(_Source(host.operator, trip.hosted, dispatch.bounds_in), packed)]
            if replicas is not None and summed is not None:
                lookup, packed = replicas.pack(summed, health)
                gradients.append((_Source(replicas.operator, lookup), packed))
            meeting.own = [math.isnan(health.item())]
        if weight_grad is not None:
            returned = comm.send(hosted, dispatch.ids_in, dispatch.ids_out).wait()
            if dispatch.origins is not None:
                weight_grad.index_put_((dispatch.origins.to(comm.device),), returned, True)
        if not tables_learn:
            return None, weight_grad
        # An overflow anywhere has to skip the step everywhere, and lower every rank's loss scale.
        if any(meeting.numbers[0]):
            health.fill_(math.nan)
        for gradient in gradients:
            self.pending.arrive(gradient, health.clone())
        return torch.full_like(health, MARKER_GRADIENT), weight_grad

    def set_setting(self, table: int, position: int, value: float | Tensor) -> None:
        for operator, index in self._copies[self.tables[table].name]:
            operator.catalog.set_setting(index, position, value)

    def give_rule(self, table: int, rule: Rule) -> None:
        copies = self._copies[self.tables[table].name]
        with self.comm.together("set_trainable", table):
            for operator, index in copies:
                refuse_state_behind_a_cache(operator.tables[index])
        with self.comm.together("set_trainable", table):
            for operator, index in copies:
                operator.give_rule(index, rule)
        self.rules = (*self.rules[:table], rule, *self.rules[table + 1 :])
        self._row_sums = self._new_row_sums()

    def squared_norm(self, waiting: Waiting) -> Tensor:
        def own(owner: ShardHost | Replicas | None) -> float:
            if owner is not None and (gradients := _waiting_for(owner.operator, waiting)):
                return owner.operator.squared_norm(gradients).item()
            return 0.0

        self.check()
        with self.comm.together("clip_grad_norm_", len(waiting)) as meeting:
            norms = np.array([own(self._host), own(self._replicas)])
            meeting.own = norms.view(np.int64).tolist()
        hosted, replicated = np.array(meeting.numbers, np.int64).view(np.float64).tolist()
        total = (sum(hosted) + replicated[0]) / self.comm.size**2
        return torch.tensor(total, dtype=torch.float64, device=self.comm.device)

    def before_step(self) -> None:
        """With nothing to apply the optimizer skips `step`, while others may be in backward."""
        if not (self._is_closed or self.pending.waiting(warn=True)):
            self.comm.agree("step with no gradient")

    def step(self, waiting: Waiting, scale: Tensor, raises: bool) -> None:
        self.check()
        comm, host, stages = self.comm, self._host, self._row_sums.stages
        scale = scale / comm.size
        hosted = [(own.lookup, own.bounds) for own, _ in waiting if own.bounds is not None]
        spans = host.spans(hosted) if host is not None and stages else []

        def add_sums(sums: Tensor, stage: int) -> None:
            comm.agree("step", len(waiting))
            self._row_sums.add(sums, stage, spans)

        with comm.together("step", len(waiting)):
            if host is None or not hosted:
                for stage in range(1, stages + 1):
                    add_sums(scale.new_empty(0, 0), stage)
            else:
                own = _waiting_for(host.operator, waiting)
                host.operator.step(own, scale, raises, stages, add_sums)
            if self._replicas and (own := _waiting_for(self._replicas.operator, waiting)):
                self._replicas.operator.step(own, scale, raises)

    def rule_state(self) -> dict[str, Tensor]:
        return {}

    def load_rule_state(self, saved: Mapping[str, Tensor]) -> None:
        raise InputError("Sharded tables cannot load a state dict; use longtail.save and load.")

    def check(self, wait: bool = True) -> None:
        if self._is_closed:
            raise InputError("These embeddings were closed; build them again to use them.")
        if self.comm.step_failed:
            raise PeerError(
                "A step did not finish on every rank, so these tables' shards may no longer belong "
                "together. Build them again, and load a checkpoint."
            )

    def move(self, device: torch.device) -> None:
        raise InputError(f"Sharded tables cannot move; build them with device={str(device)!r}.")

    def close(self) -> None:
        owners = [owner for owner in (self._host, self._replicas) if owner is not None]
        self._is_closed, self._host, self._replicas, self.local_shards = True, None, None, []
        self._copies.clear()
        self.pending.drop()
        for owner in owners:
            owner.operator.close()

    def __getstate__(self) -> None:
        raise InputError("Sharded tables cannot be copied or pickled; use longtail.save.")

    def _new_row_sums(self) -> RowSums:
        rules = zip(self.tables, self.rules, strict=True)
        programs = {table.name: trace(rule) for table, rule in rules if rule is not None}
        return RowSums(self._shards.by_rank, programs, self.comm)

    def _hold(self, operator: Operator, named: dict[str, Table], is_primary: bool) -> None:
        for index, table in enumerate(operator.tables):
            self.local_shards.append(LocalShard(operator, index, named[table.name], is_primary))
            self._copies[table.name].append((operator, index))

    def _apart(self, trip: Trip, answered: Tensor) -> Sequence[Tensor]:
        """This rank's pooled answers to the other ranks, and to itself."""
        own = trip.assembly.own_size
        return answered.view(-1).split_with_sizes([own * (self.comm.size - 1), own])

    def _carry(self, trip: Trip, outputs: Outputs, into: Tensor, to_askers: bool) -> Outputs:
        """Carries answers to the ranks that asked, or their gradients the other way."""
        dispatch, comm = trip.dispatch, self.comm
        answered = [trip.assembly.own_size * (rank != comm.rank) for rank in range(comm.size)]
        pooled = answered, trip.assembly.pooled_sizes
        sequences = dispatch.sequences_answered, dispatch.sequences_asked
        direction = 1 if to_askers else -1
        sizes_out, sizes_in = pooled[::direction]
        arrival = comm.send(outputs.pooled, sizes_out, sizes_in, into)
        if dispatch.links.has_sequences:
            sizes_out, sizes_in = sequences[::direction]
            arrived = comm.send(outputs.sequences, sizes_out, sizes_in).wait()
            outputs = outputs._replace(sequences=arrived)
        return outputs._replace(pooled=arrival.wait())

    def _weight_gradients(
        self, trip: Trip, arrived: Outputs, replica_grads: Outputs
    ) -> tuple[Tensor, Tensor]:
        """For the weights that came here, and for this rank's own as far as replicas used them."""
        hosted = torch.empty(0, dtype=torch.float32, device=self.comm.device)
        if self._host is not None and trip.hosted is not None:
            hosted = self._host.operator.weight_gradient(trip.hosted, arrived, trip.training)
        if self._replicas is None or trip.replicated is None:
            return hosted, hosted.new_zeros(len(trip.dispatch.ids))
        operator = self._replicas.operator
        return hosted, operator.weight_gradient(trip.replicated, replica_grads, trip.training)


def _waiting_for(operator: Operator, waiting: Waiting) -> Waiting:
    return [(source.lookup, packed) for source, packed in waiting if source.operator is operator]
