"""The model of a shard's memory, traffic and time. docs/planner.md gives it as equations."""

import bisect
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from longtail.core.layout import RowLayout
from longtail.core.storage import SSD
from longtail.core.table import Table
from longtail.kernels.catalog import Signature
from longtail.planner import rates
from longtail.planner.inputs import (
    ASSUMED_IDS,
    ASSUMED_SKEW,
    MB,
    Sharding,
    Tier,
    Topology,
    Workload,
    usual_bandwidths,
)
from longtail.planner.popularity import Popularity
from longtail.stores.footprint import (
    ENGINE_FOOTPRINTS,
    cache_bytes,
    fixed_bytes,
    growing_bytes,
    log_bytes,
)

LINE_BYTES = 64
LENGTH_BYTES = 4
# A slot and a bag for each id, twice over for the sort that groups them by row.
SCRATCH_BYTES_PER_ID = 16
KEY_BYTES = 8
SLOT_BYTES = 4
SMALLEST_CACHE_ROWS = 1024
# Cold reads beside RocksDB's, as benchmarks/ssd.py measures them.
READ_SPEEDS = {"rocksdb": 1, "log": 2}


def rows_travel(ids: Any, bags: Any, parts: Any) -> Any:
    """Whether a pooled feature's distinct rows travel, in place of each part's sum for each bag.

    Repeats make up for the margin, which keeps ragged bags of a round mean length from wavering.
    """
    return ids <= 1.25 * bags * parts


class ShardShape(NamedTuple):
    """All that a shard's cost depends on. Its rank is not part of that: hosts are equal."""

    sharding: Sharding
    rows: int
    parts: int
    columns: int
    column_blocks: int
    tier: Tier
    cache_rows: int = 0
    given_cache_bytes: int = 0
    """The size of a cache that the user chose, and of which `cache_rows` follows."""


class Cost(NamedTuple):
    """The statistics of a `Shard`, without the write buffers that it may share with others."""

    cache_bytes: int
    device_bytes: int
    host_bytes: int
    ssd_bytes: int
    buffer_bytes: int
    input_mb: float
    output_mb: float
    sync_mb: float
    lookup_ms: float
    update_ms: float
    exchange_ms: float
    ssd_ms: float

    @property
    def total_ms(self) -> float:
        return self.lookup_ms + self.update_ms + self.exchange_ms + self.ssd_ms


class SsdFolder(NamedTuple):
    """It is equal for the shards that share a folder when they lie on one rank."""

    of_replicas: bool
    owner: Hashable
    buffer_bytes: int


class Demand(NamedTuple):
    """What one rank's batch asks of a table."""

    pooled_ids: float
    pooled_bags: float
    """These two are for the features that the shards pool."""
    row_ids: float
    distinct: float
    """These two are for those whose rows travel."""


def fixed_ms(topology: Topology, ids_on_host: bool) -> float:
    """What a step costs every rank, whatever the tables and their plan."""
    if not (others := topology.world_size - 1):
        return 0.0
    direct_ms = small_ms = others * rates.NEAR_MESSAGE_MS
    if topology.hosts > 1:
        direct_ms = small_ms = others * rates.FAR_MESSAGE_MS + rates.LATENCY_MS
        if others >= rates.MOST_DIRECT_RANKS:
            small_ms = others.bit_length() * (rates.FAR_MESSAGE_MS + rates.LATENCY_MS)
    # Of six messages, hosts carry three large ones between CPUs, and at most the ids between GPUs.
    large = 3 if topology.device == "cpu" else ids_on_host
    return rates.DEVICE_RATES[topology.device].step_ms + large * direct_ms + (6 - large) * small_ms


def _broadcast_ms(topology: Topology, near: float, far: float) -> float:
    """The time to send one byte to each other rank."""
    neighbours = topology.devices_per_host - 1
    return 1e3 * (neighbours / near + (topology.world_size - 1 - neighbours) / far)


