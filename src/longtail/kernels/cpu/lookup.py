"""Kernels that walk a batch bag by bag: checking ids, pooling, and taking in the gradient.

`each_span` hands out spans of one feature's bags. A span's kernel comes from its table.
"""

import functools
from typing import Any

import numpy as np
import torch

from longtail.kernels.cpu.compiling import compile_kernel, helper, token_for
from longtail.kernels.cpu.pointers import (
    call,
    float32s,
    int32s,
    int64_record,
    int64s,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.records import (
    BATCH_FIELDS,
    bag_start,
    bags_of,
    entry_at,
    origin_of,
    route_at,
)
from longtail.kernels.cpu.row_ops import (
    RowShape,
    add_first_row,
    add_row,
    add_total,
    clear,
    copy_row,
    dot,
    load_row,
    new_total,
    prefetch_row,
    rows_ahead,
    store_row,
)
from longtail.kernels.interface import ABSENT
from longtail.kernels.routing import MEAN, SEQUENCE

JOB = int64_record(
    "next_task",
    "failed",
    "route_count",
    "spans_a_route",  # for `each_tile`, the groups of tables
    "table_count",
    "kernels",  # for each table; 0 passes over it
    "entries",
    "ids",
    "training",
    "pooled",
    "pooled_width",
    "sequences",
    "sequence_parts",  # in their place, an address for each route
    *BATCH_FIELDS,
)
OFFSETS_JOB = int64_record("next_task", "failed", "source", "target", "count", "id_count")
job_at, offsets_job_at = record_reader(JOB), record_reader(OFFSETS_JOB)

ONE, ZERO = np.float32(1), np.float32(0)
_OFFSETS_A_TASK, _BAGS_A_TILE = 1 << 13, 64


def each_span(address: int) -> None:
    job = job_at(address, 0)
    spans = job.spans_a_route
    while True:
        task = take_next(address)
        if task >= job.route_count * spans:
            return
        index, span = divmod(task, spans)
        route = route_at(job.routes, index)
        kernel = int64s(job.kernels)[route.table]
        begin, end = route.length * span // spans, route.length * (span + 1) // spans
        if kernel != 0 and begin < end:
            call(kernel, (address, index, begin, end))


def each_tile(address: int) -> None:
    """Gives each table to one thread, which takes a few bags of all its features at a time."""
    job = job_at(address, 0)
    groups, first_routes = job.spans_a_route, int64s(job.first_routes)
    while True:
        group = take_next(address)
        if group >= groups:
            return
        first = first_routes[job.table_count * group // groups]
        stop, begin, longest = first_routes[job.table_count * (group + 1) // groups], 0, 1
        while begin < longest:
            for index in range(first, stop):
                route = route_at(job.routes, index)
                longest, end = max(longest, route.length), min(begin + _BAGS_A_TILE, route.length)
                if begin < end:
                    call(int64s(job.kernels)[route.table], (address, index, begin, end))
            begin += _BAGS_A_TILE


def copy_offsets(address: int) -> None:
    """Copies offsets, and fails unless they rise from 0 to the number of ids."""
    job = offsets_job_at(address, 0)
    offsets, copy, count = int64s(job.source), int64s(job.target), job.count
    bad = (offsets[0] != 0) | (offsets[count - 1] != job.id_count)
    copy[0] = 0
    while True:
        begin = 1 + take_next(address) * _OFFSETS_A_TASK
        if begin >= count:
            break
        for at in range(begin, min(begin + _OFFSETS_A_TASK, count)):
            copy[at] = offsets[at]
            bad |= offsets[at] < offsets[at - 1]
    if bad:
        job.failed = 1


def ids_as_slots(address: int, index: int, begin: int, end: int) -> None:
    job = job_at(address, 0)
    route = route_at(job.routes, index)
    bags, rows = bags_of(job, route), entry_at(job.entries, route.table).rows
    ids, slots = int64s(job.ids), int32s(job.slots)
    bad = False
    for at in range(bag_start(bags, begin), bag_start(bags, end)):
        id_ = ids[at]
        slots[at] = id_
        bad |= (id_ < 0) | (id_ >= rows)
    if bad:
        job.failed = 1


@helper
def _output_rows(job: Any, route: Any, dim: int, itemsize: int) -> tuple[int, int]:
    """The address of the route's first row of output, and the bytes from one to the next."""
    if route.pooling == SEQUENCE:
        return job.sequences + route.output * itemsize, dim * itemsize
    return job.pooled + route.output * itemsize, job.pooled_width * itemsize


@helper
def _ids_of_absent_rows(job: Any, route: Any, entry: Any) -> Any:
    """The address of the ids from which absent rows are generated, or 0 if they are zeros."""
    return job.ids if (job.training and route.trains) or not entry.grows else 0


@helper
def _bag_factor(is_mean: bool, length: int) -> Any:
    return ONE / np.float32(length) if is_mean and length > 1 else ONE


@functools.cache
def pool_kernel(table: RowShape, output_dtype: torch.dtype) -> Any:
    row, out = token_for(table), token_for(RowShape(table.dim, output_dtype))
    dim, row_bytes, itemsize = table.dim, table.size, output_dtype.itemsize
    # Rows that are in the cache pass so quickly here that the others need a longer lead.
    ahead, outputs_ahead = 3 * rows_ahead(row_bytes) // 2, rows_ahead(dim * itemsize) // 4

    def pool(address: int, index: int, begin: int, end: int) -> None:
        job = job_at(address, 0)
        route = route_at(job.routes, index)
        entry = entry_at(job.entries, route.table)
        bags, is_mean = bags_of(job, route), route.pooling == MEAN
        plane, origin = entry.planes[0], origin_of(entry)
        slots, weights = int32s(job.slots), job.weights
        ids = _ids_of_absent_rows(job, route, entry)
        output, stride = _output_rows(job, route, dim, itemsize)
        total = new_total(row)
        start, last = bag_start(bags, begin), bag_start(bags, end) - 1
        for at in range(start, min(start + ahead, last + 1)):
            prefetch_row(row, plane + slots[at] * row_bytes)
        for bag in range(begin, end):
            stop = bag_start(bags, bag + 1)
            prefetch_row(out, output + (bag + outputs_ahead) * stride)
            clear(row, total)
            for at in range(start, stop):
                prefetch_row(row, plane + slots[min(at + ahead, last)] * row_bytes)
                weight = float32s(weights)[at] if weights else ONE
                if slots[at] >= 0:
                    add_row(row, total, plane + slots[at] * row_bytes, weight)
                elif ids and slots[at] == ABSENT:
                    add_first_row(row, total, origin, int64s(ids)[at], weight)
            store_row(out, output + bag * stride, total, _bag_factor(is_mean, stop - start))
            start = stop

    return compile_kernel(pool, row + out)


@functools.cache
def pack_kernel(gradient: RowShape) -> Any:
    grad, dim, itemsize = token_for(gradient), gradient.dim, gradient.dtype.itemsize
    ahead = rows_ahead(gradient.size)

    def pack(address: int, index: int, begin: int, end: int) -> None:
        job = job_at(address, 0)
        route = route_at(job.routes, index)
        if not route.trains:
            return
        bags, is_mean = bags_of(job, route), route.pooling == MEAN
        source, stride = _output_rows(job, route, dim, itemsize)
        if job.sequence_parts and route.pooling == SEQUENCE:
            source = int64s(job.sequence_parts)[index]
        target, bad = job.packed + 4 * route.packed, False
        for bag in range(begin, end):
            prefetch_row(grad, source + (bag + ahead) * stride)
            length = bag_start(bags, bag + 1) - bag_start(bags, bag)
            if length > 0:
                factor = _bag_factor(is_mean, length)
                bad |= copy_row(grad, target + bag * 4 * dim, source + bag * stride, factor) != ZERO
        if job.weights:
            for at in range(bag_start(bags, begin), bag_start(bags, end)):
                bad |= float32s(job.weights)[at] * ZERO != ZERO
        if bad:
            job.failed = 1

    return compile_kernel(pack, grad)


@functools.cache
def add_gradients_kernel(dim: int) -> Any:
    row = token_for(RowShape(dim, torch.float32))
    ahead = rows_ahead(4 * dim) // 4

    def add_gradients(address: int, index: int, begin: int, end: int) -> None:
        job = job_at(address, 0)
        route = route_at(job.routes, index)
        if not route.trains:
            return
        bags, is_mean = bags_of(job, route), route.pooling == MEAN
        source, stride = _output_rows(job, route, dim, 4)
        if job.sequence_parts and route.pooling == SEQUENCE:
            source = int64s(job.sequence_parts)[index]
        plane, slots, weights = (
            entry_at(job.entries, route.table).planes[0],
            int32s(job.slots),
            job.weights,
        )
        total, zeros = new_total(row), new_total(row)
        clear(row, zeros)
        start, last = bag_start(bags, begin), bag_start(bags, route.length) - 1
        for bag in range(begin, end):
            stop, grad = bag_start(bags, bag + 1), source + bag * stride
            prefetch_row(row, grad + ahead * stride)
            factor = _bag_factor(is_mean, stop - start)
            for at in range(start, stop):
                prefetch_row(row, plane + slots[min(at + ahead, last)] * 4 * dim)
                own = plane + slots[at] * 4 * dim
                weight = factor * float32s(weights)[at] if weights else factor
                load_row(row, total, own)
                add_row(row, total, grad, weight)
                store_row(row, own, total, ONE)
                add_total(row, zeros, total, ZERO)  # They stay so if every sum is finite.
            start = stop
        if dot(row, zeros, zeros) != ZERO:
            job.failed = 1

    return compile_kernel(add_gradients, row)


@functools.cache
def weight_gradient_kernel(table: RowShape, grad_dtype: torch.dtype) -> Any:
    """Writes one value for each id where `pack` would write its rows."""
    row, grad = token_for(table), token_for(RowShape(table.dim, grad_dtype))
    dim, row_bytes, itemsize = table.dim, table.size, grad_dtype.itemsize
    ahead = rows_ahead(row_bytes)

    def weight_gradient(address: int, index: int, begin: int, end: int) -> None:
        job = job_at(address, 0)
        route = route_at(job.routes, index)
        entry = entry_at(job.entries, route.table)
        bags, plane, slots = bags_of(job, route), entry.planes[0], int32s(job.slots)
        source, stride = _output_rows(job, route, dim, itemsize)
        bag_grad, values = new_total(row), new_total(row)
        ids, last = _ids_of_absent_rows(job, route, entry), bag_start(bags, end) - 1
        for bag in range(begin, end):
            start, stop = bag_start(bags, bag), bag_start(bags, bag + 1)
            clear(row, bag_grad)
            factor = _bag_factor(route.pooling == MEAN, stop - start)
            add_row(grad, bag_grad, source + bag * stride, factor)
            for at in range(start, stop):
                prefetch_row(row, plane + slots[min(at + ahead, last)] * row_bytes)
                clear(row, values)
                if slots[at] >= 0:
                    add_row(row, values, plane + slots[at] * row_bytes, ONE)
                elif ids and slots[at] == ABSENT:
                    add_first_row(row, values, origin_of(entry), int64s(ids)[at], ONE)
                float32s(job.packed)[at] = dot(row, values, bag_grad)

    return compile_kernel(weight_gradient, row + grad)
