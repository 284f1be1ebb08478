"""The records of which a plan is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from longtail.core.settings import Switch
from longtail.planner.inputs import Amount, Count, Sharding, Tier, Topology


@dataclass(frozen=True, kw_only=True, slots=True)
class Shard:
    """A block of a table's ids and columns on one rank. Statistics are estimates for one step."""

    table: str
    rank: Count
    sharding: Sharding
    part: Count = 0
    """Holds a fixed table's ids with `id % parts == part`; a growing table's are hashed first."""
    parts: Count = 1
    rows: Count
    """May be zero. For a growing table it is what is expected, and no limit."""
    first_column: Count = 0
    columns: Count
    tier: Tier = "device"
    cache_bytes: Count = 0
    """The cache of a host or SSD shard, its index included. It is part of `device_bytes`."""
    device_bytes: Count = 0
    host_bytes: Count = 0
    ssd_bytes: Count = 0
    buffer_bytes: Count = 0
    """Device memory, beyond `device_bytes`, for the ids, rows and gradients of a step."""
    input_mb: Amount = 0.0
    """The ids that it receives, from its own rank too."""
    output_mb: Amount = 0.0
    """The rows or pooled sums that it gives, to its own rank too."""
    sync_mb: Amount = 0.0
    """What it sends to the table's other shards: a replica's gradients, or sums over the row."""
    lookup_ms: Amount = 0.0
    update_ms: Amount = 0.0
    exchange_ms: Amount = 0.0
    ssd_ms: Amount = 0.0


@dataclass(frozen=True, kw_only=True, slots=True)
class PlannedTable:
    """A table as the plan knows it."""

    name: str
    dim: Count
    rows: Count
    """For a growing table, what is expected."""
    grows: Switch = False
    input_mb: Amount = 0.0
    """The ids of a global batch. Like `output_mb`, it is the same under any sharding."""
    output_mb: Amount = 0.0
    local_bytes: Count = 0
    """Buffers that every rank needs for its own batch's use of the table, wherever that lies."""
    local_ms: Amount = 0.0
    """The time in which every rank sorts out its own ids and gathers the shards' answers.

    It includes an even share of what a step costs whatever the tables.
    """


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


_SUMMED = {name: kind() for name, kind in Stats.__annotations__.items() if hasattr(Shard, name)}


def add_up(
    shards: Sequence[Shard],
    ranks: tuple[int, ...],
    *,
    dense_bytes: int = 0,
    local_bytes: int = 0,
    local_ms: float = 0.0,
) -> Stats:
    sums = {name: sum(map(attrgetter(name), shards), zero) for name, zero in _SUMMED.items()}
    sums["buffer_bytes"] += local_bytes
    sums["exchange_ms"] += local_ms
    return Stats(shards=len(shards), ranks=ranks, dense_bytes=dense_bytes, **sums)


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanRecords:
    """What a plan holds, and the sums of it. Its text and its picture need no more."""

    topology: Topology
    tables: tuple[PlannedTable, ...]
    shards: tuple[Shard, ...]
    dense_bytes: Count = 0
    """Device memory that each rank keeps for the dense model."""
    notes: tuple[str, ...] = ()
    """What the planner had to assume."""

    @property
    def world_size(self) -> int:
        return self.topology.world_size

    @property
    def step_ms(self) -> float:
        """The estimated time that the slowest rank spends on the tables in one step."""
        return max(stats.total_ms for stats in self.rank_stats())

    @property
    def imbalance(self) -> float:
        """The slowest rank's time over the mean of all ranks; 1 is even."""
        return imbalance([stats.total_ms for stats in self.rank_stats()])

    def rank_stats(self) -> list[Stats]:
        held: list[list[Shard]] = [[] for _ in range(self.world_size)]
        for shard in self.shards:
            held[shard.rank].append(shard)
        size = sum(table.local_bytes for table in self.tables)
        ms = sum(table.local_ms for table in self.tables)
        return [
            add_up(shards, (rank,), dense_bytes=self.dense_bytes, local_bytes=size, local_ms=ms)
            for rank, shards in enumerate(held)
        ]

    def table_stats(self) -> dict[str, Stats]:
        return {
            name: add_up(shards, tuple(sorted({shard.rank for shard in shards})))
            for name, shards in self._by_table().items()
        }

    def _by_table(self) -> dict[str, list[Shard]]:
        by_table: dict[str, list[Shard]] = {table.name: [] for table in self.tables}
        for shard in self.shards:
            by_table[shard.table].append(shard)
        return by_table


def rows_in_part(rows: int, part: int, parts: int) -> int:
    return (rows - part + parts - 1) // parts


def imbalance(amounts: Sequence[float]) -> float:
    total = sum(amounts)
    return max(amounts) * len(amounts) / total if total else 1.0
