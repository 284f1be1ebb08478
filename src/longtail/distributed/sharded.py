"""`ShardedEmbeddings`: `Embeddings`' interface over a process group."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from longtail.core import counts
from longtail.core.errors import InputError
from longtail.core.ids import Ids, as_ids
from longtail.core.table import Table
from longtail.distributed import ddp, row_access
from longtail.distributed.communicator import Communicator, communicator_for, digest
from longtail.distributed.engine import ShardedEngine, Trip
from longtail.distributed.placement import explaining_folders, plan_for, topology_of
from longtail.embeddings import declaration, pruning
from longtail.embeddings.base import TableModule
from longtail.embeddings.output import BagOffsets, Embedded
from longtail.embeddings.selection import DIRECT, Selection
from longtail.embeddings.shards import LocalShard
from longtail.kernels.memory import on_device
from longtail.planner import Plan
from longtail.rules.rule import Rule
from longtail.stores.store import TableStats


class ShardedEmbeddings(TableModule):
    """Tables spread over the ranks of a process group. Gradients are averaged over the ranks.

    Every rank builds it with the same arguments, and makes the same calls in the same order.
    Their batches may differ in size, and may be empty.

    Args:
        plan: From `longtail.plan`. Without one, the module plans for the ranks that it finds.
        exchange_dtype: How rows and their gradients travel. bfloat16 halves the traffic.
        ssd: A folder for the shards that the plan puts on SSD, if their table names none.
        process_group: One that nothing else uses during backward. The default is a new group of
            all ranks.
    """

    _engine: ShardedEngine

    def __init__(
        self,
        tables: Iterable[Table],
        rule: Rule | None,
        *,
        plan: Plan | None = None,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        output_dtype: torch.dtype = torch.float32,
        exchange_dtype: torch.dtype = torch.float32,
        ssd: str | os.PathLike[str] | None = None,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        comm = communicator_for(process_group, declaration.checked_device(device))
        with comm.together("the constructor"):
            checked = declaration.checked_tables(tables)
            rules, seed = declaration.rules_of(checked, rule), declaration.checked_seed(seed)
            output_dtype = declaration.checked_output_dtype(output_dtype)
            if exchange_dtype not in (torch.float32, torch.bfloat16):
                raise InputError(
                    f"exchange_dtype is {exchange_dtype!r}; give torch.float32 or bfloat16."
                )
            if ssd is not None and not (isinstance(ssd, str | os.PathLike) and os.fspath(ssd)):
                raise InputError(
                    f"ssd is {ssd!r}; give a folder's path. An SSD goes in a table's storage."
                )
            if not isinstance(plan, Plan | None):
                raise InputError(
                    f"The plan is a {type(plan).__name__}; make one with longtail.plan."
                )
        _require_agreement(
            comm,
            # A folder's path may differ from host to host.
            tables=[(dataclasses.replace(t, storage=None), type(t.storage)) for t in checked],
            rules=rules,
            seeds=seed,
            plans=plan and plan.shards,
            dtypes=exchange_dtype,
            devices=comm.device.type,  # Messages between GPUs go another way.
        )
        if plan is None:
            topology = topology_of(comm)
            with comm.together("the constructor"):
                plan = plan_for(checked, rule, topology)
            # Hosts with different versions of the planner may have made different plans.
            _require_agreement(comm, plans=plan.shards)
        # If another rank fails, this one lets go of its folders, so that all can try again.
        with contextlib.ExitStack() as on_failure:
            with comm.together("the constructor"):
                plan.check(checked, comm.size)
                with explaining_folders(ssd):
                    engine = ShardedEngine(checked, rules, plan, seed, comm, exchange_dtype, ssd)
                on_failure.callback(engine.close)
            on_failure.pop_all()
        super().__init__(checked, rule, engine, output_dtype)
        self.plan, self.comm = plan, comm
        self.optimizer.register_step_pre_hook(_before_step)
        ddp.keep_gradient(engine.pending)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Ids, *, only: Sequence[str] | None = None) -> Embedded:
        return self._look_up(self._select(only), ids, self.output_dtype)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, ids: Ids, *, only: Sequence[str] | None = None) -> None:
        """Starts a later batch's ids on their way, and their rows loading. It is only a hint."""
        self._engine.prefetch(self._select(only), ids)

    def read_rows(self, table: str, ids: Any) -> dict[str, Tensor]:
        """As `Embeddings.read_rows`. Each rank asks for ids of its own, or for none."""
        with self.comm.together("read_rows"):
            checked = self._checked_ids(table, ids)
        own = self._table_named(table)
        return counts.readable(row_access.read(self._engine, own, checked))

    def write_rows(self, table: str, ids: Any, weight: Any) -> None:
        """As `Embeddings.write_rows`. If ranks give the same id, the lowest rank's row counts."""
        with self.comm.together("write_rows"):
            checked = self._checked_write(table, ids, weight)
        row_access.write(self._engine, self._table_named(table), *checked)

    def prune(
        self,
        table: str,
        *,
        min_uses: int | None = None,
        max_age: int | None = None,
        max_rows: int | None = None,
    ) -> Tensor:
        """As `Embeddings.prune`. Every rank gets all the ids that were removed."""
        comm, limits = self.comm, pruning.Limits(min_uses, max_age, max_rows)

        def share(work: Callable[[], Any]) -> list[Any]:
            with comm.together("prune"):
                result = work()
            return comm.share(result)

        # Before any row goes: blocks of the same rows have to lose the same ones.
        comm.agree("prune", digest((table, limits)))
        with comm.together("prune"):
            shards = self._shards_to_prune(table, limits)
        return pruning.prune(shards, limits, share)

    def stats(self) -> dict[str, TableStats]:
        """Each table's figures, summed over the ranks."""
        self.check()
        return row_access.stats(self._engine)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, selection: Selection, ids: Ids, dtype: torch.dtype) -> Embedded:
        trip = self._engine.start(selection, ids, self._is_learning)
        weights = as_ids(ids).weights
        # Where only other ranks' weights learn, this makes backward come here all the same.
        anchor = torch.empty(0, requires_grad=trip.weights_learn)
        inputs = self._marker, weights, anchor, self._engine, trip, selection
        tie, *outputs = _Lookup.apply(*inputs)  # type: ignore[no-untyped-call]
        ddp.tie_to_outputs(tie)
        pooled, *sequences = (output.to(dtype) for output in outputs)
        given = trip.dispatch.dealt.batch
        bags = BagOffsets(given.features, trip.assembly.batch.offsets, given.offsets)
        return Embedded(selection, pooled, sequences, trip.assembly.routing.sequence_lengths, bags)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _flat_rows(
        self, index: int, ids: Tensor, padding_id: int | None, dtype: torch.dtype
    ) -> Tensor:
        """As one sequence, for which a shard sends only its own rows, not a sum for each id."""
        ids = ids.cpu()
        kept = None if padding_id is None else (ids != padding_id).nonzero()[:, 0]
        values = ids if kept is None else ids[kept]
        sequence = Ids([DIRECT], values, torch.tensor([0, len(values)], device="cpu"))
        rows: Tensor = self._look_up(self._select_table(index, None), sequence, dtype)[DIRECT]
        if kept is None:
            return rows.clone()  # Autograd lets nobody change a split's part in place.
        return rows.new_zeros(len(ids), rows.shape[1]).index_copy_(
            0, on_device(kept, rows.device), rows
        )

    def _learnt_ids(self, table: Table) -> Iterator[Tensor]:
        return row_access.learnt_ids(self._engine, table)

    def local_shards(self) -> list[LocalShard]:
        self.check()
        return self._engine.local_shards

    def has_pending(self) -> bool:
        self.check()
        return super().has_pending()

    def live_weights(self, index: int) -> Tensor:
        raise _no_state_dict()

    def _save_to_state_dict(self, _: Any, prefix: str, *__: Any) -> None:
        if self._has_state_under(prefix):
            raise _no_state_dict()

    _load_from_state_dict = _save_to_state_dict  # type: ignore[assignment]


