"""Sets up the jobs that the CPU's workers run."""

import array
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.kernels import faults
from longtail.kernels.catalog import Catalog
from longtail.kernels.cpu import creation, grouping, lookup, strips, threads, update
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.records import BATCH_FIELDS, batch_fields
from longtail.kernels.cpu.row_ops import RowShape
from longtail.kernels.interface import Gradient, KernelBatch
from longtail.kernels.memory import CPU, Buffer, address_of, with_memory
from longtail.kernels.routing import Outputs, Routing

_SPANS_A_THREAD = 8
_VALUES_A_TASK = 1 << 16


def _as_host_int64(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and tensor.dtype == torch.int64 else tensor.to(CPU, torch.int64)


def checked_offsets(offsets: Tensor, id_count: int) -> Tensor:
    offsets, count = with_memory(_as_host_int64(offsets)), offsets.numel()
    copy = torch.empty_like(offsets)
    job = threads.Job(
        lookup.OFFSETS_JOB,
        source=offsets.data_ptr(),
        target=copy.data_ptr(),
        count=count,
        id_count=id_count,
    )
    threads.run(compiled(lookup.copy_offsets), job, threads.thread_count(2 * count))
    if job["failed"]:
        raise faults.bad_offsets()
    return copy


def spans_for(items: int, thread_count: int) -> int:
    """Into how many spans to cut each of `items` lists, so that the threads finish together."""
    if thread_count == 1:
        return 1
    return max(thread_count, -(-_SPANS_A_THREAD * thread_count // items))


class CpuKernels:
    """Implements `Kernels`."""

    asynchronous = False
    checked_offsets = staticmethod(checked_offsets)

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._entries = catalog.entries.ctypes.data
        self._shapes = [RowShape(table.dim, table.dtype) for table in catalog.tables]
        self._trains = [catalog.trains(table) for table in range(len(catalog.tables))]
        self._steps = catalog.steps.numpy()
        self._cost_of_an_id = int(catalog.entries["dim"].mean()) + grouping.COST_OF_AN_ID
        self._kernel_lists: dict[Hashable, tuple[int, np.ndarray]] = {}
        # Fresh memory faults in page by page, which takes longer than the work done in it.
        self._scratch = Buffer((0,), torch.uint8).tensor
        self._spare_gradients: list[Tensor] = []
        self._owns_gradients = False

    def use_ids_as_slots(self, batch: KernelBatch, ids: Tensor) -> None:
        limits = self._catalog.entries["rows"]
        kernels = self._kernels(
            "slots", lambda table: limits[table] and compiled(lookup.ids_as_slots)
        )
        ids = _as_host_int64(ids)
        if not self._each_span(kernels, batch, ids, cost_of_an_id=2):
            return
        size = batch.routing.batch_size
        for route in batch.routing.routes:
            if rows := int(limits[route["table"]]):
                begin = route["position"] * size
                own = ids[batch.offsets[begin] : batch.offsets[begin + size]]
                if len(strays := own[(own < 0) | (own >= rows)]):
                    table = self._catalog.tables[route["table"]]
                    raise faults.bad_id(table, route["feature"], int(strays[0]))
        raise InputError("The ids changed while they were being read; give each thread its own.")

    def create_rows(self, new_rows: np.ndarray, ids: Tensor | None) -> None:
        count = threads.thread_count(int(new_rows["count"].sum()) * self._cost_of_an_id)
        job = threads.Job(
            creation.JOB,
            new_rows=new_rows.ctypes.data,
            run_count=len(new_rows),
            spans_a_run=spans_for(len(new_rows), count),
            kernels=self._kernels("fill", lambda table: creation.fill_kernel(self._shapes[table])),
            entries=self._entries,
            ids=address_of(ids),
        )
        threads.run(compiled(creation.create_rows), job, count)

    def pool(self, batch: KernelBatch, outputs: Outputs, training: bool) -> None:
        dtype = outputs.pooled.dtype
        kernels = self._kernels(
            ("pool", dtype), lambda table: lookup.pool_kernel(self._shapes[table], dtype)
        )
        self._each_span(kernels, batch, batch.ids, outputs, training=training)

    def weight_gradient(self, batch: KernelBatch, grads: Outputs, training: bool) -> Tensor:
        dtype = grads.pooled.dtype
        kernels = self._kernels(
            ("weights", dtype),
            lambda table: lookup.weight_gradient_kernel(self._shapes[table], dtype),
        )
        result = torch.zeros_like(batch.slots, dtype=torch.float32)
        self._each_span(kernels, batch, batch.ids, grads, result.data_ptr(), training)
        return result

    def pack(
        self,
        batch: KernelBatch,
        grads: Outputs,
        health: Tensor,
        parts: Sequence[Tensor] = (),
        packed: Tensor | None = None,
    ) -> Tensor:
        dtype = grads.pooled.dtype
        kernels = self._kernels(
            ("pack", dtype),
            lambda table: (
                self._trains[table] and lookup.pack_kernel(RowShape(self._shapes[table].dim, dtype))
            ),
        )
        size = batch.routing.packed_elements
        if packed is None:
            self._owns_gradients = True
            packed = self._spare_gradients.pop() if self._spare_gradients else None
            if packed is None or not size <= packed.numel() <= 4 * size:
                packed = Buffer((size + size // 8,), torch.float32).tensor
        if self._each_span(kernels, batch, None, grads, packed.data_ptr(), parts=parts):
            health.fill_(math.nan)
        return packed

    def add_gradients(
        self, batch: KernelBatch, grads: Outputs, health: Tensor, parts: Sequence[Tensor]
    ) -> None:
        kernels = self._kernels(
            "add", lambda table: lookup.add_gradients_kernel(self._shapes[table].dim)
        )
        if self._each_span(kernels, batch, None, grads, parts=parts, in_tiles=True):
            health.fill_(math.nan)

    def copy_strips(self, source: Tensor, target: Tensor, listed: np.ndarray) -> None:
        most_rows, values = int(listed["rows"].max()), int(listed["rows"] @ listed["width"])
        job = threads.Job(
            strips.JOB,
            strips=listed.ctypes.data,
            count=len(listed),
            source=source.data_ptr(),
            target=target.data_ptr(),
            most_rows=most_rows,
            rows_a_task=max(16, most_rows * _VALUES_A_TASK // max(values, 1)),
        )
        threads.run(compiled(strips.copy_strips), job, threads.thread_count(values))

    def squared_norm(self, gradients: Sequence[Gradient]) -> Tensor:
        kernels = self._kernels(
            "measure",
            lambda table: self._trains[table] and update.measure_kernel(self._shapes[table].dim),
        )
        bins = np.zeros((torch.get_num_threads(), update.EXPONENTS), np.int64)
        self._each_part(kernels, gradients, bins=bins.ctypes.data)
        return torch.tensor(update.total_of(bins), dtype=torch.float64, device=CPU)

    def count_step(self, routings: Sequence[Routing], scale: Tensor, raises: bool) -> None:
        assert math.isfinite(scale.item()), "the host can see the scale, so it skips by itself"
        self._steps += functools.reduce(np.maximum, (routing.trains for routing in routings))

    def sum_stage(
        self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor, stage: int
    ) -> None:
        def kernel_for(table: int) -> Any:
            signature = self._catalog.signatures[table]
            if signature.shares_sums and signature.program and stage <= signature.program.stages:
                return update.update_kernel(signature, stage)
            return None

        self._each_part(
            self._kernels(("sums", stage), kernel_for), gradients, scale.data_ptr(), sums
        )

    def update(self, gradients: Sequence[Gradient], scale: Tensor, sums: Tensor | None) -> None:
        signatures = self._catalog.signatures
        kernels = self._kernels(
            "update", lambda table: self._trains[table] and update.update_kernel(signatures[table])
        )
        self._each_part(kernels, gradients, scale.data_ptr(), sums)
        # The next step's gradients will come in the same order, and so find their own sizes.
        if self._owns_gradients:
            self._spare_gradients = [gradient.packed for gradient in reversed(gradients)]

    def has_fault(self) -> Tensor:
        return torch.zeros((), dtype=torch.bool, device=CPU)

    def check(self, wait: bool) -> None:
        """Every fault was raised by the call that met it."""

    def _kernels(self, kind: Hashable, kernel_for: Callable[[int], Any]) -> int:
        """The address of a list with each table's kernel of this kind, or 0 where it has none."""
        if kind not in self._kernel_lists:
            kernels = [kernel_for(table) for table in range(len(self._shapes))]
            addresses = np.array([kernel.address if kernel else 0 for kernel in kernels], np.int64)
            self._kernel_lists.setdefault(kind, (addresses.ctypes.data, addresses))
        return self._kernel_lists[kind][0]

    def _each_span(
        self,
        kernels: int,
        batch: KernelBatch,
        ids: Tensor | None,
        outputs: Outputs | None = None,
        packed: int = 0,
        training: bool = False,
        cost_of_an_id: int | None = None,
        parts: Sequence[Tensor] = (),
        in_tiles: bool = False,
    ) -> bool:
        """Returns whether a kernel met a bad value."""
        routes = len(batch.routing.routes)
        work = max(batch.slots.numel(), batch.offsets.numel())
        count = threads.thread_count(work * (cost_of_an_id or self._cost_of_an_id))
        addresses = array.array("q", bytes(8 * routes if parts else 0))
        for route, part in zip(batch.routing.sequence_routes, parts, strict=False):
            addresses[route] = part.data_ptr()
        job = threads.Job(
            lookup.JOB,
            route_count=routes,
            spans_a_route=spans_for(1 if in_tiles else routes, count),
            table_count=len(self._shapes),
            kernels=kernels,
            entries=self._entries,
            ids=address_of(ids),
            training=training,
            pooled=0 if outputs is None else outputs.pooled.data_ptr(),
            pooled_width=batch.routing.pooled_width,
            sequences=0 if outputs is None else outputs.sequences.data_ptr(),
            sequence_parts=addresses.buffer_info()[0] if parts else 0,
            **batch_fields(batch, packed),
        )
        threads.run(compiled(lookup.each_tile if in_tiles else lookup.each_span), job, count)
        return bool(job["failed"])

    def _each_part(
        self,
        kernels: int,
        gradients: Sequence[Gradient],
        scale: int = 0,
        sums: Tensor | None = None,
        bins: int = 0,
    ) -> None:
        catalog = self._catalog
        id_count = sum(batch.slots.numel() for batch, _ in gradients)
        count = threads.thread_count(id_count * self._cost_of_an_id)
        batches = array.array("q")
        for batch, packed in gradients:
            batches.extend(map(batch_fields(batch, packed.data_ptr()).__getitem__, BATCH_FIELDS))
        most_tasks = len(self._shapes) + 2 * grouping.TASKS_A_THREAD * count
        tasks = array.array("q", bytes(most_tasks * grouping.TASK.itemsize))
        weighted = any(batch.weights is not None for batch, _ in gradients)
        is_plain = len(gradients) == 1 and not weighted and sums is None
        job = threads.Job(
            grouping.JOB,
            threads=count,
            tasks=tasks.buffer_info()[0],
            table_count=len(self._shapes),
            entries=self._entries,
            kernels=kernels,
            batches=batches.buffer_info()[0],
            batch_count=len(gradients),
            weighted=weighted,
            direct=is_plain and gradients[0].batch.routing.packed_elements <= grouping.LOW_HALF,
            settings=catalog.settings.data_ptr(),
            settings_a_table=catalog.settings.shape[1],
            steps=catalog.steps.data_ptr(),
            scale=scale,
            bins=bins,
            sums=address_of(sums),
            sums_stride=4 * id_count,
        )
        compiled(grouping.plan_tasks).ctypes(job.address)
        size = count * grouping.scratch_bytes(job["capacity"])
        if size > self._scratch.numel():
            self._scratch = Buffer((size + size // 4,), torch.uint8).tensor
        job["scratch"] = self._scratch.data_ptr()
        threads.run(compiled(grouping.each_part), job, count)
