"""The lookup as PyTorch sees it: a function in eager mode, and custom operators when compiled.

Eager mode avoids the operators because calling one costs more than a small batch's whole lookup.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.embeddings.engine import BY_HANDLE, LocalEngine
from longtail.embeddings.output import BagOffsets, Embedded
from longtail.embeddings.router import positions_of
from longtail.embeddings.selection import Selection
from longtail.kernels.memory import with_memory
from longtail.kernels.routing import Outputs, TableRead
from longtail.stores.store import Lookup


def look_up(
    engine: LocalEngine, shape: Selection, ids: Ids, dtype: torch.dtype, training: bool
) -> Embedded:
    operator, marker = engine.operator, _marker_for(engine, shape)
    with operator.lock:
        routing = operator.router.route(shape, ids)
        lookup = operator.resolve(routing, ids.values, ids.offsets, ids.weights)
        weights_learn = ids.weights is not None and ids.weights.requires_grad
        if torch.is_grad_enabled() and (marker.requires_grad or weights_learn):
            inputs = marker, ids.weights, engine, shape, lookup, dtype, training
            pooled, *sequences = _Pool.apply(*inputs)  # type: ignore[no-untyped-call]
        else:
            pooled, flat = operator.pool(lookup, dtype, training)
            sequences = shape.split(flat, routing.sequence_lengths)
    on_host = None if lookup.host is lookup.batch else lookup.host.offsets
    if shape.sequences and on_host is None and ids.offsets.is_cpu and not pooled.is_cpu:
        on_host = ids.offsets.clone()
    bags = BagOffsets(ids.features, lookup.batch.offsets, on_host)
    return Embedded(shape, pooled, sequences, routing.sequence_lengths, bags)


def traced_look_up(
    engine: LocalEngine, shape: Selection, ids: Ids, dtype: torch.dtype, training: bool
) -> Embedded:
    if torch.compiler.is_exporting():
        raise InputError(
            "torch.export cannot hold tables, whose rows are not parameters. Export the dense "
            "model alone, and take the rows from state_dict()."
        )
    size, positions = ids.batch_size, positions_of(shape.names, ids.features)
    routes = [
        number
        for (table, feature, pooling, trains), position in zip(
            shape.readings, positions, strict=True
        )
        for number in (table, feature, pooling, int(trains), position)
    ]
    lengths, elements = [], 0
    for name, dim in shape.sequences.items():
        first_bag = ids.features.index(name) * size
        length: Any = (ids.offsets[first_bag + size] - ids.offsets[first_bag]).item()
        torch._check(length >= 0)  # type: ignore[no-untyped-call]
        lengths.append(length)
        elements += length * dim
    pooled, sequences = _compiled_pool(
        *(_marker_for(engine, shape), ids.weights, ids.values, ids.offsets, engine.handle),
        *(routes, size, training, shape.pooled_width, elements, dtype),
    )
    return Embedded(shape, pooled, sequences, lengths, BagOffsets(ids.features, ids.offsets))


def _marker_for(engine: LocalEngine, shape: Selection) -> Tensor:
    """Frozen rows ask for no gradient."""
    return engine.pending.marker if shape.trains else engine.pending.marker.detach()


class _Pool(torch.autograd.Function):
    """Each sequence feature is an output of its own, so that autograd need not join them."""

    @staticmethod
    def forward(
        ctx: Any,
        marker: Tensor,
        weights: Tensor | None,
        engine: LocalEngine,
        shape: Selection,
        lookup: Lookup,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, ...]:
        ctx.engine, ctx.lookup, ctx.training = engine, lookup, training
        ctx.weights_device = None if weights is None else weights.device
        pooled, sequences = engine.operator.pool(lookup, dtype, training)
        return pooled, *shape.split(sequences, lookup.batch.routing.sequence_lengths)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        pooled, *parts = map(with_memory, given)
        # `parts` stand for the sequences, so nothing reads the second tensor.
        grads, marker_grad, weight_grad = Outputs(pooled, pooled), None, None
        if ctx.needs_input_grad[0]:
            marker_grad = ctx.engine.take_gradient(ctx.lookup, grads, parts)
        if ctx.needs_input_grad[1]:
            grads = grads.with_parts(parts)
            weight_grad = ctx.engine.operator.weight_gradient(ctx.lookup, grads, ctx.training)
            weight_grad = weight_grad.to(ctx.weights_device)
        return marker_grad, weight_grad, *[None] * 5


@functools.lru_cache(1024)
def _unflattened(routes: tuple[int, ...]) -> tuple[tuple[TableRead, ...], tuple[int, ...]]:
    """An operator takes only numbers: each feature's `TableRead`, and its place in the batch."""
    *fields, trains, positions = (routes[at::5] for at in range(5))
    return tuple(map(TableRead, *fields, map(bool, trains))), positions


