"""Decides which tables stay in memory, which go on SSD, and how ranks share them."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from longtail.core.disk import as_path
from longtail.core.errors import CapacityError
from longtail.core.layout import RowLayout
from longtail.core.sizes import format_bytes, parse_bytes
from longtail.core.storage import SSD, SsdEngine
from longtail.core.table import Table
from longtail.data.feed.id_counts import IdCount
from longtail.data.schema.columns import Feature
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings.base import TableModule
from longtail.embeddings.module import Embeddings
from longtail.kernels.catalog import signature_of
from longtail.kernels.memory import device_memory
from longtail.planner import Constraint, Plan, Topology, Workload, plan
from longtail.rules.rule import Rule
from longtail.stores.footprint import ENGINE_FOOTPRINTS, cache_bytes, fixed_bytes, growing_bytes
from longtail.training.config import DEFAULT_CACHE, Config
from longtail.training.setup import Setup

_MARGIN = 1.05  # over an estimated count of ids: six of its standard errors
_BATCHES_IN_A_CACHE = 3  # the one in use, the next, and a margin
_NO_LIMIT = 1 << 56


@dataclass(frozen=True)
class Placement:
    """Sizes are for each rank."""

    on_ssd: frozenset[str] = frozenset()
    ssd: SSD | None = None
    allowance: float = math.inf
    """What the tables of ids may take, with their indexes and their cache."""
    reserved: int = 0
    """The part of the budget that is not for the cache."""
    plan: Plan | None = None
    weighed: frozenset[str] = frozenset()
    """The tables of ids."""

    def applied(self, tables: Sequence[Table]) -> list[Table]:
        return [replace(t, storage=self.ssd) if t.name in self.on_ssd else t for t in tables]

    def build(
        self, tables: Sequence[Table], rule: Rule, seed: int, device: torch.device
    ) -> Embeddings | ShardedEmbeddings:
        kind = Embeddings if self.plan is None else partial(ShardedEmbeddings, plan=self.plan)
        return kind(self.applied(tables), rule, seed=seed, device=device)

    def is_outgrown(self, module: TableModule) -> bool:
        own = (shard for shard in module.local_shards() if shard.table.name in self.weighed)
        return sum(shard.stats().bytes for shard in own) > self.allowance


def scratch_folder(config: Config, run: Path) -> Path:
    """Where the live rows go. It is named after the run's folder, so no other run can have it."""
    if config.ssd is None:
        return run.resolve() / ".ssd-rows"
    identity = b"%d %s" % (run.stat().st_ino, os.fsencode(run.resolve()))
    return as_path(config.ssd).resolve() / f"longtail-{hashlib.sha256(identity).hexdigest()[:16]}"


