"""The sampled softmax, whose gradients are made with its loss while the logits are in cache."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from longtail.core.products import dot_products
from longtail.data.events.batches import EventBatch

_LOGITS_AT_ONCE = 1 << 22


def sampled_softmax(queries: Tensor, items: Tensor, batch: EventBatch, keeps_seen: bool) -> Tensor:
    """Summed over the queries. Each candidate counts 1 over its chance to be one, so the sum over
    them estimates that over all items.

    The items of a query's own history were sure to be candidates. So they count once, or unless it
    `keeps_seen` not at all: they will never be offered, and pushing them away would only push away
    what is like them.
    """
    histories = batch.histories
    owners = histories.owners[batch.asked]
    shifts = batch.corrections.repeat(len(batch.users), 1)
    shifts[histories.owners, histories.events] = 0 if keeps_seen else -torch.inf
    shifts[owners, batch.targets] = 0 if keeps_seen else -torch.inf
    loss: Tensor = _SampledSoftmax.apply(queries, items, shifts, owners, batch.targets)  # type: ignore[no-untyped-call]
    return loss


class _SampledSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, items: Tensor, shifts: Tensor, owners: Tensor, targets: Tensor
    ) -> Tensor:
        loss, size = queries.new_zeros(()), _LOGITS_AT_ONCE // len(items) + 1
        ctx.grads = queries_grad, items_grad = torch.empty_like(queries), torch.zeros_like(items)
        for start in range(0, len(queries), size):
            part = slice(start, start + size)
            logits, own = dot_products(queries[part], items), targets[part, None]
            wanted = logits.gather(1, own)
            logits.add_(shifts.index_select(0, owners[part])).scatter_(1, own, wanted)
            chances = torch.softmax(logits, 1, out=logits)
            wanted = chances.gather(1, own)
            loss -= wanted.clamp(min=1e-37).log().sum()
            chances.scatter_(1, own, wanted - 1)
            queries_grad[part] = dot_products(chances, items.T)
            items_grad += dot_products(queries[part].T, chances.T).T
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(own * grad for own in ctx.grads), None, None, None
