"""DeepFM from ids to outputs in one pass, over tables that are mapped from a run.

A feature that is the same in all the rows of a task, as a ranking's context is, is looked up and
multiplied once. Each feature's products are summed by themselves either way, so a row's bits depend
on no other row.
"""

import functools
from typing import Any

import numpy as np
import torch

from longtail.kernels.cpu.compiling import compile_kernel, helper, target_has, token_for
from longtail.kernels.cpu.gather import copy_stored_row, find_row
from longtail.kernels.cpu.pointers import (
    add_to,
    float32s,
    int64_record,
    int64s,
    on_stack,
    record_reader,
    take_next,
)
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
from longtail.kernels.interface import ABSENT

JOB = int64_record(
    *("next_task", "scratch", "network", "rows", "outputs"),
    *("singles", "bins", "numbers"),  # each [columns, rows]
    "lists",  # a `LIST` for each
)
NETWORK = int64_record(
    "features", "feature_count", "layers", "layer_count", "number_count", "widest", "halves"
)
# `vectors` and `linear` are as `gather` takes them, and `place` is among those of its `kind`.
FEATURE = int64_record("vectors", "linear", "kind", "place")
SINGLE, BIN, JAGGED = range(3)
LIST = int64_record("ids", "offsets", "is_shared")
# Weights are [panels, inputs, PANEL]. The last layer, of one output, is a row padded to panels.
LAYER = int64_record("weights", "bias", "inputs", "panels")
_job_at, _network_at, _feature_at, _list_at, _layer_at = map(
    record_reader, (JOB, NETWORK, FEATURE, LIST, LAYER)
)

# The sums of four rows, of this many columns each, fill eight vector registers.
PANEL = 32 if target_has("avx512f") else 16
_PANEL, _PANEL_BYTES = token_for(RowShape(PANEL, torch.float32)), 4 * PANEL
_ROWS_A_TASK, _ALIGNMENT, _SCRATCH_FIELD = 64, 64, JOB.fields["scratch"][1]  # type: ignore[index]
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@helper
def scratch_bytes(dim: int, widest: int) -> int:
    """For each thread."""
    return _ALIGNMENT + 4 * _ROWS_A_TASK * (2 * widest + 2 * dim + 1)


@helper
def _add_products(
    layer: Any, first: int, count: int, inputs: Any, rows: int, outputs: int, stride: int
) -> None:
    """Of `count` of the layer's inputs. `inputs` is an address, and steps by row and by column."""
    start, row_step, column_step = inputs
    a, b, c, d = new_total(_PANEL), new_total(_PANEL), new_total(_PANEL), new_total(_PANEL)
    weights = new_total(_PANEL)
    for panel in range(layer.panels):
        own = layer.weights + (panel * layer.inputs + first) * _PANEL_BYTES
        for row in range(0, rows, 4):
            last = (rows - 1 - row) * row_step  # which stands in for the rows past it
            steps = min(row_step, last), min(2 * row_step, last), min(3 * row_step, last)
            clear(_PANEL, a)
            clear(_PANEL, b)
            clear(_PANEL, c)
            clear(_PANEL, d)
            for column in range(count):
                at = start + row * row_step + column * column_step
                load_row(_PANEL, weights, own + column * _PANEL_BYTES)
                add_total(_PANEL, a, weights, float32s(at)[0])
                add_total(_PANEL, b, weights, float32s(at + steps[0])[0])
                add_total(_PANEL, c, weights, float32s(at + steps[1])[0])
                add_total(_PANEL, d, weights, float32s(at + steps[2])[0])
            out = outputs + row * stride + panel * _PANEL_BYTES
            add_row(_PANEL, a, out, ONE)
            add_row(_PANEL, b, out + stride, ONE)
            add_row(_PANEL, c, out + 2 * stride, ONE)
            add_row(_PANEL, d, out + 3 * stride, ONE)
            store_row(_PANEL, out, a, ONE)
            store_row(_PANEL, out + stride, b, ONE)
            store_row(_PANEL, out + 2 * stride, c, ONE)
            store_row(_PANEL, out + 3 * stride, d, ONE)


@helper
def _spread(source: int, adds: bool, layer: Any, rows: int, outputs: int) -> None:
    """Writes or adds one row of a layer's outputs to all, up to a multiple of four."""
    total, stride = new_total(_PANEL), layer.panels * _PANEL_BYTES
    for row in range(rows + -rows % 4):
        for at in range(0, stride, _PANEL_BYTES):
            load_row(_PANEL, total, source + at)
            if adds:
                add_row(_PANEL, total, outputs + row * stride + at, ONE)
            store_row(_PANEL, outputs + row * stride + at, total, ONE)


