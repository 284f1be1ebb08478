"""What travels between which ranks under a plan. Every rank works out the same."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longtail.core.table import Table
from longtail.distributed.communicator import digest
from longtail.kernels.cpu.buckets import SOURCE
from longtail.kernels.cpu.pointers import int64_record
from longtail.kernels.routing import MEAN, SEQUENCE, TableRead
from longtail.planner import Plan, Shard
from longtail.planner.costs import rows_travel

POOLED, ROWS, REPLICA = range(3)
"""A link's kind. Its shard gives a sum for each bag, or a row for each distinct id. A replica
gives rows to its own rank alone, and gets the ids and gradients of all."""

# The way of one of `buckets`' lists to one shard.
LINK = int64_record(
    *("kind", "rank", "shard"),  # its number among that rank's shards, or its replicas
    *("source", "list", "part", "first_column", "columns"),
    *("feature", "trains"),  # the source's first
    "column",  # where its sums start in a row of all that its rank pools
)
_CHOICES_REMEMBERED = 64


class Shards(NamedTuple):
    """A plan's shards, in the order of their tables."""

    by_rank: list[list[Shard]]
    replicas: list[Shard]
    """This rank's."""
    need_host: frozenset[str]
    """The tables whose ids are resolved on the host."""

    @classmethod
    def of(cls, tables: Sequence[Table], plan: Plan, rank: int) -> "Shards":
        numbers = {table.name: number for number, table in enumerate(tables)}
        need_host = {t.name for t in tables if t.rows is None or t.storage is not None}
        need_host |= {shard.table for shard in plan.shards if shard.tier != "device"}
        shards = cls([[] for _ in range(plan.world_size)], [], frozenset(need_host))
        for shard in sorted(plan.shards, key=lambda s: (numbers[s.table], s.part, s.first_column)):
            if shard.sharding != "replicated":
                shards.by_rank[shard.rank].append(shard)
            elif shard.rank == rank:
                shards.replicas.append(shard)
        return shards


class LinkChoices:
    """The features of one lookup. A batch chooses for which of them the rows travel."""

    def __init__(
        self, tables: Sequence[Table], shards: Shards, rank: int, readings: tuple[TableRead, ...]
    ) -> None:
        self.readings, self.shards, self.rank = readings, shards, rank
        self.digest = digest(readings)
        self.tables = [tables[own.table] for own in readings]
        """The table of each feature."""
        parts = {shard.table: shard.parts for own in shards.by_rank for shard in own}
        self.parts = np.array([parts.get(table.name, 1) for table in self.tables])
        self._rows = np.array([table.rows or np.inf for table in self.tables])
        self._never_pooled = np.array(
            [
                reading.pooling == SEQUENCE or table.name not in parts
                for reading, table in zip(readings, self.tables, strict=True)
            ]
        )
        self._links: dict[bytes, Links] = {}

    def wishes(self, id_counts: np.ndarray, batch_size: int) -> np.ndarray:
        """For each feature of one rank's batch, whether its rows should travel."""
        most_rows = np.minimum(id_counts, self._rows)
        return np.asarray(self._never_pooled | rows_travel(most_rows, batch_size, self.parts))

    def links(self, by_rows: np.ndarray) -> "Links":
        if (key := by_rows.tobytes()) not in self._links:
            if len(self._links) >= _CHOICES_REMEMBERED:
                self._links.clear()
            self._links[key] = Links(self, by_rows)
        return self._links[key]


