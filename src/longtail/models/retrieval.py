"""What the networks that recommend share: a user and an item each become a unit vector."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from longtail.core.table import Table
from longtail.data.events.batches import EventBatch, PackedHistories
from longtail.data.feed.batches import Batch
from longtail.data.schema.columns import Schema
from longtail.data.schema.events import tower_schema
from longtail.models.design import Design
from longtail.models.dropout import KeyedDropout
from longtail.models.network import Lookups, Network

# Of a batch's users or items, the share that go without their id, as a new one must.
_WITHOUT_ID = 0.25


class Tower(nn.Module):
    """A user's or an item's own row, plus those of its joined features and a map of its numbers."""

    def __init__(self, schema: Schema, key: str, dim: int, has_id: bool, hides_id: bool) -> None:
        super().__init__()
        own = tower_schema(schema, key)
        self._id = next(f.name for f in own.features if f.column.name == key) if has_id else None
        self._others = [feature.name for feature in own.features if feature.column.name != key]
        self.features = ([self._id] if self._id else []) + self._others
        self.numbers = nn.Linear(own.numbers_width, dim, bias=False) if own.numbers_width else None
        if self.numbers:
            nn.init.zeros_(self.numbers.weight)
        hides_id = hides_id or len(own.inputs) > 1
        self.hide = KeyedDropout(1, _WITHOUT_ID * hides_id, site=0, rescales=False)
        self._dim = dim

    def forward(self, lookups: Lookups, batch: Batch, noise: Tensor | None) -> Tensor:
        total = batch.numbers.new_zeros(len(batch), self._dim)
        if self.features:
            rows = lookups(batch.ids, only=self.features)
            total = self.hide(rows[self._id], noise) if self._id else total
            if self._others:
                total = total + torch.stack([rows[name] for name in self._others]).mean(0)
        return (
            total + self.numbers(batch.numbers) / batch.numbers.shape[1] if self.numbers else total
        )


class RetrievalNetwork(Network):
    """Subclass it, and give `queries`. A score is the cosine of a query and an item's vector."""

    is_ordered: ClassVar[bool]
    """Whether it predicts each user's next event. If not, it also has a row for each user."""

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__(schema, design)
        assert schema.events is not None
        assert design.history is not None
        self.history, events = design.history, schema.events
        self.users = Tower(schema, events.user, design.dim, not self.is_ordered, hides_id=True)
        self.items = Tower(schema, events.item, design.dim, has_id=True, hides_id=False)

    def queries(
        self, users: Tensor, items: Tensor, histories: PackedHistories, asked: Tensor
    ) -> Tensor:
        """One for each `asked` event, from a row for each history's user and the items' vectors.

        If `is_ordered`, it asks for the next event, and must not see that or any later one.
        Otherwise it asks for the events of its fold, and must see only the other folds.
        """
        raise NotImplementedError

    def last_queries(self, users: Tensor, items: Tensor, histories: PackedHistories) -> Tensor:
        """One for each history, which asks for an event that is still to come."""
        return self.queries(users, items, histories, histories.offsets[1:] - 1)

    @property
    def longest_history(self) -> int:
        """How many of a user's latest events `user_vectors` is given."""
        return self.history.length

    def tables(self) -> list[Table]:
        used = {*self.users.features, *self.items.features}
        return [table for table in super().tables() if table.name in used]

    def forward(self, lookups: Lookups, batch: EventBatch) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The vectors of the events that are asked, and those of the candidates."""
        histories = batch.histories
        assert histories.noise is not None
        items = self.item_vectors(lookups, batch.items, batch.item_noise)
        users = self.users(lookups, batch.users, histories.noise[histories.offsets[:-1]])
        queries = self.queries(users, items, histories, batch.asked)
        return functional.normalize(queries), items

    def item_vectors(self, lookups: Lookups, items: Batch, noise: Tensor | None = None) -> Tensor:
        return functional.normalize(self.items(lookups, items, noise), eps=1e-4)

    def user_vectors(
        self, lookups: Lookups, users: Batch, items: Tensor, histories: PackedHistories
    ) -> Tensor:
        rows = self.users(lookups, users, None)
        return functional.normalize(self.last_queries(rows, items, histories))
