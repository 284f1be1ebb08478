"""Puts the shards' answers together into a batch's output, and takes its gradient apart again."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.block import Block
from longtail.core.table import Table
from longtail.distributed.dispatch import Dispatch
from longtail.distributed.transport import Scratch
from longtail.embeddings.router import Router
from longtail.kernels import kernels_for
from longtail.kernels.catalog import Catalog
from longtail.kernels.interface import KernelBatch, strips_of
from longtail.kernels.memory import CPU, Recycler, copy_to, on_device, with_memory
from longtail.kernels.routing import Outputs, whole_lines
from longtail.rules import SGD


class BatchTables:
    """Kernels for tables that hold only the distinct rows of one batch, in float32.

    They pool those rows, and sum each one's gradients.
    """

    def __init__(self, tables: Sequence[Table], device: torch.device) -> None:
        blank = [Table(table.name, table.dim) for table in tables]
        with torch.inference_mode(False), torch.device(CPU):
            blocks = [Block(table.dim) for table in tables]
            self.catalog = Catalog(blank, [SGD(1.0)] * len(blank), blocks, device)
            self.kernels, self.router = kernels_for(self.catalog), Router(self.catalog)
        self.rows = Scratch(torch.float32, device)
        self.pooled, self.sequences = Recycler(device), Recycler(device)


class Assembly:
    """One batch, at the rank whose batch it is.

    Kernels read and write by address, so one call reaches into several ranks' messages. A *place*
    is an address counted in floats.
    """

    def __init__(self, local: BatchTables, dispatch: Dispatch, weights: Tensor | None) -> None:
        self._local, self._dispatch, self._links = local, dispatch, dispatch.links
        dealt, links, device = dispatch.dealt, dispatch.links, local.catalog.device
        batch = dealt.batch
        self.routing = routing = local.router.route_by_position(
            links.readings, batch.positions, batch.size, batch.offsets, len(batch.ids)
        )
        if weights is not None:
            weights = copy_to(with_memory(weights.detach()), device, torch.float32)
        self.batch = KernelBatch(
            routing, on_device(batch.offsets, device), weights, on_device(dealt.slots, device)
        )
        self._of_rows = self.batch
        """The same, as far as its rows travel."""
        if len(links.pooled) and len(links.answered_rows):
            shortened = routing.with_fields(length=routing.routes["length"] * links.by_rows)
            self._of_rows = dataclasses.replace(self.batch, routing=shortened)
        self._has_rows = links.sources["is_pooled"] == 0
        self._kept: tuple[Tensor, np.ndarray] | None = None

    def gather(self, answers: Sequence[Tensor], keeps_rows: bool) -> Outputs:
        """The output, in float32, from each rank's answers. Weights that learn need the rows."""
        local, links, output = self._local, self._links, self._new_output()
        layout, base = self._dispatch.layouts.answers, answers[0]
        moves = np.array([_place(own) for own in answers]) - layout.part_starts
        places = layout.starts + moves[links.all["rank"]]
        if len(links.pooled):
            strips = self._strips_of_sums(places - _place(base))
            local.kernels.copy_strips(base, output.pooled, strips)
            self._divide_means(output.pooled)
        if len(own := links.answered_rows):
            is_copied = self._has_rows & ((links.homes < 0) | keeps_rows)
            starts, size = self._lay_out(is_copied)
            rows = base.new_empty(size) if keeps_rows else local.rows.take(size)
            if len(own := own[is_copied[links.all["source"][own]]]):
                strips = _reversed(self._strips_to_links(own, starts, places - _place(base)))
                local.kernels.copy_strips(base, rows, strips)
            planes = np.where(is_copied, _place(rows) + starts, places[links.homes])
            self._kept = (rows, planes) if keeps_rows else None
            self._point_at(planes)
            local.kernels.pool(self._of_rows, output, False)
        return output

    def with_zeros(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """The gradients of the pooled output and of each sequence, with zeros for none."""
        routing, zeros = self.routing, self._zeros
        sequences = routing.routes[routing.sequence_routes]
        sizes = sequences["length"] * self._local.catalog.entries["dim"][sequences["table"]]
        shapes = (routing.batch_size, routing.pooled_width), *sizes.tolist()
        both = zip(grads, shapes, strict=True)
        return [zeros(shape) if own is None else with_memory(own) for own, shape in both]

    def scatter(
        self, grads: Outputs, parts: Sequence[Tensor], message: Tensor, health: Tensor
    ) -> None:
        """Fills the message of gradients. Those of empty bags stay unset: no kernel reads them."""
        local, links = self._local, self._links
        kernels, layout = local.kernels, self._dispatch.layouts.gradients
        starts, size = self._lay_out(links.homes < 0)
        spare = local.rows.take(size)
        places = np.where(
            links.homes < 0, _place(spare) + starts, _place(message) + layout.starts[links.homes]
        )
        rows_train = self._has_rows & (self.routing.routes["trains"][links.first_features] != 0)
        if (rows_train & (links.homes >= 0)).any():
            message.zero_()
        if (rows_train & (links.homes < 0)).any():
            spare.zero_()
        if len(links.pooled):
            moved, routing = np.zeros(len(links.by_rows), np.int64), self.routing
            moved[links.first_features] = places - _place(message)
            routing = routing.with_fields(packed=moved, length=routing.batch_size * ~links.by_rows)
            kernels.pack(
                dataclasses.replace(self.batch, routing=routing), grads, health, (), message
            )
        if rows_train.any():
            self._point_at(places)
            kernels.add_gradients(self._of_rows, grads, health, parts)
        if len(own := links.copied_gradients):
            strips = self._strips_to_links(own, places - _place(message), layout.starts)
            kernels.copy_strips(message, message, strips)

    def scatter_sums(self, grads: Outputs, message: Tensor) -> None:
        """Puts the gradient of each pooled sum where that sum lay among the answers."""
        pooled = grads.pooled.clone() if self._links.split_means else grads.pooled
        self._divide_means(pooled)
        strips = self._strips_of_sums(self._dispatch.layouts.answers.starts)
        self._local.kernels.copy_strips(pooled, message, _reversed(strips))

    def weight_gradient(self, grads: Outputs) -> Tensor:
        """As far as rows travelled, and otherwise zeros."""
        if self._kept is None:
            return self._zeros(len(self.batch.slots))
        self._point_at(self._kept[1])
        return self._local.kernels.weight_gradient(self._of_rows, grads, False)

    def _lay_out(self, is_chosen: np.ndarray) -> tuple[np.ndarray, int]:
        """Where each chosen source's rows start, and the size of them all."""
        rows = np.where(self._has_rows, self._dispatch.dealt.listed, self.routing.batch_size)
        sizes = whole_lines(rows * self._links.dims) * is_chosen
        return sizes.cumsum() - sizes, int(sizes.sum())

    def _strips_of_sums(self, link_starts: np.ndarray) -> np.ndarray:
        """From the answers to the output."""
        links, routing = self._links, self.routing
        link = links.all[links.pooled]
        return strips_of(
            source=link_starts[links.pooled],
            source_stride=links.widths[link["rank"]],
            target=routing.routes["output"][link["feature"]] + link["first_column"],
            target_stride=routing.pooled_width,
            rows=routing.batch_size,
            width=link["columns"],
            adds=link["part"] > 0,
        )

    def _strips_to_links(
        self, own: np.ndarray, source_starts: np.ndarray, link_starts: np.ndarray
    ) -> np.ndarray:
        """From each source's whole rows, one for each distinct id or else for each bag."""
        dealt, link = self._dispatch.dealt, self._links.all[own]
        source = link["source"]
        has_rows, dims = self._has_rows[source], self._links.dims[source]
        first_rows = (dealt.starts[own] - dealt.sources["start"][source]) * has_rows
        return strips_of(
            source=source_starts[source] + first_rows * dims + link["first_column"],
            source_stride=dims,
            target=link_starts[own],
            target_stride=link["columns"],
            rows=np.where(has_rows, dealt.counts[own], self.routing.batch_size),
            width=link["columns"],
        )

    def _point_at(self, places: np.ndarray) -> None:
        """Gives each table the rows at its source's place."""
        catalog, own = self._local.catalog, self._has_rows
        tables = self.routing.routes["table"][self._links.first_features[own]]
        catalog.entries["planes"][tables, 0] = 4 * places[own]
        catalog.capacities[:] = max(1, self._dispatch.dealt.listed[own].max())
        catalog.publish()

    def _divide_means(self, pooled: Tensor) -> None:
        size, dims = self.routing.batch_size, self._local.catalog.entries["dim"]
        for route in self.routing.routes[self._links.split_means]:
            first = route["position"] * size
            lengths = self.batch.offsets[first : first + size + 1].diff().clamp(min=1)
            columns = pooled.narrow(1, route["output"], dims[route["table"]])
            columns.mul_(lengths.float().reciprocal()[:, None])

    def _zeros(self, shape: int | tuple[int, int]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self._local.catalog.device)

    def _new_output(self) -> Outputs:
        local, routing = self._local, self.routing
        return Outputs(
            local.pooled.empty((routing.batch_size, routing.pooled_width), torch.float32),
            local.sequences.empty((routing.sequence_elements,), torch.float32),
        )


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def _reversed(strips: np.ndarray) -> np.ndarray:
    return strips_of(
        source=strips["target"],
        source_stride=strips["target_stride"],
        target=strips["source"],
        target_stride=strips["source_stride"],
        rows=strips["rows"],
        width=strips["width"],
    )
