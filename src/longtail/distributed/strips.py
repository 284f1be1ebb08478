"""Moves strips of columns between the ranks' pooled answers and the output.

On the CPU one kernel goes row by row. A copy for each strip would cross the output once each.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from longtail.kernels.cpu import threads
from longtail.kernels.cpu.compiling import compiled
from longtail.kernels.cpu.pointers import (
    float32s,
    int64_record,
    int64s,
    intrinsic,
    record_reader,
    take_next,
)

_LANES = 16
_ROWS_A_TASK = 128


class Strip(NamedTuple):
    """Columns of one block of answers, and the columns of the output to which they belong."""

    block: int
    block_width: int
    answer: int
    output: int
    width: int
    adds: bool
    """Whether an earlier strip has already written there."""


_STRIP = int64_record(*Strip._fields)
_JOB = int64_record("next_task", "strips", "count", "blocks", "output", "rows", "width", "gathers")
_strip_at, _job_at = record_reader(_STRIP), record_reader(_JOB)


class Strips:
    def __init__(self, strips: Sequence[Strip]) -> None:
        self._strips, self._records = strips, np.array(strips, _STRIP)

    def move(self, blocks: Sequence[Tensor], output: Tensor, gathers: bool) -> None:
        """Fills the output if it `gathers`, and otherwise the blocks, which are contiguous."""
        if output.is_cpu and all(part.dtype == torch.float32 for part in (output, *blocks)):
            output, addresses = output.contiguous(), np.array([own.data_ptr() for own in blocks])
            job = threads.Job(
                _JOB,
                strips=self._records.ctypes.data,
                count=len(self._records),
                blocks=addresses.ctypes.data,
                output=output.data_ptr(),
                rows=output.shape[0],
                width=output.shape[1],
                gathers=gathers,
            )
            threads.run(compiled(_move_rows), job, threads.thread_count(output.numel()))
            return
        for strip in self._strips:
            answer = blocks[strip.block].narrow(1, strip.answer, strip.width)
            place = output.narrow(1, strip.output, strip.width)
            if not gathers:
                answer.copy_(place)
            elif strip.adds:
                place.add_(answer)
            else:
                place.copy_(answer)


@intrinsic
def _move_lanes(_: Any, to: Any, source: Any, adds: Any) -> Any:
    """Left to itself, LLVM takes narrow strips a value at a time."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(ir.FloatType(), _LANES).as_pointer()
        target, origin = (builder.inttoptr(address, kind) for address in args[:2])
        values = builder.load(origin, align=4)
        if signature.args[2].literal_value:
            values = builder.fadd(builder.load(target, align=4), values)
        builder.store(values, target, align=4)

    return types.void(types.int64, types.int64, adds), emit


def _move_rows(address: int) -> None:
    job = _job_at(address, 0)
    blocks, gathers = int64s(job.blocks), job.gathers
    while True:
        first = take_next(address) * _ROWS_A_TASK
        if first >= job.rows:
            return
        for row in range(first, min(first + _ROWS_A_TASK, job.rows)):
            for at in range(job.count):
                strip = _strip_at(job.strips, at)
                source = blocks[strip.block] + 4 * (row * strip.block_width + strip.answer)
                to = job.output + 4 * (row * job.width + strip.output)
                if not gathers:
                    to, source = source, to
                width = strip.width
                whole = width - width % _LANES
                if gathers and strip.adds:
                    for column in range(0, whole, _LANES):
                        _move_lanes(to + 4 * column, source + 4 * column, True)
                    for column in range(whole, width):
                        float32s(to)[column] += float32s(source)[column]
                else:
                    for column in range(0, whole, _LANES):
                        _move_lanes(to + 4 * column, source + 4 * column, False)
                    for column in range(whole, width):
                        float32s(to)[column] = float32s(source)[column]
