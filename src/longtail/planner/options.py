"""The ways in which one table may be laid out, before it is given its ranks.

Every sharding type is the same thing: equal blocks of columns, each of which goes to one *site*.
A site is a list of ranks that share the block's rows. A type only says what the sites are.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longtail.core.errors import CapacityError, InputError
from longtail.core.sizes import format_bytes
from longtail.kernels.catalog import MAX_SLOTS
from longtail.planner.costs import ShardShape, SsdFolder, TableModel
from longtail.planner.inputs import BY_COLUMN, SHARDINGS, Constraint, Sharding, Tier, tier_of
from longtail.planner.shards import rows_in_part

# Cache sizes that the search tries lie this far apart. What is left over is shared out later.
_CACHE_STEP = 4
_CACHE_SIZES = 5
_FEW_SITES = 4


class Sites(NamedTuple):
    ranks: np.ndarray
    """[sites, parts]. No rank is in two sites."""
    hosts: np.ndarray
    """[sites, hosts that a site spans]"""
    host_of_part: np.ndarray
    """[parts], a column of `hosts`."""


class Load(NamedTuple):
    """What one block of columns takes at its site. Times are whole nanoseconds, to add exactly."""

    ns: np.ndarray
    device: np.ndarray
    """[parts], like `ns`."""
    host: np.ndarray
    ssd: np.ndarray
    """[hosts that the site spans], like `host`."""
    folder: SsdFolder | None
    """Its SSD folder, whose write buffers a rank pays for once."""


class Option:
    """One sharding type, width, tier and cache size for a table."""

    def __init__(
        self,
        model: TableModel,
        sharding: Sharding,
        sites: Sites,
        width: int,
        tier: Tier,
        cache_rows: int = 0,
        given_cache_bytes: int = 0,
    ) -> None:
        self.model, self.sharding, self.sites, self.tier = model, sharding, sites, tier
        self.width, self._cache = width, (cache_rows, given_cache_bytes)
        full, rest = divmod(model.table.dim, width)
        self.runs = [(width, full), (rest, 1)] if rest else [(width, full)]
        """The widths of the column blocks, and how many have each."""
        self.blocks = full + (rest > 0)
        self.shards_per_block = sites.ranks.shape[1]
        self.parts = 1 if sharding == "replicated" else self.shards_per_block
        self.most_per_site = _most_per_site(sharding, sites, self.blocks)
        self.local_bytes, local_ms = model.local(sharding, self.parts, self.blocks)
        self.local_ns = round(local_ms * 1e6)

        # Bounds for the search, from the largest part. `loads` is exact.
        first = model.cost(self.block(0, width))
        self.peak_ns = first.total_ms * 1e6
        self.peak_bytes = first.device_bytes + first.buffer_bytes
        shards: float = self.shards_per_block
        if self.parts > 1:
            shards = min(shards, model.rows / rows_in_part(model.rows, 0, self.parts))
        self.busy_ranks = max(1, full // self.most_per_site) * int(shards)
        """At least about this many ranks get a shard as large as the first."""
        scale = shards * model.table.dim / width
        world = model.topology.world_size
        self.total_ns = self.peak_ns * scale + world * self.local_ns
        self.total_bytes = (
            self.peak_bytes * scale + world * self.local_bytes,
            first.host_bytes * scale,
            first.ssd_bytes * scale,
        )

    def block(self, position: int, columns: int) -> ShardShape:
        """The shard at a position in its site."""
        rows = rows_in_part(self.model.rows, position % self.parts, self.parts)
        return ShardShape(
            self.sharding, rows, self.parts, columns, self.blocks, self.tier, *self._cache
        )

    @functools.cached_property
    def loads(self) -> list[Load]:
        """One for each of `runs`."""
        loads = []
        larger = self.model.rows % self.parts
        for columns, _ in self.runs:
            costs = [self.model.cost(self.block(at, columns)) for at in (0, self.parts - 1)]
            amounts = np.empty((self.shards_per_block, 4))
            for span, c in zip((slice(larger), slice(larger, None)), costs, strict=True):
                device = c.device_bytes + c.buffer_bytes
                amounts[span] = round(c.total_ms * 1e6), device, c.host_bytes, c.ssd_bytes
            ns, device_bytes, *lower = amounts.T
            host, ssd = (np.bincount(self.sites.host_of_part, size) for size in lower)
            loads.append(
                Load(ns, device_bytes, host, ssd, self.model.folder_of(self.block(0, columns)))
            )
        return loads


def options_for(model: TableModel, constraint: Constraint, tiers: Sequence[Tier]) -> list[Option]:
    table, topology = model.table, model.topology
    where = f"The constraint on table {table.name!r}"
    world = topology.world_size
    if constraint.ranks and constraint.ranks[-1] >= world:
        raise InputError(
            f"{where} names rank {constraint.ranks[-1]}; choose from the ranks 0 to {world - 1}."
        )
    ranks = constraint.ranks or range(world)
    if constraint.sharding == "replicated" and len(ranks) < world:
        raise InputError(f"{where} is replicated, which takes every rank; leave its ranks out.")
    if table.storage is not None and constraint.tier not in (None, tier_of(table.storage)):
        raise InputError(
            f"{where} asks for the {constraint.tier} tier, but its storage is "
            f"{type(table.storage).__name__}; leave one of the two out."
        )
    sites = _sites(ranks, topology.devices_per_host)
    options: list[Option] = []
    refusal = None
    for sharding in _shardings(model, constraint, sites):
        widths = _widths(table.dim, sharding, sites[sharding], constraint)
        for width, tier in itertools.product(widths, tiers):
            if tier != "device" and len(tiers) > 1 and not model.gains_from_a_cache:
                continue
            try:
                options += _in_tier(model, sharding, sites[sharding], width, tier)
            except CapacityError as error:
                refusal = error
    if not options:
        assert refusal is not None
        raise refusal
    return options


def _shardings(
    model: TableModel, constraint: Constraint, sites: dict[Sharding, Sites]
) -> list[Sharding]:
    """The types that the constraint allows, without those that would only repeat another."""
    if constraint.sharding is not None:
        return [constraint.sharding]
    ranks = len(sites["table_wise"].ranks)
    hosts, per_host = sites["grid"].ranks.shape
    nested = 1 < per_host < ranks
    offered: dict[Sharding, bool] = {
        "table_wise": True,
        "replicated": 1 < ranks == model.topology.world_size,
        "row_wise": ranks > 1,
        "column_wise": True,
        "table_row_wise": nested,
        "table_column_wise": nested and model.row_sums > 0,
        "grid": nested and hosts > 1,
    }
    whole_rows = constraint.shard_dim is None or constraint.shard_dim >= model.table.dim
    if constraint.shard_dim is not None and whole_rows:
        return [kind for kind in SHARDINGS if offered[kind] and kind not in BY_COLUMN]
    return [kind for kind in SHARDINGS if offered[kind] and (whole_rows or kind in BY_COLUMN)]


@functools.lru_cache(maxsize=64)
def _sites(ranks: range | tuple[int, ...], per_host: int) -> dict[Sharding, Sites]:
    def sites(groups: np.ndarray) -> Sites:
        _, firsts, host_of_part = np.unique(
            groups[0] // per_host, return_index=True, return_inverse=True
        )
        return Sites(groups, groups[:, firsts] // per_host, host_of_part)

    # Only the hosts with the most of these ranks take a share by host, so that shares are equal.
    counts = Counter(rank // per_host for rank in ranks)
    most = max(counts.values())
    by_host = np.array([rank for rank in ranks if counts[rank // per_host] == most])
    each, together = sites(np.array(ranks)[:, None]), sites(np.array(ranks)[None, :])
    hosts = sites(by_host.reshape(-1, most))
    return {
        "table_wise": each,
        "replicated": together,
        "row_wise": together,
        "column_wise": each,
        "table_row_wise": hosts,
        "table_column_wise": sites(by_host[:, None]),
        "grid": hosts,
    }


def sites_in_reach(sharding: Sharding, sites: Sites) -> int:
    """How many sites one table can use. For `table_column_wise`, that is a host's worth."""
    if sharding == "table_column_wise":
        return int(sites.hosts[:, 0].searchsorted(sites.hosts[0, 0], side="right"))
    return len(sites.ranks)


