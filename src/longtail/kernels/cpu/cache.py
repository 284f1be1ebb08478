"""Kernels that keep a cache's books: which row is in which slot, and which slot to give up.

Several tables share the slots. A cell of the index is an id, and `table << 32 | slot + 1`.

The policy is least frequently used, with ageing. A hand sweeps the slots and takes those whose
count of uses is among the lowest sixteenth, so a scan of cold rows replaces only other cold rows.
Counts age mainly as new rows prove useful. That tells a change of popularity, which should clear
the old rows out, from a scan, which should not.
"""

from typing import Any

from longtail.kernels.cpu.admission import is_admitted
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.index import home_cell, prefetch_probe, segment_at
from longtail.kernels.cpu.moving import copy_bytes, move_at
from longtail.kernels.cpu.pointers import int32s, int64_record, int64s, prefetch, record_reader
from longtail.kernels.cpu.records import entry_at

BOOKS = int64_record(
    *("cells", "bits", "salt", "ids", "notes", "capacity", "used", "now"),
    *("hand", "threshold", "spared_ticks", "since_ageing", "histogram"),
    *("limits", "learnt", "lookups"),  # an int64 for each table
    *("segments", "segment_count", "counts_use", "is_early", "only_wanted"),
    *("distinct", "distinct_count"),  # the slot of each row of the batch in hand, once
    *("absent", "bad_segment", "bad_id"),  # results of `probe`
    # Results of `allocate`. `least_age` is that of the most recent row that it ousted, in ticks.
    *("arrivals", "arrival_count", "departures", "departure_count", "least_age"),
)
books_at = record_reader(BOOKS)

# A slot's note: the tick of its last use, its table, its flags, and its count of uses.
TICK_SHIFT, TABLE_SHIFT, TICKS = 32, 16, 0x7FFFFFFF
DIRTY, UNLEARNT, LOADING, AWAITED = 1 << 8, 1 << 9, 1 << 10, 1 << 11
MOST_USES = 0xFF
MAX_TABLES = 0x7FFF

# In a segment's slots, with `only_wanted`: the ids to work on. The others are passed over.
WANTED = -3
_MISSING = -4

# A prefetch, a lookup and a step take a tick each. Rows this recent are given up last.
RECENT_TICKS = 4
# A prefetched row stays recent this many times longer, until its lookup comes.
_PATIENCE = 4
# Counts are halved each time `since_ageing` reaches this many times the capacity. An arrival
# adds one to it, and a row's second use adds far more. benchmarks/cache_policy.py chose both.
_TURNOVERS_AN_AGE, _WORTH_OF_A_SECOND_USE = 16, 64
_AHEAD = 64


@helper
def _home(books: Any, table: int, id_: int) -> Any:
    return home_cell(id_, books.salt + table * 0x2545F4914F6CDD1D, books.bits)


@helper
def _cell_of(books: Any, table: int, id_: int) -> Any:
    """The cell that holds the row, or the empty one where it belongs."""
    cells, mask, cell = int64s(books.cells), (1 << books.bits) - 1, _home(books, table, id_)
    while cells[2 * cell + 1] != 0 and (
        cells[2 * cell] != id_ or cells[2 * cell + 1] >> 32 != table
    ):
        cell = cell + 1 & mask
    return cell


@helper
def _unlist(books: Any, table: int, id_: int) -> None:
    """Empties a row's cell, and moves back the cells that had to probe past it."""
    cells, mask = int64s(books.cells), (1 << books.bits) - 1
    gap = _cell_of(books, table, id_)
    cell = gap + 1 & mask
    while cells[2 * cell + 1] != 0:
        home = _home(books, cells[2 * cell + 1] >> 32, cells[2 * cell])
        if cell - home & mask >= cell - gap & mask:
            cells[2 * gap], cells[2 * gap + 1] = cells[2 * cell], cells[2 * cell + 1]
            gap = cell
        cell = cell + 1 & mask
    cells[2 * gap + 1] = 0


