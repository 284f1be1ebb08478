"""Moves rows between a cache's slots and its backings, in the background."""

import functools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.disk import blocks_read
from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu.cores import quota
from longtail.kernels.cpu.creation import first_values
from longtail.kernels.memory import on_device
from longtail.stores.backing import Backing, Pieces
from longtail.stores.io_threads import IoThreads, Request
from longtail.stores.outbox import Departure, take_back
from longtail.stores.records import RowBuffer, from_records, to_records
from longtail.stores.slab import Slab

# Waking another thread for fewer rows would cost more than it saves.
_FEWEST_ROWS_A_READER = 256
# About a page for 50 rows. Waiting for so few takes less time than the work on the others.
_MOST_BLOCKS_A_WARM_ROW = 1 / 6


class Share(NamedTuple):
    """A backing, and the bytes of each record that it keeps."""

    backing: Backing
    prefixes: np.ndarray
    """By table."""
    start: int
    stop: int


class _Fetched(NamedTuple):
    moves: np.ndarray
    found: np.ndarray
    arrived: Callable[[], Tensor] | None
    """The records, where they could not be read straight into the slots."""
    is_warm: bool = True


class Fetch(NamedTuple):
    moves: np.ndarray
    ready: _Fetched
    reads: list[Request[_Fetched]]


