"""A network's first layer, where most of a model's arithmetic lies."""

import functools
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor, nn

from longtail.models.dispatch import is_unobserved, may_use_kernels, needs_operators

# The gradients of a matrix product take a quarter less time when its rows are whole cache lines.
ALIGNMENT = 16
# Below this many multiplications, oneDNN's dearer call outweighs its faster arithmetic.
_SMALLEST_FOR_ONEDNN = 1 << 23


class PaddedLinear(nn.Linear):
    """Takes inputs that end in padding. Its weights, which runs store, have none."""

    def forward(self, input: Tensor) -> Tensor:
        return padded_linear(input, self.weight, self.bias)


def padded_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = nn.functional.pad(weight, (0, input.shape[-1] - weight.shape[1]))
    if _suits_onednn(input, weight):
        output: Tensor = _OneDnnLinear.apply(input, weight, bias)  # type: ignore[no-untyped-call]
        return output
    return nn.functional.linear(input, weight, bias)


@functools.cache
def _onednn_is_faster() -> bool:
    """torch's float32 products go to MKL, which runs at half the speed on AMD's AVX-512 cores."""
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and get_host_cpu_name().startswith("znver")
    )


def _suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        is_unobserved(input, weight)
        and _onednn_is_faster()
        and may_use_kernels(input, weight)
        and bool(torch.backends.mkldnn.enabled)
        and input.ndim == 2
        and len(input) * weight.numel() >= _SMALLEST_FOR_ONEDNN
    )


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        linear = nn.functional.linear if needs_operators(grad) else _onednn_linear
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs_input else None,
            linear(grad.T, input.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
