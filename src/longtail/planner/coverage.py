"""Checks that a table's shards hold each of its values once, as their sharding type says."""

from collections import defaultdict
from collections.abc import Sequence

from longtail.core.errors import InputError
from longtail.core.settings import require_known
from longtail.planner.inputs import BY_COLUMN, BY_ROW, ON_ONE_HOST, SHARDINGS, TIERS, Topology
from longtail.planner.shards import PlannedTable, Shard, rows_in_part


def check_coverage(table: PlannedTable, shards: Sequence[Shard], topology: Topology) -> None:
    where = f"Plan: table {table.name!r}"
    require_known({shard.sharding for shard in shards}, SHARDINGS, where, "sharding")
    require_known({shard.tier for shard in shards}, TIERS, where, "tier")
    fault = (
        _stray_shard(table, shards, topology.world_size)
        or _gap_or_overlap(table, shards, topology.world_size)
        or _wrong_shape(table, shards, topology.devices_per_host)
    )
    if fault:
        raise InputError(f"{where} {fault}. Mend the plan, or make a new one.")


def _stray_shard(table: PlannedTable, shards: Sequence[Shard], world_size: int) -> str | None:
    if not shards:
        return "has no shards"
    for shard in shards:
        if not 0 <= shard.rank < world_size:
            return f"has a shard on rank {shard.rank}, but the ranks are 0 to {world_size - 1}"
        if shard.sharding != shards[0].sharding:
            return f"is both {shards[0].sharding} and {shard.sharding}"
        if shard.parts != shards[0].parts:
            return f"has its ids in both {shards[0].parts} and {shard.parts} parts"
        if not 0 <= shard.part < shard.parts:
            return f"has a part {shard.part} of {shard.parts}, but parts count from 0"
        if not 0 <= shard.first_column < shard.first_column + shard.columns <= table.dim:
            return (
                f"has a shard of {shard.columns} columns from column {shard.first_column}, "
                f"but its dim is {table.dim}"
            )
        rows = rows_in_part(table.rows, shard.part, shard.parts)
        if shard.rows != rows:
            return f"has {rows} rows in part {shard.part}, but that shard says {shard.rows}"
        if (shard.tier != "device") != (shard.cache_bytes > 0):
            return (
                f"has a shard in the {shard.tier} tier with cache_bytes {shard.cache_bytes}, "
                "but host and SSD shards, and only those, have a cache"
            )
    return None


def _gap_or_overlap(table: PlannedTable, shards: Sequence[Shard], world_size: int) -> str | None:
    if shards[0].sharding == "replicated":
        if any(shard.parts != 1 or shard.columns != table.dim for shard in shards):
            return "is replicated, but a shard holds less than all of it"
        if sorted(shard.rank for shard in shards) != list(range(world_size)):
            return f"is replicated, but does not lie once on each of the {world_size} ranks"
        return None
    covered, parts = 0, shards[0].parts
    for (first, columns), block in sorted(_column_blocks(shards).items()):
        if first > covered:
            break
        if first < covered:
            return f"has column {first} in two shards"
        held = {shard.part for shard in block}
        if len(held) < len(block):
            return f"has some rows of column {first} in two shards"
        if len(held) < parts:
            missing = next(part for part in range(parts) if part not in held)
            return f"has no shard for part {missing} of {parts} of the rows of column {first}"
        covered += columns
    return f"has no shard for column {covered}" if covered < table.dim else None


def _wrong_shape(table: PlannedTable, shards: Sequence[Shard], per_host: int) -> str | None:
    sharding = shards[0].sharding
    if shards[0].parts > 1 and sharding not in BY_ROW:
        return f"is {sharding}, but its rows are split"
    if shards[0].columns < table.dim and sharding not in BY_COLUMN:
        return f"is {sharding}, but its columns are split"
    if sharding in ON_ONE_HOST and len({shard.rank // per_host for shard in shards}) > 1:
        return f"is {sharding}, but lies on several hosts"
    for (first, _), block in _column_blocks(shards).items():
        if len({shard.rank for shard in block}) < len(block):
            return f"has two parts of column {first} on one rank"
        if sharding == "grid" and len({shard.rank // per_host for shard in block}) > 1:
            return f"is a grid, but column {first} lies on several hosts"
    return None


def _column_blocks(shards: Sequence[Shard]) -> dict[tuple[int, int], list[Shard]]:
    blocks = defaultdict(list)
    for shard in shards:
        blocks[shard.first_column, shard.columns].append(shard)
    return blocks
