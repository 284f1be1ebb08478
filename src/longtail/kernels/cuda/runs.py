"""Sorts a step's ids into runs on the device. Every size comes from shapes, so nothing waits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longtail.kernels.catalog import Catalog
from longtail.kernels.cuda import grouping, launches
from longtail.kernels.cuda.launches import BLOCK, TableGroup, looping_grid
from longtail.kernels.interface import Gradient


class Runs:
    def __init__(self, catalog: Catalog, gradients: Sequence[Gradient]) -> None:
        self._device = catalog.device
        packs = [packed for _, packed in gradients]
        self._packed = packs[0] if len(packs) == 1 else torch.cat(packs)
        # One more than the ids, for the key that is past every table's.
        self.count = count = sum(batch.slots.numel() for batch, _ in gradients) + 1
        shift = (int(catalog.capacities.max()) - 1).bit_length()
        keys, sources = self._occurrences(catalog, gradients, shift)
        weights = self._weights_of(gradients)
        keys, self.order = torch.sort(keys, stable=True)

        blocks = -(-count // BLOCK)
        counts = self._empty(blocks)
        grouping.count_runs[(blocks,)](keys, count, counts, BLOCK=BLOCK)
        self._sources = torch.empty_like(sources)
        self._weights = None if weights is None else torch.empty_like(weights)
        self._starts, self.slots = self._empty(count + 1), self._empty(count)
        self._window_runs = self._empty(count // grouping.FINE.value + 1)
        self._table_runs = self._empty(2 * len(catalog.tables) + 2).zero_()
        grouping.list_runs[(blocks,)](
            *(keys, count, shift, self.order, counts.cumsum(0), sources, weights),
            *(self._sources, self._weights, self._starts, self.slots),
            *(self._window_runs, self._table_runs),
            BLOCK=BLOCK,
        )

    def summed_for(self, group: TableGroup) -> tuple[Any, ...]:
        """Sums the chunks of the group's long runs. Returns what `run_gradients` needs."""
        tiling = launches.CHUNKS
        constants = tiling.constants(group.dim)
        runs = group.members, self._table_runs, self._starts
        gradients = self._packed, self._sources, self._weights
        sums: list[Tensor] = []
        for chunk in (grouping.FINE.value, grouping.COARSE.value):
            windows = self.count // chunk
            sums.append(self._empty((windows + 1) * group.dim, torch.float32))
            if windows:
                grouping.sum_chunks[looping_grid(windows, constants["TILE"], len(group.members))](
                    *(*runs, self._window_runs, *gradients, sums[0], sums[-1]),
                    CHUNK=chunk,
                    UNROLL=tiling.unroll,
                    **constants,
                )
        return (*runs, *gradients, *sums)

    def _occurrences(
        self, catalog: Catalog, gradients: Sequence[Gradient], shift: int
    ) -> tuple[Tensor, Tensor]:
        past_all = len(catalog.tables) << shift
        keys = self._empty(self.count, _narrowest(past_all)).fill_(past_all)
        sources = self._empty(self.count, _narrowest(len(self._packed)))
        start = packed_start = 0
        for batch, packed in gradients:
            routing, ids = batch.routing, batch.slots.numel()
            if ids:
                grouping.list_occurrences[looping_grid(ids, BLOCK, len(routing.routes))](
                    *(keys[start:], sources[start:], routing.device_routes, catalog.device_entries),
                    *(batch.offsets, batch.slots, routing.batch_size, shift, packed_start),
                    BLOCK=BLOCK,
                )
            start, packed_start = start + ids, packed_start + len(packed)
        return keys, sources

    def _weights_of(self, gradients: Sequence[Gradient]) -> Tensor | None:
        if all(batch.weights is None for batch, _ in gradients):
            return None
        one = self._empty(1, torch.float32).fill_(1)
        parts = [
            one.expand(len(batch.slots)) if batch.weights is None else batch.weights
            for batch, _ in gradients
        ]
        return torch.cat([*parts, one])

    def _empty(self, size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._device)


def _narrowest(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.int64
