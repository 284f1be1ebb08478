"""The one operator: it joins stores, which find slots, to kernels, which work on them."""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from longtail.core.block import Block
from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.core.storage import SSD
from longtail.core.table import Table
from longtail.embeddings.pending import Waiting
from longtail.embeddings.router import Router
from longtail.embeddings.selection import Selection
from longtail.kernels import kernels_for
from longtail.kernels.catalog import MAX_SLOTS, Catalog, signature_of
from longtail.kernels.cpu.backend import checked_offsets
from longtail.kernels.interface import ABSENT, Gradient, KernelBatch, capturing
from longtail.kernels.memory import CPU, Recycler, copy_to, on_device, with_memory
from longtail.kernels.routing import Outputs, Routing
from longtail.rules.rule import Rule
from longtail.stores.cached import CachedStore
from longtail.stores.fixed import FixedStore
from longtail.stores.growing import GrowingStore
from longtail.stores.ssd import SsdStore
from longtail.stores.store import Lookup, Store

_FOUND_ON_DEVICE = ABSENT - 1


AddSums = Callable[[Tensor, int], None]
"""Adds other blocks' parts to one stage's sums over the row; see `Kernels.sum_stage`."""


def _store_type(table: Table) -> type[Store]:
    if isinstance(table.storage, SSD):
        return SsdStore
    if table.storage is not None:
        return CachedStore
    return GrowingStore if table.rows is None else FixedStore


