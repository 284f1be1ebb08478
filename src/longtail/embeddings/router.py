"""Matches a batch's features to the tables', and remembers the result for its shape."""

import functools
from collections.abc import Sequence

from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.embeddings.selection import Selection
from longtail.kernels import faults
from longtail.kernels.catalog import Catalog
from longtail.kernels.interface import capturing
from longtail.kernels.routing import Routing, TableRead

_SHAPES_REMEMBERED, _MORE_FOR_EACH_TABLE = 64, 4


def positions_of(declared: Sequence[str], given: Sequence[str]) -> tuple[int, ...]:
    """Where each declared feature lies in a batch. The batch's other features are passed over."""
    places = {feature: place for place, feature in enumerate(given)}
    missing = [feature for feature in declared if feature not in places]
    if missing:
        raise InputError(
            f"The batch lacks the features {missing}; it has {list(given)}. Give them, with "
            "empty bags where they have no ids, or choose features with only=[...]."
        )
    return tuple(places[feature] for feature in declared)


class Router:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._most = _SHAPES_REMEMBERED + _MORE_FOR_EACH_TABLE * len(catalog.tables)
        self._positions = functools.lru_cache(self._most)(positions_of)
        self._latest: dict[object, Routing] = {}
        """By shape, the least recent first."""
        # A graph replays with the addresses that it captured.
        self._captured: list[Routing] = []

    def route(self, selection: Selection, ids: Ids) -> Routing:
        positions = self._positions(selection.names, ids.features)
        return self.route_by_position(
            selection.readings, positions, ids.batch_size, ids.offsets, ids.values.numel()
        )

    def route_by_position(
        self,
        readings: tuple[TableRead, ...],
        positions: tuple[int, ...],
        batch_size: int,
        offsets: Tensor,
        id_count: int,
    ) -> Routing:
        catalog, shape = self._catalog, (readings, positions, batch_size)
        if capturing(catalog.device):
            return self._route_for_graph(shape)
        routing = self._latest.pop(shape, None) or Routing(catalog.tables, *shape, catalog.device)
        if len(routing.sequence_routes):
            # The size of a sequence's output is data, so here the host has to wait for the device.
            bounds = offsets[::batch_size].tolist() if batch_size else [0, 0]
            places = [positions[route] if batch_size else 0 for route in routing.sequence_routes]
            lengths = [bounds[place + 1] - bounds[place] for place in places]
            if min(lengths) < 0 or sum(lengths) > id_count:
                raise faults.bad_offsets()
            routing = routing.with_lengths(lengths)
        self._latest[shape] = routing
        if len(self._latest) > self._most:
            del self._latest[next(iter(self._latest))]
        return routing

    def _route_for_graph(self, shape: object) -> Routing:
        """Takes the sequences' lengths from the batch before. A kernel checks them on replay."""
        if shape not in self._latest:
            raise InputError(
                "Before capturing a CUDA graph, run one eager step on a batch of the same shape."
            )
        self._captured.append(self._latest[shape])
        return self._latest[shape]
