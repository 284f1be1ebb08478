"""Rows that have left a cache and may not have reached its backings yet.

A read never waits for a write. It takes such rows from here instead, over whatever it found.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from longtail.kernels.cpu import moving
from longtail.kernels.cpu.compiling import compiled
from longtail.stores.records import RowBuffer

_SALT = secrets.randbits(62)


class Departure(NamedTuple):
    moves: np.ndarray
    records: Callable[[], np.ndarray]
    """It waits for the copy from a GPU."""


def take_back(departures: Sequence[Departure], arrivals: np.ndarray, into: RowBuffer) -> np.ndarray:
    """Fills in the arrivals that are among the departures, and returns a mask of them."""
    found = np.zeros(len(arrivals), bool)
    if not departures:
        return found
    bits = (4 * len(arrivals)).bit_length()
    cells = np.zeros(1 << bits, np.int32)
    listed = cells.ctypes.data, bits, _SALT, arrivals.ctypes.data
    compiled(moving.list_moves).ctypes(*listed, len(arrivals))
    for moves, records in departures:
        rows = np.empty(len(moves), np.int64)
        compiled(moving.match_moves).ctypes(
            *listed, moves.ctypes.data, len(moves), rows.ctypes.data
        )
        if len(chosen := np.flatnonzero(rows >= 0)):
            into.fill(rows[chosen], records(), chosen)
            found[rows[chosen]] = True
    return found
