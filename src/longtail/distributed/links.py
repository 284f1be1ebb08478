"""What travels between which ranks under a plan. Every rank works out the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longtail.core.table import Table
from longtail.distributed.communicator import digest
from longtail.distributed.strips import Strip, Strips
from longtail.kernels.cpu.buckets import FEATURE
from longtail.kernels.routing import MEAN, SEQUENCE, TableRead
from longtail.planner import Plan, Shard


class LinkedFeature(NamedTuple):
    reading: TableRead
    table: Table
    column: int
    """Where a pooled feature starts in the module's output."""

    @property
    def is_pooled(self) -> bool:
        return self.reading.pooling != SEQUENCE


class Link(NamedTuple):
    """One feature's way to one shard."""

    feature: int
    shard: Shard


class Shards(NamedTuple):
    """A plan's shards, in the order of their tables."""

    by_rank: list[list[Shard]]
    replicas: list[Shard]
    """This rank's."""

    @classmethod
    def of(cls, tables: Sequence[Table], plan: Plan, rank: int) -> "Shards":
        numbers = {table.name: number for number, table in enumerate(tables)}
        shards = cls([[] for _ in range(plan.world_size)], [])
        for shard in sorted(plan.shards, key=lambda s: (numbers[s.table], s.part, s.first_column)):
            if shard.sharding != "replicated":
                shards.by_rank[shard.rank].append(shard)
            elif shard.rank == rank:
                shards.replicas.append(shard)
        return shards


class Links:
    """The ways of one lookup's features.

    Replicas are not linked: each rank asks its own. They answer after all the ranks.
    """

    def __init__(
        self, tables: Sequence[Table], shards: Shards, rank: int, readings: tuple[TableRead, ...]
    ) -> None:
        self.features: list[LinkedFeature] = []
        self.rank, self.pooled_width, self.digest = rank, 0, digest(readings)
        numbers: dict[str, list[int]] = {table.name: [] for table in tables}
        for reading in readings:
            feature = LinkedFeature(reading, tables[reading.table], self.pooled_width)
            numbers[feature.table.name].append(len(self.features))
            self.features.append(feature)
            self.pooled_width += feature.table.dim * feature.is_pooled

        self.to = [
            [Link(feature, shard) for shard in own for feature in numbers[shard.table]]
            for own in (*shards.by_rank, shards.replicas)
        ]
        """The links to each rank, in the order in which their ids travel, and then to replicas."""
        self.widths = [
            sum(shard.columns for feature, shard in own if self.features[feature].is_pooled)
            for own in self.to
        ]
        self.strips = Strips(self._strips())
        self.all = [link for own in self.to[:-1] for link in own]
        self.bounds = np.cumsum([0, *map(len, self.to[:-1])])
        """Where each rank's links start in `all`."""
        self.sequence_widths = np.array(
            [0 if self.features[at].is_pooled else shard.columns for at, shard in self.all],
            np.int64,
        )
        self.has_sequences = bool(self.sequence_widths.any())
        self.records, self.by_feature = self._for_buckets()
        self.split_means = [
            at
            for at, feature in enumerate(self.features)
            if feature.reading.pooling == MEAN and self.records[at]["parts"] > 1
        ]
        """Their shards give sums, because none of them knows a whole bag's length."""

    def _strips(self) -> list[Strip]:
        written: set[int] = set()
        strips: list[Strip] = []
        for block, (own, width) in enumerate(zip(self.to, self.widths, strict=True)):
            start = 0
            for at, shard in own:
                if not self.features[at].is_pooled:
                    continue
                column = self.features[at].column + shard.first_column
                strip = Strip(block, width, start, column, shard.columns, column in written)
                last = strips[-1] if start else None
                if last and (last.output + last.width, last.adds) == (column, strip.adds):
                    strips[-1] = last._replace(width=last.width + strip.width)
                else:
                    strips.append(strip)
                written.add(column)
                start += shard.columns
        return strips

    def _for_buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """A record for each feature, and the numbers of the links, feature by feature."""
        records = np.zeros(len(self.features), FEATURE)
        records["rows"] = [feature.table.rows or 0 for feature in self.features]
        records["parts"] = 1
        for at, shard in self.all:
            records["parts"][at] = shard.parts
        counts = np.bincount([link.feature for link in self.all], minlength=len(records))
        records["blocks"], records["links"] = counts // records["parts"], counts.cumsum() - counts
        keys = [(at, shard.part, shard.first_column) for at, shard in self.all]
        return records, np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
