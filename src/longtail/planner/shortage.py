"""Says which table does not fit, by how much, and what would help."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from longtail.core.errors import CapacityError
from longtail.core.sizes import format_bytes
from longtail.planner.inputs import Constraint
from longtail.planner.options import Option
from longtail.planner.packing import Aim, Assignment, Packing, Solution
from longtail.planner.search_space import SearchSpace

_EVEN_MEMORY = Aim(byte_ns=1e6)


class _Need(NamedTuple):
    """The resource of which an option needs the largest share."""

    share: float
    setting: str
    needed: float
    available: float


def pack_or_explain(space: SearchSpace, constraints: Sequence[Constraint]) -> Solution:
    """Places the tables in the user's order, each as leanly as it goes, until one does not fit."""
    # A table that does not fit even alone is the one to blame.
    for options, constraint in zip(space.options, constraints, strict=True):
        if not any(space.empty.place(option, _EVEN_MEMORY) for option in options):
            raise _error(space, space.empty, options, constraint, 0)
    packing = space.empty
    assignments: list[Assignment] = []
    capacity = np.maximum(space.capacity, 1)
    for options, constraint in zip(space.options, constraints, strict=True):
        ranked = sorted(options, key=lambda option: (option.total_bytes / capacity).sum())
        placed = next(filter(None, (packing.place(o, _EVEN_MEMORY) for o in ranked)), None)
        if placed is None:
            raise _error(space, packing, options, constraint, len(assignments))
        packing = placed[0]
        assignments.append(placed[1])
    return Solution(packing, assignments)


def _need(packing: Packing, option: Option) -> _Need:
    budget, sites, load = packing.budget, option.sites, option.loads[0]
    # The fullest site that it would have to use.
    used = -(-option.blocks // option.most_per_site)
    device = np.sort(packing.device[sites.ranks].max(axis=1))[used - 1]
    hosts = 1 if option.sharding == "table_column_wise" else len(np.unique(sites.hosts[:, 0]))
    on_a_host = -(-option.blocks // hosts)
    with_folder = packing.load_at(option, load)
    device_bytes, host_bytes = (np.atleast_2d(own).max(axis=1).min() for own in with_folder)
    amounts = [
        (
            "device_memory",
            device_bytes + (option.most_per_site - 1) * load.device.max() + option.local_bytes,
            budget.device - device,
        ),
        ("device_memory", option.local_bytes, budget.device - packing.device.max()),
        (
            "host_memory",
            host_bytes + (on_a_host - 1) * load.host.max(),
            budget.host - packing.host[sites.hosts].max(axis=1).min(),
        ),
        (
            "ssd_capacity",
            on_a_host * load.ssd.max(),
            budget.ssd - packing.ssd[sites.hosts].max(axis=1).min(),
        ),
    ]
    return max(_Need(size / max(room, 0.5), name, size, room) for name, size, room in amounts)


def _error(
    space: SearchSpace,
    packing: Packing,
    options: Sequence[Option],
    constraint: Constraint,
    before: int,
) -> CapacityError:
    option = min(options, key=lambda option: _need(packing, option).share)
    need, model = _need(packing, option), option.model
    topology = model.topology
    place = {
        "device_memory": "of device memory on a rank",
        "host_memory": "of host memory on a host",
        "ssd_capacity": "of SSD on a host",
    }[need.setting]
    taken = []
    dense = topology.rank_memory - packing.budget.device
    if need.setting == "device_memory" and dense:
        taken.append(f"{format_bytes(dense)} of dense_memory")
    if before:
        taken.append(f"the {before} tables before it" if before > 1 else "the table before it")
    after = f" after {' and '.join(taken)}" if taken else ""
    size = format_bytes(model.whole_bytes)
    ram = "device_memory" if topology.device == "cpu" else "host_memory"
    buffers = model.footprint.folder_bytes
    if option.tier == "ssd" and need.setting == ram and need.needed >= buffers:
        place += f" (an SSD folder's write buffers take {format_bytes(buffers)})"
    return CapacityError.of(
        f"Table {model.table.name!r} ({size} of weights and state) does not fit. "
        f"At best ({option.sharding}, {option.tier} tier) it needs {format_bytes(need.needed)} "
        f"{place}, and {format_bytes(need.available)} is available{after}.",
        f"Any of these would help: {'; '.join(_remedies(space, option, constraint, need))}.",
    )


def _remedies(space: SearchSpace, option: Option, constraint: Constraint, need: _Need) -> list[str]:
    model = option.model
    table, topology = model.table, model.topology
    remedies = []
    if constraint != Constraint():
        remedies.append("loosen the table's constraint")
    cost = model.cost(option.block(0, option.width))
    if need.setting == "device_memory":
        buffers = cost.buffer_bytes + option.local_bytes
        if table.storage is not None:
            remedies.append("give it a smaller cache")
            if option.tier == "host" and topology.device == "cpu":
                remedies.append("give it an SSD for storage, since HostMemory saves a CPU nothing")
        else:
            buffers += cost.cache_bytes
        shared = space.local_bytes.min(axis=1).sum()
        if buffers > need.needed / 4 or shared > space.empty.budget.device / 4:
            remedies.append("lower batch_size, on which its buffers depend")
        if option.tier == "device" and constraint.tier is None:
            if topology.device == "cuda" and not topology.host_memory:
                remedies.append("set the topology's host_memory, so that tables can lie there")
            if not topology.ssd_capacity:
                remedies.append("set the topology's ssd_capacity, so that tables can lie on SSD")
    if table.dtype == torch.float32:
        remedies.append("store its weights as bfloat16")
    if any(not field.per_row for field in model.fields[1:]):
        remedies.append("use a rule with less state, such as row-wise Adagrad")
    capped = need.setting == "device_memory" and topology.rank_memory < topology.device_memory
    return [*remedies, f"add hosts, or raise {'host_memory' if capped else need.setting}"]
