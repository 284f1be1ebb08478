"""Which tables and routes share a launch, and the shape of its tiles."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.catalog import Catalog, Signature
from longtail.kernels.cuda.programs import encode
from longtail.kernels.memory import CPU, on_device
from longtail.kernels.routing import SEQUENCE, TableRead

BLOCK = 1024
"""Ids for each program, in the kernels that walk ids and not rows."""

# Enough programs to fill any card many times over. Beyond it, programs loop.
_MOST_PROGRAMS = 1 << 16
_FEWEST_PROGRAMS_A_MEMBER = 512


class Tiling(NamedTuple):
    values_a_thread: int
    warps: int
    unroll: int

    def constants(self, dim: int) -> dict[str, int]:
        width = 1 << (dim - 1).bit_length()
        warps = min(16, max(self.warps, width // (32 * self.values_a_thread)))
        # A row of a few columns takes a thread, and more rows than threads gain nothing.
        tile = max(1, 32 * warps * min(width, self.values_a_thread) // width)
        return {"DIM": dim, "WIDTH": width, "TILE": tile, "num_warps": warps}


POOL = Tiling(values_a_thread=8, warps=4, unroll=4)
PACK = Tiling(values_a_thread=16, warps=4, unroll=1)
CHUNKS = Tiling(values_a_thread=8, warps=2, unroll=8)
UPDATE = Tiling(values_a_thread=8, warps=1, unroll=4)


def looping_grid(items: int, at_once: int, members: int) -> tuple[int, int]:
    """A grid for `items` that are spread over the members in a way that only the device knows."""
    if_even = -(-items // (at_once * members))
    wanted = min(max(if_even, _FEWEST_PROGRAMS_A_MEMBER), -(-items // at_once))
    return max(1, min(wanted, max(_MOST_PROGRAMS // members, _FEWEST_PROGRAMS_A_MEMBER))), members


class RouteGroup(NamedTuple):
    dim: int
    dtype: torch.dtype
    is_sequence: bool
    trains: bool
    routes: np.ndarray
    members: Tensor
    align: int


class TableGroup(NamedTuple):
    dim: int
    members: Tensor
    program: str
    stages: list[str]
    """The program for each stage of sums, if they are shared with other blocks."""
    shared: Tensor
    """Room for each member's table-wide values."""


def _members(numbers: list[int], catalog: Catalog) -> Tensor:
    return on_device(torch.tensor(numbers, device=CPU), catalog.device)


def route_groups(catalog: Catalog, readings: tuple[TableRead, ...]) -> list[RouteGroup]:
    routes = defaultdict(list)
    align = {False: 8, True: 8}
    for route, reading in enumerate(readings):
        table, is_sequence = catalog.tables[reading.table], reading.pooling == SEQUENCE
        routes[table.dim, table.dtype, is_sequence, reading.trains].append(route)
        align[is_sequence] = math.gcd(align[is_sequence], table.dim)
    return [
        RouteGroup(*key, np.array(own), _members(own, catalog), align[key[2]])
        for key, own in routes.items()
    ]


def table_groups(catalog: Catalog) -> list[TableGroup]:
    tables: dict[Signature, list[int]] = defaultdict(list)
    for index, signature in enumerate(catalog.signatures):
        if catalog.trains(index):
            tables[signature].append(index)
    groups = []
    for signature, own in tables.items():
        assert signature.program is not None
        size = len(own), len(signature.program.instructions)
        members = _members(own, catalog)
        stages = signature.program.stages if signature.shares_sums else 0
        shared = torch.zeros(size, dtype=torch.float32, device=catalog.device)
        groups.append(
            TableGroup(
                signature.dim,
                members,
                encode(signature),
                [encode(signature, stage + 1) for stage in range(stages)],
                shared,
            )
        )
    return groups
