"""Causal attention within packed histories, with a learnt bias by distance.

On the CPU a kernel visits each pair of an event and an earlier one, so no work goes to padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longtail.data.compiling import kernel
from longtail.data.events.batches import PackedHistories
from longtail.models.dispatch import is_unobserved, may_use_kernels

_QUERY, _KEY, _VALUE = range(3)
_ZERO, _ONE = np.float32(0), np.float32(1)


def attend(parts: Tensor, bias: Tensor, histories: PackedHistories, softmax: bool) -> Tensor:
    """From queries, keys and values `[events, 3, heads, width]` to `[events, heads * width]`.

    `bias` is `[heads, longest history]`. Weights are the scores' softmax, or else their SiLU.
    """
    if is_unobserved(parts, bias) and may_use_kernels(parts, bias):
        mixed: Tensor = _Attend.apply(parts.contiguous(), bias, histories.offsets, softmax)  # type: ignore[no-untyped-call]
        return mixed.flatten(1)
    return attend_padded(parts, bias, histories, softmax)


def attend_padded(parts: Tensor, bias: Tensor, histories: PackedHistories, softmax: bool) -> Tensor:
    """To the longest that a history may be, since a GPU would have to be asked for this batch's."""
    owners, steps = histories.owners, torch.arange(bias.shape[1], device=parts.device)
    places = torch.arange(len(parts), device=parts.device) - histories.offsets[owners]
    padded = parts.new_zeros(len(histories.offsets) - 1, len(steps), *parts.shape[1:])
    queries, keys, values = padded.index_put((owners, places), parts).permute(2, 0, 3, 1, 4)
    ago = steps[:, None] - steps
    scores = queries @ keys.mT * parts.shape[3] ** -0.5 + bias[:, ago.clamp(min=0)]
    if softmax:
        weights = scores.masked_fill(ago < 0, -torch.inf).softmax(3)
    else:
        weights = torch.nn.functional.silu(scores) * (ago >= 0)
    mixed: Tensor = weights @ values
    return mixed[owners, :, places].flatten(1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, bias: Tensor, offsets: Tensor, softmax: bool) -> Tensor:
        lengths = np.diff(offsets.numpy())
        if lengths.max(initial=0) > bias.shape[1] or lengths.sum() != len(parts):
            raise ValueError("The histories do not fit the attention's rows or its bias.")
        ctx.softmax, mixed = softmax, parts.new_zeros(len(parts), *parts.shape[2:])
        kept = parts.new_empty(int((lengths * (lengths + 1) // 2).sum()) * parts.shape[2])
        _forward(*_arrays(parts, bias.contiguous(), offsets, kept, mixed), softmax)
        ctx.save_for_backward(parts, bias, offsets, kept, mixed)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, bias, offsets, kept, mixed = ctx.saved_tensors
        grads = parts.new_zeros(parts.shape), bias.new_zeros(bias.shape)
        _backward(*_arrays(parts, offsets, kept, mixed, grad.contiguous(), *grads), ctx.softmax)
        return *grads, None, None


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().numpy() for tensor in tensors]


def _vectorized(function: Any) -> Any:
    return kernel(function, fastmath={"reassoc", "contract"}, error_model="numpy")


@_vectorized
def _dot(first: Any, second: Any) -> Any:
    total = _ZERO
    for at in range(len(first)):
        total += first[at] * second[at]
    return total


@_vectorized
def _add(target: Any, factor: Any, source: Any) -> None:
    for at in range(len(target)):
        target[at] += factor * source[at]


@_vectorized
def _forward(parts: Any, bias: Any, offsets: Any, kept: Any, mixed: Any, softmax: bool) -> None:
    """For each event and head, `kept` gets the weights under softmax, and else the scores."""
    scale, done = np.float32(parts.shape[3] ** -0.5), 0
    for history in range(len(offsets) - 1):
        first = offsets[history]
        for event in range(first, offsets[history + 1]):
            for head in range(parts.shape[2]):
                own, query = kept[done : done + event - first + 1], parts[event, _QUERY, head]
                done, top, total = done + len(own), np.float32(-3e38), _ZERO
                for ago in range(len(own)):
                    own[ago] = _dot(query, parts[event - ago, _KEY, head]) * scale + bias[head, ago]
                    top = max(top, own[ago])
                for ago in range(len(own) * softmax):
                    own[ago] = np.exp(own[ago] - top)
                    total += own[ago]
                for ago in range(len(own)):
                    if softmax:
                        weight = own[ago] = own[ago] / total
                    else:
                        weight = own[ago] / (_ONE + np.exp(-own[ago]))
                    _add(mixed[event, head], weight, parts[event - ago, _VALUE, head])


@_vectorized
def _backward(
    parts: Any,
    offsets: Any,
    kept: Any,
    mixed: Any,
    grad: Any,
    parts_grad: Any,
    bias_grad: Any,
    softmax: bool,
) -> None:
    scale, done = np.float32(parts.shape[3] ** -0.5), 0
    for history in range(len(offsets) - 1):
        first = offsets[history]
        for event in range(first, offsets[history + 1]):
            for head in range(parts.shape[2]):
                own, given = kept[done : done + event - first + 1], grad[event, head]
                done, mean = done + len(own), _dot(given, mixed[event, head])
                for ago in range(len(own)):
                    earlier = event - ago
                    pull = _dot(given, parts[earlier, _VALUE, head])
                    if softmax:
                        weight, pull = own[ago], own[ago] * (pull - mean)
                    else:
                        gate = _ONE / (_ONE + np.exp(-own[ago]))
                        weight = own[ago] * gate
                        pull *= gate + weight * (_ONE - gate)
                    bias_grad[head, ago] += pull
                    pull *= scale
                    _add(parts_grad[earlier, _VALUE, head], weight, given)
                    _add(parts_grad[earlier, _KEY, head], pull, parts[event, _QUERY, head])
                    _add(parts_grad[event, _QUERY, head], pull, parts[earlier, _KEY, head])
