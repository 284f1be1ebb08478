"""From a plan to the tables that one rank builds, and a plan for those who bring none."""

import contextlib
import dataclasses
import os
import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from longtail.core.errors import CapacityError, InputError, StorageError
from longtail.core.storage import SSD, HostMemory, SsdEngine, Storage
from longtail.core.table import Table
from longtail.distributed.communicator import Communicator
from longtail.kernels.catalog import signature_of
from longtail.kernels.memory import device_memory
from longtail.planner import Constraint, Plan, Shard, Topology, Workload, plan
from longtail.rules.rule import Rule

_ASSUMED_BATCH = 1024
_NO_LIMIT = 1 << 62


def topology_of(comm: Communicator) -> Topology:
    """Collective."""
    memory = min(device_memory(comm.device), _NO_LIMIT)
    hosts, memories = zip(*comm.share((socket.gethostname(), int(memory))), strict=True)
    per_host = hosts.count(hosts[0])
    if hosts != tuple(host for host in dict.fromkeys(hosts) for _ in range(per_host)):
        per_host = 1  # Uneven hosts: no two ranks are taken to be neighbours.
    sharing = max(map(hosts.count, hosts)) if comm.device.type == "cpu" else 1
    return Topology(comm.size // per_host, per_host, comm.device, min(memories) // sharing)


def plan_for(tables: Sequence[Table], rule: Rule | None, topology: Topology) -> Plan:
    """Tables behind a cache are split by rows, and the others share the memory that is left."""
    plans, caches = [], 0
    if cached := [table for table in tables if table.storage is not None]:
        # Their batches and trained rows are unknown, so no guess at them may refuse a table.
        roomy = Topology(topology.hosts, topology.devices_per_host, topology.device, _NO_LIMIT)
        idle = Workload(_ASSUMED_BATCH, {name: 0 for table in cached for name in table.features})
        by_rows = {table.name: Constraint("row_wise") for table in cached}
        plans.append(plan(cached, rule, roomy, idle, by_rows))
        caches = sum(storage.cache for storage in {table.storage for table in cached} if storage)
    if in_memory := [table for table in tables if table.storage is None]:
        # A cache takes no more than its tables' rows, whatever size it was given.
        kept = topology.rank_memory // 10 + min(caches, topology.rank_memory // 2)
        workload = Workload(_ASSUMED_BATCH, dense_memory=kept)
        try:
            plans.append(plan(in_memory, rule, topology, workload))
        except CapacityError as error:
            raise CapacityError(
                f"{error} With no plan given, tables stay in the device's memory: give the table "
                "a storage, or give ShardedEmbeddings a plan from longtail.plan."
            ) from None
    return Plan(
        topology=topology,
        tables=tuple(table for own in plans for table in own.tables),
        shards=tuple(shard for own in plans for shard in own.shards),
        notes=tuple(note for own in plans for note in own.notes),
    )


@dataclasses.dataclass(frozen=True)
class _OwnHostMemory(HostMemory):
    """Unlike `HostMemory`s, two of one size do not share a cache."""

    number: int


def local_tables(
    tables: Mapping[str, Table],
    rules: Mapping[str, Rule | None],
    ssd: str | os.PathLike[str] | None,
    engine: SsdEngine,
    shards: Sequence[Shard],
    folder: str,
) -> list[Table]:
    """The table that a rank builds for each shard. A table's own `storage` comes before the plan.

    A store would divide one cache among rows of different layouts evenly, whatever the plan
    gave each. So only shards of one layout pool their caches.
    """
    pools = {
        shard: (shard.tier, shard.columns, signature_of(table, rules[table.name]).layout.fields)
        for shard in shards
        if shard.tier != "device" and (table := tables[shard.table]).storage is None
    }
    caches: Counter[object] = Counter()
    for shard, pool in pools.items():
        caches[pool] += shard.cache_bytes

    def storage_of(shard: Shard) -> Storage | None:
        if isinstance(given := tables[shard.table].storage, SSD):
            return dataclasses.replace(given, path=given.path / folder)
        if shard not in pools:
            return given
        cache, number = caches[pools[shard]], list(caches).index(pools[shard])
        if shard.tier == "host":
            return _OwnHostMemory(cache, number)
        if ssd is None:
            raise InputError(
                f"The plan keeps table {shard.table!r} on SSD; name a folder with "
                "ShardedEmbeddings(..., ssd=folder), or give the table a storage."
            )
        return SSD(Path(ssd, f"{folder}-layout-{number}"), cache=cache, engine=engine)

    def local(table: Table, shard: Shard) -> Table:
        rows = table.rows and max(1, shard.rows)
        return dataclasses.replace(table, dim=shard.columns, rows=rows, storage=storage_of(shard))

    return [local(tables[shard.table], shard) for shard in shards]


@contextlib.contextmanager
def explaining_folders(ssd: str | os.PathLike[str] | None) -> Iterator[None]:
    """The stores advise `fresh=True`, which nobody can give to the folders that a plan adds."""
    try:
        yield
    except StorageError as error:
        if ssd is None or "fresh=True" not in str(error):
            raise
        raise StorageError(
            f"{error} The plan's own folders have no SSD: in place of fresh=True, delete them from "
            f"{os.fspath(ssd)} on every host."
        ) from error
