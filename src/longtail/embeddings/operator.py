"""The one operator: it joins stores, which find slots, to kernels, which work on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.table import Table
from longtail.embeddings.router import Router
from longtail.kernels import kernels_for
from longtail.kernels.catalog import MAX_SLOTS, Catalog
from longtail.kernels.cpu.backend import checked_offsets
from longtail.kernels.interface import ABSENT, Batch, Gradient, capturing
from longtail.kernels.memory import CPU
from longtail.kernels.routing import Outputs, Routing
from longtail.rules.rule import Rule
from longtail.stores.fixed import FixedStore
from longtail.stores.growing import GrowingStore
from longtail.stores.store import Lookup, Store

_FOUND_ON_DEVICE = ABSENT - 1


def _store_type(table: Table) -> type[Store]:
    return GrowingStore if table.rows is None else FixedStore


class Operator:
    """All of a module's tables on one device. `rules[i]` is `None` for a frozen table."""

    def __init__(
        self, tables: Sequence[Table], rules: Sequence[Rule | None], seed: int, device: torch.device
    ) -> None:
        self.tables, self.rules, self.device = tuple(tables), tuple(rules), device
        with torch.inference_mode(False), torch.device(CPU):
            self.catalog = Catalog(tables, rules, device)
            for index, table in enumerate(tables):
                self.catalog.set_origin(index, seed, table.init)
            self.kernels = kernels_for(self.catalog)
            self.router = Router(self.catalog)
            kinds = [_store_type(table) for table in tables]
            stores = {
                kind: kind(
                    self.catalog, self.kernels, [i for i, k in enumerate(kinds) if k is kind]
                )
                for kind in dict.fromkeys(kinds)
            }
        self.store_of = [stores[kind] for kind in kinds]
        self._host_stores = [store for store in stores.values() if store.resolves_on_host]
        self._device_stores = [store for store in stores.values() if not store.resolves_on_host]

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
        if weights is not None:
            weights = weights.detach().to(self.device, torch.float32, copy=True).contiguous()
        # The host checks first if it can: it raises at once, and leaves no fault on the device.
        has_twin = self._host_stores and self.kernels.asynchronous
        host = self._host_twin(routing, ids, offsets) if has_twin else None
        slots = torch.empty(count, dtype=torch.int32, device=self.device)
        batch = Batch(routing, self.kernels.checked_offsets(offsets, count), weights, slots)
        if self._host_stores:
            batch.ids = ids.to(self.device, torch.int64, copy=True).contiguous()
        lookup = Lookup(batch, host or batch)
        for store in self._device_stores + self._host_stores:
            store.find(lookup, ids)
        self._send_slots(lookup)
        return lookup

    def pool(self, lookup: Lookup, dtype: torch.dtype, training: bool) -> Outputs:
        routing = lookup.batch.routing
        outputs = Outputs(
            torch.empty(routing.batch_size, routing.pooled_width, dtype=dtype, device=self.device),
            torch.empty(routing.sequence_elements, dtype=dtype, device=self.device),
        )
        self.kernels.pool(lookup.batch, outputs, training)
        return outputs

    def weight_gradient(self, lookup: Lookup, grads: Outputs, training: bool) -> Tensor:
        if any([store.refresh(lookup) for store in self._host_stores]):  # noqa: C419 - ask all
            self._send_slots(lookup)
        return self.kernels.weight_gradient(lookup.batch, grads, training)

    def squared_norm(self, pending: Sequence[tuple[Lookup, Tensor]]) -> Tensor:
        return self.kernels.squared_norm(self._admit(pending, keep=False))

    def step(self, pending: Sequence[tuple[Lookup, Tensor]], scale: Tensor, raises: bool) -> None:
        """`pending` pairs each lookup with its packed gradient, which `scale` multiplies."""
        self.kernels.check(wait=not self.never_waits)
        gradients = self._admit(pending, keep=True)
        self.kernels.count_step(scale, raises)
        self.kernels.update(gradients, scale)

    def close(self) -> None:
        for store in self._device_stores + self._host_stores:
            store.close()

    def _admit(self, pending: Sequence[tuple[Lookup, Tensor]], keep: bool) -> list[Gradient]:
        # A graph that is retained brings the same lookup more than once.
        lookups = list({id(lookup): lookup for lookup, _ in pending}.values())
        if sum(lookup.batch.slots.numel() for lookup, _ in pending) > MAX_SLOTS:
            raise InputError(f"A step can take at most {MAX_SLOTS:,} ids; step more often.")
        for store in self._host_stores:
            store.admit(lookups, keep)
        for lookup in lookups:
            self._send_slots(lookup)
        return [Gradient(lookup.batch, packed) for lookup, packed in pending]

    def _host_twin(self, routing: Routing, ids: Tensor, offsets: Tensor) -> Batch:
        if capturing(self.device):
            raise InputError(
                "A CUDA graph can hold only fixed tables in the GPU's memory, because other "
                "tables look their ids up on the host. Give every table `rows`."
            )
        host_ids = ids.to(CPU, torch.int64, copy=True).contiguous()
        slots = torch.full((len(ids),), _FOUND_ON_DEVICE, dtype=torch.int32, device=CPU)
        return Batch(routing, checked_offsets(offsets, len(ids)), None, slots, host_ids)

    def _send_slots(self, lookup: Lookup) -> None:
        if lookup.host is not lookup.batch:
            sent, slots = lookup.host.slots.to(self.device), lookup.batch.slots
            torch.where(sent == _FOUND_ON_DEVICE, slots, sent, out=slots)
