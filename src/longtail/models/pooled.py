"""What the built-in networks share."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from longtail.data.feed.batches import Batch
from longtail.data.schema.columns import Schema
from longtail.embeddings.output import Embedded
from longtail.models.attention import HistoryAttention
from longtail.models.base import Model
from longtail.models.design import Design
from longtail.models.network import Lookups, Network


class PooledNetwork(Network):
    """A `Model` over one vector for each feature. It attends over sequences to get theirs."""

    kind: ClassVar[type[Model]]
    _model: Model

    def __init__(self, schema: Schema, design: Design, **settings: Any) -> None:
        super().__init__(schema, design)
        self._sequences = [own for own in schema.features if own.kind == "sequence"]
        numbers = schema.numbers_width + HistoryAttention.NUMBERS * len(self._sequences)
        shape = len(schema.features), design.dim, numbers, design.hidden
        model = self.kind(*shape, outputs=len(schema.labels), **settings)
        # The model's layers become the network's own, since runs hold them under those names.
        vars(self).update(_model=model, _modules=model._modules)
        self.attention = nn.ModuleList(HistoryAttention(design.dim) for _ in self._sequences)

    def forward(self, lookups: Lookups, batch: Batch) -> Tensor:
        return self._logits(lookups(batch.ids), batch, {})

    def _logits(self, rows: Embedded, batch: Batch, given: dict[str, Tensor]) -> Tensor:
        """`given` are the vectors of features that the caller has pooled."""
        pooled, numbers, vectors = rows.pooled, [batch.numbers], list(given.values())
        if self._sequences:
            others = [own.name for own in self.schema.features if own.kind != "sequence"]
            known = {name: given[name] if name in given else rows[name] for name in others}
            context = sum(known.values(), pooled.new_zeros(len(batch), self.design.dim))
            for feature, attend in zip(self._sequences, self.attention, strict=True):
                query = known.get(feature.shares or "", context)
                vector, own = attend(query, *rows.padded(feature.name))
                vectors, numbers = [*vectors, vector], [*numbers, own]
        if vectors:
            pooled, numbers = torch.cat([*vectors, pooled], dim=1), [torch.cat(numbers, dim=1)]
        return self._model.forward(pooled, numbers[0])
