"""Cached tables whose rows are in a folder, under either engine."""

import contextlib
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from longtail.core.storage import SSD, SsdEngine
from longtail.stores.backing import engine_named
from longtail.stores.cached import CachedStore
from longtail.stores.folder import ROWS, STAGING, Folder, TableProgress, describe
from longtail.stores.host import HostBacking
from longtail.stores.mover import Share

# State that lives in memory is parked under its table's prefix plus this while the folder is shut.
STATE_PREFIX = 0x8000
_ROWS_AT_ONCE = 1 << 14


class SsdStore(CachedStore):
    engine: SsdEngine
    path: Path

    @property
    def stored_rows(self) -> dict[int, int]:
        """By prefix."""
        return {prefix: int(self.tallies.learnt[at]) for at, prefix in self.prefixes.items()}

    def snapshot(self) -> contextlib.AbstractContextManager[list[Path]]:
        """Lends the files of a copy of all that these tables keep on disk."""
        for cache in self.caches:
            cache.flush()
        return self._disk.snapshot(self.path / STAGING)

    def replace_rows(self, fill: Callable[[Path], None], stored_rows: Mapping[int, int]) -> None:
        """Takes the files that `fill` puts in a folder, a snapshot of these tables, as its own."""
        self.before_change()
        staging = self.path / STAGING
        try:
            staging.mkdir()
            fill(staging)
            with self.threads.all_or_nothing():
                for cache in self.caches:
                    cache.empty()
                self._disk.close()
                self._folder.delete_rows()
                staging.rename(self.path / ROWS)
                self._attach(create=False)
                for table, prefix in self.prefixes.items():
                    self.tallies.learnt[table] = stored_rows[prefix]
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def close_backing(self) -> None:
        """Leaves the folder whole, unless rows were lost or a load was cut short."""
        with self._resources:
            self._resources.callback(super().close_backing)
            is_spoilt = self.threads.failure_is_known or self.is_half_loaded
            if self._folder.is_in_use and not is_spoilt:
                self._write_everything()

    def _write_everything(self) -> None:
        for cache in self.caches:
            cache.flush()
        if self._state is not None:
            for prefix in self.prefixes.values():
                if self._folder.progress is not None:
                    self._disk.clear(STATE_PREFIX + prefix)
                for ids, records in self._state.scan(prefix, _ROWS_AT_ONCE):
                    if records.size:
                        self._disk.put(np.full(len(ids), STATE_PREFIX + prefix), ids, records)
        self._disk.flush()
        progress = [self._progress(table) for table in self.prefixes]
        self._folder.mark_closed(progress, self._disk.sequence)

    def before_change(self) -> None:
        # Not on opening: a process that only reads may be killed, and the folder stays whole.
        if not self._folder.is_in_use:
            self.threads.check()
            self._folder.mark_in_use()

    def open_backing(self) -> None:
        catalog = self.catalog
        ssd = catalog.tables[self.tables[0]].storage
        assert isinstance(ssd, SSD)
        self.holds_whole_rows = ssd.offload_state
        # Sorted, so that the order in which tables are declared does not matter.
        ordered = sorted(self.tables, key=lambda at: (catalog.tables[at].name, catalog.blocks[at]))
        self.prefixes = {table: prefix for prefix, table in enumerate(ordered)}
        self._folder = Folder(ssd, [describe(catalog, table) for table in ordered])
        self.engine, self.path = self._folder.engine, self._folder.path
        with contextlib.ExitStack() as resources:
            resources.callback(self._folder.release)
            if is_new := self._folder.progress is None:
                self._folder.mark_in_use()
                self._folder.delete_rows()
            self._attach(create=is_new)
            resources.callback(lambda: self._disk.close())  # A load may replace it.
            if not is_new:
                self._resume()
            self._resources = resources.pop_all()

    def _attach(self, create: bool) -> None:
        """Opens the engine, and puts it behind the caches, with memory for any state it lacks."""
        prefixes = np.zeros(len(self.catalog.tables), np.int64)
        widths, state_widths = {}, {}
        for table, prefix in self.prefixes.items():
            offsets = self.cache_of[table].layout.record_offsets
            prefixes[table], widths[prefix] = prefix, offsets[-1 if self.holds_whole_rows else 1]
            state_widths[prefix] = offsets[-1] - widths[prefix]
        self._state = None if self.holds_whole_rows else HostBacking(state_widths)
        if self._state is not None:
            widths |= {STATE_PREFIX + prefix: own for prefix, own in state_widths.items()}
        self._disk = engine_named(self.engine)(self.path / ROWS, widths, create)
        for cache in self.caches:
            on_disk = widths[self.prefixes[cache.tables[0]]]
            cache.mover.shares = [Share(self._disk, prefixes, 0, on_disk)]
            if self._state is not None and on_disk < cache.record_bytes:
                cache.mover.shares.append(Share(self._state, prefixes, on_disk, cache.record_bytes))

    def _resume(self) -> None:
        self._folder.check_sequence(self._disk.sequence)
        for table, progress in zip(self.prefixes, self._folder.progress or [], strict=True):
            self.catalog.set_origin(table, progress.seed, progress.init)
            self.catalog.set_step(table, progress.step)
            self.tallies.learnt[table] = progress.learnt
        if self._state is not None:
            for prefix in self.prefixes.values():
                for ids, records in self._disk.scan(STATE_PREFIX + prefix, _ROWS_AT_ONCE):
                    self._state.put(np.full(len(ids), prefix), ids, records)

    def _progress(self, table: int) -> TableProgress:
        step, learnt = int(self.catalog.steps[table]), int(self.tallies.learnt[table])
        return TableProgress(*self.catalog.origins[table], step, learnt)
