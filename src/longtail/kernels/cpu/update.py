"""Kernels that sum each row's gradients, and then apply the rule or measure the sum."""

import functools
from typing import Any

import numpy as np
import torch

from longtail.kernels.catalog import Signature
from longtail.kernels.cpu.compiling import compile_kernel, helper, token_for
from longtail.kernels.cpu.grouping import LOW_HALF, ONE, factor_of, gradient_of, groups_at, job_at
from longtail.kernels.cpu.pointers import float32s, int32s, int64s, prefetch, prefetch_near
from longtail.kernels.cpu.records import entry_at, origin_of
from longtail.kernels.cpu.row_ops import (
    RowShape,
    add_row,
    add_total,
    clear,
    dot,
    new_total,
    prefetch_row,
    rows_ahead,
)
from longtail.kernels.cpu.rule_ops import RowTask, prefetch_fields, table_values, update_row
from longtail.kernels.cpu.vectors import total_size

EXPONENTS = 256


@functools.cache
def update_kernel(signature: Signature, stage: int | None = None) -> Any:
    return _kernel(signature.dim, RowTask(signature, stage))


@functools.cache
def measure_kernel(dim: int) -> Any:
    return _kernel(dim, None)


@helper
def _add_exactly(bins: Any, square: Any) -> None:
    """Bins hold integer mantissas, by exponent, so their sum depends on no order."""
    bits: Any = np.float32(square).view(np.int32)
    exponent = bits >> 23 & 0xFF
    bins[max(exponent, 1)] += (bits & 0x7FFFFF) | (exponent > 0) << 23


def _kernel(dim: int, task: RowTask | None) -> Any:
    """Without a task, it adds each row's squared gradient to its thread's bins."""
    rule, grad = token_for(task), token_for(RowShape(dim, torch.float32))
    updates, stride = task is not None, total_size(dim)
    ahead = grads_ahead = rows_ahead(4 * dim)
    needs_ids = shares_sums = False
    if task is not None:
        layout, program, _ = task.signature
        assert program is not None
        rounds = any(field.dtype != torch.float32 for field in layout.fields)
        ahead, needs_ids = rows_ahead(layout.row_bytes), rounds and program.stochastic_rounding
        shares_sums = task.signature.shares_sums

    def update(job_address: int, groups_address: int) -> None:
        job, groups = job_at(job_address, 0), groups_at(groups_address, 0)
        items, packed, sources = int64s(groups.items), groups.packed, groups.sources
        factors, totals, starts = groups.factors, groups.totals, int32s(groups.starts)
        slots, row_count, total = int32s(groups.slots), groups.row_count, new_total(grad)
        last = groups.item_count - 1
        if updates:
            table, entry = groups.table, entry_at(job.entries, groups.table)
            step, origin, ids = int64s(job.steps)[table], origin_of(entry), entry.ids
            shared = table_values(rule, job.settings + 8 * job.settings_a_table * table, step)
            scale, plane = float32s(job.scale)[0], entry.planes
            planes = plane[0], plane[1], plane[2], plane[3], plane[4], plane[5], plane[6]
        if totals:
            for row in range(row_count):
                clear(grad, float32s(totals + row * stride))
            for at in range(last + 1):
                item, later = items[at], items[min(at + grads_ahead, last)]
                prefetch_row(grad, gradient_of(later, packed, sources))
                prefetch_near(totals + (later >> 32) * stride)
                own = float32s(totals + (item >> 32) * stride)
                add_row(grad, own, gradient_of(item, packed, sources), factor_of(item, factors))
        for row in range(row_count):
            coming = min(row + ahead, row_count - 1)
            if updates:
                prefetch_fields(rule, planes, slots[coming])
                if needs_ids and ids:
                    prefetch(ids + 8 * slots[coming])
            clear(grad, total)
            if totals:
                add_total(grad, total, float32s(totals + row * stride), ONE)
            else:
                at, stop = starts[row], starts[row + 1]
                while True:
                    item, later = items[at], items[min(at + grads_ahead, last)]
                    prefetch_row(grad, gradient_of(later, packed, sources))
                    add_row(
                        grad, total, gradient_of(item, packed, sources), factor_of(item, factors)
                    )
                    at += 1
                    if at == stop:
                        break
            if updates:
                slot, sums = slots[row], 0
                id_ = int64s(ids)[slot] if needs_ids and ids else slot
                if shares_sums:
                    sums = job.sums + 4 * int32s(groups.positions)[items[starts[row]] & LOW_HALF]
                update_row(
                    rule,
                    shared,
                    total,
                    scale,
                    planes,
                    slot,
                    origin,
                    id_,
                    step,
                    sums,
                    job.sums_stride,
                )
            else:
                bins = int64s(job.bins + 8 * EXPONENTS * groups.thread)
                _add_exactly(bins, dot(grad, total, total))

    return compile_kernel(update, rule + grad)


def total_of(bins: np.ndarray) -> float:
    mantissas = bins.sum(axis=0)
    if mantissas[-1]:
        return float("inf")
    return float(np.ldexp(mantissas.astype(np.float64), np.arange(EXPONENTS) - 150).sum())
