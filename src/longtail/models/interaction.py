"""DLRM's pairwise interaction."""

import math
from typing import Any

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.kernels.cpu import pairs
from longtail.models.dispatch import may_use_kernels


def dot_interaction(
    first: Tensor, others: Tensor, *, pair_first: bool = True, pad_to: int = 1
) -> Tensor:
    """Returns `first`, followed by the dot product of every pair of a sample's vectors.

    `first` is `[batch, dim]` and `others` is `[batch, n, dim]`. The pairs come in the order of
    `torch.triu_indices`, and with `pair_first=False` they are those of `others` alone. Zeros then
    make the width a multiple of `pad_to`.

    float32 on the CPU takes one kernel each way. Anything else takes torch's operators.
    """
    if first.ndim != 2 or others.ndim != 3 or others.shape[::2] != first.shape or pad_to < 1:
        raise InputError(
            "dot_interaction expects first [batch, dim], others [batch, n, dim] and a pad_to of 1 "
            f"or more, but got {list(first.shape)}, {list(others.shape)} and {pad_to}."
        )
    count = others.shape[1] + int(pair_first)
    filled = first.shape[1] + count * (count - 1) // 2
    padding = -filled % pad_to
    if may_use_kernels(first, others) and first.shape[1] > 0:
        fused: Tensor = _Fused.apply(first, others, pair_first, filled + padding)  # type: ignore[no-untyped-call]
        return fused
    vectors = _paired(first, others, pair_first)
    products = torch.bmm(vectors, vectors.mT).flatten(1).gather(1, _triangle(vectors))
    return torch.cat([first, products, first.new_zeros(first.shape[0], padding)], dim=1)


def _paired(first: Tensor, others: Tensor, pair_first: bool) -> Tensor:
    return torch.cat([first.unsqueeze(1), others], dim=1) if pair_first else others


def _triangle(vectors: Tensor) -> Tensor:
    """Each sample's pairs, as places in its flattened square of products."""
    batch, count, _ = vectors.shape
    rows, columns = torch.triu_indices(count, count, offset=1, device=vectors.device)
    return torch.add(columns, rows, alpha=count).expand(batch, -1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, others: Tensor, pair_first: bool, width: int) -> Any:
        ctx.save_for_backward(first, others)
        ctx.pair_first = pair_first
        return torch.ops.longtail.pair_products.default(first, others, pair_first, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With `create_graph`, the gradient has to have a gradient of its own.
        fused = torch.ops.longtail.pair_gradients.default
        gradients = _plain_gradients if torch.is_grad_enabled() else fused
        first, others = ctx.saved_tensors
        return *gradients(first, others, ctx.pair_first, grad), None, None


def _plain_gradients(
    first: Tensor, others: Tensor, pair_first: bool, grad: Tensor
) -> tuple[Tensor, Tensor]:
    vectors = _paired(first, others, pair_first)
    batch, count, dim = vectors.shape
    factors = grad[:, dim : dim + math.comb(count, 2)]
    upper = grad.new_zeros(batch, count * count).scatter(1, _triangle(vectors), factors)
    upper = upper.view(batch, count, count)
    grads = (upper + upper.mT) @ vectors
    return (grad[:, :dim] + grads[:, 0], grads[:, 1:]) if pair_first else (grad[:, :dim], grads)


# Not `custom_op`, whose wrappers would add a third to the kernels' time.
_INPUTS = "Tensor first, Tensor others, bool pair_first"
torch.library.define("longtail::pair_products", f"({_INPUTS}, SymInt width) -> Tensor")
torch.library.define("longtail::pair_gradients", f"({_INPUTS}, Tensor grad) -> (Tensor, Tensor)")
torch.library.impl("longtail::pair_products", "cpu", pairs.products)
torch.library.impl("longtail::pair_gradients", "cpu", pairs.gradients)


@torch.library.register_fake("longtail::pair_products")  # type: ignore[untyped-decorator]
def _(first: Tensor, others: Tensor, pair_first: bool, width: int) -> Tensor:
    return first.new_empty(first.shape[0], width)


@torch.library.register_fake("longtail::pair_gradients")  # type: ignore[untyped-decorator]
def _(first: Tensor, others: Tensor, pair_first: bool, grad: Tensor) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), others.new_empty(others.shape)
