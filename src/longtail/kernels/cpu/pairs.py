"""The dot product of every pair of a sample's vectors, and its gradient.

A sample's vectors are `first` and then `others`. Its output is `first`, the products as the upper
triangle lists them, and zeros. A thread works on a copy of one sample at a time, each vector padded
to whole lanes, while it prefetches the next.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from torch import Tensor

from longtail.kernels.cpu import threads
from longtail.kernels.cpu.compiling import compile_kernel, helper, spec_for, target_has, token_for
from longtail.kernels.cpu.pointers import (
    F32,
    I32,
    I64,
    float32s,
    int64_record,
    intrinsic,
    prefetch,
    record_reader,
    take_next,
)
from longtail.kernels.cpu.row_ops import (
    RowShape,
    add_row,
    load_row,
    new_total,
    store_row,
)
from longtail.kernels.cpu.vectors import CACHE_LINE, LANES, Tile
from longtail.kernels.memory import CPU, Recycler, with_memory

JOB = int64_record(
    "next_task",
    "next_thread",
    "samples",
    "vectors",
    "products",
    "width",
    "places",
    "scratch",
    "scratch_bytes",
    "first",
    "others",
    "output",  # or its gradient
    "first_grad",
    "others_grad",
)
job_at = record_reader(JOB)

ONE = np.float32(1)
# Backward keeps this many vectors' sums in registers.
_TOGETHER = 4
_SAMPLES_A_TASK = 64
_NEXT_THREAD = JOB.fields["next_thread"][1]  # type: ignore[index]
_outputs, _gradients = Recycler(CPU), Recycler(CPU)


def products(first: Tensor, others: Tensor, pair_first: bool, width: int) -> Tensor:
    """`first` is `[batch, dim]` and `others` `[batch, n, dim]`, both float32."""
    batch, count, dim = others.shape
    output = _outputs.empty((batch, width), torch.float32)
    places = _vectors_of_products(count + 1, pair_first, dim)
    _run(_forward_kernel(dim), places, pair_first, first, others, output)
    return output


def gradients(
    first: Tensor, others: Tensor, pair_first: bool, output_grad: Tensor
) -> tuple[Tensor, Tensor]:
    _, count, dim = others.shape
    grads = first.new_empty(first.shape), _gradients.empty(others.shape, torch.float32)
    places = _products_of_vectors(count + 1, pair_first)
    _run(_backward_kernel(dim), places, pair_first, first, others, output_grad, *grads)
    return grads


def _run(kernel: Any, places: np.ndarray, pair_first: bool, *given: Tensor) -> None:
    """`given` are the job's last fields."""
    _, others, output, *_ = tensors = [with_memory(tensor) for tensor in given]
    (samples, count, dim), width = others.shape, output.shape[1]
    thread_count = threads.thread_count(others.numel() * count // 8)
    size = (count + 1 + _TOGETHER) * _stride(dim) + 4 * (width + LANES)
    size += -size % CACHE_LINE
    scratch = torch.zeros(thread_count * size, dtype=torch.uint8, device=CPU)
    names = "first", "others", "output", "first_grad", "others_grad"
    job = threads.Job(
        JOB,
        samples=samples,
        vectors=count + 1,
        products=math.comb(count + pair_first, 2),
        width=width,
        places=places.ctypes.data,
        scratch=scratch.data_ptr(),
        scratch_bytes=size,
        **{name: own.data_ptr() for name, own in zip(names, tensors, strict=False)},
    )
    threads.run(kernel, job, thread_count)


@functools.cache
def _lanes(dim: int) -> int:
    """A register's worth. Forward keeps as many sums as lanes, and they must fit the registers."""
    return min(LANES if target_has("avx512f") else 8, max(4, 1 << (dim - 1).bit_length()))


def _stride(dim: int) -> int:
    return 4 * (dim + -dim % _lanes(dim))


def _column_groups(builder: Any, dim: int, most: int) -> Iterator[list[Tile]]:
    """Covers a padded vector, `most` tiles at a time. The caller's code may go inside a loop."""
    lanes = _lanes(dim)
    whole, rest = divmod(_stride(dim) // (4 * lanes), most)

    def group(number: Any, count: int) -> list[Tile]:
        first = builder.mul(number, I64(most * lanes))
        return [Tile(builder, lanes, builder.add(first, I64(at * lanes))) for at in range(count)]

    if whole:
        with cgutils.for_range(builder, I64(whole)) as loop:
            yield group(loop.index, most)
    if rest:
        yield group(I64(whole), rest)


def _pairs(vectors: int, pair_first: bool) -> np.ndarray:
    skipped = not pair_first
    return np.stack(np.triu_indices(vectors - skipped, 1)) + skipped


@functools.lru_cache(16)
def _vectors_of_products(vectors: int, pair_first: bool, dim: int) -> np.ndarray:
    """`[products, 2]`: the offsets of each product's vectors in the copy."""
    offsets = _pairs(vectors, pair_first).T * _stride(dim)
    return np.pad(offsets, ((0, LANES), (0, 0))).astype(np.int32, order="C")


@functools.lru_cache(16)
def _products_of_vectors(vectors: int, pair_first: bool) -> np.ndarray:
    """The number of each two vectors' product, or the one past the last, where a zero lies.

    It is `[groups, vectors, _TOGETHER]`, in the order in which backward reads it.
    """
    left, right = _pairs(vectors, pair_first)
    square = np.full((vectors + -vectors % _TOGETHER, vectors), len(left), np.int32)
    square[left, right] = square[right, left] = np.arange(len(left))
    return square.reshape(-1, _TOGETHER, vectors).transpose(0, 2, 1).copy()


def _place(builder: Any, places: Any, at: Any) -> Any:
    pointer = builder.gep(builder.inttoptr(places, I32.as_pointer()), [at])
    return builder.sext(builder.load(pointer), I64)


@intrinsic
def _store_products(_: Any, shape: Any, target: Any, copy: Any, places: Any) -> Any:
    """Stores as many products as there are lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, target, copy, places = args
        dim = spec_for(shape).dim
        lanes = Tile(builder, _lanes(dim))
        rows = [
            builder.add(copy, _place(builder, places, I64(at))) for at in range(2 * lanes.width)
        ]
        sums = [cgutils.alloca_once_value(builder, lanes.constant(F32, -0.0)) for _ in rows[::2]]
        for (tile,) in _column_groups(builder, dim, 1):
            for own, left, right in zip(sums, rows[::2], rows[1::2], strict=True):
                more = tile.multiply_add(tile.load(left), tile.load(right), builder.load(own))
                builder.store(more, own)
        lanes.store(target, lanes.totals([builder.load(own) for own in sums]))

    return types.void(shape, *[types.int64] * 3), emit


@intrinsic
def _store_gradients(
    _: Any, shape: Any, target: Any, copy: Any, vectors: Any, factors: Any, places: Any
) -> Any:
    """Stores the gradients of the next `_TOGETHER` vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _, target, copy, vectors, factors, places = args
        dim = spec_for(shape).dim
        stride = _stride(dim)
        for group in _column_groups(builder, dim, 4 if target_has("avx512f") else 3):
            zero = group[0].constant(F32, 0)
            sums = [
                [cgutils.alloca_once_value(builder, zero) for _ in group] for _ in range(_TOGETHER)
            ]
            with cgutils.for_range(builder, vectors) as loop:
                partner = builder.add(copy, builder.mul(loop.index, I64(stride)))
                values = [tile.load(partner) for tile in group]
                for which in range(_TOGETHER):
                    at = builder.add(builder.mul(loop.index, I64(_TOGETHER)), I64(which))
                    factor = builder.load(builder.gep(factors, [_place(builder, places, at)]))
                    for tile, value, own in zip(group, values, sums[which], strict=True):
                        builder.store(
                            tile.multiply_add(value, tile.splat(factor), builder.load(own)), own
                        )
            for which in range(_TOGETHER):
                for tile, own in zip(group, sums[which], strict=True):
                    tile.store(builder.add(target, I64(which * stride)), builder.load(own))

    floats = types.CPointer(types.float32)
    return types.void(shape, *[types.int64] * 3, floats, types.int64), emit


@helper
def _vector(first: int, others: int, vectors: int, size: int, sample: int, at: int) -> int:
    return others + (sample * (vectors - 1) + at - 1) * size if at else first + sample * size


@helper
def _prefetch(address: int, size: int) -> None:
    for line in range(address, address + size, CACHE_LINE):
        prefetch(line)


@functools.cache
def _forward_kernel(dim: int) -> Any:
    row, size, stride = token_for(RowShape(dim, torch.float32)), 4 * dim, _stride(dim)
    lanes = _lanes(dim)

    def forward(address: int) -> None:
        job, total = job_at(address, 0), new_total(row)
        first, others, vectors, count = job.first, job.others, job.vectors, job.products
        copy = job.scratch + take_next(address + _NEXT_THREAD) * job.scratch_bytes
        spare, whole, width = copy + vectors * stride, count - count % lanes, 4 * job.width
        share = (vectors - 1) * size // (count // lanes + 1)
        while True:
            begin = take_next(address) * _SAMPLES_A_TASK
            if begin >= job.samples:
                return
            for sample in range(begin, min(begin + _SAMPLES_A_TASK, job.samples)):
                for at in range(vectors):
                    load_row(row, total, _vector(first, others, vectors, size, sample, at))
                    store_row(row, copy + at * stride, total, ONE)
                output = job.output + sample * width
                load_row(row, total, copy)
                store_row(row, output, total, ONE)
                coming = _vector(first, others, vectors, size, sample + 1, 1)
                for at in range(0, count, lanes):
                    _prefetch(coming + at // lanes * share, share)
                    target = output + size + 4 * at
                    prefetch(target + width)
                    _store_products(row, target if at < whole else spare, copy, job.places + 8 * at)
                for at in range(whole, job.width - dim):
                    float32s(output + size)[at] = float32s(spare)[at - whole] if at < count else 0

    return compile_kernel(forward, row)


@functools.cache
def _backward_kernel(dim: int) -> Any:
    row, size, stride = token_for(RowShape(dim, torch.float32)), 4 * dim, _stride(dim)

    def backward(address: int) -> None:
        job, total = job_at(address, 0), new_total(row)
        first, others, vectors, count = job.first, job.others, job.vectors, job.products
        first_grad, others_grad = job.first_grad, job.others_grad
        copy = job.scratch + take_next(address + _NEXT_THREAD) * job.scratch_bytes
        sums, width = copy + vectors * stride, 4 * job.width
        factors, share = float32s(sums + _TOGETHER * stride), width // vectors + 1
        while True:
            begin = take_next(address) * _SAMPLES_A_TASK
            if begin >= job.samples:
                return
            for sample in range(begin, min(begin + _SAMPLES_A_TASK, job.samples)):
                output = job.output + sample * width
                for at in range(count):
                    factors[at] = float32s(output + size)[at]
                for at in range(vectors):
                    load_row(row, total, _vector(first, others, vectors, size, sample, at))
                    store_row(row, copy + at * stride, total, ONE)
                for at in range(vectors):
                    if at % _TOGETHER == 0:
                        places = job.places + 4 * at * vectors
                        _store_gradients(row, sums, copy, vectors, factors, places)
                    load_row(row, total, sums + at % _TOGETHER * stride)
                    if at == 0:
                        add_row(row, total, output, ONE)
                    target = _vector(first_grad, others_grad, vectors, size, sample, at)
                    store_row(row, target, total, ONE)
                    _prefetch(target + (vectors - 1) * size, size)
                    _prefetch(_vector(first, others, vectors, size, sample + 1, at), size)
                    _prefetch(output + width + at * share, share)

    return compile_kernel(backward, row)