class Links:
    """`all` has them rank by rank, and a rank's kind by kind. That is their order in messages."""

    def __init__(self, choices: LinkChoices, by_rows: np.ndarray) -> None:
        self.readings, self.by_rows, self.rank = choices.readings, by_rows, choices.rank
        self.digest = digest(by_rows.tobytes())
        self.needs_host = any(table.name in choices.shards.need_host for table in choices.tables)
        members = self._sources_of(choices)
        self.members = np.concatenate(members)
        """The features, source by source."""
        self.all = self._links_of(choices)
        kinds, ranks, size = self.all["kind"], self.all["rank"], len(choices.shards.by_rank)
        self.bounds = ranks.searchsorted(np.arange(size + 1))
        """Where each rank's links start."""
        self.own = self.all[self.bounds[self.rank] : self.bounds[self.rank + 1]]
        self.answers = (kinds != REPLICA) | (ranks == self.rank)

        pooled = np.flatnonzero(kinds == POOLED)
        sums = np.append(0, (self.all["columns"] * (kinds == POOLED)).cumsum())
        self.all["column"] = sums[:-1] - sums[self.bounds[ranks]]
        self.widths = np.diff(sums[self.bounds])
        """Of all that each rank pools."""
        keys = [self.all[name][pooled] for name in ("part", "first_column", "feature")]
        self.pooled = pooled[np.lexsort(keys)]
        """The pooled links. Those whose sums are added up follow each other."""
        self.answered_rows = np.flatnonzero((kinds != POOLED) & self.answers)
        self._find_homes(choices)
        self.split_means = [
            at
            for at, reading in enumerate(self.readings)
            if reading.pooling == MEAN and choices.parts[at] > 1 and not by_rows[at]
        ]
        """Their shards give sums, because none of them knows a whole bag's length."""

    @functools.cached_property
    def of_kind(self) -> np.ndarray:
        """Where this rank's own links of each kind start."""
        return self.own["kind"].searchsorted(np.arange(REPLICA + 2))

    def _find_homes(self, choices: LinkChoices) -> None:
        """A source whose rows or gradients one link has whole needs no copy outside the message."""
        links, sources = self.all, self.all["source"]
        self.dims = np.array([choices.tables[at].dim for at in self.first_features])
        is_whole = (links["kind"] == POOLED) | (self.sources["parts"][sources] == 1)
        is_home = is_whole & (links["columns"] == self.dims[sources]) & (links["part"] == 0)
        is_home &= self.answers
        self.homes = np.full(len(self.sources), -1)
        """For each source, that link or -1."""
        self.homes[sources[is_home]] = np.flatnonzero(is_home)
        self.copied_gradients = np.flatnonzero((links["trains"] != 0) & ~is_home)

    def _sources_of(self, choices: LinkChoices) -> list[list[int]]:
        """The pooled ones come first, so that their lists are numbered from 0."""
        of_table = defaultdict(list)
        for at in np.flatnonzero(self.by_rows).tolist():
            of_table[self.readings[at].table].append(at)
        members = [*([at] for at in np.flatnonzero(~self.by_rows).tolist()), *of_table.values()]
        firsts, sources = [own[0] for own in members], np.zeros(len(members), SOURCE)
        sizes, parts = np.array([len(own) for own in members]), choices.parts[firsts]
        sources["is_pooled"], sources["parts"] = ~self.by_rows[firsts], parts
        sources["members"], sources["first_member"] = sizes, sizes.cumsum() - sizes
        sources["first_list"] = parts.cumsum() - parts
        sources["rows"] = [choices.tables[at].rows or 0 for at in firsts]
        sources["shift"] = np.where(parts & parts - 1, -1, np.log2(parts).round())
        self.sources, self.first_features = sources, np.array(firsts)
        self.list_count, self.pooled_lists = int(parts.sum()), int(parts @ sources["is_pooled"])
        return members

    def _links_of(self, choices: LinkChoices) -> np.ndarray:
        of_table, links = defaultdict(list), []
        for source, feature in enumerate(self.first_features.tolist()):
            of_table[choices.tables[feature].name].append((source, feature))
        for rank, own in enumerate(choices.shards.by_rank):
            for shards, kind in ((own, ROWS), (choices.shards.replicas, REPLICA)):
                links += [
                    (
                        *(kind if self.by_rows[feature] else POOLED, rank, number, source),
                        *(self.sources["first_list"][source] + shard.part, shard.part),
                        *(shard.first_column, shard.columns, feature),
                        *(self.readings[feature].trains, 0),
                    )
                    for number, shard in enumerate(shards)
                    for source, feature in of_table[shard.table]
                ]
        return np.array(sorted(links, key=lambda link: (link[1], link[0])), LINK)
