"""A factorization machine's score and its gradient, in one pass over a sample's vectors.

A row of `pooled` is the vectors, and then a linear term for each. Forward also copies the vectors
into `joined`, for a network to read, and backward adds that copy's gradient to the score's.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.kernels.cpu import threads
from longtail.kernels.cpu.compiling import compile_kernel, token_for
from longtail.kernels.cpu.pointers import float32s, int64_record, record_reader, take_next
from longtail.kernels.cpu.row_ops import (
    RowShape,
    add_row,
    add_total,
    clear,
    dot,
    load_row,
    new_total,
    store_row,
)
from longtail.kernels.memory import CPU, Recycler, address_of, with_memory

JOB = int64_record(
    "next_task",
    "samples",
    "features",
    "pooled",
    "scores",  # or their gradient
    "joined",  # or its gradient
    "joined_width",
    "numbers",
    "number_count",
    "pooled_grad",
)
job_at = record_reader(JOB)

ONE, HALF = np.float32(1), np.float32(0.5)
_SAMPLES_A_TASK = 32
_outputs, _gradients = Recycler(CPU), Recycler(CPU)


def scores_and_joined(
    pooled: Tensor, numbers: Tensor, dim: int, width: int
) -> tuple[Tensor, Tensor]:
    """A row of `joined` has the vectors, the numbers, and zeros up to `width`."""
    scores, joined = (
        pooled.new_empty(len(pooled)),
        _outputs.empty((len(pooled), width), pooled.dtype),
    )
    _run(_forward_kernel(dim), dim, pooled, scores, joined, numbers=with_memory(numbers))
    return scores, joined


def gradient(pooled: Tensor, dim: int, scores_grad: Tensor, joined_grad: Tensor) -> Tensor:
    grad = _gradients.empty(pooled.shape, pooled.dtype)
    _run(_backward_kernel(dim), dim, pooled, scores_grad, joined_grad, pooled_grad=grad)
    return grad


def _run(
    kernel: Any,
    dim: int,
    *given: Tensor,
    numbers: Tensor | None = None,
    pooled_grad: Tensor | None = None,
) -> None:
    pooled, scores, joined = map(with_memory, given)
    job = threads.Job(
        JOB,
        samples=len(pooled),
        features=pooled.shape[1] // (dim + 1),
        pooled=pooled.data_ptr(),
        scores=scores.data_ptr(),
        joined=joined.data_ptr(),
        joined_width=joined.shape[1],
        numbers=address_of(numbers),
        number_count=0 if numbers is None else numbers.shape[1],
        pooled_grad=address_of(pooled_grad),
    )
    threads.run(kernel, job, threads.thread_count(pooled.numel()))


@functools.cache
def _forward_kernel(dim: int) -> Any:
    row, size = token_for(RowShape(dim, torch.float32)), 4 * dim

    def forward(address: int) -> None:
        job, vector, total = job_at(address, 0), new_total(row), new_total(row)
        features, count = job.features, job.number_count
        while True:
            begin = take_next(address) * _SAMPLES_A_TASK
            if begin >= job.samples:
                return
            for sample in range(begin, min(begin + _SAMPLES_A_TASK, job.samples)):
                source = job.pooled + sample * features * (size + 4)
                target = job.joined + sample * 4 * job.joined_width
                linear = squares = np.float32(0)
                clear(row, total)
                for at in range(features):
                    load_row(row, vector, source + at * size)
                    add_total(row, total, vector, ONE)
                    squares += dot(row, vector, vector)
                    store_row(row, target + at * size, vector, ONE)
                    linear += float32s(source + features * size)[at]
                # The sum over pairs, in linear time: (‖Σv‖² − Σ‖v‖²) / 2.
                float32s(job.scores)[sample] = linear + HALF * (dot(row, total, total) - squares)
                rest, numbers = float32s(target + features * size), float32s(job.numbers)
                for at in range(job.joined_width - features * dim):
                    rest[at] = numbers[sample * count + at] if at < count else 0

    return compile_kernel(forward, row)


@functools.cache
def _backward_kernel(dim: int) -> Any:
    row, size = token_for(RowShape(dim, torch.float32)), 4 * dim

    def backward(address: int) -> None:
        job, grad, total = job_at(address, 0), new_total(row), new_total(row)
        features = job.features
        while True:
            begin = take_next(address) * _SAMPLES_A_TASK
            if begin >= job.samples:
                return
            for sample in range(begin, min(begin + _SAMPLES_A_TASK, job.samples)):
                start, factor = sample * features * (size + 4), float32s(job.scores)[sample]
                source, target = job.pooled + start, job.pooled_grad + start
                clear(row, total)
                for at in range(features):
                    add_row(row, total, source + at * size, ONE)
                for at in range(features):
                    load_row(row, grad, job.joined + sample * 4 * job.joined_width + at * size)
                    add_total(row, grad, total, factor)
                    add_row(row, grad, source + at * size, -factor)
                    store_row(row, target + at * size, grad, ONE)
                    float32s(target + features * size)[at] = factor

    return compile_kernel(backward, row)