class TableModel:
    """The costs of any block of one table, on one cluster under one workload."""

    def __init__(
        self,
        table: Table,
        signature: Signature,
        topology: Topology,
        workload: Workload,
        ids_on_host: bool = False,
    ) -> None:
        """With `ids_on_host`, some table resolves its ids on the host, so all ids travel there."""
        self.table, self.topology = table, topology
        self.ids_on_host = ids_on_host or topology.device == "cpu"
        self.cache_share = 1.0
        """The part of its storage's cache that counts as this table's, where tables share one."""
        given = table.storage
        self.engine = (given.engine or "rocksdb") if isinstance(given, SSD) else topology.ssd_engine
        self.footprint = ENGINE_FOOTPRINTS[self.engine]
        self.grows = table.rows is None
        self.rows = table.rows or workload.expected_ids.get(table.name, ASSUMED_IDS)
        self.fields = signature.layout.fields
        self.trains = signature.program is not None
        self.row_sums = len(signature.program.sums) if signature.program else 0

        # Counts for one rank's batch.
        self._batch = batch = workload.batch_size
        # A maximum is taken where the batch is, so its rows travel as a sequence's do.
        self._features = [
            (batch * workload.ids_per_sample.get(feature, 1.0), pooling in ("sum", "mean"))
            for feature, pooling in table.features.items()
        ]
        self._bags, self._ids = batch * len(self._features), sum(n for n, _ in self._features)
        self._pooled_rows = batch * sum(is_pooled for _, is_pooled in self._features)
        self._sequence_rows = sum(ids for ids, is_pooled in self._features if not is_pooled)
        self._id_bytes = workload.id_dtype.itemsize
        self._output_bytes = (workload.output_dtype or table.dtype).itemsize

        skew = workload.skew
        skew = skew if isinstance(skew, float) else skew.get(table.name, ASSUMED_SKEW)
        self._popularity = Popularity(self.rows, skew)
        world, self._rates = topology.world_size, rates.DEVICE_RATES[topology.device]
        self._distinct = self._popularity.distinct(world * self._ids)
        near, far = topology.intra_host_bandwidth, topology.inter_host_bandwidth
        self._broadcast_ms = self._ids_broadcast_ms = _broadcast_ms(topology, near, far)
        self._memory_ms = self._host_work_ms = 1e3 / topology.memory_bandwidth
        if topology.device != "cpu":  # Its hosts are taken to be usual CPUs.
            usual = usual_bandwidths("cpu", topology.hosts)
            far = min(far, usual["inter_host_bandwidth"])
            near = min(near, usual["intra_host_bandwidth"])
            self._ids_broadcast_ms = _broadcast_ms(topology, near, far)
            self._host_work_ms = 1e3 / usual["memory_bandwidth"]

        self.input_mb = world * self._ids * self._id_bytes / MB
        output_rows = world * (self._pooled_rows + self._sequence_rows)
        self.output_mb = output_rows * table.dim * self._output_bytes / MB

        self.cost = functools.cache(self._cost)
        self._demand = functools.cache(self._demand_on)
        self.layout = functools.cache(lambda columns: RowLayout(columns, self.fields))
        self._row_lines = functools.cache(self._lines_by_field)
        self._misses = functools.cache(self._popularity.misses)

    @property
    def whole_bytes(self) -> int:
        """The weights and state of all rows."""
        return self.rows * self.layout(self.table.dim).row_bytes

    @property
    def gains_from_a_cache(self) -> bool:
        """A small table's least cache would be all of it."""
        return self.least_cache_rows(self.rows) < self.rows

    def distinct_rows(self, rows: float) -> float:
        """How many of a shard's `rows` one step is expected to touch."""
        return self._distinct * rows / self.rows

    def least_cache_rows(self, rows: int) -> int:
        """Room for the batch in use and a prefetched one, with a margin for a wrong skew."""
        ids = self.topology.world_size * self._ids * rows / self.rows
        wanted = math.ceil(min(2 * ids, 3 * self.distinct_rows(rows)))
        return max(1, min(rows, max(wanted, SMALLEST_CACHE_ROWS)))

    def cache_size(self, columns: int, rows: int) -> int:
        return cache_bytes(self.layout(columns), rows)

    def rows_in_cache(self, columns: int, size: int, most: int) -> int:
        counts = range(1, min(most, size) + 1)
        return bisect.bisect_right(counts, size, key=lambda rows: self.cache_size(columns, rows))

    def folder_of(self, block: ShardShape) -> SsdFolder | None:
        if block.tier != "ssd":
            return None
        owner = self.table.storage or self.layout(block.columns)
        return SsdFolder(block.sharding == "replicated", owner, self.footprint.folder_bytes)

    def local(self, sharding: Sharding, parts: int, column_blocks: int) -> tuple[int, float]:
        """The bytes and the milliseconds that the table costs every rank, for its own batch."""
        row, own = self.table.dim * self._output_bytes, self._rates
        directions = 1 + self.trains
        result = (self._pooled_rows + self._sequence_rows) * row * directions
        size = self._ids * self._id_bytes + self._bags * LENGTH_BYTES + result
        if self.topology.world_size == 1:
            return math.ceil(size), 0.0
        asked = self._demand(sharding == "replicated", parts)
        sent = (asked.pooled_ids + asked.distinct) * self._id_bytes
        sent = (sent + parts * asked.pooled_bags * LENGTH_BYTES) * column_blocks
        answers = (parts * asked.pooled_bags + asked.distinct) * row * directions
        # Whole rows that one shard gives are used where they lie in the message.
        is_split = parts * column_blocks > 1
        copies = result + answers + 2 * is_split * asked.distinct * row * directions
        line = _whole_lines(row)
        # Summing an id's gradient is much like pooling its row.
        work = own.copy * copies + directions * asked.row_ids * (own.lookup_id + own.repeat * line)
        work += self.trains * asked.distinct * own.copy * 2 * line
        dealing = asked.pooled_ids * (rates.POOLED_ID + rates.SPLIT_ID * (parts > 1))
        dealing += asked.row_ids * rates.DISTINCT_ID
        links = self.topology.world_size if sharding == "replicated" else parts * column_blocks
        ms = work * self._memory_ms + dealing * self._host_work_ms + links * rates.LINK_MS
        return math.ceil(size + sent + answers), ms

    def _demand_on(self, is_replicated: bool, parts: int) -> Demand:
        """One rank alone is taken to use `Embeddings`, which sends nothing."""
        pooled = [
            ids
            for ids, is_pooled in self._features
            if is_pooled
            and not is_replicated
            and not rows_travel(min(ids, self.table.rows or ids), self._batch, parts)
        ]
        if self.topology.world_size == 1:
            return Demand(self._ids, self._pooled_rows + self._sequence_rows, 0, 0)
        row_ids = max(0, self._ids - sum(pooled))
        distinct = self._popularity.distinct(row_ids)
        return Demand(sum(pooled), self._batch * len(pooled), row_ids, distinct)

    def _cost(self, block: ShardShape) -> Cost:
        topology, world, own = self.topology, self.topology.world_size, self._rates
        is_replica = block.sharding == "replicated"
        asked, batches = self._demand(is_replica, block.parts), 1 if is_replica else world
        share = 1 / block.parts if self.grows else block.rows / self.rows
        row = block.columns * self._output_bytes
        # From each rank. Each part of a pooled table answers for every bag.
        ids = (asked.pooled_ids + asked.distinct) * share
        answer = (asked.pooled_bags + asked.distinct * share) * row
        request = ids * self._id_bytes + asked.pooled_bags * LENGTH_BYTES
        distinct = self._distinct * share
        sync, sync_ms = self._sync(block, ids)

        lines = self._row_lines(block.columns)
        looked_up = min(distinct, batches * ids)
        work = batches * (ids * (own.lookup_id + own.repeat * lines[0]) + own.copy * answer)
        work += looked_up * (1 - own.repeat) * lines[0]
        on_host = self.ids_on_host or block.tier != "device"
        host_work = world * ids * rates.RECEIVED_ID * (on_host and world > 1)
        if self.grows or block.tier != "device":
            host_work += (world if self.trains else batches) * ids * rates.INDEXED_ID
        lookup_ms = own.shard_ms + work * self._memory_ms + host_work * self._host_work_ms
        update_ms = 0.0
        if self.trains:
            work = world * (
                ids * (own.update_id + own.repeat * _whole_lines(row)) + own.copy * answer
            )
            work += distinct * (own.update_row + own.written_row * sum(lines))
            if block.column_blocks > 1:
                work += world * ids * self.row_sums * rates.SUMMED_ID[topology.device]
            update_ms = work * self._memory_ms
        ssd_ms = 0.0
        if block.tier != "device" and block.rows:
            cached = block.cache_rows / block.rows * self.rows
            misses = share * self._misses(world * self._ids, cached)
            # The host finds the slots, so ids and slots go to the GPU.
            crossing = batches * ids * (KEY_BYTES + SLOT_BYTES) if topology.device != "cpu" else 0
            host_ms = 1e3 / topology.host_bandwidth
            fetched = misses * sum(lines)
            lookup_ms += (crossing + fetched) * host_ms
            update_ms += self.trains * fetched * host_ms  # Each miss evicts a changed row.
            if block.tier == "ssd":
                ssd_ms = 1e3 * misses / topology.ssd_reads_per_second / READ_SPEEDS[self.engine]

        exchanged, exchange_ms = 0.0, sync_ms
        if batches > 1:
            exchanged = world * (request + answer * (1 + self.trains))
            exchange_ms += request * (self._ids_broadcast_ms if on_host else self._broadcast_ms)
            exchange_ms += answer * (1 + self.trains) * self._broadcast_ms
        # As if no id were repeated. A shard gives no more rows than it has, or a part than its ids.
        bags = min(self._batch, block.rows) if world > 1 and not self.grows else self._batch
        unmerged = self._sequence_rows * share + sum(
            min(bags, count * share) if block.parts > 1 else bags
            for count, is_pooled in self._features
            if is_pooled
        )
        return Cost(
            *self._memory(block),
            buffer_bytes=math.ceil(exchanged + batches * ids * SCRATCH_BYTES_PER_ID + 2 * sync),
            input_mb=batches * self._ids * share * self._id_bytes / MB,
            output_mb=batches * unmerged * row / MB,
            sync_mb=sync / MB,
            lookup_ms=lookup_ms,
            update_ms=update_ms,
            exchange_ms=exchange_ms,
            ssd_ms=ssd_ms,
        )

    def _sync(self, block: ShardShape, ids: float) -> tuple[float, float]:
        """The bytes that a shard sends to the table's other shards, and how long that takes.

        `ids` come to it from each rank.
        """
        others = self.topology.world_size - 1
        if not (self.trains and others):
            return 0.0, 0.0
        if block.sharding == "replicated":
            # The id and the summed gradient of each of this rank's rows go to all others.
            size = others * ids * (block.columns * self._output_bytes + KEY_BYTES)
        else:
            # Sums travel at their ids' places, so that blocks need not agree on the distinct rows.
            size = (block.column_blocks - 1) * (others + 1) * ids * self.row_sums * 4
        if block.sharding == "table_column_wise":
            return size, 1e3 * size / self.topology.intra_host_bandwidth
        if block.sharding == "grid" and self.topology.hosts > 1:
            return size, 1e3 * size / self.topology.inter_host_bandwidth
        return size, size / others * self._broadcast_ms

    def _memory(self, block: ShardShape) -> tuple[int, int, int, int]:
        """The bytes of the cache, and those on the device, on the host and on SSD."""
        layout = self.layout(block.columns)
        if block.tier == "device":
            return 0, (growing_bytes if self.grows else fixed_bytes)(layout, block.rows), 0, 0
        cache = block.given_cache_bytes or cache_bytes(layout, block.cache_rows)
        # Behind a cache, even a fixed table's rows are found through an index.
        if block.tier == "host":
            host, stored = growing_bytes(layout, block.rows), 0
        else:
            host, storage = block.rows * self.footprint.index_bytes_per_row, self.table.storage
            if len(self.fields) > 1 and isinstance(storage, SSD) and not storage.offload_state:
                host += growing_bytes(RowLayout(block.columns, self.fields[1:]), block.rows)
                layout = RowLayout(block.columns, self.fields[:1])
            stored = block.rows * (KEY_BYTES + layout.row_bytes)
            if self.engine == "log":  # Dead rows stay until it has grown this far.
                stored = log_bytes(block.rows, block.rows * layout.record_offsets[-1])
        if self.topology.device == "cpu":
            return cache, cache + host, 0, stored
        return cache, cache, host, stored

    def _lines_by_field(self, columns: int) -> list[int]:
        layout = self.layout(columns)
        return [_whole_lines(layout.field_bytes(field)) for field in self.fields]


def _whole_lines(size: int) -> int:
    """Memory is read a cache line at a time, so narrow shards waste some of each access."""
    return -(-size // LINE_BYTES) * LINE_BYTES
