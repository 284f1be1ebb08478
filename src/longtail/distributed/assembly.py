"""Puts the shards' answers together into a batch's output, and takes its gradient apart again."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longtail.core.block import Block
from longtail.core.table import Table
from longtail.distributed.communicator import Scratch
from longtail.distributed.dispatch import Dispatch
from longtail.embeddings.router import Router
from longtail.kernels import kernels_for
from longtail.kernels.catalog import Catalog
from longtail.kernels.interface import STRIP, Gradient, KernelBatch
from longtail.kernels.memory import CPU, Recycler, copy_to, on_device, with_memory
from longtail.kernels.routing import Outputs, whole_lines
from longtail.rules import SGD


class BatchTables:
    """Kernels for tables that hold only the distinct rows of one batch, in float32.

    They pool those rows. On zeros, a step of SGD leaves each row's summed gradient.
    """

    def __init__(self, tables: Sequence[Table], device: torch.device) -> None:
        blank = [Table(table.name, table.dim) for table in tables]
        with torch.inference_mode(False), torch.device(CPU):
            blocks = [Block(table.dim) for table in tables]
            self.catalog = Catalog(blank, [SGD(1.0)] * len(blank), blocks, device)
            self.kernels, self.router = kernels_for(self.catalog), Router(self.catalog)
            self.minus_one = torch.full((1,), -1, dtype=torch.float32, device=device)
        self.rows, self.packed = (Scratch(torch.float32, device) for _ in range(2))
        self.pooled, self.sequences = Recycler(device), Recycler(device)


class Assembly:
    """One batch, at the rank whose batch it is."""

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
        if len(links.pooled) and len(links.of_rows):
            shortened = routing.with_fields(length=routing.routes["length"] * links.by_rows)
            self._of_rows = dataclasses.replace(self.batch, routing=shortened)

        # For each source. Those that are pooled have no rows here.
        self._tables = routing.routes["table"][links.first_features]
        self._dims = local.catalog.entries["dim"][self._tables]
        self._row_counts = dealt.listed * (dealt.sources["is_pooled"] == 0)
        sizes = whole_lines(self._row_counts * self._dims)
        self._row_starts, self._row_elements = sizes.cumsum() - sizes, int(sizes.sum())
        self._kept_rows: Tensor | None = None

    def gather(self, answers: Tensor, keeps_rows: bool) -> Outputs:
        """The output, in float32. The weights' gradient needs the rows to be kept."""
        local, links, output = self._local, self._links, self._new_output()
        if len(links.pooled):
            local.kernels.copy_strips(answers, output.pooled, self._strips_of_sums())
            self._divide_means(output.pooled)
        if len(links.of_rows):
            size = self._row_elements
            rows = answers.new_empty(size) if keeps_rows else local.rows.take(size)
            self._kept_rows, answered = rows if keeps_rows else None, links.answers[links.of_rows]
            strips = self._strips_of_rows(
                links.of_rows[answered], self._dispatch.layouts.answers.starts
            )
            local.kernels.copy_strips(answers, rows, strips)
            self._point_at(rows)
            local.kernels.pool(self._of_rows, output, False)
        return output

    def with_zeros(self, pooled: Tensor | None = None, sequences: Tensor | None = None) -> Outputs:
        """The output's gradient, with zeros for a part that has none."""
        routing, zeros = self.routing, self._local.minus_one.new_zeros
        shapes = (routing.batch_size, routing.pooled_width), (routing.sequence_elements,)
        parts = zip((pooled, sequences), shapes, strict=True)
        return Outputs(*(zeros(shape) if own is None else with_memory(own) for own, shape in parts))

    def scatter(self, grads: Outputs, message: Tensor, health: Tensor) -> None:
        """Fills the message of gradients. Those of empty bags stay unset: no kernel reads them."""
        local, links, routes = self._local, self._links, self.routing.routes
        kernels, starts = local.kernels, self._dispatch.layouts.gradients.starts
        packed = local.packed.take(self.routing.packed_elements)
        kernels.pack(self.batch, grads, health, packed=packed)
        if len(own := links.pooled[links.all["trains"][links.pooled] != 0]):
            link = links.all[own]
            strips = _strips(
                source=routes["packed"][link["feature"]] + link["first_column"],
                source_stride=self._dims[link["source"]],
                target=starts[own],
                target_stride=link["columns"],
                rows=self.routing.batch_size,
                width=link["columns"],
            )
            kernels.copy_strips(packed, message, strips)
        if len(own := links.of_rows[links.all["trains"][links.of_rows] != 0]):
            self._point_at(sums := local.rows.take(self._row_elements).zero_())
            kernels.count_step([self.routing], local.minus_one, False)
            kernels.update([Gradient(self._of_rows, packed)], local.minus_one, None)
            kernels.copy_strips(sums, message, _reversed(self._strips_of_rows(own, starts)))

    def scatter_sums(self, grads: Outputs, message: Tensor) -> None:
        """Puts the gradient of each pooled sum where that sum lay among the answers."""
        pooled = grads.pooled.clone() if self._links.split_means else grads.pooled
        self._divide_means(pooled)
        self._local.kernels.copy_strips(pooled, message, _reversed(self._strips_of_sums()))

    def weight_gradient(self, grads: Outputs) -> Tensor:
        """As far as rows travelled, and otherwise zeros."""
        if self._kept_rows is None:
            return self._local.minus_one.new_zeros(len(self.batch.slots))
        self._point_at(self._kept_rows)
        return self._local.kernels.weight_gradient(self._of_rows, grads, False)

    def _strips_of_sums(self) -> np.ndarray:
        """From the answers to the output."""
        links, routing = self._links, self.routing
        link = links.all[links.pooled]
        return _strips(
            source=self._dispatch.layouts.answers.starts[links.pooled],
            source_stride=links.widths[link["rank"]],
            target=routing.routes["output"][link["feature"]] + link["first_column"],
            target_stride=routing.pooled_width,
            rows=routing.batch_size,
            width=link["columns"],
            adds=link["part"] > 0,
        )

    def _strips_of_rows(self, own: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """From a message to the batch's tables."""
        dealt, link = self._dispatch.dealt, self._links.all[own]
        source = link["source"]
        first_rows, dims = dealt.starts[own] - dealt.sources["start"][source], self._dims[source]
        return _strips(
            source=starts[own],
            source_stride=link["columns"],
            target=self._row_starts[source] + first_rows * dims + link["first_column"],
            target_stride=dims,
            rows=dealt.counts[own],
            width=link["columns"],
        )

    def _point_at(self, rows: Tensor) -> None:
        catalog, own = self._local.catalog, self._links.sources["is_pooled"] == 0
        catalog.entries["planes"][self._tables[own], 0] = (
            rows.data_ptr() + 4 * self._row_starts[own]
        )
        catalog.capacities[:] = max(1, self._row_counts.max())
        catalog.publish()

    def _divide_means(self, pooled: Tensor) -> None:
        size, dims = self.routing.batch_size, self._local.catalog.entries["dim"]
        for route in self.routing.routes[self._links.split_means]:
            first = route["position"] * size
            lengths = self.batch.offsets[first : first + size + 1].diff().clamp(min=1)
            columns = pooled.narrow(1, route["output"], dims[route["table"]])
            columns.mul_(lengths.float().reciprocal()[:, None])

    def _new_output(self) -> Outputs:
        local, routing = self._local, self.routing
        return Outputs(
            local.pooled.empty((routing.batch_size, routing.pooled_width), torch.float32),
            local.sequences.empty((routing.sequence_elements,), torch.float32),
        )


def _strips(**fields: np.ndarray | int) -> np.ndarray:
    strips = np.zeros(np.size(fields["width"]), STRIP)
    for name, values in fields.items():
        strips[name] = values
    return strips


def _reversed(strips: np.ndarray) -> np.ndarray:
    return _strips(
        source=strips["target"],
        source_stride=strips["target_stride"],
        target=strips["source"],
        target_stride=strips["source_stride"],
        rows=strips["rows"],
        width=strips["width"],
    )
