"""Decides which ids without a row may get one. `kernels/generator.py` defines the draw."""

from typing import Any

import numpy as np

from longtail.kernels import generator
from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.index import segment_at
from longtail.kernels.cpu.pointers import int32s, int64s
from longtail.kernels.cpu.records import entry_at
from longtail.kernels.generator import ADMISSION_DRAW, DRAWS_A_STEP
from longtail.kernels.interface import ABSENT, UNADMITTED

_GOLDEN = np.uint64(generator.GOLDEN_64)
_MIX_1, _MIX_2 = np.uint64(generator.ROW_MIX_1), np.uint64(generator.ROW_MIX_2)


@helper
def _mix(key: Any, count: int) -> Any:
    x = key + np.uint64(count) * _GOLDEN
    x = (x ^ x >> np.uint64(30)) * _MIX_1
    x = (x ^ x >> np.uint64(27)) * _MIX_2
    return x ^ x >> np.uint64(31)


@helper
def is_admitted(entry: Any, id_: int) -> Any:
    draw = entry.admission_step * DRAWS_A_STEP + ADMISSION_DRAW
    key = _mix(_mix(np.uint64(entry.key), id_), draw)
    return key % np.uint64(entry.admit_after) == np.uint64(0)


def draw(entries: int, segments: int, segment_count: int, notes: int, unlearnt: int) -> None:
    """Makes the slot of each id without a row `UNADMITTED`, unless it wins its draw.

    In a cache such an id may have a slot, whose word in `notes` then has the flag `unlearnt`.
    """
    for which in range(segment_count):
        segment = segment_at(segments, which)
        entry = entry_at(entries, segment.table)
        ids, slots = int64s(segment.ids), int32s(segment.slots)
        for at in range(segment.count if entry.admit_after > 1 else 0):
            slot = slots[at]
            if slot < 0 or (notes != 0 and int64s(notes)[slot] & unlearnt != 0):
                slots[at] = max(slot, ABSENT) if is_admitted(entry, ids[at]) else UNADMITTED
