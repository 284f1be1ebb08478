"""Decides which tables stay on the device, which go to host memory or SSD, and on which ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path

import torch

from longtail.core.errors import CapacityError
from longtail.core.layout import RowLayout
from longtail.core.sizes import format_bytes
from longtail.core.storage import SSD, HostMemory, SsdEngine
from longtail.core.table import Table
from longtail.data.feed.id_counts import IdCount
from longtail.data.schema.columns import Feature
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings.base import TableModule
from longtail.embeddings.module import Embeddings
from longtail.kernels.catalog import signature_of
from longtail.planner import Constraint, Plan, Topology, Workload, plan
from longtail.rules.rule import Rule
from longtail.stores.footprint import ENGINE_FOOTPRINTS, cache_bytes, fixed_bytes, growing_bytes
from longtail.training.budgets import NO_LIMIT, RankBudget, claim_scratch
from longtail.training.setup import Setup

_MARGIN = 1.05  # over an estimated count of ids: six of its standard errors
_BATCHES_IN_A_CACHE = 3  # the one in use, the next, and a margin


class Full(IntEnum):
    """The last tier that the tables have outgrown."""

    NONE, DEVICE, HOST = range(3)


@dataclass(frozen=True)
class Placement:
    """Sizes are for one rank."""

    on_ssd: frozenset[str] = frozenset()
    ssd: SSD | None = None
    in_host: frozenset[str] = frozenset()
    host: HostMemory | None = None
    allowance: float = math.inf
    """What the tables of ids may take on the device, with their indexes and their caches."""
    budget: RankBudget = field(default_factory=RankBudget)
    plan: Plan | None = None
    weighed: frozenset[str] = frozenset()
    """The tables of ids."""

    @property
    def reserved(self) -> int:
        """The part of the budget that is not for the smallest cache."""
        caches = (own.cache for own in (self.ssd, self.host) if own)
        return self.budget.device - min(caches, default=self.budget.device)

    @property
    def may_outgrow(self) -> bool:
        return self.allowance < math.inf or self.host is not None

    def for_rank(self, budget: RankBudget, scratch: Path) -> "Placement":
        """It was made for the least of the ranks' budgets. What one has more goes to its cache."""
        more, ssd, host = budget.device - self.budget.device, self.ssd, self.host
        if ssd:
            ssd = replace(ssd, path=scratch, cache=ssd.cache + more)
        elif host:
            host = HostMemory(cache=host.cache + more)
        return replace(self, ssd=ssd, host=host, allowance=self.allowance + more, budget=budget)

    def applied(self, tables: Sequence[Table]) -> list[Table]:
        moved = dict.fromkeys(self.on_ssd, self.ssd), dict.fromkeys(self.in_host, self.host)
        storages = {**moved[0], **moved[1]}
        return [replace(t, storage=storages.get(t.name, t.storage)) for t in tables]

    def build(
        self, tables: Sequence[Table], rule: Rule, seed: int, device: torch.device
    ) -> Embeddings | ShardedEmbeddings:
        kind = Embeddings if self.plan is None else partial(ShardedEmbeddings, plan=self.plan)
        return kind(self.applied(tables), rule, seed=seed, device=device)

    def outgrown(self, module: TableModule) -> Full:
        sizes = [0, 0]  # on the device, and behind the host's cache
        for shard in (own for own in module.local_shards() if own.table.name in self.weighed):
            sizes[shard.table.name in self.in_host] += shard.stats().bytes
        cache = self.host.cache if self.host else 0
        if sizes[1] - cache > self.budget.host:
            return Full.HOST
        return Full.DEVICE if sizes[0] + cache > self.allowance else Full.NONE


