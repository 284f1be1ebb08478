"""Kernels for the log engine's index: a hash table for each prefix, from ids to places.

A place is `handle << ROW_BITS | row`, a row of the segment that has that handle. A cell is 13
bytes: an id, then its place. No segment has the handle 0, so zeroed memory is an empty table. A
table may have any number of cells, which lets it grow by less than double.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.index import home_cell
from longtail.kernels.cpu.pointers import (
    I64,
    int64_record,
    int64s,
    intrinsic,
    prefetch,
    record_reader,
)

HASH_TABLE = int64_record("cells", "capacity", "rows", "salt")
# A segment, by its handle. `bitmap` is the address of a bit for each row, set while it is live.
USAGE = int64_record("descriptor", "width", "rows", "live", "bitmap")
hash_table_at, usage_at = record_reader(HASH_TABLE), record_reader(USAGE)

CELL_BYTES, ROW_BITS, HANDLE_BITS = 13, 24, 16
ROW_MASK = (1 << ROW_BITS) - 1
_PLACE = ir.IntType(ROW_BITS + HANDLE_BITS)
_AHEAD = 16


@intrinsic
def _load_cell(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        id_ = builder.load(builder.inttoptr(args[0], I64.as_pointer()), align=1)
        pointer = builder.inttoptr(builder.add(args[0], I64(8)), _PLACE.as_pointer())
        place = builder.zext(builder.load(pointer, align=1), I64)
        return context.make_tuple(builder, signature.return_type, [id_, place])

    return types.UniTuple(types.int64, 2)(types.int64), emit


@intrinsic
def _store_cell(_: Any, address: Any, id_: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], I64.as_pointer()), align=1)
        pointer = builder.inttoptr(builder.add(args[0], I64(8)), _PLACE.as_pointer())
        builder.store(builder.trunc(args[2], _PLACE), pointer, align=1)

    return types.void(types.int64, types.int64, types.int64), emit


@helper
def _home(table: Any, id_: int) -> Any:
    """It rises with the hash, so a larger table keeps the order of the cells."""
    scaled = np.uint64(home_cell(id_, table.salt, 32)) * np.uint64(table.capacity)
    return np.int64(scaled >> np.uint64(32))


@helper
def _next(table: Any, cell: int) -> Any:
    return cell + 1 if cell + 1 < table.capacity else 0


@helper
def _find(table: Any, id_: int) -> Any:
    """The cell that holds `id_` and its place, or the empty cell where it belongs and 0."""
    cell = _home(table, id_)
    while True:
        stored, place = _load_cell(table.cells + CELL_BYTES * cell)
        if place == 0 or stored == id_:
            return cell, place
        cell = _next(table, cell)


@helper
def _prefetch_key(tables: int, prefixes: int, ids: int, at: int) -> None:
    table = hash_table_at(tables, int64s(prefixes)[at])
    address = table.cells + CELL_BYTES * _home(table, int64s(ids)[at])
    prefetch(address)
    prefetch(address + 64)


@helper
def _flip(usages: int, place: int, change: int) -> None:
    """Makes a dead row live, with a `change` of 1, or a live one dead, with -1."""
    usage, row = usage_at(usages, place >> ROW_BITS), place & ROW_MASK
    int64s(usage.bitmap)[row >> 6] ^= 1 << (row & 63)
    usage.live += change


def locate(tables: int, prefixes: int, ids: int, places: int, count: int) -> None:
    for at in range(count):
        _prefetch_key(tables, prefixes, ids, min(at + _AHEAD, count - 1))
        table = hash_table_at(tables, int64s(prefixes)[at])
        int64s(places)[at] = _find(table, int64s(ids)[at])[1] if table.rows else 0


def assign(tables: int, usages: int, prefixes: int, ids: int, places: int, count: int) -> None:
    """Each table must have room for all of its keys."""
    for at in range(count):
        _prefetch_key(tables, prefixes, ids, min(at + _AHEAD, count - 1))
        table = hash_table_at(tables, int64s(prefixes)[at])
        cell, old = _find(table, int64s(ids)[at])
        if old:
            _flip(usages, old, -1)
        else:
            table.rows += 1
        _store_cell(table.cells + CELL_BYTES * cell, int64s(ids)[at], int64s(places)[at])
        _flip(usages, int64s(places)[at], 1)


def erase(tables: int, usages: int, prefix: int, ids: int, count: int) -> None:
    """Empties each id's cell, and moves back the cells that had to probe past it."""
    table = hash_table_at(tables, prefix)
    for at in range(count if table.rows else 0):
        gap, place = _find(table, int64s(ids)[at])
        if place == 0:
            continue
        _flip(usages, place, -1)
        table.rows -= 1
        cell = gap
        while place != 0:
            cell = _next(table, cell)
            id_, place = _load_cell(table.cells + CELL_BYTES * cell)
            if (
                place
                and (cell - _home(table, id_)) % table.capacity >= (cell - gap) % table.capacity
            ):
                _store_cell(table.cells + CELL_BYTES * gap, id_, place)
                gap = cell
        _store_cell(table.cells + CELL_BYTES * gap, 0, 0)


def kill_all(tables: int, usages: int, prefix: int) -> None:
    """Marks the rows dead, for a table that is about to be dropped."""
    table = hash_table_at(tables, prefix)
    for cell in range(table.capacity):
        place = _load_cell(table.cells + CELL_BYTES * cell)[1]
        if place:
            _flip(usages, place, -1)


def rehash(tables: int, prefix: int, old_cells: int, count: int) -> None:
    table = hash_table_at(tables, prefix)
    for cell in range(count):
        id_, place = _load_cell(old_cells + CELL_BYTES * cell)
        if place:
            _store_cell(table.cells + CELL_BYTES * _find(table, id_)[0], id_, place)


def list_ids(tables: int, prefix: int, ids: int) -> None:
    table, count = hash_table_at(tables, prefix), 0
    for cell in range(table.capacity):
        id_, place = _load_cell(table.cells + CELL_BYTES * cell)
        if place:
            int64s(ids)[count] = id_
            count += 1
