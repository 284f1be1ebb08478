"""Launches the GPU's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.kernels import faults
from longtail.kernels.catalog import Catalog
from longtail.kernels.cuda import checks, launches, lookup, programs, records, strips, update
from longtail.kernels.cuda.launches import BLOCK, RouteGroup, TableGroup, Tiling, looping_grid
from longtail.kernels.cuda.rows import KINDS
from longtail.kernels.cuda.runs import Runs
from longtail.kernels.cuda.toolchain import explain_failed_build
from longtail.kernels.interface import STRIP, Gradient, KernelBatch, capturing
from longtail.kernels.memory import CPU, copy_to
from longtail.kernels.routing import Outputs, Routing, TableRead

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_READINGS_REMEMBERED, _MORE_FOR_EACH_TABLE = 256, 8


def _on_own_device(
    method: Callable[Concatenate["CudaKernels", Arguments], Result],
) -> Callable[Concatenate["CudaKernels", Arguments], Result]:
    """Triton launches on the current device, wherever its tensors lie."""

    @functools.wraps(method)
    def guarded(
        self: "CudaKernels", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        try:
            if self.device.type != "cuda" or self.device.index == torch.cuda.current_device():
                return method(self, *args, **kwargs)
            with torch.cuda.device(self.device):
                return method(self, *args, **kwargs)
        except Exception as error:
            explain_failed_build(error)
            raise

    return guarded


class CudaKernels:
    """Implements `Kernels`. Under Triton's interpreter it also runs on CPU tensors."""

    asynchronous = True

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self.device = catalog, catalog.device
        # A shard's readings vary with the batches' bags, so it cannot keep them all.
        most = _READINGS_REMEMBERED + _MORE_FOR_EACH_TABLE * len(catalog.tables)
        self._groups_of = functools.lru_cache(most)(
            functools.partial(launches.route_groups, catalog)
        )
        self._captured: list[list[RouteGroup]] = []
        """A graph replays with the addresses that it captured."""
        self._table_groups = launches.table_groups(catalog)
        self._go = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._fault = torch.zeros(4, dtype=torch.int64, device=self.device)
        # Kernels write this straight into the host's memory, where reading it costs no wait.
        pinned = self.device.type == "cuda"
        self._alarm = torch.zeros(1, dtype=torch.int32, device=CPU, pin_memory=pinned)
        self._alarm_on_host = self._alarm.numpy()

    @_on_own_device
    def checked_offsets(self, offsets: Tensor, id_count: int) -> Tensor:
        count = len(offsets)
        copy = torch.zeros(count, dtype=torch.int64, device=self.device)
        checks.copy_offsets[(-(-count // BLOCK),)](
            self._here(offsets), copy, count, id_count, self._fault, self._alarm, BLOCK=BLOCK
        )
        return copy

    @_on_own_device
    def use_ids_as_slots(self, batch: KernelBatch, ids: Tensor) -> None:
        routing = batch.routing
        ids = self._here(ids) if batch.ids is None else batch.ids
        checks.ids_as_slots[looping_grid(len(ids), BLOCK, len(routing.routes))](
            *(ids, batch.slots, batch.offsets, routing.device_routes, self._catalog.device_entries),
            *(routing.batch_size, self._fault, self._alarm),
            BLOCK=BLOCK,
        )

    @_on_own_device
    def create_rows(self, new_rows: np.ndarray, ids: Tensor | None) -> None:
        ids = None if ids is None else self._here(ids)
        shapes = [self._catalog.signatures[table] for table in new_rows["table"].tolist()]
        for dim, dtype in {(shape.dim, shape.dtype) for shape in shapes}:
            own = new_rows[[(shape.dim, shape.dtype) == (dim, dtype) for shape in shapes]]
            constants = launches.PACK.constants(dim)
            lookup.create_rows[looping_grid(int(own["count"].sum()), constants["TILE"], len(own))](
                self._here(torch.from_numpy(own.view(np.int64))),
                ids,
                self._catalog.device_entries,
                KIND=KINDS[dtype],
                **constants,
            )

    @_on_own_device
    def pool(self, batch: KernelBatch, outputs: Outputs, training: bool) -> None:
        rows = self._catalog.device_entries, batch.slots, batch.ids
        for group in self._route_groups(batch.routing.readings):
            self._each_bag(
                *(lookup.pool, launches.POOL, group, batch, outputs, batch.weights, *rows),
                int(training and group.trains),
                KIND=KINDS[group.dtype],
                UNROLL=1 if group.is_sequence else launches.POOL.unroll,
            )

    @_on_own_device
    def weight_gradient(self, batch: KernelBatch, grads: Outputs, training: bool) -> Tensor:
        result = torch.zeros_like(batch.slots, dtype=torch.float32)
        rows = self._catalog.device_entries, batch.slots, batch.ids
        for group in self._route_groups(batch.routing.readings):
            self._each_bag(
                *(lookup.weight_gradient, launches.POOL, group, batch, grads, result, *rows),
                int(training and group.trains),
                KIND=KINDS[group.dtype],
            )
        return result

    @_on_own_device
    def pack(
        self,
        batch: KernelBatch,
        grads: Outputs,
        health: Tensor,
        parts: Sequence[Tensor] = (),
        packed: Tensor | None = None,
    ) -> Tensor:
        grads = grads.with_parts(parts)
        if packed is None:
            packed = health.new_empty(batch.routing.packed_elements)
        for group in self._route_groups(batch.routing.readings):
            if group.trains:
                self._each_bag(
                    lookup.pack, launches.PACK, group, batch, grads, batch.weights, packed, health
                )
        return packed

    def add_gradients(
        self, batch: KernelBatch, grads: Outputs, health: Tensor, parts: Sequence[Tensor]
    ) -> None:
        packed, minus_one = self.pack(batch, grads, health, parts), torch.full_like(health, -1)
        self.count_step([batch.routing], minus_one, False)
        self.update([Gradient(batch, packed)], minus_one, None)

    @_on_own_device
    def copy_strips(self, source: Tensor, target: Tensor, listed: np.ndarray) -> None:
        if largest := int((listed["rows"] * listed["width"]).max()):
            ended = torch.from_numpy(np.append(listed, np.zeros(1, STRIP)).view(np.int64))
            grid = len(listed), min(-(-largest // BLOCK), 1024)
            strips.copy_strips[grid](source, target, self._here(ended), BLOCK=BLOCK)

    @_on_own_device
    def squared_norm(self, gradients: Sequence[Gradient]) -> Tensor:
        runs = Runs(self._catalog, gradients)
        squares = torch.zeros(runs.count, dtype=torch.float32, device=self.device)
        for group in self._table_groups:
            constants = launches.UPDATE.constants(group.dim)
            update.measure[looping_grid(runs.count, constants["TILE"], len(group.members))](
                *runs.summed_for(group), squares, UNROLL=launches.UPDATE.unroll, **constants
            )
        return squares.sum(dtype=torch.float64)

    @_on_own_device
    def count_step(self, routings: Sequence[Routing], scale: Tensor, raises: bool) -> None:
        catalog, tables = self._catalog, len(self._catalog.tables)
        each = [routing.device_trains for routing in dict.fromkeys(routings)]
        trains = each[0] if len(each) == 1 else torch.stack(each).amax(0)
        update.count_step[(1,)](
            *(trains, catalog.steps, tables, scale, int(raises)),
            *(self._go, self._fault, self._alarm),
            BLOCK=max(32, 1 << (tables - 1).bit_length()),
            num_warps=1,
        )
        for group in self._table_groups:
            programs.table_values[(len(group.members),)](
                *(group.members, catalog.settings, catalog.settings.shape[1]),
                *(catalog.steps, group.shared),
                PROGRAM=group.program,
                num_warps=1,
            )

    @_on_own_device
    def sum_stage(
        self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor, stage: int
    ) -> None:
        runs = Runs(self._catalog, gradients)
        for group in self._table_groups:
            if stage <= len(group.stages):
                self._run_program(group.stages[stage - 1], group, runs, scale, sums, stores=False)

    @_on_own_device
    def update(self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor | None) -> None:
        runs = Runs(self._catalog, gradients)
        for group in self._table_groups:
            own_sums = sums if group.stages else None
            self._run_program(group.program, group, runs, scale, own_sums, stores=True)

    def check(self, wait: bool) -> None:
        if not (wait or self._alarm_on_host[0]) or capturing(self.device):
            return
        code, table, feature, id_ = self._fault.tolist()
        if code == 0:
            return
        self._fault.zero_()
        self._alarm_on_host[0] = 0
        if code == records.BAD_ID.value:
            raise faults.bad_id(self._catalog.tables[table], feature, id_)
        if code == records.CHANGED_LENGTH.value:
            raise InputError(
                "A sequence feature has another number of ids than when the CUDA graph was "
                "captured; keep that number fixed, or pool the feature."
            )
        raise (
            faults.non_finite_gradient()
            if code == records.NON_FINITE.value
            else faults.bad_offsets()
        )

    def has_fault(self) -> Tensor:
        return self._fault[0] != 0

    def _route_groups(self, readings: tuple[TableRead, ...]) -> list[RouteGroup]:
        groups = self._groups_of(readings)
        if capturing(self.device):
            self._captured.append(groups)
        return groups

    def _here(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous() if tensor.device == self.device else copy_to(tensor, self.device)

    def _run_program(
        self,
        program: str,
        group: TableGroup,
        runs: Runs,
        scale: Tensor,
        sums: Tensor | None,
        stores: bool,
    ) -> None:
        catalog, constants = self._catalog, launches.UPDATE.constants(group.dim)
        update.update[looping_grid(runs.count, constants["TILE"], len(group.members))](
            *runs.summed_for(group),
            *(runs.slots, catalog.device_entries, group.shared, catalog.steps, scale, self._go),
            *(runs.order, sums, runs.count - 1),
            STORES=stores,
            UNROLL=launches.UPDATE.unroll,
            PROGRAM=program,
            **constants,
        )

    def _each_bag(
        self,
        kernel: Any,
        tiling: Tiling,
        group: RouteGroup,
        batch: KernelBatch,
        outputs: Outputs,
        *arguments: Any,
        **constants: int,
    ) -> None:
        routing = batch.routing
        constants.update(tiling.constants(group.dim))
        output, stride, length = outputs.pooled, routing.pooled_width, routing.batch_size
        if group.is_sequence:
            output, stride = outputs.sequences, group.dim
            length = int(routing.routes["length"][group.routes].max())
        if length:
            kernel[(-(-length // constants["TILE"]), len(group.routes))](
                *(output, stride, routing.device_routes, group.members),
                *(batch.offsets, routing.batch_size, *arguments),
                ALIGN=group.align,
                IS_SEQUENCE=group.is_sequence,
                OUTPUT_KIND=KINDS[output.dtype],
                **constants,
            )
