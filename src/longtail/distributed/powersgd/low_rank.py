"""PowerSGD's arithmetic: one round of power iteration on gradients that are spread over ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# The weight of the random draw beside a warm start, whose largest entry is 1. Without a draw, a
# `Q` that sparse gradients left with zeros would never notice a later gradient in those columns.
_DRAW_WEIGHT = 2.0**-12

Average = Callable[[list[Tensor]], list[Tensor]]


@dataclass
class Matrix:
    """What a rank remembers of one parameter between steps."""

    error: Tensor  # [rows, columns]: what this rank has yet to send
    factor: Tensor  # [matrix_rank, columns]: the warm start, Q transposed; alike on all ranks

    @classmethod
    def zeros(cls, param: Tensor, matrix_rank: int) -> Self:
        # A narrow error would round away the very remainders that it exists to keep.
        dtype = torch.promote_types(param.dtype, torch.float32)
        error = param.new_zeros(param.flatten(1).shape, dtype=dtype)
        return cls(error, error.new_zeros(matrix_rank, error.shape[1]))


def average_compressed(
    matrices: Sequence[Matrix],
    gradients: Sequence[Tensor],
    others: list[Tensor],
    *,
    average: Average,
    generator: torch.Generator,
    warm_start: bool,
    loss_scale: Tensor | None,
    may_be_unused: bool,
) -> None:
    """Overwrite `gradients` with a low-rank estimate of their mean, and `others` with their mean.

    Args:
        matrices: The state of each of `gradients`, which is updated unless the step overflows.
        average: Returns the mean over ranks of each tensor. It is called twice.
        generator: Must be in the same state on every rank.
        loss_scale: What the gradients were multiplied by. The errors are kept free of it.
        may_be_unused: Whether DDP may discard the result for a parameter that no rank used.
    """
    count = len(matrices)
    totals = [_total(m, g, loss_scale) for m, g in zip(matrices, gradients, strict=True)]
    starts = _starts(matrices, generator)

    # Both factors are held transposed, so that the long side of each is contiguous.
    sketches = [start @ total.T for start, total in zip(starts, totals, strict=True)]
    used = [torch.stack([g.any() for g in gradients]).float()] if may_be_unused else []
    first = average([*sketches, *others, *used])
    # Householder QR gives orthonormal columns even for a sketch that is zero or lacks rank.
    lefts = [torch.linalg.qr(sketch.T).Q for sketch in first[:count]]
    if may_be_unused:
        # The error of such a parameter would be lost if it were sent now.
        lefts = [left * flag for left, flag in zip(lefts, first[-1] > 0, strict=True)]

    own_rights = [left.T @ total for left, total in zip(lefts, totals, strict=True)]
    rights = average(own_rights)

    # An overflow on any rank has reached these means, so all ranks decide alike.
    finite = torch.cat([mean.flatten() for mean in (*first, *rights)]).isfinite().all()
    for other, mean in zip(others, first[count : count + len(others)], strict=True):
        other.copy_(mean)
    for matrix, gradient, total, left, own_right, right in zip(
        matrices, gradients, totals, lefts, own_rights, rights, strict=True
    ):
        matrix.error = _choose(finite, total.addmm_(left, own_right, alpha=-1), matrix.error)
        if warm_start:
            matrix.factor = _choose(finite, _normalized(right), matrix.factor)
        estimate = left @ (right if loss_scale is None else right * loss_scale)
        gradient.copy_(estimate.view(gradient.shape))


def _total(matrix: Matrix, gradient: Tensor, loss_scale: Tensor | None) -> Tensor:
    """The gradient plus the error, in new memory.

    A matrix product's rounding may depend on alignment, and a gradient's place in its bucket
    changes on resuming, so no product reads or writes a bucket.
    """
    total = torch.empty_like(matrix.error)
    error, out = matrix.error.view(gradient.shape), total.view(gradient.shape)
    if loss_scale is None:
        torch.add(error, gradient, out=out)
    else:
        torch.addcdiv(error, gradient, loss_scale, out=out)
    return total


def _starts(matrices: Sequence[Matrix], generator: torch.Generator) -> list[Tensor]:
    """This step's `Q` for each matrix. It is drawn on the host, to be the same for any device."""
    device = matrices[0].factor.device
    sizes = [matrix.factor.numel() for matrix in matrices]
    draws = torch.empty(sum(sizes), dtype=torch.float32, device="cpu")
    draws.normal_(generator=generator)
    if device.type == "cuda":
        draws = draws.pin_memory()  # Or the copy would wait for the whole backward pass.
    draws = draws.to(device, non_blocking=True)
    return [
        matrix.factor.add(draw.view_as(matrix.factor), alpha=_DRAW_WEIGHT)
        for matrix, draw in zip(matrices, draws.split_with_sizes(sizes), strict=True)
    ]


def _normalized(right: Tensor) -> Tensor:
    """Without this, the next sketch would grow as the gradient squared, and leave float32."""
    largest = right.abs().amax(dim=1, keepdim=True)
    return right / largest.clamp_min_(torch.finfo(right.dtype).tiny)


def _choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    if condition.is_cpu:
        return new if condition else old
    # On an accelerator, a pass over memory costs less than making the host wait.
    return torch.where(condition, new, old, out=old)
