"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longtail.core.ids import Ids
from longtail.core.table import Table, Uniform
from longtail.data.feed.batches import Batch
from longtail.kernels.cpu import factorization
from longtail.models.base import Model, mlp
from longtail.models.dispatch import is_unobserved, may_use_kernels, needs_operators
from longtail.models.linear import ALIGNMENT, PaddedLinear
from longtail.models.network import PooledNetwork, damping
from longtail.rules import RowwiseAdagrad

_LINEAR, _LINEAR_LR = "_linear", 0.1


class DeepFM(Model):
    """Linear terms, plus the dot product of every pair of features, plus a network over them all.

    `pooled` is `[batch, features * dim + features]`: declare each feature's table, and then a
    table of dim 1 for each, which holds its linear term.
    """

    has_linear_terms = True

    def __init__(
        self, features: int, dim: int, numbers: int = 0, hidden: Sequence[int] = (64, 32)
    ) -> None:
        super().__init__(features, dim, numbers, hidden)
        first = PaddedLinear(features * dim + numbers, hidden[0])
        self.top = nn.Sequential(first, nn.ReLU(inplace=True), *mlp(*hidden))
        self.output = nn.Linear(hidden[-1], 1)

    def _logits(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        if is_unobserved(pooled, numbers) and may_use_kernels(pooled, numbers):
            scores, joined = _Fused.apply(pooled, numbers, self.features, self.dim)  # type: ignore[no-untyped-call]
        else:
            flat, linear = torch.split(pooled, [self.features * self.dim, self.features], dim=1)
            # The sum over pairs, in linear time: (‖Σv‖² − Σ‖v‖²) / 2.
            total = flat.reshape(flat.shape[0], self.features, self.dim).sum(1)
            pairs = 0.5 * ((total * total).sum(1) - (flat * flat).sum(1))
            scores, joined = linear.sum(1) + pairs, torch.cat([flat, numbers], dim=1)
        logits: Tensor = scores + self.output(self.top(joined)).squeeze(1)
        return logits


class DeepFMNetwork(PooledNetwork):
    """Inside the row, the decay that vectors need would shrink the linear terms too."""

    kind = DeepFM

    def tables(self) -> list[Table]:
        features = self.schema.features
        rule = RowwiseAdagrad(_LINEAR_LR * damping(len(features)))
        linear = {"dim": 1, "init": Uniform(0, 0), "rule": rule}
        return super().tables() + [self.table(f, name=f.name + _LINEAR, **linear) for f in features]

    def companions(self) -> dict[str, tuple[str, str]]:
        return {own.name + _LINEAR: (own.name, "linear") for own in self.schema.features}

    def prepare(self, batch: Batch) -> Batch:
        ids, offsets = batch.ids, batch.ids.offsets.numpy()
        # In numpy, since torch would start a second pool of threads for the caller's.
        doubled = Ids(
            (*ids.features, *(name + _LINEAR for name in ids.features)),
            torch.from_numpy(np.tile(ids.values.numpy(), 2)),
            torch.from_numpy(np.concatenate([offsets[:-1], offsets + len(ids.values)])),
            None if ids.weights is None else torch.from_numpy(np.tile(ids.weights.numpy(), 2)),
        )
        return replace(batch, ids=doubled)


class _Fused(torch.autograd.Function):
    """The factorization machine's scores and the network's input, by one kernel each way."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, numbers: Tensor, features: int, dim: int) -> Any:
        ctx.save_for_backward(pooled)
        ctx.sizes = features, dim, numbers.shape[1]
        width = features * dim + numbers.shape[1]
        return factorization.scores_and_joined(pooled, numbers, dim, width + -width % ALIGNMENT)

    @staticmethod
    def backward(ctx: Any, scores: Tensor, joined: Tensor) -> tuple[Tensor | None, ...]:
        (pooled,), (features, dim, numbers) = ctx.saved_tensors, ctx.sizes
        width = features * dim
        if needs_operators(scores):
            vectors = pooled[:, :width].reshape(len(pooled), features, dim)
            partners = (vectors.sum(1, keepdim=True) - vectors).flatten(1)
            factors = scores.unsqueeze(1)
            grad = torch.cat(
                [joined[:, :width] + factors * partners, factors.expand(-1, features)], 1
            )
        else:
            grad = factorization.gradient(pooled, dim, scores, joined)
        return (
            grad,
            joined[:, width : width + numbers] if ctx.needs_input_grad[1] else None,
            None,
            None,
        )
