"""Tables behind a cache of a set size. This file keeps them in host memory; ssd.py, on disk."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import CapacityError, IdError
from longtail.core.sizes import format_bytes
from longtail.kernels import faults
from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu.cache import MAX_TABLES, WANTED
from longtail.kernels.interface import ABSENT, KernelBatch, Kernels
from longtail.kernels.memory import CPU, device_memory
from longtail.stores.budget import CacheBudget
from longtail.stores.cache import Cache, OutOfRange, Tallies
from longtail.stores.footprint import cache_bytes
from longtail.stores.host import HostBacking
from longtail.stores.io_threads import IoThreads
from longtail.stores.mover import Share
from longtail.stores.records import from_records
from longtail.stores.segments import (
    chosen_among,
    number_rows,
    segment_array,
    segment_of,
    segments_of,
)
from longtail.stores.signals import signals_deferred
from longtail.stores.slab import Rows
from longtail.stores.store import CacheStats, Lookup, Store, TableStats

_MOST_HINTS = 4


class CachedStore(Store):
    def __init__(self, catalog: Catalog, kernels: Kernels, tables: Sequence[int]) -> None:
        super().__init__(catalog, kernels, tables)
        storage = catalog.tables[tables[0]].storage
        assert storage is not None
        self._size, self._budget = storage.cache, CacheBudget(catalog, tables)
        share = self._budget.share_within(storage.cache)
        self._refuse_what_cannot_fit(share)
        self.tallies, self.threads = Tallies(catalog), IoThreads(catalog.device)
        self._user = threading.get_ident()
        self._hints: deque[KernelBatch] = deque(maxlen=_MOST_HINTS)
        try:
            self.caches = [
                Cache(
                    catalog, own, self._budget.capacity(layout, share), self.threads, self.tallies
                )
                for layout, own in self._budget.groups.items()
            ]
            self.cache_of = {table: cache for cache in self.caches for table in cache.tables}
            self.open_backing()
        except BaseException:
            self.threads.stop()
            raise
        self._chosen = {own: chosen_among(len(catalog.tables), own.tables) for own in self.caches}
        catalog.publish()

    def find(self, lookup: Lookup, ids: Tensor) -> None:
        self._user = threading.get_ident()
        for _ in range(len(self._hints)):
            with contextlib.suppress(IdError):  # That batch's own lookup will say so.
                self.prefetch(self._hints.popleft())
        self._find(lookup, is_lookup=True)

    def refresh(self, lookup: Lookup) -> bool:
        self._find(lookup, is_lookup=False)
        return True

    def prefetch(self, host: KernelBatch) -> None:
        self.threads.check()
        if threading.get_ident() != self._user:
            # It could take slots from under a running kernel, so it waits for the next lookup.
            self._hints.append(host)
            return
        for cache, segments in self._segments(host):
            try:
                cache.prefetch(segments, host.ids)
            except OutOfRange as stray:
                raise self._bad_id(host, cache, stray) from None

    def admit(self, lookups: Sequence[Lookup], keep: bool) -> Iterable[list[Tensor]]:
        hosts, too_small = [lookup.host for lookup in lookups], []
        for cache, chosen in self._chosen.items():
            users = [lookup for lookup in lookups if lookup.host.routing.trains @ chosen]
            if not users:
                continue
            if keep:
                self.before_change()
            if all(cache in own.found and cache.still_holds(own.found[cache]) for own in users):
                held = [
                    (own.found[cache], segments_of([own.host], chosen), own.host.routing.trains)
                    for own in users
                ]
                cache.admit(held, keep)
                continue
            segments = segments_of(hosts, chosen, only_trained=True)
            if not cache.bring(segments):
                too_small.append(cache)
                for segment in segments:
                    segment_array(segment, "slots").fill(ABSENT)
            else:
                cache.enter_step(segments, keep)
        return (slots for cache in too_small for slots in self._passes(cache, hosts, keep))

    def read(self, table: int, ids: Tensor) -> dict[str, Tensor]:
        cache = self.cache_of[table]
        chunks = torch.split(ids, cache.rows_at_once)
        parts = [cache.slab.read(self._bring(table, own)) for own in chunks]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def write(self, table: int, ids: Tensor, rows: Rows) -> None:
        cache = self.cache_of[table]
        self.before_change()
        for start in range(0, len(ids), cache.rows_at_once):
            span = slice(start, start + cache.rows_at_once)
            slots = self._bring(table, ids[span])
            cache.mark_written()
            cache.slab.write(slots, {name: values[span] for name, values in rows.items()})

    def scan(
        self, table: int, rows_at_once: int, ascending: bool = False
    ) -> Iterator[tuple[Tensor, Rows]]:
        cache = self.cache_of[table]
        cache.flush()
        for ids, records in cache.mover.scan(table, rows_at_once, ascending):
            yield torch.from_numpy(ids), from_records(cache.layout, records)

    def remove(self, table: int, ids: Tensor) -> None:
        self.before_change()
        self.cache_of[table].remove(table, ids.numpy())

    def reset(self, table: int) -> None:
        self.before_change()
        self.cache_of[table].clear(table)

    def stats(self, table: int) -> TableStats:
        cache, tallies = self.cache_of[table], self.tallies
        size = cache_bytes(cache.layout, cache.capacity) // len(cache.tables)
        for backing, prefixes, _, _ in cache.mover.shares:
            size += backing.bytes_in_memory(int(prefixes[table]))
        return TableStats(
            self.catalog.tables[table].rows or int(tallies.learnt[table]),
            size,
            CacheStats(
                cache.capacity,
                int(tallies.lookups[table]),
                int(tallies.misses[table]),
                int(tallies.rows_read[table]) * cache.record_bytes,
                int(tallies.rows_written[table]) * cache.record_bytes,
            ),
        )

    def close(self) -> None:
        if self.threads.is_forked:
            return
        if self.threads.is_current_thread:
            # The garbage collector has struck in a background thread, which closing waits for.
            threading.Thread(target=self.close, daemon=False).start()
            return
        with signals_deferred():
            self.close_backing()

    def close_backing(self) -> None:
        self.threads.stop()

    def before_change(self) -> None:
        """Called before any row, step count or origin changes."""

    def open_backing(self) -> None:
        """Puts backings behind the caches."""
        backing = HostBacking({at: cache.record_bytes for at, cache in self.cache_of.items()})
        prefixes = np.arange(len(self.catalog.tables))
        for cache in self.caches:
            cache.mover.shares = [Share(backing, prefixes, 0, cache.record_bytes)]

    def _segments(self, host: KernelBatch) -> Iterator[tuple[Cache, np.ndarray]]:
        """For each cache that the batch reads."""
        for cache, chosen in self._chosen.items():
            if len(segments := segments_of([host], chosen)):
                yield cache, segments

    def _bad_id(self, host: KernelBatch, cache: Cache, stray: OutOfRange) -> IdError:
        reading = [own for own in host.routing.readings if own.table in cache.tables][stray.segment]
        return faults.bad_id(self.catalog.tables[reading.table], reading.feature, stray.id)

    def _find(self, lookup: Lookup, is_lookup: bool) -> None:
        for cache, segments in self._segments(lookup.host):
            try:
                found = cache.find(segments, lookup.found.get(cache), is_lookup)
            except OutOfRange as stray:
                raise self._bad_id(lookup.host, cache, stray) from None
            if found is None:
                raise self._too_small(lookup.host)
            lookup.found[cache] = found

    def _too_small(self, host: KernelBatch) -> CapacityError:
        counts = {cache: number_rows(segments)[0] for cache, segments in self._segments(host)}
        sizes = {own: self._budget.bytes_to_hold(own.layout, rows) for own, rows in counts.items()}
        cache = max(sizes, key=sizes.__getitem__)
        names = [self.catalog.tables[table].name for table in cache.tables]
        return CapacityError.of(
            f"This batch has {counts[cache]:,} distinct rows of the tables {names}, and a cache "
            f"of {format_bytes(self._size)} holds {cache.capacity:,}.",
            f"Use smaller batches, or give at least cache={sizes[cache]}.",
            least_cache=sizes[cache],
        )

    def _passes(
        self, cache: Cache, hosts: Sequence[KernelBatch], keep: bool
    ) -> Iterator[list[Tensor]]:
        """Takes the rows of accumulated batches a cacheful at a time."""
        twins = [
            KernelBatch(host.routing, host.offsets, None, torch.empty_like(host.slots), host.ids)
            for host in hosts
        ]
        segments = segments_of(twins, self._chosen[cache], only_trained=True)
        count, numbers = number_rows(segments)
        for turn in range(-(-count // cache.capacity)):
            for twin in twins:
                twin.slots.fill_(ABSENT)
            for segment, own in zip(segments, numbers, strict=True):
                segment_array(segment, "slots")[own // cache.capacity == turn] = WANTED
            cache.bring(segments, only_wanted=True)
            cache.enter_step(segments, keep)
            yield [twin.slots for twin in twins]

    def _bring(self, table: int, ids: Tensor) -> Tensor:
        ids = ids.to(CPU).contiguous()
        slots = torch.empty(len(ids), dtype=torch.int32, device=CPU)
        fits = self.cache_of[table].bring(segment_of(table, ids, slots), counted=False)
        assert fits
        return slots

    def _refuse_what_cannot_fit(self, share: int) -> None:
        catalog, names = self.catalog, [self.catalog.tables[table].name for table in self.tables]
        if len(catalog.tables) > MAX_TABLES:
            raise CapacityError(f"A module with a cache can have at most {MAX_TABLES:,} tables.")
        if share == 0:
            raise CapacityError.of(
                f"A cache of {format_bytes(self._size)} cannot hold a row of each of the tables "
                f"{names}.",
                "It needs room for all the distinct rows of a batch; try cache='1GB'.",
                least_cache=0,
            )
        if self._budget.bytes_at(share) > (available := device_memory(catalog.device)):
            raise CapacityError.of(
                f"The cache of the tables {names} is {format_bytes(self._size)}, and "
                f"{catalog.device} has {format_bytes(available)}.",
                "Give a smaller cache.",
                most_cache=available,
            )
