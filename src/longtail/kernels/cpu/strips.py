"""Copies strips of columns between matrices, a few rows of all the strips at a time.

Strip after strip would cross a wide matrix once each.
"""

from typing import Any

from llvmlite import ir
from numba import types

from longtail.kernels.cpu.compiling import helper
from longtail.kernels.cpu.pointers import (
    float32s,
    int64_record,
    intrinsic,
    record_reader,
    take_next,
)
from longtail.kernels.interface import STRIP

JOB = int64_record("next_task", "strips", "count", "source", "target", "most_rows", "rows_a_task")
_strip_at, _job_at = record_reader(STRIP), record_reader(JOB)

_LANES = 16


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


@helper
def _move(to: int, source: int, width: int, adds: bool) -> None:
    whole = width - width % _LANES
    if adds:
        for column in range(0, whole, _LANES):
            _move_lanes(to + 4 * column, source + 4 * column, True)
        for column in range(whole, width):
            float32s(to)[column] += float32s(source)[column]
    else:
        for column in range(0, whole, _LANES):
            _move_lanes(to + 4 * column, source + 4 * column, False)
        for column in range(whole, width):
            float32s(to)[column] = float32s(source)[column]


def copy_strips(address: int) -> None:
    job = _job_at(address, 0)
    while True:
        first = take_next(address) * job.rows_a_task
        if first >= job.most_rows:
            return
        for index in range(job.count):
            strip = _strip_at(job.strips, index)
            rows, width = min(job.rows_a_task, strip.rows - first), strip.width
            source_step, step, adds = 4 * strip.source_stride, 4 * strip.target_stride, strip.adds
            source = job.source + 4 * strip.source + first * source_step
            to = job.target + 4 * strip.target + first * step
            if rows > 0 and source_step == step == 4 * width:
                rows, width = 1, rows * width
            for row in range(rows):
                _move(to + row * step, source + row * source_step, width, adds != 0)