def _most_per_site(sharding: Sharding, sites: Sites, blocks: int) -> int:
    return -(-blocks // sites_in_reach(sharding, sites))


def _widths(dim: int, sharding: Sharding, sites: Sites, constraint: Constraint) -> list[int]:
    if sharding not in BY_COLUMN:
        return [dim]
    if constraint.shard_dim is not None:
        return [min(constraint.shard_dim, dim)]
    reach = sites_in_reach(sharding, sites)
    counts = {reach, *(base << power for base in (2, 3) for power in range(reach.bit_length()))}
    # Kernels are compiled for each width, and work best on whole vectors.
    step = 4 if dim >= 16 else 1
    widths = {step * math.ceil(dim / count / step) for count in counts if count <= reach}
    if reach <= _FEW_SITES:
        # With so few sites, unequal blocks are often the only way to even the ranks out.
        eighths = (step * math.ceil(dim * count / 8 / step) for count in range(2, 8))
        widths |= {width for width in eighths if width * reach >= dim}
    split = sorted((width for width in widths if width < dim), reverse=True)
    return split or ([dim] if constraint.sharding else [])


def tiers_for(model: TableModel, constraint: Constraint) -> list[Tier]:
    """The tiers that a table may take, the fastest first."""
    topology = model.topology
    if model.table.storage is not None:
        return [tier_of(model.table.storage)]
    if constraint.tier == "host" and topology.device == "cpu":
        return ["device"]
    if constraint.tier is not None:
        return [constraint.tier]
    tiers: list[Tier] = ["device"]
    if topology.host_memory and topology.device != "cpu":
        tiers.append("host")
    if topology.ssd_capacity:
        tiers.append("ssd")
    return tiers


def _in_tier(
    model: TableModel, sharding: Sharding, sites: Sites, width: int, tier: Tier
) -> Iterator[Option]:
    name, storage = model.table.name, model.table.storage
    rows = rows_in_part(model.rows, 0, 1 if sharding == "replicated" else sites.ranks.shape[1])
    if tier != "ssd" and rows > MAX_SLOTS and storage is None:
        raise CapacityError.of(
            f"Table {name!r} needs {rows:,} rows in a shard, and one in memory holds at most "
            f"{MAX_SLOTS:,}.",
            "Split its rows over more ranks, or give Topology an ssd_capacity.",
        )
    if tier == "device":
        yield Option(model, sharding, sites, width, tier)
    elif storage is not None:
        # The user's size is for a rank, however many shards share it there.
        stacked = _most_per_site(sharding, sites, -(-model.table.dim // width))
        size = int(storage.cache * model.cache_share) // stacked
        cached = model.rows_in_cache(width, size, min(rows, MAX_SLOTS))
        needed = max(1, math.ceil(model.distinct_rows(rows)))
        if cached < min(needed, rows):
            least = stacked * model.cache_size(width, needed) / model.cache_share
            shared = "" if model.cache_share == 1 else ", and the other tables' that share it"
            raise CapacityError.of(
                f"Table {name!r} needs a cache of {format_bytes(least)} for the {needed:,} "
                f"distinct rows of a step{shared}, and has {format_bytes(storage.cache)}.",
                "Give it a larger cache, or use smaller batches.",
                least_cache=least,
            )
        yield Option(model, sharding, sites, width, tier, cached, size)
    else:
        least = model.least_cache_rows(rows)
        # A cache of most of a shard is no better than the shard itself in memory.
        most = min(rows // 2, MAX_SLOTS, model.topology.device_memory // (width * 2))
        step = max(_CACHE_STEP, (most / least) ** (1 / _CACHE_SIZES))
        # A miss in the host tier costs too little to move another table for.
        for level in range(_CACHE_SIZES if tier == "ssd" else 1):
            cached = round(least * step**level)
            if level == 0 or cached <= most:
                yield Option(model, sharding, sites, width, tier, cached)
