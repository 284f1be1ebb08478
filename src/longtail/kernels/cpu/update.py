"""Kernels that sum each row's gradients, and then apply the rule or measure the sum."""

import functools
from typing import Any

import numpy as np
import torch

from longtail.kernels.catalog import Signature
from longtail.kernels.cpu.compiling import compile_kernel, token_for
from longtail.kernels.cpu.grouping import LOW_HALF, factor_of, gradient_of, job_at, runs_at
from longtail.kernels.cpu.pointers import float32s, int32s, int64s, prefetch
from longtail.kernels.cpu.records import entry_at, origin_of
from longtail.kernels.cpu.row_ops import (
    RowShape,
    add_row,
    clear,
    dot,
    new_total,
    prefetch_row,
    rows_ahead,
)
from longtail.kernels.cpu.rule_ops import RowTask, prefetch_fields, table_values, update_row

EXPONENTS = 256


@functools.cache
def update_kernel(signature: Signature, stage: int | None = None) -> Any:
    assert signature.program is not None
    rule, grad = (
        token_for(RowTask(signature, stage)),
        token_for(RowShape(signature.dim, torch.float32)),
    )
    ahead = rows_ahead(signature.layout.row_bytes)
    grads_ahead = rows_ahead(4 * signature.dim)
    narrow = any(field.dtype != torch.float32 for field in signature.layout.fields)
    needs_ids = narrow and signature.program.stochastic_rounding
    shares_sums = signature.shares_sums

    def update(job_address: int, runs_address: int) -> None:
        job, runs = job_at(job_address, 0), runs_at(runs_address, 0)
        entry = entry_at(job.entries, runs.table)
        step, origin, ids = int64s(job.steps)[runs.table], origin_of(entry), entry.ids
        shared = table_values(rule, job.settings + 8 * job.settings_a_table * runs.table, step)
        scale, plane = float32s(job.scale)[0], entry.planes
        planes = plane[0], plane[1], plane[2], plane[3], plane[4], plane[5], plane[6]
        items, starts, sources = int64s(runs.items), int32s(runs.starts), runs.sources
        count, packed, factors, total = runs.count, runs.packed, runs.factors, new_total(grad)
        last, stride = starts[count] - 1, job.sums_stride
        for run in range(count):
            coming = items[starts[min(run + ahead, count - 1)]] >> 32
            prefetch_fields(rule, planes, coming)
            if needs_ids and ids:
                prefetch(ids + 8 * coming)
            clear(grad, total)
            for at in range(starts[run], starts[run + 1]):
                prefetch_row(grad, gradient_of(items[min(at + grads_ahead, last)], packed, sources))
                add_row(
                    grad,
                    total,
                    gradient_of(items[at], packed, sources),
                    factor_of(items[at], factors),
                )
            slot = items[starts[run]] >> 32
            id_ = int64s(ids)[slot] if needs_ids and ids else slot
            sums = 0
            if shares_sums:
                sums = job.sums + 4 * int32s(runs.positions)[items[starts[run]] & LOW_HALF]
            update_row(rule, shared, total, scale, planes, slot, origin, id_, step, sums, stride)

    return compile_kernel(update, rule)


@functools.cache
def measure_kernel(dim: int) -> Any:
    """Adds each row's squared norm to its thread's bins: integer mantissas, by exponent.

    Such a sum is exact, so it depends neither on the threads nor on the order of the slots.
    """
    grad = token_for(RowShape(dim, torch.float32))

    def measure(job_address: int, runs_address: int) -> None:
        job, runs = job_at(job_address, 0), runs_at(runs_address, 0)
        items, starts, sources = int64s(runs.items), int32s(runs.starts), runs.sources
        bins = int64s(job.bins + 8 * EXPONENTS * runs.thread)
        packed, factors, total = runs.packed, runs.factors, new_total(grad)
        for run in range(runs.count):
            clear(grad, total)
            for at in range(starts[run], starts[run + 1]):
                add_row(
                    grad,
                    total,
                    gradient_of(items[at], packed, sources),
                    factor_of(items[at], factors),
                )
            bits: Any = np.float32(dot(grad, total, total)).view(np.int32)
            exponent = bits >> 23 & 0xFF
            bins[max(exponent, 1)] += (bits & 0x7FFFFF) | (exponent > 0) << 23

    return compile_kernel(measure, grad)


def total_of(bins: np.ndarray) -> float:
    mantissas = bins.sum(axis=0)
    if mantissas[-1]:
        return float("inf")
    return float(np.ldexp(mantissas.astype(np.float64), np.arange(EXPONENTS) - 150).sum())
