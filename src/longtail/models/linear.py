"""A network's first layer, where most of a model's arithmetic lies."""

from typing import Any

import torch
from torch import Tensor, nn

from longtail.core.products import onednn_linear, suits_onednn
from longtail.models.dispatch import is_unobserved, may_use_kernels, needs_operators

# The gradients of a matrix product take a quarter less time when its rows are whole cache lines.
ALIGNMENT = 16


class PaddedLinear(nn.Linear):
    """Takes inputs that end in padding. Its weights, which runs store, have none."""

    def forward(self, input: Tensor) -> Tensor:
        return padded_linear(input, self.weight, self.bias)


def padded_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = nn.functional.pad(weight, (0, input.shape[-1] - weight.shape[1]))
    if (
        is_unobserved(input, weight)
        and may_use_kernels(input, weight)
        and suits_onednn(input, weight)
    ):
        output: Tensor = _OneDnnLinear.apply(input, weight, bias)  # type: ignore[no-untyped-call]
        return output
    return nn.functional.linear(input, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return onednn_linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        linear = nn.functional.linear if needs_operators(grad) else onednn_linear
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if needs_input else None,
            linear(grad.T, input.T) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