class Operator:
    """All of a module's tables on one device. `rules[i]` is `None` for a frozen table.

    With `blocks`, each table is that share of a larger one.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        rules: Sequence[Rule | None],
        seed: int,
        device: torch.device,
        blocks: Sequence[Block] | None = None,
    ) -> None:
        self.tables, self.rules, self.device = tuple(tables), tuple(rules), device
        members: dict[tuple[type[Store], object], list[int]] = {}
        for index, table in enumerate(tables):
            members.setdefault((_store_type(table), table.storage), []).append(index)
        self.lock = threading.RLock()
        """Held while slots are in use, since another thread's step may move the rows."""
        opened = contextlib.ExitStack()
        # A module that is dropped, or still open at exit, leaves its folders whole too.
        self.close = weakref.finalize(self, opened.close)
        with torch.inference_mode(False), torch.device(CPU):
            self.catalog = Catalog(tables, rules, blocks or [Block(t.dim) for t in tables], device)
            for index, table in enumerate(tables):
                self.catalog.set_origin(index, seed, table.init)
            self.kernels = kernels_for(self.catalog)
            self.router = Router(self.catalog)
            try:
                stores = [
                    opened.enter_context(contextlib.closing(kind(self.catalog, self.kernels, own)))
                    for (kind, _), own in members.items()
                ]
            except BaseException:
                self.close()
                raise
        self.store_of = {table: store for store in stores for table in store.tables}
        self._host_stores = [store for store in stores if store.resolves_on_host]
        self._device_stores = [store for store in stores if not store.resolves_on_host]
        self._pooled, self._sequences = Recycler(device), Recycler(device)
        self.has_cache = any(table.storage is not None for table in tables)
        self._retired: list[object] = []
        """Memory whose addresses a CUDA graph may still hold."""

    @property
    def never_waits(self) -> bool:
        """Whether lookups and steps run without the host ever waiting for the device."""
        return self.kernels.asynchronous and not self._host_stores

    def resolve(
        self, routing: Routing, ids: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Lookup:
        """Checks a batch, copies what a later step needs of it, and finds its slots."""
        self.kernels.check(wait=False)
        if (count := ids.numel()) > MAX_SLOTS:
            raise InputError(f"A batch can hold at most {MAX_SLOTS:,} ids; use smaller batches.")
        ids, offsets = with_memory(ids), with_memory(offsets)
        if capturing(self.device):
            self._refuse_what_cannot_replay(ids, offsets, weights)
        if weights is not None:
            if weights.shape != ids.shape:
                raise InputError(
                    f"There are {weights.numel()} weights for {count} ids; give one each."
                )
            weights = copy_to(with_memory(weights.detach()), self.device, torch.float32)
        # The host checks first if it can: it raises at once, and leaves no fault on the device.
        has_twin = self._host_stores and self.kernels.asynchronous
        host = self._host_twin(routing, ids, offsets) if has_twin else None
        slots = torch.empty(count, dtype=torch.int32, device=self.device)
        batch = KernelBatch(routing, self.kernels.checked_offsets(offsets, count), weights, slots)
        if self._host_stores:
            batch.ids = copy_to(ids, self.device, torch.int64)
            self.catalog.start_admission()
        lookup = Lookup(batch, host or batch)
        for store in self._device_stores + self._host_stores:
            store.find(lookup, ids)
        self._send_slots(lookup)
        return lookup

    def pool(self, lookup: Lookup, dtype: torch.dtype, training: bool) -> Outputs:
        routing = lookup.batch.routing
        outputs = Outputs(
            self._pooled.empty((routing.batch_size, routing.pooled_width), dtype),
            self._sequences.empty((routing.sequence_elements,), dtype),
        )
        self.kernels.pool(lookup.batch, outputs, training)
        return outputs

    def weight_gradient(self, lookup: Lookup, grads: Outputs, training: bool) -> Tensor:
        with self.lock:
            if sum(store.refresh(lookup) for store in self._host_stores):
                self._send_slots(lookup)
            return self.kernels.weight_gradient(lookup.batch, grads, training)

    def prefetch(self, selection: Selection, ids: Ids) -> None:
        if self.has_cache:
            if capturing(self.device):
                self._refuse_what_cannot_replay()
            with self.lock:
                self.prefetch_routed(self.router.route(selection, ids), ids.values, ids.offsets)

    def prefetch_routed(self, routing: Routing, ids: Tensor, offsets: Tensor) -> None:
        host = self._host_twin(routing, ids, offsets)
        for store in self._host_stores:
            store.prefetch(host)

    def squared_norm(self, waiting: Waiting) -> Tensor:
        self.catalog.start_admission()
        first, *others = map(self.kernels.squared_norm, self._passes(waiting, keep=False))
        return sum(others, first)

    def step(
        self,
        waiting: Waiting,
        scale: Tensor,
        raises: bool,
        stages: int = 0,
        add_sums: AddSums | None = None,
    ) -> None:
        """`waiting` pairs each lookup with its packed gradient, which `scale` multiplies.

        Where blocks of columns share sums, `add_sums` is called after each of `stages`. Where ids
        are resolved on the host, the caller has read `scale` there, and so every fault is known.
        """
        self.kernels.check(wait=False)
        self.catalog.start_admission()
        # Making room for new rows can fail, so it comes before the step is counted.
        passes, sums = self._passes(waiting, keep=True), None
        routings = [lookup.batch.routing for lookup, _ in waiting]
        self.kernels.count_step(routings, scale, raises)
        self.catalog.count_on_host(routing.trains for routing in routings)
        for stage in range(1, stages + 1):
            assert add_sums is not None
            sums = self._new_sums(waiting) if sums is None else sums
            for gradients in passes:
                self.kernels.sum_stage(gradients, scale, sums, stage)
            add_sums(sums, stage)
            passes = self._passes(waiting, keep=True)
        for gradients in passes:
            self.kernels.update(gradients, scale, sums)

    def give_rule(self, table: int, rule: Rule) -> None:
        """Adds the rule's state to a frozen table that lies in the device's memory."""
        catalog = self.catalog
        self.kernels.check(wait=True)
        signature = signature_of(self.tables[table], rule, catalog.blocks[table].full_dim)
        with self.lock, torch.inference_mode(False), torch.device(CPU):
            self._retired.append((self.kernels, catalog.settings))
            self.store_of[table].add_fields(table, signature.layout)
            catalog.give_rule(table, signature, rule)
            catalog.publish()
            self.rules = (*self.rules[:table], rule, *self.rules[table + 1 :])
            self.kernels = kernels_for(catalog)
            for store in self.store_of.values():
                store.kernels = self.kernels

    def _new_sums(self, waiting: Waiting) -> Tensor:
        programs = [own.program for own in self.catalog.signatures if own.program is not None]
        count = max((len(program.sums) for program in programs), default=0)
        ids = sum(lookup.batch.slots.numel() for lookup, _ in waiting)
        return torch.zeros(count, ids, dtype=torch.float32, device=self.device)

    def _passes(self, waiting: Waiting, keep: bool) -> Iterator[list[Gradient]]:
        """Gives every row a slot in one pass, or in several if a cache cannot hold them all."""
        # A graph that is retained brings the same lookup more than once.
        lookups = list({id(lookup): lookup for lookup, _ in waiting}.values())
        if sum(lookup.batch.slots.numel() for lookup, _ in waiting) > MAX_SLOTS:
            raise InputError(f"A step can take at most {MAX_SLOTS:,} ids; step more often.")
        further = [store.admit(lookups, keep) for store in self._host_stores]
        for lookup in lookups:
            self._send_slots(lookup)

        def with_slots(all_slots: list[Tensor]) -> list[Gradient]:
            batches = {
                id(lookup): dataclasses.replace(lookup.batch, slots=on_device(slots, self.device))
                for lookup, slots in zip(lookups, all_slots, strict=True)
            }
            return [Gradient(batches[id(lookup)], packed) for lookup, packed in waiting]

        first = [Gradient(lookup.batch, packed) for lookup, packed in waiting]
        return itertools.chain([first], map(with_slots, itertools.chain(*further)))

    def _refuse_what_cannot_replay(self, *parts: Tensor | None) -> None:
        if self._host_stores:
            raise InputError(
                "A CUDA graph can hold only fixed tables in the GPU's memory, because other "
                "tables look their ids up on the host. Give every table `rows`."
            )
        if any(own is not None and own.device != self.device for own in parts):
            raise InputError(
                f"These ids are not all on {self.device}, so every replay of a CUDA graph would "
                "use the ones that it captured. Move them there first, and copy each batch into "
                "them."
            )

    def _host_twin(self, routing: Routing, ids: Tensor, offsets: Tensor) -> KernelBatch:
        if not (ids.is_cpu or offsets.is_cpu):  # One copy, so one wait.
            both = torch.cat([ids, offsets]).to(CPU)
            ids, offsets = both[: len(ids)], both[len(ids) :]
        host_ids = copy_to(with_memory(ids), CPU, torch.int64)
        slots = torch.full((len(ids),), _FOUND_ON_DEVICE, dtype=torch.int32, device=CPU)
        return KernelBatch(routing, checked_offsets(offsets, len(ids)), None, slots, host_ids)

    def _send_slots(self, lookup: Lookup) -> None:
        if lookup.host is not lookup.batch:
            sent, slots = copy_to(lookup.host.slots, self.device), lookup.batch.slots
            torch.where(sent == _FOUND_ON_DEVICE, slots, sent, out=slots)
