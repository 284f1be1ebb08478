"""What the ranks and hosts hold so far, and where one more table goes."""

import math
from typing import NamedTuple

import numpy as np

from longtail.planner.inputs import Topology
from longtail.planner.options import Load, Option, sites_in_reach

# How much the score cares for the other slow ranks, for room left on the fullest device, and for
# whole rows: each new width has its kernels compiled, and may need its sums exchanged.
_EVENNESS = 0.1
_HEADROOM = 0.02
_WHOLE_ROWS = 0.04


class Budget(NamedTuple):
    """Bytes for the tables: on each rank's device, and in each host's memory and SSD."""

    device: float
    host: float
    ssd: float

    @classmethod
    def of(cls, topology: Topology, dense_bytes: int) -> "Budget":
        host = math.inf if topology.host_memory is None else topology.host_memory
        ssd = math.inf if topology.ssd_capacity is None else topology.ssd_capacity
        return cls(topology.rank_memory - dense_bytes, host, ssd)


class Placement(NamedTuple):
    option: Option
    sites: tuple[tuple[int, ...], ...]
    """For each of the option's runs, the site of each column block."""


class Packing:
    """Time and bytes in use. The methods that add or remove a table return a new `Packing`."""

    def __init__(self, topology: Topology, budget: Budget) -> None:
        self.budget = budget
        self.ns, self.device = np.zeros((2, topology.world_size))
        self.host, self.ssd = np.zeros((2, topology.hosts))
        self.tables = self.split_tables = 0
        self.promised = 0.0
        """Bytes of every device that are kept for the local buffers of tables still to come."""

    def copy(self) -> "Packing":
        other = object.__new__(Packing)
        vars(other).update(vars(self))
        other.ns, other.device = self.ns.copy(), self.device.copy()
        other.host, other.ssd = self.host.copy(), self.ssd.copy()
        return other

    def score(self) -> float:
        """The slowest rank's time, with small terms that choose among nearly equal plans."""
        slowest = float(self.ns.max())
        powers = np.square(np.square(np.square(self.ns / (slowest or 1))))
        norm = math.sqrt(math.sqrt(math.sqrt(powers.sum() / len(powers))))
        fullness = float(self.device.max()) / self.budget.device
        split = self.split_tables / max(self.tables, 1)
        return slowest * (1 + _EVENNESS * norm + _HEADROOM * fullness + _WHOLE_ROWS * split)

    def holding(self, placement: Placement, sign: int = 1) -> "Packing":
        """With the table added, or removed if `sign` is -1. Budgets are not checked."""
        option = placement.option
        packing = self._with_local_costs(option, sign)
        for load, sites in zip(option.loads, placement.sites, strict=True):
            signed = load if sign == 1 else Load(*(-amount for amount in load))
            if option.tier == "device" and option.most_per_site == 1:
                packing._add(option, signed, np.array(sites))
            else:
                for site in sites:
                    packing._add(option, signed, site)
        return packing

    def place(self, option: Option, byte_ns: float) -> tuple["Packing", Placement] | None:
        """Puts each column block on the least busy site with room, if there is one.

        A device byte in use counts as `byte_ns` of being busy. Below zero that packs tightly.
        """
        base = self._with_local_costs(option, 1)
        if base.device.max() > self.budget.device - self.promised:
            return None
        count = len(option.sites.ranks)
        if option.sharding != "table_column_wise":
            return base._spread(option, np.full(count, option.most_per_site), byte_ns)
        reach = sites_in_reach(option.sharding, option.sites)
        busy = base._busyness(option, option.loads[-1], byte_ns).reshape(-1, reach)
        last = np.sort(busy, axis=1)[:, min(option.blocks, reach) - 1]
        for host in last.argsort(kind="stable"):
            if last[host] == math.inf:
                break
            room = np.zeros(count, int)
            room[host * reach : (host + 1) * reach] = option.most_per_site
            if placed := base.copy()._spread(option, room, byte_ns):
                return placed
        return None

    def _with_local_costs(self, option: Option, sign: int) -> "Packing":
        packing = self.copy()
        packing.ns += sign * option.local_ns
        packing.device += sign * option.local_bytes
        packing.tables += sign
        packing.split_tables += sign * (option.blocks > 1)
        return packing

    def _spread(
        self, option: Option, room: np.ndarray, byte_ns: float
    ) -> tuple["Packing", Placement] | None:
        """Changes this packing. `room` is how many more blocks each site may take."""
        runs = []
        for load, (_, count) in zip(option.loads, option.runs, strict=True):
            sites: list[int] = []
            while len(sites) < count:
                busy = self._busyness(option, load, byte_ns)
                busy[room == 0] = math.inf
                # Sites of one host share its memory and SSD, so those must be taken one by one.
                wanted = count - len(sites) if option.tier == "device" else 1
                best = busy.argsort(kind="stable")[:wanted] if wanted > 1 else busy.argmin()[None]
                best = best[busy[best] < math.inf]
                if not len(best):
                    return None
                self._add(option, load, best)
                room[best] -= 1
                sites += best.tolist()
            runs.append(tuple(sorted(sites)))
        return self, Placement(option, tuple(runs))

    def _busyness(self, option: Option, load: Load, byte_ns: float) -> np.ndarray:
        """For each site, how busy its busiest rank would be. Infinite where there is no room."""
        ranks, hosts = option.sites.ranks, option.sites.hosts
        used = (self.device[ranks] + load.device).max(axis=1)
        busy: np.ndarray = (self.ns[ranks] + load.ns).max(axis=1) + byte_ns * used
        busy[used > self.budget.device - self.promised] = math.inf
        if option.tier != "device":
            busy[(self.host[hosts] + load.host).max(axis=1) > self.budget.host] = math.inf
            busy[(self.ssd[hosts] + load.ssd).max(axis=1) > self.budget.ssd] = math.inf
        return busy

    def _add(self, option: Option, load: Load, sites: int | np.ndarray) -> None:
        ranks = option.sites.ranks[sites]
        self.ns[ranks] += load.ns
        self.device[ranks] += load.device
        if option.tier != "device":
            hosts = option.sites.hosts[sites]
            self.host[hosts] += load.host
            self.ssd[hosts] += load.ssd