@helper
def _add_top(network: Any, rows: int, hidden: int, spare: int, outputs: Any) -> None:
    """From the first layer's outputs, in `hidden`."""
    values, weights = new_total(_PANEL), new_total(_PANEL)
    for index in range(1, network.layer_count):
        layer = _layer_at(network.layers, index)
        stride, own = _layer_at(network.layers, index - 1).panels * _PANEL_BYTES, float32s(hidden)
        for at in range(rows * stride // 4):
            own[at] = ZERO if own[at] < 0 else own[at]  # A NaN stays, and shows damage.
        if index < network.layer_count - 1:
            _spread(layer.bias, False, layer, rows, spare)
            inputs = hidden, stride, 4
            _add_products(layer, 0, layer.inputs, inputs, rows, spare, layer.panels * _PANEL_BYTES)
            hidden, spare = spare, hidden
            continue
        for row in range(rows):
            total = float32s(layer.bias)[0]
            for at in range(0, stride, _PANEL_BYTES):
                load_row(_PANEL, values, hidden + row * stride + at)
                load_row(_PANEL, weights, layer.weights + at)
                total += dot(_PANEL, values, weights)
            outputs[row] += total


@helper
def _bags(job: Any, feature: Any, begin: int, rows: int) -> tuple[Any, int, bool]:
    """From row `begin`: the ids, their offsets or 0 if each row has one, and if all are alike."""
    if feature.kind == JAGGED:
        own = _list_at(job.lists, feature.place)
        return int64s(own.ids), own.offsets + 8 * begin * (1 - own.is_shared), own.is_shared != 0
    columns = job.singles if feature.kind == SINGLE else job.bins
    ids, differ = int64s(columns + 8 * (feature.place * job.rows + begin)), False
    for row in range(rows):
        differ |= ids[row] != ids[0]
    return ids, 0, not differ


@functools.cache
def outputs_kernel(dim: int) -> Any:
    shape, size = token_for(RowShape(dim, torch.float32)), 4 * dim

    def deepfm_outputs(address: int) -> None:
        job, total, term = _job_at(address, 0), new_total(shape), on_stack(4)
        network = _network_at(job.network, 0)
        hidden = add_to(address + _SCRATCH_FIELD, scratch_bytes(dim, network.widest))
        hidden += -hidden % _ALIGNMENT
        spare = hidden + 4 * _ROWS_A_TASK * network.widest
        vectors = spare + 4 * _ROWS_A_TASK * network.widest
        sums = vectors + _ROWS_A_TASK * size
        terms, first = float32s(sums + _ROWS_A_TASK * size), _layer_at(network.layers, 0)
        stride, halves, count = first.panels * _PANEL_BYTES, network.halves, network.number_count
        while True:
            begin = take_next(address) * _ROWS_A_TASK
            if begin >= job.rows:
                return
            rows, outputs = min(_ROWS_A_TASK, job.rows - begin), float32s(job.outputs + 4 * begin)
            _spread(first.bias, False, first, rows, hidden)
            clear(shape, total)
            for row in range(rows):
                store_row(shape, sums + row * size, total, ONE)
                outputs[row] = 0
            for index in range(network.feature_count):
                feature = _feature_at(network.features, index)
                ids, offsets, are_alike = _bags(job, feature, begin, rows)
                for row in range(1 if are_alike else rows):
                    start = int64s(offsets)[row] if offsets else row
                    stop = int64s(offsets)[row + 1] if offsets else row + 1
                    vector, linear = vectors + row * size, ZERO
                    clear(shape, total)
                    for at in range(start, stop):
                        layer, place = find_row(feature.vectors, ids[at])
                        if place != ABSENT:
                            copy_stored_row(feature.vectors, layer, place, dim, halves, vector)
                            copy_stored_row(feature.linear, layer, place, 1, halves, term)
                            add_row(shape, total, vector, ONE)
                            linear += float32s(term)[0]
                    share = ONE / np.float32(max(stop - start, 1))
                    store_row(shape, vector, total, share)
                    # The sum over pairs, in linear time: (‖Σv‖² − Σ‖v‖²) / 2.
                    terms[row] = share * (linear - HALF * share * dot(shape, total, total))
                for row in range(rows):
                    own = 0 if are_alike else row
                    load_row(shape, total, sums + row * size)
                    add_row(shape, total, vectors + own * size, ONE)
                    store_row(shape, sums + row * size, total, ONE)
                    outputs[row] += terms[own]
                if are_alike:
                    for at in range(stride):  # four rows of floats
                        float32s(spare)[at] = 0
                    _add_products(first, index * dim, dim, (vectors, size, 4), 1, spare, stride)
                    _spread(spare, True, first, rows, hidden)
                else:
                    _add_products(first, index * dim, dim, (vectors, size, 4), rows, hidden, stride)
            for row in range(rows):
                load_row(shape, total, sums + row * size)
                outputs[row] += HALF * dot(shape, total, total)
            if count:
                numbers = job.numbers + 4 * begin, 4, 4 * job.rows
                _add_products(first, first.inputs - count, count, numbers, rows, hidden, stride)
            _add_top(network, rows, hidden, spare, outputs)

    return compile_kernel(deepfm_outputs, shape)