def _no_state_dict() -> InputError:
    return InputError(
        "Sharded tables have no state dict, because no rank holds them whole; "
        "use longtail.save and longtail.load."
    )


class _Lookup(torch.autograd.Function):
    """Each sequence feature is an output of its own, so that autograd need not join them."""

    @staticmethod
    def forward(
        ctx: Any,
        marker: Tensor,
        weights: Tensor | None,
        anchor: Tensor,
        engine: ShardedEngine,
        trip: Trip,
        selection: Selection,
    ) -> tuple[Tensor, ...]:
        ctx.engine, ctx.trip = engine, trip
        ctx.weights_device = None if weights is None else weights.device
        ctx.set_materialize_grads(False)
        pooled, flat = engine.finish(trip)
        return (
            marker.new_empty(0),
            pooled,
            *selection.split(flat, trip.assembly.routing.sequence_lengths),
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _tie: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        marker_grad, weight_grad = ctx.engine.backward(ctx.trip, grads, ctx.needs_input_grad[0])
        if weight_grad is not None:
            weight_grad = weight_grad.to(ctx.weights_device) if ctx.needs_input_grad[1] else None
        return marker_grad, weight_grad, *[None] * 4


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, *_: object) -> None:
    optimizer._engine.before_step()


def _require_agreement(comm: Communicator, **settings: object) -> None:
    digests = [digest(value) for value in settings.values()]
    first, *others = comm.gather(digests)
    for rank, own in enumerate(others, start=1):
        for name, expected, found in zip(settings, first, own, strict=True):
            if expected != found:
                raise InputError(
                    f"Ranks 0 and {rank} were given different {name}; build ShardedEmbeddings "
                    "with the same arguments on every rank."
                )
