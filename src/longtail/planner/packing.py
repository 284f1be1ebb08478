"""What the ranks and hosts hold so far, and where one more table goes."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from longtail.planner.inputs import Topology
from longtail.planner.options import Load, Option, sites_in_reach

# Besides the slowest rank, the score weighs the other slow ranks...
_EVENNESS = 0.1
# ...the fullest device, as this power of its bytes, so halving it is worth 9% of the step...
MEMORY_WEIGHT = 1 / 8
# ...and the share of tables split by column: each new width has its own kernels compiled.
SPLIT_WEIGHT = 0.02
# How much more a site minds time, and memory, beyond the target than below it.
_LATE, _HEAVY = 8, 4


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


class Assignment(NamedTuple):
    option: Option
    sites: tuple[tuple[int, ...], ...]
    """For each of the option's runs, the site of each column block."""


class Aim(NamedTuple):
    """How sites are compared: by time and memory together, and most by what exceeds a target."""

    byte_ns: float
    """The time that a device byte in use counts as. Below zero, devices are filled one by one."""
    target_ns: float = math.inf
    target_bytes: float = math.inf

    @classmethod
    def of(cls, target_ns: float, target_bytes: float, fullness: float) -> "Aim":
        """The fuller the cluster, the more it matters to keep its memory even."""
        return cls(target_ns / target_bytes * (0.05 + 0.7 * fullness), target_ns, target_bytes)


