"""Runs a lookup, its backward pass and a step over all ranks. Every method is collective."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longtail.core.block import Block
from longtail.core.errors import InputError, PeerError
from longtail.core.ids import as_ids
from longtail.core.table import Table
from longtail.distributed.assembly import Assembly, BatchTables
from longtail.distributed.communicator import Communicator
from longtail.distributed.dispatch import Dispatch, Dispatcher
from longtail.distributed.host import ShardHost
from longtail.distributed.links import LinkChoices, Shards
from longtail.distributed.messages import Layout
from longtail.distributed.placement import local_tables
from longtail.distributed.row_sums import RowSums
from longtail.distributed.transport import Scratch
from longtail.embeddings.engine import refuse_state_behind_a_cache
from longtail.embeddings.operator import Operator
from longtail.embeddings.pending import MARKER_GRADIENT, PendingGradients, Waiting
from longtail.embeddings.selection import Selection
from longtail.embeddings.shards import LocalShard
from longtail.kernels.memory import Recycler, on_device
from longtail.kernels.routing import FLOATS_A_CACHE_LINE, Outputs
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
    weighted: bool
    weights_learn: bool
    """These two on any rank: they all take part in sending weights, and their gradient."""
    hosted: Lookup | None = None


class _Source(NamedTuple):
    """Where a waiting gradient belongs. A rank with no shards still notes that one is waiting."""

    dispatch: Dispatch
    lookups: dict[ShardHost, Lookup]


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
        self._replicas: ShardHost | None = None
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
                self._host = ShardHost(operator, False, len(tables))
                self._hold(operator, named, is_primary=True)
            if shards := self._shards.replicas:
                own = tables_of(shards, f"replica-{comm.rank}")
                operator = Operator(own, [rule_of[t.name] for t in own], seed, comm.device)
                self._replicas = ShardHost(operator, True, len(tables))
                self._hold(operator, named, is_primary=comm.rank == 0)
            self._batch_tables = BatchTables(tables, comm.device)
        except BaseException:
            self.close()
            raise
        self._row_sums = self._new_row_sums()
        choices = functools.partial(LinkChoices, self.tables, self._shards, comm.rank)
        self._dispatcher = Dispatcher(functools.lru_cache(_SELECTIONS_REMEMBERED)(choices), comm)
        self._outgoing, self._incoming = (Scratch(torch.float32, comm.device) for _ in range(2))
        self._gradients = Recycler(comm.device, None)  # As many as have waited for one step.
        self._everyone, self._itself = range(comm.size), range(comm.rank, comm.rank + 1)
        self._trips, self._is_closed = itertools.count(), False

    def prefetch(self, selection: Selection, batch: object) -> None:
        self.check()
        dispatch = self._dispatcher.prefetch(selection, batch)
        try:
            for host, senders in self._answering(dispatch):
                host.prefetch(dispatch, senders)
        except PeerError:
            raise
        except Exception as error:
            # A hint is not worth another wait for all ranks.
            self._dispatcher.held_errors.append(error)

    def start(self, selection: Selection, batch: object, training: bool) -> Trip:
        self.check()
        dispatch, weighted, weights_learn = self._dispatcher.send(selection, batch, training)
        assembly = Assembly(self._batch_tables, dispatch, as_ids(batch).weights)
        return Trip(next(self._trips), dispatch, assembly, training, weighted, weights_learn)

    def finish(self, trip: Trip) -> Outputs:
        """Answers all ranks' ids, and gathers the answers to this rank's."""
        comm, dispatch, weights, failure = self.comm, trip.dispatch, None, None
        out, back = dispatch.requests.layouts.answers, dispatch.layouts.answers
        if trip.weighted and len(dispatch.links.pooled):
            weights = self._send_weights(trip)
        answers = comm.stage(out.total, self._outgoing)
        try:
            for host, senders in self._answering(dispatch):
                if host is self._host:
                    lookup = trip.hosted = host.resolve(dispatch, senders, weights)
                else:
                    lookup = host.resolve(dispatch, senders)
                host.operator.kernels.pool(lookup.batch, Outputs(answers, answers), trip.training)
        except Exception as error:
            failure = error
        # A failure goes in the notes, unless reading those would make the host wait for its GPU.
        if answers.is_cpu:
            answers.numpy()[out.notes] = failure is not None
        else:
            comm.agree("forward", error=failure)
        asked = self._borrow(answers, out, back)
        if answers.is_cpu and any(own.numpy()[-FLOATS_A_CACHE_LINE] for own in asked):
            comm.agree("forward", error=failure)
        return trip.assembly.gather(asked, trip.weights_learn)

    def backward(
        self, trip: Trip, given: Sequence[Tensor | None], tables_learn: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Keeps the shards' gradients. Returns the marker's, and that of this rank's weights.

        `given` has the pooled output's, then each sequence's; `None` if the loss did not use it.
        """
        self.check()
        comm, dispatch, replicas = self.comm, trip.dispatch, self._replicas
        out, back = dispatch.layouts.gradients, dispatch.requests.layouts.gradients
        lookups = {self._host: trip.hosted} if self._host and trip.hosted else {}
        with comm.together("backward", 2 * trip.number + tables_learn) as meeting:
            meeting.own = [any(own is not None for own in given)]
            pooled, *parts = trip.assembly.with_zeros(given)
            grads = Outputs(pooled, pooled)  # `parts` stand for the second.
            if tables_learn:
                sent, health = comm.stage(out.total, self._outgoing), self.pending.new_health()
                trip.assembly.scatter(grads, parts, sent, health)
                sent[self._places(out.notes)] = health
                arrived = self._gradients.empty((back.total,), torch.float32)
                if replicas and replicas.trains(dispatch.links):
                    lookups[replicas] = replicas.resolve(dispatch, self._everyone)
        if not any(meeting.numbers[0]):
            return torch.zeros_like(self.pending.probe) if tables_learn else None, None
        if tables_learn:
            self._carry(sent, out, back, arrived)
        weight_grad = None
        if trip.weights_learn:
            weight_grad = self._weight_gradient(trip, grads.with_parts(parts))
        if not tables_learn:
            return None, weight_grad
        # An overflow anywhere has to skip the step everywhere, and lower every rank's loss scale.
        health = arrived[self._places(back.notes)].amax(0, keepdim=True)
        self.pending.arrive((_Source(dispatch, lookups), arrived), health)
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
        self.check()
        total = torch.zeros(1, dtype=torch.float64, device=self.comm.device)
        with self.comm.together("clip_grad_norm_", len(waiting)):
            for host in filter(None, (self._host, None if self.comm.rank else self._replicas)):
                if gradients := _waiting_for(host, waiting):
                    total += host.operator.squared_norm(gradients)
        self.comm.add_up(total)
        return total[0] / self.comm.size**2

    def before_step(self) -> None:
        """With nothing to apply the optimizer skips `step`, while others may be in backward."""
        if not (self._is_closed or self.pending.waiting(warn=True)):
            self.comm.agree("step with no gradient")

    def step(self, waiting: Waiting, scale: Tensor, raises: bool) -> None:
        self.check()
        comm, host, stages = self.comm, self._host, self._row_sums.stages
        scale = scale / comm.size
        hosted = [(own.lookups[host], own.dispatch) for own, _ in waiting if host in own.lookups]
        spans = host.spans(hosted) if host and hosted and stages else np.empty((3, 0), np.int64)

        def add_sums(sums: Tensor, stage: int) -> None:
            comm.agree("step", len(waiting))
            self._row_sums.add(sums, stage, spans, self._batch_tables.kernels)

        with comm.together("step", len(waiting)):
            if host is None or not hosted:
                for stage in range(1, stages + 1):
                    add_sums(scale.new_empty(0, 0), stage)
            else:
                host.operator.step(_waiting_for(host, waiting), scale, raises, stages, add_sums)
            if self._replicas and (own := _waiting_for(self._replicas, waiting)):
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

    def _answering(self, dispatch: Dispatch) -> list[tuple[ShardHost, range]]:
        """The holders of rows that the lookup reads, and the ranks that each answers."""
        hosts = (self._host, self._everyone), (self._replicas, self._itself)
        return [(host, ranks) for host, ranks in hosts if host and host.links_of(dispatch.links)]

    def _carry(self, message: Tensor, out: Layout, back: Layout, into: Tensor) -> Tensor:
        if self._dtype == torch.float32:
            return self.comm.carry(message, out.sizes, back.sizes, into)
        return into.copy_(self.comm.carry(message.to(self._dtype), out.sizes, back.sizes))

    def _borrow(self, message: Tensor, out: Layout, back: Layout) -> Sequence[Tensor]:
        if self._dtype == torch.float32:
            return self.comm.borrow(message, out.sizes, back.sizes, self._incoming)
        arrived = self._carry(message, out, back, self._incoming.take(back.total))
        return arrived.split_with_sizes(back.sizes)

    def _places(self, places: np.ndarray) -> Tensor:
        return on_device(torch.from_numpy(places), self.comm.device)

    def _send_weights(self, trip: Trip) -> Tensor:
        """Shards weight the rows that they pool. Every other id gets a weight of one."""
        origins, sizes_out, sizes_in = trip.dispatch.weighted()
        weights = trip.assembly.batch.weights
        if weights is None or origins is None:
            sent = self.pending.probe.new_ones(sum(sizes_out))
        else:
            sent = functional.pad(weights, (0, 1), value=1)[on_device(origins, weights.device)]
        return self.comm.carry(sent, sizes_out, sizes_in)

    def _weight_gradient(self, trip: Trip, grads: Outputs) -> Tensor:
        """Of this rank's weights. Where shards pooled, they work it out and send it back."""
        comm, dispatch, assembly = self.comm, trip.dispatch, trip.assembly
        if not len(dispatch.links.pooled):
            return assembly.weight_gradient(grads)
        out, back = dispatch.layouts.answers, dispatch.requests.layouts.answers
        assembly.scatter_sums(grads, sent := comm.stage(out.total, self._outgoing))
        arrived, hosted = self._carry(sent, out, back, self._incoming.take(back.total)), sent[:0]
        with comm.together("backward"):
            if self._host is not None and trip.hosted is not None:
                both = Outputs(arrived, arrived)
                hosted = self._host.operator.weight_gradient(trip.hosted, both, trip.training)
            total = functional.pad(assembly.weight_gradient(grads), (0, 1))
        origins, sizes_out, sizes_in = dispatch.weighted()
        returned = comm.carry(hosted, sizes_in, sizes_out)
        if origins is not None:
            total.index_put_((on_device(origins, comm.device),), returned, accumulate=True)
        return total[:-1]


def _waiting_for(host: ShardHost, waiting: Waiting) -> Waiting:
    return [(own.lookups[host], packed) for own, packed in waiting if host in own.lookups]
