"""Two towers: a user's id, features and the mean of their history, against an item's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from longtail.data.events.batches import PackedHistories
from longtail.data.schema.columns import Schema
from longtail.models.design import Design
from longtail.models.dropout import KeyedDropout
from longtail.models.retrieval import RetrievalNetwork

_LONGEST_HISTORY = 1024


class TwoTowerNetwork(RetrievalNetwork):
    is_ordered = False

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__(schema, design)
        self.mix = nn.Linear(design.dim, design.dim)
        nn.init.eye_(self.mix.weight)
        nn.init.zeros_(self.mix.bias)
        self.drop = KeyedDropout(design.dim, self.history.dropout, site=1)

    @property
    def longest_history(self) -> int:
        return max(self.history.length, _LONGEST_HISTORY)

    def queries(self, users: Tensor, items: Tensor, histories: PackedHistories) -> Tensor:
        rows, owners = items.index_select(0, histories.events), histories.owners
        totals = torch.zeros_like(users).index_add(0, owners, rows)
        others = (histories.offsets.diff()[owners, None] - 1).clamp(min=1)
        means = (totals.index_select(0, owners) - rows) / others
        return self._joined(users.index_select(0, owners), means, histories.noise)

    def last_queries(self, users: Tensor, items: Tensor, histories: PackedHistories) -> Tensor:
        means = functional.embedding_bag(histories.events, items, histories.offsets[:-1])
        return self._joined(users, means, None)

    def _joined(self, users: Tensor, means: Tensor, noise: Tensor | None) -> Tensor:
        return self.drop(users + self.mix(means), noise)  # type: ignore[no-any-return]
