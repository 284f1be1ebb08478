"""Cached tables whose rows are in a RocksDB folder."""

import os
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

    def close(self) -> None:
        """Leaves the folder whole, unless rows were lost earlier."""
        if self._owner != os.getpid():  # Closed already, or in a forked child.
            return
        self._owner = 0
        try:
            if is_whole := self._traffic.failure is None:
                for cache in self._caches:
                    cache.flush()
                if self._in_memory is not None:
                    self._copy_state(self._in_memory, self._parked_state)
                self._database.flush()
                self._folder.mark_closed([self._progress(table) for table in self.prefixes])
        finally:
            super().close()
            try:
                self._database.close(quietly=not is_whole)
            finally:
                self._folder.release()

    def _open(self) -> None:
        catalog = self.catalog
        ssd = catalog.tables[self.tables[0]].storage
        assert isinstance(ssd, SSD)
        self.holds_whole_rows = ssd.offload_state
        # Sorted, so that the order in which tables are declared does not matter.
        ordered = sorted(self.tables, key=lambda at: (catalog.tables[at].name, catalog.blocks[at]))
        self.prefixes = {table: prefix for prefix, table in enumerate(ordered)}
        self._folder = Folder(ssd, [describe(catalog, table) for table in ordered])
        try:
            is_new = self._folder.progress is None
            if is_new:
                self._folder.mark_in_use()
            self._database = Database(ssd.path / ROWS, create=is_new)
            self._arrange_shelves()
            if not is_new:
                self._resume()
        except BaseException:
            self._folder.release()
            raise
        self._owner = os.getpid()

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
        for table, progress in zip(self.prefixes, self._folder.progress or [], strict=True):
            self.catalog.set_origin(table, progress.seed, progress.init)
            self.catalog.steps[table], self._tallies.learnt[table] = progress.step, progress.learnt
        if self._in_memory is not None:
            self._copy_state(self._parked_state, self._in_memory)
        # Only now, so that a folder which fails to open stays as it was.
        self._folder.mark_in_use()
        for table in self.tables if self._in_memory is not None else ():
            self._parked_state.clear(table)

    def _copy_state(self, source: Shelf, target: Shelf) -> None:
        for table in self.tables:
            for ids, records in source.scan(table, _ROWS_AT_ONCE):
                target.put(np.full(len(ids), table), ids, records)

    def _progress(self, table: int) -> Progress:
        step, learnt = int(self.catalog.steps[table]), int(self._tallies.learnt[table])
        return Progress(*self.catalog.origins[table], step, learnt)