@helper
def _may_leave(books: Any, note: int) -> Any:
    spared = books.spared_ticks
    if spared > 1 and note & AWAITED:
        spared *= _PATIENCE
    return books.now - (note >> TICK_SHIFT) & TICKS >= spared and not note & LOADING


def probe(address: int) -> None:
    """Finds the rows that are here, lists them, and pins them by giving them the present tick."""
    books = books_at(address, 0)
    cells, notes, distinct = int64s(books.cells), int64s(books.notes), int32s(books.distinct)
    now, listed = books.now, 0
    books.absent, books.bad_segment = 0, -1
    for which in range(books.segment_count):
        segment = segment_at(books.segments, which)
        table, count, last = segment.table, segment.count, segment.count - 1
        ids, slots = int64s(segment.ids), int32s(segment.slots)
        limit, only_wanted, absent = int64s(books.limits)[table], books.only_wanted, 0
        for at in range(count):
            if limit and not 0 <= ids[at] < limit:
                books.bad_segment, books.bad_id = which, ids[at]
                return
            if not only_wanted or slots[at] == WANTED:
                prefetch_probe(books.cells, _home(books, table, ids[min(at + _AHEAD, last)]))
                slot = (cells[2 * _cell_of(books, table, ids[at]) + 1] & 0xFFFFFFFF) - 1
                slots[at] = slot if slot >= 0 else _MISSING
                absent += slot < 0
        for at in range(count):
            prefetch(books.notes + 8 * slots[min(at + _AHEAD, last)])
            if slots[at] >= 0:
                note, distinct[listed] = notes[slots[at]], slots[at]
                listed += note >> TICK_SHIFT != now
                notes[slots[at]] = now << TICK_SHIFT | note & 0xFFFFFFFF
        books.absent += absent
    books.distinct_count = listed


def touch(address: int) -> None:
    """Pins the rows that are listed, and counts a use of each or notes that one is awaited."""
    books = books_at(address, 0)
    notes, distinct, last = int64s(books.notes), int32s(books.distinct), books.distinct_count - 1
    counts_use, second_uses = books.counts_use, 0
    kept = 0xFFFFFFFF ^ AWAITED * counts_use
    stamp = books.now << TICK_SHIFT | AWAITED * books.is_early
    for at in range(last + 1):
        prefetch(books.notes + 8 * distinct[min(at + _AHEAD, last)])
        note = notes[distinct[at]]
        use = (note & MOST_USES < MOST_USES) & counts_use
        notes[distinct[at]] = stamp | (note & kept) + use
        second_uses += use & (note & MOST_USES == 1)
        int64s(books.lookups)[note >> TABLE_SHIFT & MAX_TABLES] += counts_use
    books.since_ageing += _WORTH_OF_A_SECOND_USE * second_uses


@helper
def _start_sweep(books: Any) -> None:
    notes, histogram = int64s(books.notes), int64s(books.histogram)
    ages = books.since_ageing >= _TURNOVERS_AN_AGE * books.capacity
    for uses in range(MOST_USES + 1):
        histogram[uses] = 0
    books.hand, books.threshold = 0, 0
    for slot in range(books.capacity):
        note = notes[slot]
        if ages:
            note = notes[slot] = note - ((note & MOST_USES) >> 1)
        histogram[note & MOST_USES] += _may_leave(books, note)
    if ages:
        books.since_ageing = 0
    below = histogram[0]
    while books.threshold < MOST_USES and below * 16 < books.capacity:
        books.threshold += 1
        below += histogram[books.threshold]
    if below == 0:  # Every row is recent. Sweep again, sparing only the batch in hand.
        books.hand, books.spared_ticks = books.capacity, 1


@helper
def _take_slot(books: Any) -> Any:
    """The caller has made sure that some slot is neither pinned nor loading."""
    if books.used < books.capacity:
        books.used += 1
        return books.used - 1
    notes = int64s(books.notes)
    while True:
        while books.hand >= books.capacity:
            _start_sweep(books)
        slot, note = books.hand, notes[books.hand]
        books.hand += 1
        if note & MOST_USES <= books.threshold and _may_leave(books, note):
            table, id_ = note >> TABLE_SHIFT & MAX_TABLES, int64s(books.ids)[slot]
            _unlist(books, table, id_)
            books.least_age = min(books.least_age, books.now - (note >> TICK_SHIFT) & TICKS)
            if note & DIRTY:
                move = move_at(books.departures, books.departure_count)
                move.slot, move.table, move.id = slot, table, id_
                books.departure_count += 1
            return slot


