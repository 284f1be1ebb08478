"""Two towers: a user's id, features and the mean of their history, against an item's."""

from torch import Tensor, nn
from torch.nn import functional

from longtail.core.indexing import added_at, rows_at
from longtail.data.events.batches import FOLDS, PackedHistories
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

    def queries(
        self, users: Tensor, items: Tensor, histories: PackedHistories, asked: Tensor
    ) -> Tensor:
        assert histories.noise is not None
        folds, rows = histories.folds, rows_at(items, histories.events)

        def in_other_folds(values: Tensor) -> Tensor:
            sums = values.new_zeros(len(users), FOLDS, values.shape[1])
            sums = added_at(sums.flatten(0, 1), folds, values).view_as(sums)
            return (sums.sum(1, keepdim=True) - sums).flatten(0, 1).index_select(0, folds[asked])

        means = in_other_folds(rows) / in_other_folds(rows.new_ones(len(rows), 1)).clamp(min=1)
        own = rows_at(users, histories.owners[asked])
        return self._joined(own, means, histories.noise[asked])

    def last_queries(self, users: Tensor, items: Tensor, histories: PackedHistories) -> Tensor:
        means = functional.embedding_bag(histories.events, items, histories.offsets[:-1])
        return self._joined(users, means, None)

    def _joined(self, users: Tensor, means: Tensor, noise: Tensor | None) -> Tensor:
        return self.drop(users + self.mix(means), noise)  # type: ignore[no-any-return]
