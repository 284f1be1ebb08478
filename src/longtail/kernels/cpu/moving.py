"""Kernels that move rows between planes, where they train, and records, as they are stored."""

from typing import Any

from numba import types
from numba.core import cgutils

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.index import home_cell
from longtail.kernels.cpu.pointers import (
    BYTE_POINTER,
    int32s,
    int64_record,
    int64s,
    intrinsic,
    prefetch,
    record_reader,
)

# `size` bytes at `offset` in a record lie at `address + slot * stride`.
PLANE = int64_record("address", "stride", "offset", "size")
MOVE = int64_record("slot", "table", "id")
plane_at, move_at = record_reader(PLANE), record_reader(MOVE)

_AHEAD = 8


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, BYTE_POINTER) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@helper
def prefetch_slot(planes: int, plane_count: int, slot: int) -> None:
    for which in range(plane_count):
        plane = plane_at(planes, which)
        for start in range(0, min(plane.size, 512), 64):
            prefetch(plane.address + slot * plane.stride + start)


@helper
def scatter_row(planes: int, plane_count: int, slot: int, record: int) -> None:
    for which in range(plane_count):
        plane = plane_at(planes, which)
        copy_bytes(plane.address + slot * plane.stride, record + plane.offset, plane.size)


def scatter(planes: int, plane_count: int, slots: int, records: int, count: int) -> None:
    """`records` holds the address of each slot's record."""
    for at in range(count):
        prefetch_slot(planes, plane_count, int64s(slots)[min(at + _AHEAD, count - 1)])
        scatter_row(planes, plane_count, int64s(slots)[at], int64s(records)[at])


def gather(planes: int, plane_count: int, slots: int, records: int, width: int, count: int) -> None:
    for at in range(count):
        prefetch_slot(planes, plane_count, int64s(slots)[min(at + _AHEAD, count - 1)])
        for which in range(plane_count):
            plane = plane_at(planes, which)
            source = plane.address + int64s(slots)[at] * plane.stride
            copy_bytes(records + at * width + plane.offset, source, plane.size)


@helper
def _cell_of(cells: Any, bits: int, salt: int, listed: int, move: Any) -> Any:
    cell = home_cell(move.id, salt + move.table, bits)
    while cells[cell] != 0:
        other = move_at(listed, cells[cell] - 1)
        if other.id == move.id and other.table == move.table:
            break
        cell = cell + 1 & (1 << bits) - 1
    return cell


def list_moves(cells: int, bits: int, salt: int, moves: int, count: int) -> None:
    """Fills `2**bits` zeroed int32 cells with the positions of distinct rows' moves, plus one."""
    for at in range(count):
        int32s(cells)[_cell_of(int32s(cells), bits, salt, moves, move_at(moves, at))] = at + 1


def match_moves(
    cells: int, bits: int, salt: int, listed: int, moves: int, count: int, positions: int
) -> None:
    """Gives each move the position of its row among those `listed`, or -1."""
    for at in range(count):
        cell = _cell_of(int32s(cells), bits, salt, listed, move_at(moves, at))
        int64s(positions)[at] = int32s(cells)[cell] - 1
