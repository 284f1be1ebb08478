"""Ids of users or of items, to batches of their features."""

import numpy as np
import pyarrow as pa

from longtail.data.feed.batches import Batch, Batcher
from longtail.data.feed.id_counts import DistinctCount, IdCount
from longtail.data.formats.raw import RawRows
from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoder
from longtail.data.schema.events import tower_schema
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.rows import EncodedRows, Int64s

_ROWS_AT_ONCE = 16_384


class TowerEncoder:
    """For the column `key` of the schema that `joined` has."""

    def __init__(self, joined: JoinedRows, key: str) -> None:
        self.schema, self._key = tower_schema(joined.schema, key), key
        tables = dict(zip(joined.schema.joins, joined.tables, strict=True))
        own = JoinedRows(self.schema, [tables[join] for join in self.schema.joins])
        self._encoder = Encoder(self.schema, Reading(), joined=own)

    def rows(self, ids: Int64s) -> EncodedRows:
        block = RawRows("", {self._key: pa.array(ids)}, np.arange(len(ids)))
        return self._encoder.encode(block).rows


class TowerBatcher(TowerEncoder):
    """Its schema's numbers have been measured."""

    def __init__(self, joined: JoinedRows, key: str, buckets: int | None) -> None:
        super().__init__(joined, key)
        self._batcher = Batcher(self.schema, buckets)

    @classmethod
    def pair(cls, joined: JoinedRows, buckets: int | None) -> tuple["TowerBatcher", "TowerBatcher"]:
        """The users', and the items'."""
        events = joined.schema.events
        assert events is not None
        return cls(joined, events.user, buckets), cls(joined, events.item, buckets)

    def count_ids(self, ids: Int64s) -> dict[str, IdCount]:
        """By feature, but for bins and times."""
        features = self.schema.features
        counted = {at: DistinctCount() for at, own in enumerate(features) if own.rows is None}
        totals = dict.fromkeys(counted, 0)
        for some in np.array_split(ids, len(ids) // _ROWS_AT_ONCE + 1):
            values, offsets, _ = self.rows(some).bags()
            for at, count in counted.items():
                count.add(own := values[offsets[at * len(some)] : offsets[(at + 1) * len(some)]])
                totals[at] += len(own)
        return {
            features[at].name: IdCount(count.estimate(), totals[at] / len(ids))
            for at, count in counted.items()
        }

    def batch(self, ids: Int64s) -> Batch:
        return self._batcher.batch(self.rows(ids))