class Placer:
    def __init__(self, setup: Setup, tables: list[Table], rule: Rule, scratch: Path) -> None:
        self._config, self._data, self._progress = setup.config, setup.data, setup.progress
        self._ranks, self._device, self._batch_size = (
            setup.team.size,
            setup.device,
            setup.recipe.batch_size,
        )
        self._rule, self._scratch, self._tables, self._team = rule, scratch, tables, setup.team
        self._budget = parse_bytes(setup.config.memory or DEFAULT_CACHE)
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

    def place(self, has_outgrown: bool) -> Placement:
        """Collective."""
        if self._ranks > 1:
            _ = self._counts  # which the ranks make together
        return self._team.lead(self._place, has_outgrown)

    def _place(self, has_outgrown: bool) -> Placement:
        if has_outgrown:  # The counts were wrong, so nothing may depend on them any more.
            engine = self._config.ssd_engine or "rocksdb"
            placement = replace(self._on_ssd(self._of_ids, engine=engine), allowance=math.inf)
        elif self._config.ssd:
            placement = self._on_ssd(self._of_ids)
        elif self._config.memory:
            placement = self._within_budget()
        else:
            placement = Placement()
        if self._ranks > 1:
            placement = replace(placement, plan=self._sharded(placement))
        self._describe(placement)
        return replace(placement, weighed=frozenset(table.name for table in self._of_ids))

    @cached_property
    def _counts(self) -> Mapping[str, IdCount]:
        """A budget needs every row. A plan makes do with the first round, however many have come,
        so that a resumed run has the same one."""
        is_exact = bool(self._config.memory and not self._config.ssd)
        return self._data.id_counts(self._recipe, is_exact)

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

    def _on_ssd(
        self, tables: Sequence[Table], kept: int = 0, engine: SsdEngine | None = None
    ) -> Placement:
        """`kept` bytes of the budget are for the tables that stay in memory."""
        if not tables:
            return Placement()
        engine, index = engine or self._config.ssd_engine, 0
        if engine != "rocksdb":
            index = self._room_for_index(tables, self._budget - kept)
            if engine == "log" and not index:
                self._progress.note("Warning: the log's index does not fit, and exceeds --memory.")
        engine = engine or ("log" if index else "rocksdb")
        ssd = SSD(self._scratch, cache=self._budget - kept - index, engine=engine, fresh=True)
        is_weighed = (kept or index) and (index or engine == "rocksdb")
        allowance = self._budget if is_weighed else math.inf
        return Placement(frozenset(table.name for table in tables), ssd, allowance, kept + index)

    def _room_for_index(self, tables: Sequence[Table], room: int) -> int:
        """The bytes to set aside for the log's index, or 0 if that would cramp the cache."""
        index = least_cache = 0
        for table in tables:
            rows = min(self._rows(table, self._ranks), self._distinct_ids(table, self._ranks))
            ids = sum(self._per_row(table).values()) * self._batch_size / self._ranks
            index += rows * ENGINE_FOOTPRINTS["log"].index_bytes_per_row
            cached = min(rows, math.ceil(_BATCHES_IN_A_CACHE * ids))
            least_cache += cache_bytes(self._layout(table), cached)
        most = min(room // 2, room - least_cache)
        # The rows may be a guess from the first of the input, so they get room to double.
        return min(2 * index, most) if index <= most else 0

    def _within_budget(self) -> Placement:
        """Plans for one rank's share: under a budget, every table is split by rows."""
        if sum(map(self._bytes, self._of_ids)) <= self._budget:
            return Placement(allowance=self._budget)
        shares = [
            table if table.rows is None else replace(table, rows=self._rows(table, self._ranks))
            for table in self._of_ids
        ]
        # On a CPU the planner would count RocksDB's write buffers. They lie outside this
        # budget, as they would beside a GPU.
        topology = Topology(1, 1, "cuda", max(1, self._budget), ssd_capacity=_NO_LIMIT)
        workload = self._workload(self._ranks)
        try:
            made = plan(shares, self._rule, topology, workload, fastest=True)
        except CapacityError:
            return self._on_ssd(self._of_ids)  # one shared cache needs less than one each
        moved = {shard.table for shard in made.shards if shard.tier == "ssd"}
        kept = sum(self._bytes(table) for table in self._of_ids if table.name not in moved)
        return self._on_ssd([table for table in self._of_ids if table.name in moved], kept)

    def _sharded(self, placement: Placement) -> Plan:
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        per_host = 1 if self._ranks % per_host else per_host
        memory = device_memory(self._device) / (per_host if self._device.type == "cpu" else 1)
        constraints = {}
        if self._config.ssd or self._config.memory:
            memory = _NO_LIMIT  # the budget is kept already
            constraints = {table.name: Constraint("row_wise") for table in self._of_ids}
        topology = Topology(
            self._ranks // per_host, per_host, self._device.type, int(min(memory, _NO_LIMIT))
        )
        workload = self._workload(1)
        engine = placement.ssd.engine if placement.ssd else None
        # The tables' own cache overrides the plan's, and says itself if it is too small.
        roomy = replace(placement, ssd=SSD(self._scratch, cache=_NO_LIMIT >> 20, engine=engine))
        return plan(roomy.applied(self._tables), self._rule, topology, workload, constraints)

    def _describe(self, placement: Placement) -> None:
        if placement.ssd is None:
            if self._config.memory:
                self._progress.note(f"The tables fit in {format_bytes(self._budget)} of memory.")
            return
        moved = (self._served[table] for table in self._of_ids if table.name in placement.on_ssd)
        columns = ", ".join({repr(f.column.name): None for own in moved for f in own.values()})
        cache = format_bytes(placement.ssd.cache)
        self._progress.note(
            f"On SSD in {self._scratch}, with the {placement.ssd.engine} engine, behind a cache "
            f"of {cache}: {columns}"
        )