class Placer:
    """Making one is collective, as is `place`."""

    def __init__(self, setup: Setup, tables: list[Table], rule: Rule, scratch: Path) -> None:
        self._config, self._data, self._progress = setup.config, setup.data, setup.progress
        self._team, self._ranks, self._hosts = setup.team, setup.team.size, setup.hosts
        self._device, self._batch_size = setup.device, setup.recipe.batch_size
        self._rule, self._scratch, self._tables = rule, scratch, tables
        self._own = RankBudget.of(setup.config, setup.device, tables, setup.hosts)
        self._budget = RankBudget.least(setup.team.gather(self._own))
        self._recipe, features = setup.recipe, setup.run.schema.features
        named, hosts = {own.name: own for own in features}, setup.network.companions()
        self._served: dict[Table, dict[str, Feature]] = {}
        """Each table's features of ids. Bins, hours and weekdays have only a few dozen."""
        self._earlier_rows: dict[str, int] = {}
        for table in self._tables:
            given = setup.run.tables[host := hosts.get(table.name, [table.name])[0]].features
            learnt = setup.origin.learnt_rows.get(host, table.rows) if setup.origin else 0
            self._earlier_rows[table.name] = learnt or 0
            pairs = zip(table.features, map(named.get, given), strict=True)
            self._served[table] = {name: own for name, own in pairs if own and own.rows is None}
        self._of_ids = [table for table in self._tables if self._served[table]]

    def place(self, full: Full) -> Placement:
        if self._ranks > 1:
            _ = self._counts  # which the ranks make together
        placement = self._team.lead(self._place, full).for_rank(self._own, self._scratch)
        self._describe(placement)
        if placement.ssd:
            self._check_disks(placement)
        return placement

    def _place(self, full: Full) -> Placement:
        config, placement = self._config, Placement()
        if full:  # The counts were wrong, so little may depend on them any more.
            has_host = full == Full.DEVICE and not config.is_all_on_ssd
            placement = self._moved(self._of_ids, 0, has_host, config.ssd_engine or "rocksdb")
            placement = replace(placement, allowance=math.inf)
        elif config.is_all_on_ssd:
            placement = self._moved(self._of_ids, 0, has_host=False)
        elif config.memory or (self._device.type == "cuda" and not config.cuda_graph):
            placement = self._within_budget()
        if self._ranks > 1:
            placement = replace(placement, plan=self._sharded(placement))
        weighed = frozenset(table.name for table in self._of_ids)
        return replace(placement, weighed=weighed, budget=self._budget)

    @cached_property
    def _counts(self) -> Mapping[str, IdCount]:
        """--memory needs every row. A plan makes do with the first round, however many have come,
        so that a resumed run has the same one."""
        return self._data.id_counts(self._recipe, self._config.counts_all_ids)

    def _rows(self, table: Table, parts: int) -> int:
        """The most rows that one of a table's parts is expected to have."""
        if table.rows is not None:
            return -(-table.rows // parts)
        return self._distinct_ids(table, parts)

    def _distinct_ids(self, table: Table, parts: int) -> int:
        ids = sum(self._counts[own.name].distinct for own in self._served[table].values())
        # A log of events has the earlier run's ids in it already.
        earlier = self._earlier_rows[table.name]
        rows = (max(ids, earlier) if self._config.recommends else ids + earlier) / parts
        return math.ceil(rows * _MARGIN + 4 * math.sqrt(rows)) + 1

    def _per_row(self, table: Table) -> dict[str, float]:
        return {name: self._counts[own.name].per_row for name, own in self._served[table].items()}

    def _layout(self, table: Table) -> RowLayout:
        return signature_of(table, table.rule or self._rule).layout  # type: ignore[arg-type]

    def _bytes(self, table: Table) -> int:
        count = growing_bytes if table.rows is None else fixed_bytes
        return count(self._layout(table), self._rows(table, self._ranks))

    def _workload(self, parts: int) -> Workload:
        ids = {name: mean for table in self._of_ids for name, mean in self._per_row(table).items()}
        growing = (t for t in self._of_ids if t.rows is None)
        return Workload(
            -(-self._batch_size // self._ranks),
            {name: mean for name, mean in ids.items() if mean > 0},
            expected_ids={table.name: self._rows(table, parts) for table in growing},
            skew=0,  # the worst case for a cache
            dense_memory=0,
        )

    def _moved(
        self, tables: Sequence[Table], kept: int, has_host: bool, engine: SsdEngine | None = None
    ) -> Placement:
        """Off the device, where `kept` bytes of the budget are for the tables that stay."""
        in_host = self._fitting_host(tables) if has_host and self._budget.host else []
        names = frozenset(table.name for table in in_host)
        on_ssd = [table for table in tables if table.name not in names]
        room, placement = self._budget.device - kept, Placement()
        if in_host:
            if on_ssd:
                room = room * self._least_cache(in_host) // self._least_cache(tables)
            kept, allowance = kept + room, self._budget.device
            placement = Placement(in_host=names, host=HostMemory(cache=room), allowance=allowance)
        return self._with_ssd(placement, on_ssd, kept, engine) if on_ssd else placement

    def _fitting_host(self, tables: Sequence[Table]) -> list[Table]:
        """Those with the most lookups for their bytes come first."""
        sizes = {t: growing_bytes(self._layout(t), self._trained_rows(t)) for t in tables}
        chosen, room = list[Table](), self._budget.host
        for table in sorted(tables, key=lambda own: -sum(self._per_row(own).values()) / sizes[own]):
            if sizes[table] <= room:
                chosen.append(table)
                room -= sizes[table]
        return chosen

    def _with_ssd(
        self, placement: Placement, tables: Sequence[Table], kept: int, engine: SsdEngine | None
    ) -> Placement:
        engine, index, budget = engine or self._config.ssd_engine, 0, self._budget.device
        if engine != "rocksdb":
            index = self._room_for_index(tables, budget - kept)
            if engine == "log" and not index:
                self._progress.note("Warning: the log's index does not fit, and exceeds --memory.")
        engine = engine or ("log" if index else "rocksdb")
        is_weighed = (kept or index) and (index or engine == "rocksdb")
        return replace(
            placement,
            on_ssd=frozenset(table.name for table in tables),
            ssd=SSD(self._scratch, cache=budget - kept - index, engine=engine, fresh=True),
            allowance=budget if is_weighed else math.inf,
        )

    def _trained_rows(self, table: Table) -> int:
        """On one rank. Behind a cache, no others take room."""
        return min(self._rows(table, self._ranks), self._distinct_ids(table, self._ranks))

    def _least_cache(self, tables: Sequence[Table]) -> int:
        def rows(table: Table) -> int:
            ids = sum(self._per_row(table).values()) * self._batch_size / self._ranks
            return min(self._trained_rows(table), math.ceil(_BATCHES_IN_A_CACHE * ids))

        return sum(cache_bytes(self._layout(table), rows(table)) for table in tables)

    def _room_for_index(self, tables: Sequence[Table], room: int) -> int:
        """The bytes to set aside for the log's index, or 0 if that would cramp the cache."""
        index = sum(map(self._trained_rows, tables)) * ENGINE_FOOTPRINTS["log"].index_bytes_per_row
        most = min(room // 2, room - self._least_cache(tables))
        # The rows may be a guess from the first of the input, so they get room to double.
        return min(2 * index, most) if index <= most else 0

    def _within_budget(self) -> Placement:
        """Plans for one rank's share: under a budget, every table is split by rows."""
        budget = self._budget.device
        if sum(map(self._bytes, self._of_ids)) <= budget:
            is_weighed = self._config.memory or not all(table.rows for table in self._of_ids)
            return Placement(allowance=budget if is_weighed else math.inf)
        shares = [
            table if table.rows is None else replace(table, rows=self._rows(table, self._ranks))
            for table in self._of_ids
        ]
        # On a CPU the planner would count RocksDB's write buffers. They lie outside this
        # budget, as they would beside a GPU.
        topology = Topology(1, 1, "cuda", max(1, budget), ssd_capacity=NO_LIMIT)
        workload = self._workload(self._ranks)
        try:
            made = plan(shares, self._rule, topology, workload, fastest=True)
        except CapacityError:  # One shared cache needs less than one each.
            return self._moved(self._of_ids, 0, has_host=True)
        moved = {shard.table for shard in made.shards if shard.tier == "ssd"}
        kept = sum(self._bytes(table) for table in self._of_ids if table.name not in moved)
        return self._moved([t for t in self._of_ids if t.name in moved], kept, has_host=True)

    def _sharded(self, placement: Placement) -> Plan:
        per_host, memory, constraints = self._hosts.neighbours, self._budget.whole, {}
        if self._config.memory or placement.ssd or placement.host:
            memory = NO_LIMIT  # the budget is kept already
            constraints = {table.name: Constraint("row_wise") for table in self._of_ids}
        topology = Topology(self._ranks // per_host, per_host, self._device.type, memory)
        # The tables' own caches override the plan's, and say themselves if they are too small.
        roomy = replace(
            placement,
            ssd=placement.ssd and replace(placement.ssd, cache=NO_LIMIT >> 20),
            host=HostMemory(cache=NO_LIMIT >> 20),
        )
        return plan(
            roomy.applied(self._tables), self._rule, topology, self._workload(1), constraints
        )

    def _check_disks(self, placement: Placement) -> None:
        """It only warns, since the rows may be a guess."""
        tables = [table for table in self._of_ids if table.name in placement.on_ssd]
        each = sum(self._trained_rows(own) * self._layout(own).row_bytes for own in tables)
        disks = self._team.each(lambda: (claim_scratch(self._scratch), self._scratch.parent))
        for ranks, name in zip(self._hosts.ranks, self._hosts.names, strict=True):
            (free, disk), needed = disks[ranks[0]], each * len(ranks)
            if needed > free:
                where = f" on {name}" if self._hosts.are_several else ""
                self._progress.note(
                    f"Warning: the tables may take {format_bytes(needed)} in {disk}{where}, which "
                    f"has {format_bytes(free)} free. Give --ssd a larger disk, or lower --dim."
                )

    def _describe(self, placement: Placement) -> None:
        def note(where: str, names: frozenset[str], cache: int) -> None:
            moved = (self._served[table] for table in self._of_ids if table.name in names)
            columns = ", ".join({repr(f.column.name): None for own in moved for f in own.values()})
            self._progress.note(f"{where}, behind a cache of {format_bytes(cache)}: {columns}")

        if placement.host:
            note("In host memory", placement.in_host, placement.host.cache)
        if ssd := placement.ssd:
            where = f"On SSD in {self._scratch}, with the {ssd.engine} engine"
            note(where, placement.on_ssd, ssd.cache)
        if self._config.memory and not (placement.host or ssd):
            self._progress.note(f"The tables fit in {format_bytes(self._budget.device)} of memory.")
