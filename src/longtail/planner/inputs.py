"""What the planner is told: the cluster, the batches, and the user's wishes for a table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

import torch

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES
from longtail.core.storage import SSD, SSD_ENGINES, SsdEngine, Storage
from longtail.planner.settings import (
    as_bytes,
    is_amount,
    is_integer,
    require,
    require_keys,
    require_known,
)

Sharding = Literal[
    "table_wise",
    "replicated",
    "row_wise",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid",
]
Tier = Literal["device", "host", "ssd"]

SHARDINGS: tuple[Sharding, ...] = get_args(Sharding)
TIERS: tuple[Tier, ...] = get_args(Tier)
BY_COLUMN: tuple[Sharding, ...] = ("column_wise", "table_column_wise", "grid")
BY_ROW: tuple[Sharding, ...] = ("row_wise", "table_row_wise", "grid")
ON_ONE_HOST: tuple[Sharding, ...] = ("table_row_wise", "table_column_wise")

MB = 2**20
GB = 2**30
MAX_RANKS = 2**16
ASSUMED_IDS = 1_000_000
ASSUMED_SKEW = 1.05

_BANDWIDTHS = {
    "memory_bandwidth": {"cuda": 1500 * GB, "cpu": 10 * GB},
    "host_bandwidth": {"cuda": 16 * GB, "cpu": 10 * GB},
    "intra_host_bandwidth": {"cuda": 200 * GB, "cpu": 2 * GB},
    "inter_host_bandwidth": {"cuda": 12 * GB, "cpu": 1 * GB},
}


def tier_of(storage: Storage) -> Tier:
    return "ssd" if isinstance(storage, SSD) else "host"


@dataclass(frozen=True, init=False)
class Topology:
    """A cluster of equal hosts. Rank `r` is on host `r // devices_per_host`.

    Sizes are bytes, or text such as `"80GB"`. Bandwidths are for one rank, in bytes a second or
    text such as `"300GB/s"`; those left out take a usual value for the device.

    Args:
        device: `"cuda"` or `"cpu"`.
        device_memory: What each rank may use. On the CPU, that is its share of the host's RAM.
        host_memory: The RAM that a host's ranks may use together. Without it, the planner moves
            no table to the host tier.
        ssd_capacity: The SSD space of a host. Without it, the planner moves no table to SSD.
        memory_bandwidth: From a device to its own memory.
        host_bandwidth: From a GPU to its host's memory.
        intra_host_bandwidth: To the other ranks of the same host.
        inter_host_bandwidth: To the ranks of other hosts.
        ssd_reads_per_second: Rows that a rank can read from SSD at random, through RocksDB.
        ssd_engine: `"rocksdb"` or `"log"`, for the shards that the planner moves to SSD.
    """

    hosts: int
    devices_per_host: int
    device: str
    device_memory: int
    host_memory: int | None
    ssd_capacity: int | None
    memory_bandwidth: int
    host_bandwidth: int
    intra_host_bandwidth: int
    inter_host_bandwidth: int
    ssd_reads_per_second: float
    ssd_engine: SsdEngine = "rocksdb"

    def __init__(
        self,
        hosts: int,
        devices_per_host: int,
        device: str | torch.device,
        device_memory: float | str,
        *,
        host_memory: float | str | None = None,
        ssd_capacity: float | str | None = None,
        memory_bandwidth: float | str | None = None,
        host_bandwidth: float | str | None = None,
        intra_host_bandwidth: float | str | None = None,
        inter_host_bandwidth: float | str | None = None,
        ssd_reads_per_second: float = 30_000,
        ssd_engine: SsdEngine = "rocksdb",
    ) -> None:
        where, values = "Topology", vars(self)
        for name, count in (("hosts", hosts), ("devices_per_host", devices_per_host)):
            require(is_integer(count, 1), where, name, count, "a positive integer")
            values[name] = int(count)
        ranks = self.world_size
        require(ranks <= MAX_RANKS, where, "the number of ranks", ranks, f"at most {MAX_RANKS:,}")
        kind = device.type if isinstance(device, torch.device) else device
        require(kind in ("cuda", "cpu"), where, "device", device, "'cuda' or 'cpu'")
        values["device"] = kind
        values["device_memory"] = as_bytes(device_memory, where, "device_memory")
        require(self.device_memory > 0, where, "device_memory", device_memory, "more than zero")
        for name, size in (("host_memory", host_memory), ("ssd_capacity", ssd_capacity)):
            values[name] = None if size is None else as_bytes(size, where, name)
        rates = (memory_bandwidth, host_bandwidth, intra_host_bandwidth, inter_host_bandwidth)
        for (name, usual), rate in zip(_BANDWIDTHS.items(), rates, strict=True):
            values[name] = usual[kind] if rate is None else as_bytes(rate, where, name, rate=True)
            require(values[name] > 0, where, name, rate, "more than zero bytes a second")
        reads = ssd_reads_per_second
        require(is_amount(reads) and reads >= 1, where, "ssd_reads_per_second", reads, "1 or more")
        values["ssd_reads_per_second"] = float(reads)
        require(ssd_engine in SSD_ENGINES, where, "ssd_engine", ssd_engine, "'rocksdb' or 'log'")
        values["ssd_engine"] = ssd_engine

    @property
    def world_size(self) -> int:
        return self.hosts * self.devices_per_host

    @property
    def rank_memory(self) -> int:
        """`device_memory`, or on the CPU a rank's share of `host_memory` if that is less."""
        if self.device == "cpu" and self.host_memory is not None:
            return min(self.device_memory, self.host_memory // self.devices_per_host)
        return self.device_memory


def read_topology(content: Any, where: str) -> Topology:
    keys = [field.name for field in fields(Topology)]
    return Topology(**require_keys(content, where, needed=keys[:4], optional=keys[4:]))


@dataclass(frozen=True, init=False)
class Workload:
    """The batches that the tables will see.

    Args:
        batch_size: Samples a step on each rank.
        ids_per_sample: The mean for each feature. A feature left out has one id a sample.
        id_dtype: How ids travel: int64 or int32.
        output_dtype: How rows and their gradients travel. `None` is each table's own dtype.
        expected_ids: How many rows each growing table will reach. One left out is taken to
            reach a million, and the plan notes it.
        skew: The exponent `s` of the ids' popularity, for all tables or by table: the `k`-th most
            frequent id comes in proportion to `k ** -s`. Zero is uniform.
        dense_memory: Device memory that each rank keeps for everything else: the dense model, its
            optimizer and activations. The default is a tenth of the device's.
    """

    batch_size: int
    ids_per_sample: Mapping[str, float]
    id_dtype: torch.dtype
    output_dtype: torch.dtype | None
    expected_ids: Mapping[str, int]
    skew: float | Mapping[str, float]
    dense_memory: int | None

    def __init__(
        self,
        batch_size: int,
        ids_per_sample: Mapping[str, float] | None = None,
        id_dtype: torch.dtype = torch.int64,
        output_dtype: torch.dtype | None = torch.float32,
        *,
        expected_ids: Mapping[str, int] | None = None,
        skew: float | Mapping[str, float] = ASSUMED_SKEW,
        dense_memory: float | str | None = None,
    ) -> None:
        where = "Workload"
        require(is_integer(batch_size, 1), where, "batch_size", batch_size, "a positive integer")
        means = _by_name("ids_per_sample", ids_per_sample, "feature")
        for name, mean in means.items():
            require(is_amount(mean), where, f"ids_per_sample of {name!r}", mean, "zero or more")
        counts = _by_name("expected_ids", expected_ids, "table")
        for name, count in counts.items():
            positive = is_amount(count) and count >= 1
            require(positive, where, f"expected_ids of {name!r}", count, "a positive number")
        for name, value in skew.items() if isinstance(skew, Mapping) else [("", skew)]:
            setting = f"skew of {name!r}" if name else "skew"
            require(is_amount(value) and value <= 8, where, setting, value, "a number from 0 to 8")
        integers = id_dtype in (torch.int64, torch.int32)
        require(integers, where, "id_dtype", id_dtype, "torch.int64 or int32")
        require(
            output_dtype is None or output_dtype in WEIGHT_DTYPES,
            where,
            "output_dtype",
            output_dtype,
            "torch.float32, bfloat16, float16, or None for each table's own",
        )
        dense = None if dense_memory is None else as_bytes(dense_memory, where, "dense_memory")
        vars(self).update(
            batch_size=int(batch_size),
            ids_per_sample={name: float(mean) for name, mean in means.items()},
            id_dtype=id_dtype,
            output_dtype=output_dtype,
            expected_ids={name: int(count) for name, count in counts.items()},
            skew=dict(skew) if isinstance(skew, Mapping) else float(skew),
            dense_memory=dense,
        )


@dataclass(frozen=True, init=False)
class Constraint:
    """Narrows the planner's choices for one table. What is left out stays its choice.

    Args:
        sharding: One of the seven sharding types.
        shard_dim: Splits the columns into blocks of this width; the last may be narrower.
        ranks: The only ranks that may hold the table's shards.
        tier: `"device"`, `"host"` or `"ssd"`.
    """

    sharding: Sharding | None
    shard_dim: int | None
    ranks: tuple[int, ...] | None
    tier: Tier | None

    def __init__(
        self,
        sharding: Sharding | None = None,
        shard_dim: int | None = None,
        *,
        ranks: Iterable[int] | None = None,
        tier: Tier | None = None,
    ) -> None:
        where = "Constraint"
        require_known([] if sharding is None else [sharding], SHARDINGS, where, "sharding")
        require_known([] if tier is None else [tier], TIERS, where, "tier")
        if shard_dim is not None:
            require(is_integer(shard_dim, 1), where, "shard_dim", shard_dim, "a positive integer")
            if sharding is not None and sharding not in BY_COLUMN:
                raise InputError(
                    f"{where}: {sharding} keeps each row whole, so shard_dim has no meaning; "
                    f"leave it out, or choose from {', '.join(BY_COLUMN)}."
                )
        listed = list(ranks) if isinstance(ranks, Iterable) else []
        usable = ranks is None or (len(listed) > 0 and all(map(is_integer, listed)))
        require(usable, where, "ranks", ranks, "a list of ranks, counted from 0")
        vars(self).update(
            sharding=sharding,
            shard_dim=None if shard_dim is None else int(shard_dim),
            ranks=None if ranks is None else tuple(sorted(set(map(int, listed)))),
            tier=tier,
        )


def _by_name(setting: str, given: Any, kind: str) -> Mapping[str, Any]:
    named = given is None or isinstance(given, Mapping)
    require(named, "Workload", setting, given, f"a dict from each {kind}'s name to a number")
    return given or {}