def allocate(address: int) -> None:
    """Gives a slot to each row that `probe` missed. Lists them, and the dirty rows they oust."""
    books = books_at(address, 0)
    cells = int64s(books.cells)
    books.arrival_count, books.departure_count, books.spared_ticks = 0, 0, RECENT_TICKS
    books.least_age = TICKS
    for which in range(books.segment_count):
        segment = segment_at(books.segments, which)
        table, ids, slots = segment.table, int64s(segment.ids), int32s(segment.slots)
        for at in range(segment.count):
            ahead = min(at + _AHEAD, segment.count - 1)
            if slots[ahead] == _MISSING:
                prefetch_probe(books.cells, _home(books, table, ids[ahead]))
            if slots[at] != _MISSING:
                continue
            slot = (cells[2 * _cell_of(books, table, ids[at]) + 1] & 0xFFFFFFFF) - 1
            if slot < 0:
                slot = _take_slot(books)
                cell = _cell_of(books, table, ids[at])  # Taking a slot may have moved cells.
                cells[2 * cell], cells[2 * cell + 1] = ids[at], table << 32 | slot + 1
                int64s(books.ids)[slot] = ids[at]
                note = books.now << TICK_SHIFT | table << TABLE_SHIFT | LOADING
                int64s(books.notes)[slot] = note | books.counts_use | AWAITED * books.is_early
                int64s(books.lookups)[table] += books.counts_use
                move = move_at(books.arrivals, books.arrival_count)
                move.slot, move.table, move.id = slot, table, ids[at]
                books.arrival_count += 1
                int32s(books.distinct)[books.distinct_count] = slot
                books.distinct_count += 1
                books.since_ageing += 1
            slots[at] = slot


def compare_ids(these: int, those: int, segment_count: int, difference: int) -> None:
    """Sets `difference` to 0 only if two lists of segments, of equal counts, have the same ids."""
    bits = 0
    for which in range(segment_count):
        first, second = int64s(segment_at(these, which).ids), int64s(segment_at(those, which).ids)
        for at in range(segment_at(these, which).count if bits == 0 else 0):
            bits |= first[at] ^ second[at]
    int64s(difference)[0] = bits


def copy_slots(address: int, sources: int, targets: int, segment_count: int, hides: int) -> None:
    """With `hides`, a row that is here only because it was asked for becomes absent."""
    books = books_at(address, 0)
    notes, distinct, flags = int64s(books.notes), int32s(books.distinct), 0
    for at in range(books.distinct_count if hides else 0):
        flags |= notes[distinct[at]]
    for which in range(segment_count):
        source, target = segment_at(sources, which), segment_at(targets, which)
        copy_bytes(target.slots, source.slots, 4 * source.count)
        slots = int32s(target.slots)
        for at in range(source.count if flags & UNLEARNT else 0):
            slots[at] = -1 if notes[slots[at]] & UNLEARNT else slots[at]


def mark_changed(address: int, trains: int, entries: int) -> None:
    """With `entries`, a row that was never learnt has to be admitted."""
    books = books_at(address, 0)
    notes, distinct = int64s(books.notes), int32s(books.distinct)
    for at in range(books.distinct_count):
        note = notes[distinct[at]]
        table = note >> TABLE_SHIFT & MAX_TABLES
        is_drawn = entries != 0 and note & UNLEARNT != 0
        if is_drawn and not is_admitted(entry_at(entries, table), int64s(books.ids)[distinct[at]]):
            continue
        if not trains or int64s(trains)[table]:
            notes[distinct[at]] = note & ~UNLEARNT | DIRTY
            if note & UNLEARNT:
                int64s(books.learnt)[table] += 1
