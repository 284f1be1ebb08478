"""Where each feature's ids come from, and where its rows and their gradients go."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core.table import Table

SUM, MEAN, SEQUENCE = 0, 1, 2
UNDECLARED = -1


class TableRead(NamedTuple):
    """How one feature reads its table. A lookup has some of them, in the order of the tables."""

    table: int
    feature: int
    """Among those that the table declares, or `UNDECLARED`."""
    pooling: int
    trains: bool


# One record for each reading.
ROUTE = np.dtype(
    [
        ("table", "i8"),
        ("feature", "i8"),
        ("pooling", "i8"),
        ("trains", "i8"),
        ("position", "i8"),  # among the batch's features
        ("length", "i8"),  # rows of output: one a sample, or for a sequence one an id
        ("output", "i8"),  # first element, in a row of `pooled` or in `sequences`
        ("packed", "i8"),  # first element in the packed gradient
    ],
    align=True,
)

FLOATS_A_CACHE_LINE = 16


class Outputs(NamedTuple):
    """What a lookup gives, or the gradient of that. Both are contiguous."""

    pooled: Tensor
    """`[batch, the dims of all pooled features]`."""
    sequences: Tensor
    """Flat: each sequence feature's `[ids, dim]`, one after another."""

    def with_parts(self, parts: Sequence[Tensor]) -> "Outputs":
        """Takes the sequences from a tensor for each feature, if there are any."""
        return Outputs(self.pooled, torch.cat([own.view(-1) for own in parts])) if parts else self


class Routing:
    """The routes for batches of one shape. Its sequences are empty; see `with_lengths`."""

    def __init__(
        self,
        tables: Sequence[Table],
        readings: tuple[TableRead, ...],
        positions: Sequence[int],
        batch_size: int,
        device: torch.device,
    ) -> None:
        self.readings, self.batch_size, self._device = readings, batch_size, device
        self.routes = routes = np.zeros(len(readings), ROUTE)
        for name, values in zip(TableRead._fields, zip(*readings, strict=True), strict=True):
            routes[name] = values
        routes["position"], routes["length"] = positions, batch_size
        self.first_routes = routes["table"].searchsorted(np.arange(len(tables) + 1))
        """Table `t` has the routes from `first_routes[t]` up to `first_routes[t + 1]`."""
        self.first_routes_address = self.first_routes.ctypes.data
        self.trains = np.zeros(len(tables), np.int64)
        """For each table, whether the batch's gradient reaches it."""
        self.trains[routes["table"]] = routes["trains"]
        self.device_trains = self._on_device(self.trains)
        is_sequence = routes["pooling"] == SEQUENCE
        self.sequence_routes = np.flatnonzero(is_sequence)

        self._dims = np.array([tables[reading.table].dim for reading in readings])
        columns, self.pooled_width = _lay_out(self._dims[~is_sequence])
        routes["output"][~is_sequence] = columns
        self._fit((0,) * len(self.sequence_routes))

    def with_lengths(self, sequence_lengths: Sequence[int]) -> "Routing":
        """The sequences' lengths change with every batch, and little else depends on them."""
        routing = self._copy()
        routing._fit(sequence_lengths)
        return routing

    def with_fields(self, **fields: np.ndarray) -> "Routing":
        """For rows that lie where a message has them. Such a routing's sizes are the caller's."""
        routing = self._copy()
        for name, values in fields.items():
            routing.routes[name] = values
        routing._publish()
        return routing

    def _copy(self) -> "Routing":
        routing = copy.copy(self)
        routing.routes = self.routes.view(np.int64).copy().view(ROUTE)
        return routing

    def _fit(self, sequence_lengths: Sequence[int]) -> None:
        routes, sequences = self.routes, self.sequence_routes
        routes["length"][sequences] = self.sequence_lengths = sequence_lengths
        elements = routes["length"] * self._dims
        routes["output"][sequences], self.sequence_elements = _lay_out(elements[sequences])
        routes["packed"], self.packed_elements = _lay_out(whole_lines(elements) * routes["trains"])
        self._publish()

    def _publish(self) -> None:
        routes = self.routes
        self.address = routes.ctypes.data
        self.device_routes = self._on_device(routes.view(np.int64).reshape(len(routes), -1))

    def _on_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if self._device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)


def whole_lines(elements: np.ndarray) -> np.ndarray:
    """Kernels need each feature's packed gradient to start on a cache line."""
    return elements + -elements % FLOATS_A_CACHE_LINE  # type: ignore[no-any-return]


def _lay_out(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """The starts of blocks laid end to end, and their total size."""
    ends = sizes.cumsum()
    return ends - sizes, int(ends[-1]) if len(ends) else 0
