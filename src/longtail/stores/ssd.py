"""Cached tables whose rows are in a RocksDB folder."""

import contextlib
from pathlib import Path

import numpy as np

from longtail.core.storage import SSD
from longtail.stores.cached import CachedStore
from longtail.stores.folder import ROWS, Folder, Progress, describe
from longtail.stores.rocks import Database, RocksShelf
from longtail.stores.shelf import MemoryShelf, Shelf

# State that lives in memory is parked under its table's prefix plus this while the folder is shut.
STATE_PREFIX = 0x8000
_ROWS_AT_ONCE = 1 << 14


class SsdStore(CachedStore):
    def snapshot(self, folder: Path) -> None:
        """Makes `folder` a RocksDB checkpoint of all that these tables keep on disk."""
        for cache in self._caches:
            cache.flush()
        self._database.snapshot(folder)

    def _close(self) -> None:
        """Leaves the folder whole, unless rows were lost or a load was cut short."""
        with self._resources:
            self._resources.callback(super()._close)
            is_spoilt = self._traffic.failure_is_known or self.is_half_loaded
            if self._folder.is_in_use and not is_spoilt:
                self._write_everything()

    def _write_everything(self) -> None:
        for cache in self._caches:
            cache.flush()
        if self._in_memory is not None:
            for table in self.tables if self._folder.progress is not None else ():
                self._parked_state.clear(table)
            self._copy_state(self._in_memory, self._parked_state)
        self._database.flush()
        progress = [self._progress(table) for table in self.prefixes]
        self._folder.mark_closed(progress, self._database.sequence)

    def _before_change(self) -> None:
        # Not on opening: a process that only reads may be killed, and the folder stays whole.
        if not self._folder.is_in_use:
            self._traffic.check()
            self._folder.mark_in_use()

    def _open(self) -> None:
        catalog = self.catalog
        ssd = catalog.tables[self.tables[0]].storage
        assert isinstance(ssd, SSD)
        self.holds_whole_rows = ssd.offload_state
        # Sorted, so that the order in which tables are declared does not matter.
        ordered = sorted(self.tables, key=lambda at: (catalog.tables[at].name, catalog.blocks[at]))
        self.prefixes = {table: prefix for prefix, table in enumerate(ordered)}
        self._folder = Folder(ssd, [describe(catalog, table) for table in ordered])
        with contextlib.ExitStack() as resources:
            resources.callback(self._folder.release)
            if is_new := self._folder.progress is None:
                self._folder.mark_in_use()
            self._database = Database(ssd.path / ROWS, create=is_new)
            resources.callback(self._database.close)
            self._arrange_shelves()
            if not is_new:
                self._resume()
            self._resources = resources.pop_all()

    def _arrange_shelves(self) -> None:
        offsets = {table: cache.layout.record_offsets for table, cache in self._cache_of.items()}
        on_disk = {table: own[-1 if self.holds_whole_rows else 1] for table, own in offsets.items()}
        disk = RocksShelf(self._database, self.prefixes, on_disk)
        for cache in self._caches:
            self._shelve(cache, disk, 0, on_disk[cache.tables[0]])
        if not self.holds_whole_rows:
            widths = {table: own[-1] - on_disk[table] for table, own in offsets.items()}
            prefixes = {table: STATE_PREFIX + prefix for table, prefix in self.prefixes.items()}
            self._in_memory = MemoryShelf(widths)
            self._parked_state = RocksShelf(self._database, prefixes, widths)
            for cache in self._caches:
                self._shelve(cache, self._in_memory, on_disk[cache.tables[0]], cache.record_bytes)

    def _resume(self) -> None:
        self._folder.check_sequence(self._database.sequence)
        for table, progress in zip(self.prefixes, self._folder.progress or [], strict=True):
            self.catalog.set_origin(table, progress.seed, progress.init)
            self.catalog.steps[table], self._tallies.learnt[table] = progress.step, progress.learnt
        if self._in_memory is not None:
            self._copy_state(self._parked_state, self._in_memory)

    def _copy_state(self, source: Shelf, target: Shelf) -> None:
        for table in self.tables:
            for ids, records in source.scan(table, _ROWS_AT_ONCE):
                target.put(np.full(len(ids), table), ids, records)

    def _progress(self, table: int) -> Progress:
        step, learnt = int(self.catalog.steps[table]), int(self._tallies.learnt[table])
        return Progress(*self.catalog.origins[table], step, learnt)