def _resolve(
    handle: int,
    routes: Sequence[int],
    batch_size: int,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
) -> tuple[LocalEngine, Lookup]:
    engine = BY_HANDLE[handle]
    router = engine.operator.router
    shape = *_unflattened(tuple(routes)), batch_size
    routing = router.route_by_position(*shape, offsets, values.numel())
    return engine, engine.operator.resolve(routing, values, offsets, weights)


@torch.library.custom_op("longtail::pool", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _compiled_pool(
    marker: Tensor,
    weights: Tensor | None,
    values: Tensor,
    offsets: Tensor,
    handle: int,
    routes: Sequence[int],
    batch_size: int,
    training: bool,
    pooled_width: int,
    sequence_elements: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    with BY_HANDLE[handle].operator.lock:
        engine, lookup = _resolve(handle, routes, batch_size, values, offsets, weights)
        pooled, sequences = engine.operator.pool(lookup, dtype, training)
    return pooled, sequences


@_compiled_pool.register_fake
def _(marker: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, batch_size, _, pooled_width, sequence_elements, dtype = arguments
    return (
        marker.new_empty((batch_size, pooled_width), dtype=dtype),
        marker.new_empty((sequence_elements,), dtype=dtype),
    )


@torch.library.custom_op(
    "longtail::take_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _take_gradient(
    pooled: Tensor,
    sequences: Tensor,
    weights: Tensor | None,
    values: Tensor,
    offsets: Tensor,
    handle: int,
    routes: Sequence[int],
    batch_size: int,
    training: bool,
    tables_learn: bool,
    weights_learn: bool,
    call_site: int,
) -> tuple[Tensor, Tensor]:
    """`call_site` keeps the compiler from merging two calls that have the same arguments."""
    with BY_HANDLE[handle].operator.lock:
        engine, lookup = _resolve(handle, routes, batch_size, values, offsets, weights)
    grads = Outputs(with_memory(pooled), with_memory(sequences))
    marker_grad = pooled.new_zeros(1, dtype=torch.float32)
    weight_grad = pooled.new_zeros(0, dtype=torch.float32)
    if tables_learn:
        marker_grad = engine.take_gradient(lookup, grads)
    if weights_learn:
        weight_grad = engine.operator.weight_gradient(lookup, grads, training)
    return marker_grad, weight_grad


@_take_gradient.register_fake
def _(pooled: Tensor, _: Tensor, __: Any, values: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_flags, weights_learn, _call_site = rest
    return (
        pooled.new_empty(1, dtype=torch.float32),
        pooled.new_empty(values.shape[0] if weights_learn else 0, dtype=torch.float32),
    )


_call_sites = itertools.count()


def _keep_batch(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.arguments = inputs[4:8]


def _compiled_backward(ctx: Any, pooled: Tensor, sequences: Tensor) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[:2]
    marker_grad, weight_grad = _take_gradient(
        pooled, sequences, *ctx.saved_tensors, *ctx.arguments, *needed, next(_call_sites)
    )
    return (
        marker_grad if needed[0] else None,
        weight_grad.to(ctx.saved_tensors[0]) if needed[1] else None,
        *[None] * 9,
    )


_compiled_pool.register_autograd(_compiled_backward, setup_context=_keep_batch)
