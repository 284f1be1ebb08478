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
from longtail.data.schema.columns import Schema
from longtail.kernels.cpu import factorization
from longtail.kernels.memory import on_device
from longtail.models.base import Model
from longtail.models.design import Design
from longtail.models.dispatch import is_unobserved, may_use_kernels, needs_operators
from longtail.models.experts import experts_for
from longtail.models.linear import ALIGNMENT
from longtail.models.network import ROWS_PER_LOSS, Lookups, damping
from longtail.models.pooled import PooledNetwork
from longtail.rules import Adagrad, RowwiseAdagrad, Rule

_LINEAR = "_linear"


class DeepFM(Model):
    """Linear terms, plus the dot product of every pair of features, plus a network over them all.

    `pooled` is `[batch, features * dim + features]`: declare each feature's table, and then a
    table of dim 1 for each, which holds its linear term. With several outputs that is their dim.
    """

    has_linear_terms = True

    def __init__(
        self,
        features: int,
        dim: int,
        numbers: int = 0,
        hidden: Sequence[int] = (64, 32),
        *,
        outputs: int = 1,
    ) -> None:
        super().__init__(features, dim, numbers, hidden, outputs=outputs)
        self._set_top(features * dim + numbers, features)
        if outputs > 1:  # Each output begins with the pairs of its own expert's columns.
            count, self.pairs = experts_for(outputs, dim), nn.Linear(dim, outputs, bias=False)
            own = torch.arange(dim) % count == torch.arange(outputs)[:, None] % count
            self.pairs.weight.detach().copy_(own)

    def _logits(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        features, dim, outputs = self.features, self.dim, self.outputs
        if outputs == 1 and is_unobserved(pooled, numbers) and may_use_kernels(pooled, numbers):
            scores, joined = _Fused.apply(pooled, numbers, features, dim)  # type: ignore[no-untyped-call]
        else:
            flat, linear = torch.split(pooled, [features * dim, features * outputs], dim=1)
            vectors, joined = flat.reshape(-1, features, dim), torch.cat([flat, numbers], dim=1)
            # The sum over pairs, in linear time: (‖Σv‖² − Σ‖v‖²) / 2.
            pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1))
            scores = (linear.reshape(-1, features, outputs).sum(1) + self._weigh(pairs)).squeeze(1)
        logits: Tensor = scores + self.output(self.top(joined)).squeeze(1)
        return logits

    def _weigh(self, pairs: Tensor) -> Tensor:
        """Sums of products, `[batch, dim]`, to `[batch, outputs]`."""
        return self.pairs(pairs) if self.outputs > 1 else pairs.sum(1, keepdim=True)


class DeepFMNetwork(PooledNetwork):
    """The linear terms have tables of their own, since they need a weaker prior than vectors."""

    kind = DeepFM
    _model: DeepFM

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__(schema, design)
        # Such a bag is a whole row of terms, so they pair with each other too.
        self._paired = [
            f.name for f in schema.features if f.kind == "weighted" and not schema.is_legacy
        ]

    def tables(self) -> list[Table]:
        rule: Rule = Adagrad(0.5, eps=1 / ROWS_PER_LOSS, prior_precision=1.75, prior_steps=1)
        if self.schema.is_legacy:
            rule = RowwiseAdagrad(0.1 * damping(len(self.schema.features)))
        vectors, linear = [], []
        for table in super().tables():
            unpooled = dict.fromkeys(table.features.keys() & self._paired)
            vectors.append(replace(table, features={**table.features, **unpooled}))
            own = {name + _LINEAR: how or "mean" for name, how in table.features.items()}
            shape: Any = {"name": table.name + _LINEAR, "dim": self._model.outputs, "features": own}
            linear.append(replace(table, **shape, init=Uniform(0, 0), rule=rule))
        return vectors + linear

    def companions(self) -> dict[str, tuple[str, str]]:
        return {own.name + _LINEAR: (own.name, "linear") for own in super().tables()}

    def forward(self, lookups: Lookups, batch: Batch) -> Tensor:
        rows, sums, pairs = lookups(batch.ids), {}, []
        for name in self._paired:
            first = batch.ids.features.index(name) * len(batch)
            lengths = batch.ids.offsets[first : first + len(batch) + 1].diff()
            lengths = on_device(lengths, rows[name].device)
            terms = torch.cat([rows[name], rows[name].square()], dim=1)
            sums[name], squares = torch.segment_reduce(
                terms, "sum", lengths=lengths, unsafe=True
            ).chunk(2, dim=1)
            pairs.append(0.5 * (sums[name].square() - squares))
        logits = self._logits(rows, batch, sums)
        return (
            logits + self._model._weigh(torch.stack(pairs).sum(0)).squeeze(1) if pairs else logits
        )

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
