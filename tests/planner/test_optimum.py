"""Compares the search with one that tries everything. The two share only the cost model."""

import itertools
import random

import numpy as np
import pytest

from longtail.core.errors import CapacityError
from longtail.core.table import Table
from longtail.kernels.catalog import signature_of
from longtail.planner import Topology, Workload, plan
from longtail.planner.costs import ShardShape, TableModel, fixed_ms
from tests.planner.problems import MB, RULES


def layouts(dim, hosts, per_host):
    """Every sharding type, with the ranks of each block of columns, for widths in fours."""
    ranks = list(range(hosts * per_host))
    by_host = [ranks[at : at + per_host] for at in range(0, len(ranks), per_host)]
    yield "replicated", dim, [ranks]
    yield "row_wise", dim, [ranks]
    yield from (("table_wise", dim, [[rank]]) for rank in ranks)
    yield from (("table_row_wise", dim, [host]) for host in by_host)
    for width in range(4, dim, 4):
        blocks = -(-dim // width)
        for chosen in itertools.permutations(ranks, blocks):
            one_host = len({rank // per_host for rank in chosen}) == 1
            yield "table_column_wise" if one_host else "column_wise", width, [[r] for r in chosen]
        yield from (("grid", width, chosen) for chosen in itertools.permutations(by_host, blocks))


def usages(model):
    """A row for each layout and tier: time by rank, then device bytes, then bytes by host."""
    topology, dim = model.topology, model.table.dim
    world, rows = topology.world_size, []
    tiers = ["device", "host"] if topology.host_memory else ["device"]
    every = layouts(dim, topology.hosts, topology.devices_per_host)
    for (sharding, width, sites), tier in itertools.product(every, tiers):
        parts = 1 if sharding == "replicated" else len(sites[0])
        local_bytes, local_ms = model.local(sharding, parts, len(sites))
        row = np.repeat([local_ms, local_bytes, 0.0], [world, world, topology.hosts])
        for first, site in zip(range(0, dim, width), sites, strict=True):
            for position, rank in enumerate(site):
                count = len(range(position % parts, model.rows, parts))
                columns = min(width, dim - first)
                cached = model.least_cache_rows(count) if tier == "host" else 0
                shape = ShardShape(sharding, count, parts, columns, len(sites), tier, cached)
                cost = model.cost(shape)
                row[rank] += cost.total_ms
                row[world + rank] += cost.device_bytes + cost.buffer_bytes
                row[2 * world + rank // topology.devices_per_host] += cost.host_bytes
        rows.append(row)
    return np.unique(rows, axis=0)


def optimum(tables, rule, topology, workload):
    world = topology.world_size
    limits = np.repeat([topology.device_memory, topology.host_memory or 0], [world, topology.hosts])
    totals = np.zeros((1, 2 * world + topology.hosts))
    for table in tables:
        own = usages(TableModel(table, signature_of(table, rule), topology, workload))
        totals = (totals[:, None] + own).reshape(-1, own.shape[1])
        totals = totals[(totals[:, world:] <= limits).all(axis=1)]
    return totals[:, :world].max(axis=1).min(initial=np.inf)


def small_problem(seed):
    draw = random.Random(seed)
    hosts, per_host, count = draw.choice([(1, 2, 4), (2, 1, 4), (1, 3, 3), (2, 2, 3), (1, 4, 2)])
    tables = [
        Table(
            f"t{at}",
            draw.choice([16, 32]),
            rows=int(10 ** draw.uniform(1, 6.5)),
            features={f"t{at}": draw.choice(["sum", "sum", None])},
        )
        for at in range(count)
    ]
    size = sum(table.rows * table.dim * 4 for table in tables) / (hosts * per_host)
    topology = Topology(
        hosts,
        per_host,
        "cuda",
        size * draw.choice([0.8, 1.3, 2.2, 4, 20]) + 40 * MB,
        host_memory=draw.choice([None, 2 * size]) if hosts * per_host == 2 else None,
    )
    means = {table.name: draw.choice([1, 2, 5, 20]) for table in tables}
    return tables, draw.choice(RULES), topology, Workload(2048, means, dense_memory=0)


@pytest.mark.parametrize("seed", range(40))
def test_small_plans_are_within_five_percent_of_the_optimum(seed):
    problem = small_problem(seed)
    best = optimum(*problem)
    if best == np.inf:
        with pytest.raises(CapacityError):
            plan(*problem)
    else:
        made = plan(*problem)
        on_host = any(shard.tier == "host" for shard in made.shards)
        assert 0.999 * best <= made.step_ms - fixed_ms(made.topology, on_host) <= 1.05 * best
