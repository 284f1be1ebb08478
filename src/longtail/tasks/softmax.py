"""The sampled softmax."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from longtail.core.errors import InputError
from longtail.core.indexing import rows_at
from longtail.data.events.batches import EventBatch
from longtail.kernels.cpu.softmax import losses_and_gradients


def sampled_softmax(queries: Tensor, items: Tensor, batch: EventBatch, keeps_seen: bool) -> Tensor:
    """Summed over the targets. Each candidate counts 1 over its chance to be one, so the sum over
    them estimates that over all items.

    The items of a query's own history were sure to be candidates. So they count once, or unless it
    `keeps_seen` not at all: they will never be offered, and pushing them away would only push away
    what is like them.
    """
    dim = items.shape[-1]
    if (queries.shape, items.shape) != ((len(batch.asked), dim), (len(batch.corrections), dim)):
        raise InputError(
            f"The network gave {queries.shape} and {items.shape}. Make it give a query for each "
            "asked event and a vector for each candidate, of one width."
        )
    if not queries.is_cpu:
        return by_operators(queries, items, batch, keeps_seen)
    wanted = _wanted_logits(queries, items, batch)
    loss: Tensor = _Fused.apply(queries.float(), items.float(), wanted.float(), batch, keeps_seen)  # type: ignore[no-untyped-call]
    return loss


def by_operators(queries: Tensor, items: Tensor, batch: EventBatch, keeps_seen: bool) -> Tensor:
    shifts = batch.corrections.repeat(len(batch.users), 1)
    # A Python number would be copied to a GPU, which the host would wait for.
    shifts[batch.met.owners, batch.met.events] = shifts.new_full((), 0 if keeps_seen else -1e30)
    totals = shifts[batch.histories.owners[batch.asked]].addmm(queries, items.T).logsumexp(1)
    gaps = totals[batch.targets.owners] - _wanted_logits(queries, items, batch)
    return (gaps if keeps_seen else functional.softplus(gaps)).sum()


def _wanted_logits(queries: Tensor, items: Tensor, batch: EventBatch) -> Tensor:
    targets = batch.targets
    return (rows_at(queries, targets.owners) * rows_at(items, targets.events)).sum(1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, items: Tensor, wanted: Tensor, batch: EventBatch, keeps: bool
    ) -> Tensor:
        owners, met = batch.histories.owners[batch.asked], (batch.met.events, batch.met.offsets)
        losses, *ctx.grads = losses_and_gradients(
            queries, items, batch.corrections, (wanted, batch.targets.offsets), owners, met, keeps
        )
        return losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(own * grad for own in ctx.grads), None, None
