"""Matches a batch's features to the tables', and remembers the result for its shape."""

import functools
from collections.abc import Sequence

import torch

from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.kernels import faults
from longtail.kernels.catalog import Catalog
from longtail.kernels.interface import capturing
from longtail.kernels.routing import Routing

_SHAPES_REMEMBERED = 64


def positions_of(declared: Sequence[str], given: Sequence[str]) -> tuple[int, ...]:
    """Where each declared feature lies in a batch. The batch's other features are passed over."""
    places = {feature: place for place, feature in enumerate(given)}
    missing = [feature for feature in declared if feature not in places]
    if missing:
        raise InputError(
            f"The batch lacks the features {missing}; it has {list(given)}. Give every feature "
            "of the tables, with empty bags where it has no ids."
        )
    return tuple(places[feature] for feature in declared)


class Router:
    def __init__(self, catalog: Catalog) -> None:
        poolings = [item for table in catalog.tables for item in table.features.items()]
        self._device = catalog.device
        self._sequences = [route for route, (_, how) in enumerate(poolings) if how is None]
        remember = functools.lru_cache(_SHAPES_REMEMBERED)
        self._positions = remember(functools.partial(positions_of, [name for name, _ in poolings]))
        self._routing = remember(
            functools.partial(
                Routing, catalog.tables, catalog.entries["trains"], device=catalog.device
            )
        )
        self._latest: Routing | None = None
        # A graph replays with the addresses that it captured.
        self._captured: list[Routing] = []

    def route(self, ids: Ids) -> Routing:
        positions = self._positions(ids.features)
        return self.route_by_position(positions, ids.batch_size, ids.offsets, ids.values.numel())

    def route_by_position(
        self, positions: tuple[int, ...], batch_size: int, offsets: torch.Tensor, id_count: int
    ) -> Routing:
        if capturing(self._device):
            return self._route_for_graph(positions, batch_size)
        routing = self._routing(positions, batch_size, (0,) * len(self._sequences))
        if self._sequences:
            # The size of a sequence's output is data, so here the host has to wait for the device.
            bounds = offsets[::batch_size].tolist() if batch_size else [0, 0]
            places = [positions[route] if batch_size else 0 for route in self._sequences]
            lengths = [bounds[place + 1] - bounds[place] for place in places]
            if min(lengths) < 0 or sum(lengths) > id_count:
                raise faults.bad_offsets()
            routing = routing.with_lengths(lengths)
        self._latest = routing
        return routing

    def _route_for_graph(self, positions: tuple[int, ...], batch_size: int) -> Routing:
        """Takes the sequences' lengths from the batch before. A kernel checks them on replay."""
        latest = self._latest
        if latest is None or (positions, batch_size) != (
            tuple(latest.routes["position"].tolist()),
            latest.batch_size,
        ):
            raise InputError(
                "Before capturing a CUDA graph, run one eager step on a batch of the same shape."
            )
        self._captured.append(latest)
        return latest
