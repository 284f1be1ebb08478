"""What the planner is told: the cluster, the batches, and the user's wishes for a table."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args

import torch

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES
from longtail.core.settings import (
    Takes,
    Within,
    checked,
    is_count,
    is_number,
    require,
    require_keys,
    require_known,
    set_checked,
)
from longtail.core.sizes import parse_bytes
from longtail.core.storage import SSD, SsdEngine, Storage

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

_ID_DTYPES = torch.int64, torch.int32
_FLOATS = "torch.float32, bfloat16, float16, or None for each table's own"
_BANDWIDTHS = {
    "memory_bandwidth": {"cuda": 1500 * GB, "cpu": 20 * GB},
    "host_bandwidth": {"cuda": 16 * GB, "cpu": 10 * GB},
    "intra_host_bandwidth": {"cuda": 200 * GB, "cpu": 2 * GB},
    "inter_host_bandwidth": {"cuda": 12 * GB, "cpu": 1 * GB},
}


def usual_bandwidths(device: str, hosts: int) -> dict[str, int]:
    usual = {name: rates[device] for name, rates in _BANDWIDTHS.items()}
    if device == "cpu" and hosts == 1:  # Its ranks then share memory.
        usual["intra_host_bandwidth"] = 16 * GB
    return usual


def _is_amount(value: Any) -> bool:
    """Beyond this, products of counts leave the range in which the estimates' floats are finite."""
    return is_number(value) and 0 <= value <= 2**63


def _bytes(given: Any, is_rate: bool = False) -> int:
    if is_rate and isinstance(given, str):
        given = given.strip().removesuffix("/s")
        # Links are sold in bits a second, and "Gb" read as "GB" would be eight times too fast.
        if given.endswith("b"):
            raise ValueError("bytes a second, not bits: 100 Gbit/s is '11.6GB/s'")
    with contextlib.suppress(InputError):
        if _is_amount(count := parse_bytes(given)):
            return count
    example = "'300GB/s'" if is_rate else "'16GB'"
    raise ValueError(f"a number of bytes, or text such as {example}, in KB, MB, GB or TB")


Count = Annotated[int, Takes("a whole number, zero or more", lambda n: is_count(n, 0), int)]
Amount = Annotated[float, Takes("a number, zero or more", _is_amount, float)]
_Positive = Annotated[int, Takes("a positive integer", is_count, int)]
_Size = Annotated[int, Takes(read=_bytes)]
_SOME = Within("more than zero", bool)
_Rate = Annotated[int, Takes(read=lambda rate: _bytes(rate, is_rate=True)), _SOME]
_Skew = Annotated[Amount, Within("a number from 0 to 8", lambda skew: skew <= 8)]
_Expected = Annotated[int, Takes("a positive number", lambda n: _is_amount(n) and n >= 1, int)]


def _by_name(kind: str) -> Takes:
    wanted = f"a dict from each {kind}'s name to a number"
    return Takes(wanted, lambda given: isinstance(given, Mapping | None), lambda own: own or {})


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

    hosts: _Positive
    devices_per_host: _Positive
    device: Literal["cuda", "cpu"]
    device_memory: Annotated[_Size, _SOME]
    host_memory: _Size | None
    ssd_capacity: _Size | None
    memory_bandwidth: _Rate
    host_bandwidth: _Rate
    intra_host_bandwidth: _Rate
    inter_host_bandwidth: _Rate
    ssd_reads_per_second: Annotated[Amount, Within("1 or more", lambda reads: reads >= 1)]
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
        device = device.type if isinstance(device, torch.device) else device
        given, kind = locals(), "cuda" if device == "cuda" else "cpu"
        usual = {
            key: own for key, own in usual_bandwidths(kind, hosts).items() if given[key] is None
        }
        set_checked(self, given | usual, "Topology")
        ranks, most = self.world_size, f"at most {MAX_RANKS:,}"
        require(ranks <= MAX_RANKS, "Topology", "the number of ranks", ranks, most)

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

    batch_size: _Positive
    ids_per_sample: Annotated[Mapping[str, Amount], _by_name("feature")]
    id_dtype: Annotated[torch.dtype, Takes("torch.int64 or int32", _ID_DTYPES.__contains__)]
    output_dtype: Annotated[torch.dtype, Takes(_FLOATS, WEIGHT_DTYPES.__contains__)] | None
    expected_ids: Annotated[Mapping[str, _Expected], _by_name("table")]
    skew: float | Mapping[str, float]
    dense_memory: _Size | None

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
        kind = dict[str, _Skew] if isinstance(skew, Mapping) else _Skew
        skew = checked(kind, skew, "Workload", "skew")
        set_checked(self, locals(), "Workload")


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
    shard_dim: _Positive | None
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
        listed = list(ranks) if isinstance(ranks, Iterable) else []
        usable = ranks is None or (listed and all(is_count(rank, 0) for rank in listed))
        require(usable, where, "ranks", ranks, "a list of ranks, counted from 0")
        ranks = sorted(set(map(int, listed))) or None
        set_checked(self, locals(), where)
        if shard_dim is not None and sharding not in (None, *BY_COLUMN):
            raise InputError(
                f"{where}: {sharding} keeps each row whole, so shard_dim has no meaning; "
                f"leave it out, or choose from {', '.join(BY_COLUMN)}."
            )
