"""A cache of rows of one layout, shared by some tables: which row is in which slot."""

import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu import cache as books
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.moving import MOVE
from longtail.kernels.memory import CPU, Buffer
from longtail.stores.footprint import CELL_BYTES, index_bits
from longtail.stores.io_threads import IoThreads
from longtail.stores.mover import Mover
from longtail.stores.segments import draw_admission, number_rows, segment_of
from longtail.stores.slab import Slab

_MOST_BATCHES_AHEAD = 4
_BYTES_AT_ONCE = 16 << 20
_NOTES_AT_ONCE = 1 << 18
_NO_MOVES = np.empty(0, MOVE)


class Tallies:
    """Counts for each table of a catalog, shared by a store's caches."""

    def __init__(self, catalog: Catalog) -> None:
        self.learnt, self.lookups, self.misses, self.rows_read, self.rows_written = np.zeros(
            (5, len(catalog.tables)), np.int64
        )
        self.limits = np.array([table.rows or 0 for table in catalog.tables], np.int64)


class OutOfRange(Exception):
    def __init__(self, segment: int, id_: int) -> None:
        self.segment, self.id = segment, id_


@dataclass(slots=True)
class Found:
    """A batch's slots, kept so that its prefetch, its lookup and its step share one probe."""

    segments: np.ndarray
    """The batch's own, but that their slots lie in `slots`."""
    ids: Tensor | None
    """Keeps alive what the segments point to."""
    slots: np.ndarray
    distinct: np.ndarray
    time: int
    """When its rows were last pinned. It holds until a row as recent as that is ousted."""


