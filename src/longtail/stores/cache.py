"""A cache of rows of one layout, shared by some tables, in front of their shelves."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu import cache as books
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.creation import first_values
from longtail.kernels.memory import CPU, Buffer
from longtail.stores.footprint import CELL_BYTES, index_bits
from longtail.stores.records import from_records, to_records
from longtail.stores.segments import number_rows, segment_of
from longtail.stores.shelf import Shelf
from longtail.stores.slab import Slab
from longtail.stores.traffic import Job, Traffic

_MOST_LOADS_WAITING = 4
_BYTES_AT_ONCE = 16 << 20
_NOTES_AT_ONCE = 1 << 18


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


class _Load(NamedTuple):
    arrivals: np.ndarray
    job: Job[tuple[Callable[[], Tensor], np.ndarray]]


class Cache:
    def __init__(
        self,
        catalog: Catalog,
        tables: Sequence[int],
        capacity: int,
        traffic: Traffic,
        tallies: Tallies,
    ) -> None:
        self.tables, self.capacity = tuple(tables), capacity
        self.slab = Slab(catalog, tables, capacity, keeps_ids=True)
        self.layout = self.slab.layout
        self.record_bytes = self.layout.record_offsets[-1]
        self.rows_at_once = max(1, min(capacity, _BYTES_AT_ONCE // self.record_bytes))
        self._catalog, self._traffic, self._tallies = catalog, traffic, tallies
        self.shelves: list[tuple[Shelf, slice]] = []
        """Each shelf, with the bytes of a record that it keeps."""
        on_host = self.slab.ids.is_cpu
        self._ids = (self.slab.ids if on_host else Buffer((capacity,), torch.int64).tensor).numpy()
        self._notes = Buffer((capacity,), torch.int64).tensor.numpy()
        self._cells = Buffer((CELL_BYTES << index_bits(capacity),), torch.uint8).tensor.numpy()
        self._histogram = np.zeros(books.MOST_USES + 1, np.int64)
        self._loads: deque[_Load] = deque()
        self._rows_in_use = 0
        self._books = np.zeros((), books.BOOKS)
        self._address = self._books.ctypes.data
        arrays = {
            "cells": self._cells,
            "ids": self._ids,
            "notes": self._notes,
            "histogram": self._histogram,
        }
        arrays |= {name: getattr(tallies, name) for name in ("limits", "learnt", "lookups")}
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
            self._install(len(self._loads))
            if (
                not only_wanted
                and hits + absent > self.capacity
                and number_rows(segments)[0] > self.capacity
            ):
                return False
        self._rows_in_use = hits + self._allocate(absent, counted)
        now = int(self._books["now"])
        needed = [
            (self._notes[load.arrivals["slot"]] >> books.TICK_SHIFT == now).any()
            for load in self._loads
        ]
        self._install(max((at + 1 for at, is_needed in enumerate(needed) if is_needed), default=0))
        return True

    def prefetch(self, segments: np.ndarray) -> None:
        """Starts loading the rows, unless that would push out those of the batch in use."""
        self._install(len(self._loads) + 1 - _MOST_LOADS_WAITING)
        hits, absent = self._probe(segments, is_early=True)
        room = self.capacity - self._rows_loading()
        if absent and (
            hits + absent + self._rows_in_use <= room
            or number_rows(segments)[0] + self._rows_in_use <= room
        ):
            self._allocate(absent, counted=True)

    def hide_unlearnt(self) -> None:
        """Makes the slots that `bring` just gave `ABSENT` where the row was never trained."""
        compiled(books.hide_unlearnt).ctypes(self._address)

    def mark_changed(self) -> None:
        """Notes that the rows which `bring` just gave are about to be written."""
        compiled(books.mark_changed).ctypes(self._address)

    def flush(self) -> None:
        """Brings the shelves up to date, and leaves the background thread idle."""
        self._install(len(self._loads))
        for slots in self._dirty_slots():
            moves = np.empty(len(slots), books.MOVE)
            moves["slot"], moves["id"] = slots, self._ids[slots]
            moves["table"] = self._notes[slots] >> books.TABLE_SHIFT & books.MAX_TABLES
            leave = self._departure(moves)
            with self._traffic.all_or_nothing():
                self._traffic.write(leave)
                self._notes[slots] &= ~books.DIRTY
            self._traffic.wait(writes_left=1)
        self._traffic.wait(writes_left=0)

    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        self.flush()
        (first, span), *others = self.shelves
        for ids, stored in first.scan(table, rows_at_once):
            records = np.empty((len(ids), self.record_bytes), np.uint8)
            records[:, span] = stored
            for shelf, rest in others:
                shelf.get(np.full(len(ids), table), ids, records[:, rest])
            yield torch.from_numpy(ids), from_records(self.layout, records)

    def remove(self, table: int, ids: np.ndarray) -> None:
        """Forgets some learnt rows of a table. The other rows stay in the cache."""
        self.flush()
        with self._traffic.all_or_nothing():
            for shelf, _ in self.shelves:
                shelf.remove(table, ids)
            self._tallies.learnt[table] -= len(ids)
            for start in range(0, len(ids), self.rows_at_once):
                self._reload(table, ids[start : start + self.rows_at_once])

    def clear(self, table: int) -> None:
        """Forgets all of a table's rows, and empties the cache."""
        self.flush()
        with self._traffic.all_or_nothing():
            if self._books["used"]:
                self._cells.fill(0)
                self._set(used=0, hand=self.capacity)
            if self._tallies.learnt[table]:
                for shelf, _ in self.shelves:
                    shelf.clear(table)
            self._tallies.learnt[table] = 0

    def _dirty_slots(self) -> Iterator[np.ndarray]:
        notes = self._notes[: int(self._books["used"])]
        for first in range(0, len(notes), _NOTES_AT_ONCE):
            dirty = first + np.flatnonzero(notes[first : first + _NOTES_AT_ONCE] & books.DIRTY)
            for start in range(0, len(dirty), self.rows_at_once):
                yield dirty[start : start + self.rows_at_once]

    def _reload(self, table: int, ids: np.ndarray) -> None:
        """Fetches again those of the rows that are here, as if they had never been used."""
        slots = torch.empty(len(ids), dtype=torch.int32, device=CPU)
        segment = segment_of(table, torch.from_numpy(ids), slots)
        self._probe(segment)
        moves = np.empty(len(ids), books.MOVE)
        moves["slot"], moves["table"], moves["id"] = slots.numpy(), table, ids
        if len(moves := moves[moves["slot"] >= 0]):
            self._notes[moves["slot"]] = table << books.TABLE_SHIFT | books.LOADING
            self._loads.append(_Load(moves, self._traffic.read(lambda: self._fetch(moves))))
            self._install(1)

    def _set(self, **values: int) -> None:
        for name, value in values.items():
            self._books[name] = value

    def _rows_loading(self) -> int:
        return sum(len(load.arrivals) for load in self._loads)

    def _probe(
        self,
        segments: np.ndarray,
        is_lookup: bool = False,
        is_early: bool = False,
        only_wanted: bool = False,
    ) -> tuple[int, int]:
        """Returns the number of distinct rows that are here, and of ids that are not."""
        self._traffic.wait()
        self._segments = segments  # The books hold its address.
        self._set(segments=segments.ctypes.data, segment_count=len(segments))
        now = int(self._books["now"]) + 1 & books.TICKS
        self._set(now=now, counts_use=is_lookup, is_early=is_early, only_wanted=only_wanted)
        compiled(books.probe).ctypes(self._address)
        if self._books["bad_segment"] >= 0:
            raise OutOfRange(int(self._books["bad_segment"]), int(self._books["bad_id"]))
        return int(self._books["hits"]), int(self._books["absent"])

    def _allocate(self, absent: int, counted: bool) -> int:
        """Starts loading what the last probe missed. Returns how many rows that is."""
        if absent == 0:
            return 0
        arrivals, departures = np.empty((2, absent), books.MOVE)
        self._set(arrivals=arrivals.ctypes.data, departures=departures.ctypes.data)
        allocate = compiled(books.allocate)
        with self._traffic.all_or_nothing():
            allocate.ctypes(self._address)
            arrivals = arrivals[: int(self._books["arrival_count"])]
            departures = departures[: int(self._books["departure_count"])]
            # The read goes first, since training waits for it. No row both leaves and arrives.
            leave = self._departure(departures) if len(departures) else None
            self._loads.append(_Load(arrivals, self._traffic.read(lambda: self._fetch(arrivals))))
            if leave is not None:
                self._traffic.write(leave)
        if counted:
            self._tally(self._tallies.misses, arrivals["table"])
        return len(arrivals)

    def _departure(self, moves: np.ndarray) -> Callable[[], None]:
        """Copies rows out of their slots now. Returns the work of shelving them."""
        rows = self.slab.read(torch.from_numpy(moves["slot"].copy()))
        on_host = self._traffic.to_host(to_records(self.layout, rows))
        self._tally(self._tallies.rows_written, moves["table"])

        def shelve() -> None:
            records = on_host().numpy()
            for shelf, span in self.shelves:
                shelf.put(moves["table"], moves["id"], records[:, span])

        return shelve

    def _fetch(self, moves: np.ndarray) -> tuple[Callable[[], Tensor], np.ndarray]:
        """Runs in the background. A row that no shelf has gets its first value and zero state."""
        tables, ids = moves["table"], moves["id"]
        records = np.zeros((len(moves), self.record_bytes), np.uint8)
        found, *_ = [shelf.get(tables, ids, records[:, span]) for shelf, span in self.shelves]
        weight_bytes = self.layout.field_bytes(self.layout.fields[0])
        for table in np.unique(tables[~found]).tolist():
            new = np.flatnonzero(~found & (tables == table))
            first = first_values(self._catalog, table, torch.from_numpy(ids[new]))
            records[new, :weight_bytes] = first.view(torch.uint8).numpy()
        return self._traffic.to_device(torch.from_numpy(records)), found

    def _install(self, count: int) -> None:
        """Waits for the oldest loads, and puts their rows in their slots."""
        self._traffic.check()
        for _ in range(count):
            arrivals, job = self._loads[0]
            job.wait()
            self._traffic.check()
            arrived, found = job.result
            with self._traffic.all_or_nothing():
                slots = torch.from_numpy(arrivals["slot"].copy())
                self.slab.write(slots, from_records(self.layout, arrived()))
                if not self.slab.ids.is_cpu:
                    self.slab.ids[slots] = torch.from_numpy(arrivals["id"].copy()).to(self.slab.ids)
                self._notes[arrivals["slot"]] ^= np.where(found, 0, books.UNLEARNT) | books.LOADING
                self._tally(self._tallies.rows_read, arrivals["table"][found])
                self._loads.popleft()

    @staticmethod
    def _tally(counts: np.ndarray, tables: np.ndarray) -> None:
        counts += np.bincount(tables, minlength=len(counts))
