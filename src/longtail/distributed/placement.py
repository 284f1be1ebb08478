"""From a plan to the tables that one rank builds, and a plan for those who bring none."""

import dataclasses
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from longtail.core.block import Block
from longtail.core.errors import InputError
from longtail.core.storage import SSD, HostMemory, Storage
from longtail.core.table import Pooling, Table
from longtail.distributed.wire import Wire
from longtail.kernels.memory import device_memory
from longtail.planner import Plan, PlannedTable, Shard, Topology, Workload, plan
from longtail.planner.inputs import ASSUMED_IDS
from longtail.rules.rule import Rule

_ASSUMED_BATCH = 1024
_UNKNOWN_MEMORY = 1 << 50


def plan_for(tables: Sequence[Table], rule: Rule | None, wire: Wire) -> Plan:
    """Tables in memory go through the planner. Those behind a cache are split by rows."""
    memory = min(device_memory(wire.device), _UNKNOWN_MEMORY)
    hosts, memories = zip(*wire.share((socket.gethostname(), int(memory))), strict=True)
    per_host = hosts.count(hosts[0])
    if hosts != tuple(host for host in dict.fromkeys(hosts) for _ in range(per_host)):
        per_host = 1  # Uneven hosts: no two ranks are taken to be neighbours.
    sharing = max(map(hosts.count, hosts)) if wire.device.type == "cpu" else 1
    topology = Topology(wire.size // per_host, per_host, wire.device, min(memories) // sharing)

    known: list[PlannedTable] = []
    shards: list[Shard] = []
    notes: tuple[str, ...] = ()
    if in_memory := [table for table in tables if table.storage is None]:
        planned = plan(in_memory, rule, topology, Workload(_ASSUMED_BATCH))
        known, shards, notes = list(planned.tables), list(planned.shards), planned.notes
    for table in tables:
        if table.storage is not None:
            rows = table.rows or ASSUMED_IDS
            known.append(
                PlannedTable(name=table.name, dim=table.dim, rows=rows, grows=not table.rows)
            )
            shards += [
                Shard(
                    table=table.name,
                    rank=rank,
                    sharding="row_wise",
                    part=rank,
                    parts=wire.size,
                    rows=len(range(rank, rows, wire.size)),
                    columns=table.dim,
                    tier="ssd" if isinstance(table.storage, SSD) else "host",
                    cache_bytes=table.storage.cache if isinstance(table.storage, SSD) else 0,
                )
                for rank in range(wire.size)
            ]
    return Plan(topology=topology, tables=tuple(known), shards=tuple(shards), notes=notes)


class Storages:
    """Where one rank keeps each of its shards. A table's own `storage` comes before the plan."""

    def __init__(
        self, shards: Sequence[Shard], ssd: str | os.PathLike[str] | None, wire: Wire, name: str
    ) -> None:
        self._ssd, self._name, self._on_gpu = ssd, f"{name}-{wire.rank}", wire.device.type != "cpu"
        self._caches = {
            tier: sum(shard.cache_bytes for shard in shards if shard.tier == tier)
            for tier in ("ssd", "host")
        }

    def of(self, table: Table, shard: Shard) -> Storage | None:
        if isinstance(given := table.storage, SSD):
            options = {"offload_state": given.offload_state, "fresh": given.fresh}
            return SSD(given.path / self._name, cache=given.cache, **options)
        if given is not None or shard.tier == "device":
            return given
        if shard.tier == "host":
            return HostMemory(cache=self._caches["host"]) if self._on_gpu else None
        if self._ssd is None:
            raise InputError(
                f"The plan keeps table {table.name!r} on SSD; name a folder with "
                "ShardedEmbeddings(..., ssd=folder), or give the table a storage."
            )
        return SSD(Path(self._ssd, self._name), cache=self._caches["ssd"])


def local_table(
    table: Table, shard: Shard, features: dict[str, Pooling], storage: Storage | None
) -> tuple[Table, Block]:
    rows = table.rows and max(1, len(range(shard.part, table.rows, shard.parts)))
    local = dataclasses.replace(
        table, dim=shard.columns, rows=rows, features=features, storage=storage
    )
    return local, Block(table.dim, shard.first_column, shard.part, shard.parts)