class Cache:
    def __init__(
        self,
        catalog: Catalog,
        tables: Sequence[int],
        capacity: int,
        threads: IoThreads,
        tallies: Tallies,
    ) -> None:
        self.tables, self.capacity = tuple(tables), capacity
        self.slab = Slab(catalog, tables, capacity, keeps_ids=True)
        self.layout = self.slab.layout
        self.record_bytes = self.layout.record_offsets[-1]
        self.rows_at_once = max(1, min(capacity, _BYTES_AT_ONCE // self.record_bytes))
        self.mover = Mover(catalog, self.slab, threads)
        self._catalog, self._threads, self._tallies = catalog, threads, tallies
        on_host = self.slab.ids.is_cpu
        self._ids = (self.slab.ids if on_host else Buffer((capacity,), torch.int64).tensor).numpy()
        self._notes = Buffer((capacity,), torch.int64).tensor.numpy()
        self._cells = Buffer((CELL_BYTES << index_bits(capacity),), torch.uint8).tensor.numpy()
        self._histogram = np.zeros(books.MOST_USES + 1, np.int64)
        self._prefetched: deque[Found] = deque(maxlen=_MOST_BATCHES_AHEAD + 1)
        self._rows_in_use = 0
        self._time, self._latest_ousted = 0, 0
        self._books = np.zeros((), books.BOOKS)
        self._address = self._books.ctypes.data
        arrays = {
            "cells": self._cells,
            "ids": self._ids,
            "notes": self._notes,
            "histogram": self._histogram,
        }
        for name in ("limits", "learnt", "lookups"):
            arrays[name] = getattr(tallies, name)
        self._set(**{name: array.ctypes.data for name, array in arrays.items()})
        self._set(
            bits=index_bits(capacity), salt=secrets.randbits(62), capacity=capacity, hand=capacity
        )

    def bring(
        self,
        segments: np.ndarray,
        is_lookup: bool = False,
        counted: bool = True,
        only_wanted: bool = False,
    ) -> bool:
        """Gives each id the slot that holds its row. Returns False if the rows cannot all fit.

        With `only_wanted`, the ids whose slot is `WANTED` must fit, and the others are passed over.
        """
        hits, absent = self._probe(segments, is_lookup=is_lookup, only_wanted=only_wanted)
        if hits + absent + self._rows_loading() > self.capacity:
            self._install(len(self.mover.loads))
            if (
                not only_wanted
                and hits + absent > self.capacity
                and number_rows(segments)[0] > self.capacity
            ):
                return False
        self._rows_in_use = hits + self._allocate(absent, counted)
        self._install_pinned()
        return True

    def find(self, segments: np.ndarray, earlier: Found | None, is_lookup: bool) -> Found | None:
        """As `bring`, but a row that was never trained is `ABSENT`. Returns `None` for False.

        Nothing is probed if the same ids were prefetched or found `earlier`, and are still here.
        """
        found = earlier or self._take_prefetched(segments)
        if found is not None and self.still_holds(found):
            self._tick(is_lookup)
            self._pin(found)
            self._rows_in_use = len(found.distinct)
            self._install_pinned()
        else:
            own, slots = _with_own_slots(segments)
            if not self.bring(own, is_lookup):
                return None
            found = Found(own, None, slots, self._listed(), self._time)
        self._copy_slots(found, segments, hides_unlearnt=True)
        draw_admission(self._catalog, segments)
        return found

    def prefetch(self, segments: np.ndarray, ids: Tensor | None) -> None:
        """Starts loading the rows, unless that would push out those of the batch in use."""
        self._install(len(self.mover.loads) + 1 - _MOST_BATCHES_AHEAD)
        own, slots = _with_own_slots(segments)
        hits, absent = self._probe(own, is_early=True)
        room = self.capacity - self._rows_loading() - self._rows_in_use
        if not absent or hits + absent <= room or number_rows(own)[0] <= room:
            self._allocate(absent, counted=True)
            self._prefetched.append(Found(own, ids, slots, self._listed(), self._time))
            if absent and not self.mover.gains_by_overlap:
                self._install(len(self.mover.loads))

    def still_holds(self, found: Found) -> bool:
        return found.time > self._latest_ousted

    def admit(self, lookups: Sequence[tuple[Found, np.ndarray, np.ndarray]], keep: bool) -> None:
        """Gives the segments of lookups that still hold all their slots, for a step.

        Each comes with `Routing.trains`.
        """
        self._tick()
        for found, segments, trains in lookups:
            self._pin(found)
            self._copy_slots(found, segments, hides_unlearnt=False)
            self.enter_step(segments, keep, trains)

    def enter_step(
        self, segments: np.ndarray, keep: bool, trains: np.ndarray | None = None
    ) -> None:
        """Takes the slots from ids that are not admitted. With `keep` the others' rows change."""
        catalog = self._catalog
        if catalog.has_admission:
            draw_admission(catalog, segments, self._notes.ctypes.data)
        if keep:
            chosen = 0 if trains is None else trains.ctypes.data
            entries = catalog.entries.ctypes.data if catalog.has_admission else 0
            compiled(books.mark_changed).ctypes(self._address, chosen, entries)

    def mark_written(self) -> None:
        """Notes that the rows which `bring` just gave will be written."""
        compiled(books.mark_changed).ctypes(self._address, 0, 0)

    def flush(self) -> None:
        """Brings the backings up to date, and leaves the background threads idle."""
        self._install(len(self.mover.loads))
        for slots in self._dirty_slots():
            moves = np.empty(len(slots), MOVE)
            moves["slot"], moves["id"] = slots, self._ids[slots]
            moves["table"] = self._notes[slots] >> books.TABLE_SHIFT & books.MAX_TABLES
            with self._threads.all_or_nothing():
                self._exchange(moves, _NO_MOVES)
                self._notes[slots] &= ~books.DIRTY
            self._threads.wait(writes_left=1)
        self._threads.wait(writes_left=0)

    def remove(self, table: int, ids: np.ndarray) -> None:
        """Forgets some learnt rows of a table. The other rows stay in the cache."""
        self.flush()
        with self._threads.all_or_nothing():
            for share in self.mover.shares:
                share.backing.remove(int(share.prefixes[table]), ids)
            self._tallies.learnt[table] -= len(ids)
            for start in range(0, len(ids), self.rows_at_once):
                self._reload(table, ids[start : start + self.rows_at_once])
            self._latest_ousted = self._time

    def clear(self, table: int) -> None:
        """Forgets all of a table's rows, and empties the cache."""
        self.flush()
        with self._threads.all_or_nothing():
            self.empty()
            for share in self.mover.shares if self._tallies.learnt[table] else ():
                share.backing.clear(int(share.prefixes[table]))
            self._tallies.learnt[table] = 0

    def empty(self) -> None:
        """Drops every row, changed or not, and leaves the background threads idle."""
        self._install(len(self.mover.loads))
        self._threads.wait(writes_left=0)
        if self._books["used"]:
            self._cells.fill(0)
            self._set(used=0, hand=self.capacity)
        self._latest_ousted = self._time

    def _dirty_slots(self) -> Iterator[np.ndarray]:
        notes = self._notes[: int(self._books["used"])]
        for first in range(0, len(notes), _NOTES_AT_ONCE):
            dirty = first + np.flatnonzero(notes[first : first + _NOTES_AT_ONCE] & books.DIRTY)
            for start in range(0, len(dirty), self.rows_at_once):
                yield dirty[start : start + self.rows_at_once]

    def _reload(self, table: int, ids: np.ndarray) -> None:
        """Fetches again those of the rows that are here, as if they had never been used."""
        slots = torch.empty(len(ids), dtype=torch.int32, device=CPU)
        self._probe(segment_of(table, torch.from_numpy(ids), slots))
        moves = np.empty(len(ids), MOVE)
        moves["slot"], moves["table"], moves["id"] = slots.numpy(), table, ids
        if len(moves := moves[moves["slot"] >= 0]):
            self._notes[moves["slot"]] = table << books.TABLE_SHIFT | books.LOADING
            self._exchange(_NO_MOVES, moves)
            self._install(1)

    def _set(self, **values: int) -> None:
        for name, value in values.items():
            self._books[name] = value

    def _rows_loading(self) -> int:
        return sum(len(load.moves) for load in self.mover.loads)

    def _tick(self, is_lookup: bool = False, is_early: bool = False) -> None:
        self._threads.wait()
        self._time += 1
        self._set(now=self._time & books.TICKS, counts_use=is_lookup, is_early=is_early)

    def _probe(
        self,
        segments: np.ndarray,
        is_lookup: bool = False,
        is_early: bool = False,
        only_wanted: bool = False,
    ) -> tuple[int, int]:
        """Returns the number of distinct rows that are here, and of ids that are not."""
        self._tick(is_lookup, is_early)
        # The books hold the addresses of these two.
        self._segments, self._distinct = segments, np.empty(segments["count"].sum(), np.int32)
        self._set(segments=segments.ctypes.data, segment_count=len(segments))
        self._set(distinct=self._distinct.ctypes.data, only_wanted=only_wanted)
        compiled(books.probe).ctypes(self._address)
        if self._books["bad_segment"] >= 0:
            raise OutOfRange(int(self._books["bad_segment"]), int(self._books["bad_id"]))
        if is_lookup or is_early:
            compiled(books.touch).ctypes(self._address)
        return int(self._books["distinct_count"]), int(self._books["absent"])

    def _listed(self) -> np.ndarray:
        return self._distinct[: int(self._books["distinct_count"])]

    def _pin(self, found: Found) -> None:
        self._distinct, found.time = found.distinct, self._time
        self._set(distinct=found.distinct.ctypes.data, distinct_count=len(found.distinct))
        compiled(books.touch).ctypes(self._address)

    def _copy_slots(self, found: Found, segments: np.ndarray, hides_unlearnt: bool) -> None:
        both = found.segments.ctypes.data, segments.ctypes.data, len(segments)
        compiled(books.copy_slots).ctypes(self._address, *both, hides_unlearnt)

    def _take_prefetched(self, segments: np.ndarray) -> Found | None:
        difference = np.empty(1, np.int64)
        for at, found in enumerate(self._prefetched):
            if all(
                np.array_equal(found.segments[key], segments[key]) for key in ("table", "count")
            ):
                both = found.segments.ctypes.data, segments.ctypes.data, len(segments)
                compiled(books.compare_ids).ctypes(*both, difference.ctypes.data)
                if not difference[0]:
                    del self._prefetched[at]
                    return found
        return None

    def _allocate(self, absent: int, counted: bool) -> int:
        """Starts loading what the last probe missed. Returns how many rows that is."""
        if absent == 0:
            return 0
        arrivals, departures = np.empty((2, absent), MOVE)
        self._set(arrivals=arrivals.ctypes.data, departures=departures.ctypes.data)
        allocate = compiled(books.allocate)
        with self._threads.all_or_nothing():
            allocate.ctypes(self._address)
            ousted = self._time - int(self._books["least_age"])
            self._latest_ousted = max(self._latest_ousted, ousted)
            arrivals = arrivals[: int(self._books["arrival_count"])]
            self._exchange(departures[: int(self._books["departure_count"])], arrivals)
        if counted:
            self._tally(self._tallies.misses, arrivals["table"])
        return len(arrivals)

    def _exchange(self, departures: np.ndarray, arrivals: np.ndarray) -> None:
        self._tally(self._tallies.rows_written, departures["table"])
        self.mover.exchange(departures, arrivals)

    def _install_pinned(self) -> None:
        """Waits for the loads that bring rows of the batch in hand, and for those before them."""
        now, count = int(self._books["now"]), 0
        for at, load in enumerate(self.mover.loads, 1):
            if (self._notes[load.moves["slot"]] >> books.TICK_SHIFT == now).any():
                count = at
        self._install(count)

    def _install(self, count: int) -> None:
        """Waits for the oldest loads, and lets their rows be used."""
        self._threads.check()
        for _ in range(count):
            self.mover.await_load()
            with self._threads.all_or_nothing():
                for moves, found in self.mover.finish_load():
                    self._notes[moves["slot"]] ^= np.where(found, 0, books.UNLEARNT) | books.LOADING
                    self._tally(self._tallies.rows_read, moves["table"][found])

    @staticmethod
    def _tally(counts: np.ndarray, tables: np.ndarray) -> None:
        counts += np.bincount(tables, minlength=len(counts))


def _with_own_slots(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    own, ends = segments.copy(), segments["count"].cumsum()
    slots = np.empty(segments["count"].sum(), np.int32)
    own["slots"] = slots.ctypes.data + slots.itemsize * (ends - segments["count"])
    return own, slots
