"""What the networks that predict the next event share."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from longtail.core.indexing import rows_at
from longtail.data.events.batches import PackedHistories
from longtail.data.schema.columns import Schema
from longtail.models.causal import attend
from longtail.models.design import Design, HistoryDesign
from longtail.models.dropout import KeyedDropout
from longtail.models.retrieval import RetrievalNetwork

_HEAD_WIDTH = 32
# Adam moves a parameter by about its rate at each step, and the bias must travel far.
_GAIN = 8.0


class CausalLayer(nn.Module):
    """Maps `[events, dim]` and their histories to `[events, dim]`. It has two sites of dropout."""

    def __init__(self, dim: int, design: HistoryDesign, site: int) -> None:
        super().__init__()
        self._heads = next(n for n in range(max(dim // _HEAD_WIDTH, 1), 0, -1) if dim % n == 0)
        self.recency = nn.Parameter(torch.zeros(self._heads, design.length))
        self.drop, self.drop_again = (KeyedDropout(dim, design.dropout, site + n) for n in (0, 1))

    def _attend(self, parts: Tensor, histories: PackedHistories, softmax: bool) -> Tensor:
        parts = parts.unflatten(1, (3, self._heads, -1))  # type: ignore[no-untyped-call]
        return attend(parts, _GAIN * self.recency, histories, softmax)


class SequenceNetwork(RetrievalNetwork):
    """Layers over the items' vectors. They know distances and not positions, so any stretch of a
    history reads as a whole one does."""

    is_ordered = True
    layer: ClassVar[type[CausalLayer]]

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__(schema, design)
        sites = range(2, 2 + 2 * self.history.layers, 2)
        self.drop = KeyedDropout(design.dim, self.history.dropout, site=1)
        self.layers = nn.ModuleList(self.layer(design.dim, self.history, at) for at in sites)
        self.last = nn.LayerNorm(design.dim)

    def queries(
        self, users: Tensor, items: Tensor, histories: PackedHistories, asked: Tensor
    ) -> Tensor:
        rows = rows_at(items, histories.events) * self.design.dim**0.5
        rows = self.drop(rows + rows_at(users, histories.owners), histories.noise)
        for layer in self.layers:
            rows = layer(rows, histories)
        return self.last(rows.index_select(0, asked))  # type: ignore[no-any-return]
