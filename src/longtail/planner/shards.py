"""The records of which a plan is made."""

from collections.abc import Sequence
from dataclasses import dataclass

from longtail.planner.inputs import Sharding, Tier


@dataclass(frozen=True, kw_only=True, slots=True)
class Shard:
    """A block of a table's ids and columns on one rank. Statistics are estimates for one step."""

    table: str
    rank: int
    sharding: Sharding
    part: int = 0
    """Holds a fixed table's ids with `id % parts == part`; a growing table's are hashed first."""
    parts: int = 1
    rows: int
    """May be zero. For a growing table it is what is expected, and no limit."""
    first_column: int = 0
    columns: int
    tier: Tier = "device"
    cache_bytes: int = 0
    """The cache of a host or SSD shard, its index included. It is part of `device_bytes`."""
    device_bytes: int = 0
    host_bytes: int = 0
    ssd_bytes: int = 0
    buffer_bytes: int = 0
    """Device memory, beyond `device_bytes`, for the ids, rows and gradients of a step."""
    input_mb: float = 0.0
    """The ids that it receives, from its own rank too."""
    output_mb: float = 0.0
    """The rows or pooled sums that it gives, to its own rank too."""
    sync_mb: float = 0.0
    """What it sends to the table's other shards: a replica's gradients, or sums over the row."""
    lookup_ms: float = 0.0
    update_ms: float = 0.0
    exchange_ms: float = 0.0
    ssd_ms: float = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class PlannedTable:
    """A table as the plan knows it."""

    name: str
    dim: int
    rows: int
    """For a growing table, what is expected."""
    grows: bool = False
    input_mb: float = 0.0
    """The ids of a global batch. Like `output_mb`, it is the same under any sharding."""
    output_mb: float = 0.0
    local_bytes: int = 0
    """Buffers that every rank needs for its own batch's use of the table, wherever that lies."""
    local_ms: float = 0.0
    """The time in which every rank sorts out its own ids and gathers the shards' answers."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The sums over the shards of one rank or of one table. `Shard` explains the fields.

    A rank's also hold its `dense_bytes`, and every table's `local_bytes` and `local_ms`, under
    `buffer_bytes` and `exchange_ms`.
    """

    shards: int
    ranks: tuple[int, ...]
    device_bytes: int
    buffer_bytes: int
    dense_bytes: int
    host_bytes: int
    ssd_bytes: int
    cache_bytes: int
    input_mb: float
    output_mb: float
    sync_mb: float
    lookup_ms: float
    update_ms: float
    exchange_ms: float
    ssd_ms: float

    @property
    def total_device_bytes(self) -> int:
        return self.device_bytes + self.buffer_bytes + self.dense_bytes

    @property
    def total_ms(self) -> float:
        return self.lookup_ms + self.update_ms + self.exchange_ms + self.ssd_ms


def add_up(
    shards: Sequence[Shard],
    ranks: tuple[int, ...],
    *,
    dense_bytes: int = 0,
    local_bytes: int = 0,
    local_ms: float = 0.0,
) -> Stats:
    return Stats(
        shards=len(shards),
        ranks=ranks,
        device_bytes=sum(shard.device_bytes for shard in shards),
        buffer_bytes=sum(shard.buffer_bytes for shard in shards) + local_bytes,
        dense_bytes=dense_bytes,
        host_bytes=sum(shard.host_bytes for shard in shards),
        ssd_bytes=sum(shard.ssd_bytes for shard in shards),
        cache_bytes=sum(shard.cache_bytes for shard in shards),
        input_mb=sum((shard.input_mb for shard in shards), 0.0),
        output_mb=sum((shard.output_mb for shard in shards), 0.0),
        sync_mb=sum((shard.sync_mb for shard in shards), 0.0),
        lookup_ms=sum((shard.lookup_ms for shard in shards), 0.0),
        update_ms=sum((shard.update_ms for shard in shards), 0.0),
        exchange_ms=sum((shard.exchange_ms for shard in shards), local_ms),
        ssd_ms=sum((shard.ssd_ms for shard in shards), 0.0),
    )


def rows_in_part(rows: int, part: int, parts: int) -> int:
    return (rows - part + parts - 1) // parts


def imbalance(amounts: Sequence[float]) -> float:
    total = sum(amounts)
    return max(amounts) * len(amounts) / total if total else 1.0