class Mover:
    """Only the cache's own thread calls it. `moves` are `MOVE` records."""

    def __init__(self, catalog: Catalog, slab: Slab, threads: IoThreads) -> None:
        self._catalog, self._slab, self._threads = catalog, slab, threads
        self._width = slab.layout.record_offsets[-1]
        self._planes = RowBuffer.of_planes(slab.layout, slab.planes) if slab.ids.is_cpu else None
        self._outbox: deque[tuple[Departure, Request[None]]] = deque()
        """Oldest first, each with its write."""
        self._cores = min(os.cpu_count() or 1, quota())
        self._is_warm = False
        """Whether the last load found nearly all its rows in memory, as the next probably will."""
        self.shares: list[Share] = []
        self.loads: deque[Fetch] = deque()
        """Oldest first. Until a load is finished, nothing else may touch its slots."""

    @property
    def gains_by_overlap(self) -> bool:
        """Whether the latest load should go on beside training. A large one that needs no disk
        would only take cores from torch, whose threads all wait for the one that lost its core."""
        has_spare_core = self._planes is None or torch.get_num_threads() < self._cores
        return has_spare_core or not self._is_warm or len(self.loads[-1].reads) < 2

    def exchange(self, departures: np.ndarray, arrivals: np.ndarray) -> None:
        """Copies rows out of their slots now, and starts writing them and reading the others."""
        while self._outbox and self._outbox[0][1].is_done:
            self._outbox.popleft()
        leaving = self._departure(departures) if len(departures) else None
        if len(arrivals):
            self.loads.append(self._load(arrivals))
        if leaving is not None:
            write = self._threads.write(functools.partial(self._store, leaving))
            self._outbox.append((leaving, write))

    def await_load(self) -> None:
        for read in self.loads[0].reads:
            read.wait()
        self._threads.check()

    def finish_load(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """After `await_load`: its moves in pieces, each with a mask of the stored rows."""
        load = self.loads.popleft()
        pieces = [load.ready, *(read.result for read in load.reads)]
        self._is_warm = all(piece.is_warm for piece in pieces)
        for moves, _, arrived, _ in pieces:
            if arrived is not None:
                both = torch.from_numpy(np.stack([moves["slot"], moves["id"]], dtype=np.int64))
                slots, ids = on_device(both, self._catalog.device)
                self._slab.write(slots, from_records(self._slab.layout, arrived()))
                self._slab.ids.index_copy_(0, slots, ids)
        return [(piece.moves, piece.found) for piece in pieces if len(piece.moves)]

    def scan(self, table: int, rows_at_once: int, ascending: bool) -> Pieces:
        first, *others = self.shares
        for ids, stored in first.backing.scan(int(first.prefixes[table]), rows_at_once, ascending):
            records = stored
            if others:
                records = np.zeros((len(ids), self._width), np.uint8)
                records[:, first.start : first.stop] = stored
                self._get(others, np.full(len(ids), table), ids, RowBuffer.of_records(records))
            yield ids, records

    def _load(self, moves: np.ndarray) -> Fetch:
        (backing, prefixes, _, _), *others = self.shares
        unwritten, is_ready = [own for own, _ in self._outbox], np.zeros(len(moves), bool)
        if self._planes is not None and not others:
            # On a CPU, a background thread would take a core from torch's, and the rest of them
            # would wait for it. So what needs no disk is done here, by all of them.
            into = self._planes.at(moves["slot"])
            is_ready = backing.get_ready(prefixes[moves["table"]], moves["id"].copy(), into)
            is_ready, unwritten = is_ready | take_back(unwritten, moves, into), []
        ready, rest = moves.compress(is_ready), moves.compress(~is_ready)
        most = min(backing.readers, self._cores) if self._is_warm else backing.readers
        readers = max(1, min(most, len(rest) // _FEWEST_ROWS_A_READER))
        pieces = np.array_split(rest, readers) if len(rest) else []
        reads = self._threads.read([functools.partial(self._fetch, unwritten, p) for p in pieces])
        return Fetch(moves, _Fetched(ready, np.ones(len(ready), bool), None), reads)

    def _departure(self, moves: np.ndarray) -> Departure:
        if self._planes is not None:
            records = self._planes.at(moves["slot"]).to_records()
            return Departure(moves, lambda: records)
        rows = self._slab.read(torch.from_numpy(moves["slot"].copy()))
        on_host = self._threads.to_host(to_records(self._slab.layout, rows))
        return Departure(moves, lambda: on_host().numpy())

    def _store(self, departure: Departure) -> None:
        tables, ids = departure.moves["table"], departure.moves["id"].copy()
        records = departure.records()
        for backing, prefixes, start, stop in self.shares:
            backing.put(prefixes[tables], ids, records[:, start:stop])

    def _fetch(self, unwritten: Sequence[Departure], moves: np.ndarray) -> _Fetched:
        """A row that is stored nowhere gets its first value and zero state."""
        tables, ids, staged = moves["table"], moves["id"].copy(), None
        if self._planes is None:
            into = RowBuffer.of_records(staged := np.empty((len(moves), self._width), np.uint8))
        else:
            into = self._planes.at(moves["slot"])
        blocks = blocks_read()
        found = self._get(self.shares, tables, ids, into) | take_back(unwritten, moves, into)
        is_warm = blocks_read() - blocks <= _MOST_BLOCKS_A_WARM_ROW * len(moves)
        if len(new := np.flatnonzero(~found)):
            into.fill(new, self._first_records(tables[new], ids[new]))
        arrived = None if staged is None else self._threads.to_device(torch.from_numpy(staged))
        return _Fetched(moves, found, arrived, is_warm)

    @staticmethod
    def _get(
        shares: Sequence[Share], tables: np.ndarray, ids: np.ndarray, into: RowBuffer
    ) -> np.ndarray:
        found, *_ = [
            backing.get(prefixes[tables], ids, into.narrowed(start, stop))
            for backing, prefixes, start, stop in shares
        ]
        return found

    def _first_records(self, tables: np.ndarray, ids: np.ndarray) -> np.ndarray:
        records = np.zeros((len(ids), self._width), np.uint8)
        bounds = [0, *(np.flatnonzero(np.diff(tables)) + 1).tolist(), len(ids)]
        for span in map(slice, bounds, bounds[1:]):
            first = first_values(
                self._catalog, int(tables[span.start]), torch.from_numpy(ids[span])
            )
            weights = first.view(torch.uint8).numpy()
            records[span, : weights.shape[1]] = weights
        return records