class Packing:
    """Time and bytes in use. The methods that add or remove a table return a new `Packing`."""

    def __init__(self, topology: Topology, budget: Budget, floor: float) -> None:
        self.budget = budget
        self.ns, self.device = np.zeros((2, topology.world_size))
        self.host, self.ssd = np.zeros((2, topology.hosts))
        self._ram_is_the_devices = topology.device == "cpu"
        self._folders: dict[Hashable, np.ndarray] = {}
        """Each folder's shards on each rank. Copies share it, so it is replaced, never changed."""
        self.floor = floor
        """The score does not mind how full a device is, up to these bytes."""
        self.tables = self.split_tables = 0
        self.promised = 0.0
        """Bytes of every device that are kept for the local buffers of tables still to come."""
        self.margin = 0.0
        """Bytes beyond those that no shard may take, in case such a table needs more."""

    def copy(self) -> "Packing":
        other = object.__new__(Packing)
        vars(other).update(vars(self))
        other.ns, other.device = self.ns.copy(), self.device.copy()
        other.host, other.ssd = self.host.copy(), self.ssd.copy()
        return other

    @property
    def slowest(self) -> float:
        return float(self.ns[self.ns.argmax()])

    @property
    def fullest(self) -> float:
        return float(self.device[self.device.argmax()])

    def score(self, ceiling: float) -> float:
        """The slowest rank's time, with small terms that choose among nearly equal plans.

        Beyond `ceiling`, a hundredth more on the fullest device is as bad as one on the step.
        """
        slowest = self.slowest
        powers = np.square(np.square(np.square(self.ns / (slowest or 1))))
        norm = math.sqrt(math.sqrt(math.sqrt(powers.sum() / len(powers))))
        split = self.split_tables / max(self.tables, 1)
        time = slowest * (1 + _EVENNESS * norm + SPLIT_WEIGHT * split)
        fullest, ceiling = max(self.fullest, self.floor), max(ceiling, self.floor)
        below = math.pow(min(fullest, ceiling) / self.floor, MEMORY_WEIGHT)
        return time * below * max(1, fullest / ceiling)

    @property
    def fits(self) -> bool:
        most = self.fullest, self.host.max(), self.ssd.max()
        return all(used <= limit for used, limit in zip(most, self.budget, strict=True))

    def load_at(self, option: Option, load: Load) -> tuple[np.ndarray, np.ndarray]:
        """The device and host bytes that a block would add at each site, with any new folder."""
        if load.folder is None:
            return load.device, load.host
        sites, shards = option.sites, self._folders.get(load.folder)
        is_new = np.ones(sites.ranks.shape) if shards is None else shards[sites.ranks] == 0
        buffers = is_new * float(load.folder.buffer_bytes)
        if self._ram_is_the_devices:
            return load.device + buffers, load.host
        firsts = sites.host_of_part.searchsorted(np.arange(len(load.host)))
        return load.device, load.host + np.add.reduceat(buffers, firsts, axis=1)

    def holding(
        self, assignment: Assignment, sign: int = 1, with_folders: bool = True
    ) -> "Packing":
        """With the table added, or removed if `sign` is -1. Budgets are not checked."""
        option = assignment.option
        packing = self._with_local_costs(option, sign)
        for load, sites in zip(option.loads, assignment.sites, strict=True):
            if not with_folders:
                load = load._replace(folder=None)
            if option.tier == "device" and option.most_per_site == 1:
                packing._add(option, load, np.array(sites), sign)
            else:
                for site in sites:
                    packing._add(option, load, site, sign)
        return packing

    def place(self, option: Option, aim: Aim) -> tuple["Packing", Assignment] | None:
        """Puts each column block on the least busy site with room, if there is one."""
        base = self._with_local_costs(option, 1)
        if base.fullest > self.budget.device - self.promised:
            return None
        count = len(option.sites.ranks)
        if option.sharding != "table_column_wise":
            return base._spread(option, np.full(count, option.most_per_site), aim)
        reach = sites_in_reach(option.sharding, option.sites)
        busy = base._busyness(option, option.loads[-1], aim).reshape(-1, reach)
        last = np.sort(busy, axis=1)[:, min(option.blocks, reach) - 1]
        for host in last.argsort(kind="stable"):
            if last[host] == math.inf:
                break
            room = np.zeros(count, int)
            room[host * reach : (host + 1) * reach] = option.most_per_site
            if placed := base.copy()._spread(option, room, aim):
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
        self, option: Option, room: np.ndarray, aim: Aim
    ) -> tuple["Packing", Assignment] | None:
        """Changes this packing. `room` is how many more blocks each site may take."""
        runs = []
        for load, (_, count) in zip(option.loads, option.runs, strict=True):
            sites: list[int] = []
            while len(sites) < count:
                busy = self._busyness(option, load, aim)
                busy[room == 0] = math.inf
                # Sites of one host share its memory and SSD, so those must be taken one by one.
                wanted = count - len(sites) if option.tier == "device" else 1
                best = (
                    busy.argsort(kind="stable")[:wanted]
                    if wanted > 1
                    else busy.argmin(0, keepdims=True)
                )
                best = best[busy[best] < math.inf]
                if not len(best):
                    return None
                self._add(option, load, best)
                room[best] -= 1
                sites += best.tolist()
            runs.append(tuple(sorted(sites)))
        return self, Assignment(option, tuple(runs))

    def _busyness(self, option: Option, load: Load, aim: Aim) -> np.ndarray:
        """For each site, how busy its busiest rank would be. Infinite where there is no room."""
        ranks, hosts = option.sites.ranks, option.sites.hosts
        device, host = self.load_at(option, load)
        used, ns = self.device[ranks] + device, self.ns[ranks] + load.ns
        # Most sites are one rank, and reducing them would be much of the whole search's time.
        used, ns = (used.max(1), ns.max(1)) if ranks.shape[1] > 1 else (used.ravel(), ns.ravel())
        busy: np.ndarray = ns + aim.byte_ns * used
        if aim.target_ns < math.inf:
            heavy = np.maximum(used - aim.target_bytes, 0) * (aim.target_ns / aim.target_bytes)
            busy += _LATE * np.maximum(ns - aim.target_ns, 0) + _HEAVY * heavy
        busy[used > self.budget.device - self.promised - self.margin] = math.inf
        if option.tier != "device":
            busy[(self.host[hosts] + host).max(axis=1) > self.budget.host] = math.inf
            busy[(self.ssd[hosts] + load.ssd).max(axis=1) > self.budget.ssd] = math.inf
        return busy

    def _add(self, option: Option, load: Load, sites: int | np.ndarray, sign: int = 1) -> None:
        ranks = option.sites.ranks[sites]
        self.ns[ranks] += sign * load.ns
        self.device[ranks] += sign * load.device
        if option.tier != "device":
            hosts = option.sites.hosts[sites]
            self.host[hosts] += sign * load.host
            self.ssd[hosts] += sign * load.ssd
        if load.folder is not None:
            before = self._folders.get(load.folder, np.zeros(len(self.ns)))
            after = before.copy()
            after[ranks] += sign
            self._folders = {**self._folders, load.folder: after}
            memory = self.device if self._ram_is_the_devices else self.host
            opened = np.sign(after) - np.sign(before)
            memory += load.folder.buffer_bytes * opened.reshape(len(memory), -1).sum(axis=1)


class Solution(NamedTuple):
    packing: Packing
    assignments: list[Assignment]
    """One for each table."""
