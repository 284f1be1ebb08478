from collections import Counter

import numpy as np
import pytest

from longtail.core.errors import CapacityError
from longtail.planner import Plan, plan
from tests.planner.problems import random_problem


def assert_within_budgets(made):
    topology = made.topology
    device = Counter(dict.fromkeys(range(made.world_size), made.dense_bytes))
    host, ssd = Counter(), Counter()
    for shard in made.shards:
        device[shard.rank] += shard.device_bytes + shard.buffer_bytes
        host[shard.rank // topology.devices_per_host] += shard.host_bytes
        ssd[shard.rank // topology.devices_per_host] += shard.ssd_bytes
    fullest = max(device.values()) + sum(table.local_bytes for table in made.tables)
    assert fullest == max(stats.total_device_bytes for stats in made.rank_stats())
    assert fullest <= topology.device_memory
    if topology.host_memory is not None:
        assert max(host.values()) <= topology.host_memory
        assert (
            topology.device != "cpu" or fullest * topology.devices_per_host <= topology.host_memory
        )
    if topology.ssd_capacity is not None:
        assert max(ssd.values()) <= topology.ssd_capacity


def assert_covered(table, shards, world):
    ids = np.arange(min(table.rows, 61))
    copies = np.zeros((len(ids), table.dim), int)
    for s in shards:
        copies[ids % s.parts == s.part, s.first_column : s.first_column + s.columns] += 1
    wanted = world if shards[0].sharding == "replicated" else 1
    assert (copies == wanted).all()
    assert sum(s.rows * s.columns for s in shards) == wanted * table.rows * table.dim


def assert_obeyed(constraint, shards, topology):
    for shard in shards:
        assert constraint.sharding in (None, shard.sharding)
        assert constraint.ranks is None or shard.rank in constraint.ranks
        same_memory = topology.device == "cpu" and constraint.tier == "host"
        assert shard.tier == "device" if same_memory else constraint.tier in (None, shard.tier)
    if constraint.shard_dim:
        dim = shards[-1].first_column + shards[-1].columns
        assert {s.first_column for s in shards} == set(range(0, dim, constraint.shard_dim))


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.full) for seed in (60, 80, 100)]


@pytest.mark.parametrize("first_seed", [0, 20, 40, *MORE_SEEDS])
def test_random_plans_keep_every_promise(first_seed):
    planned = 0
    for seed in range(first_seed, first_seed + 20):
        problem = random_problem(seed)
        try:
            made = plan(*problem)
        except CapacityError:
            continue
        planned += 1
        assert_within_budgets(made)
        made.check(problem.tables, problem.topology.world_size)
        assert Plan.from_json(made.to_json()) == made
        per_host, stats = made.topology.devices_per_host, made.table_stats()
        for table in made.tables:
            shards = [shard for shard in made.shards if shard.table == table.name]
            assert_covered(table, shards, made.world_size)
            if shards[0].sharding.startswith("table_"):
                assert len({shard.rank // per_host for shard in shards}) == 1
                assert len({rank // per_host for rank in stats[table.name].ranks}) == 1
            if table.name in problem.constraints:
                assert_obeyed(problem.constraints[table.name], shards, made.topology)
            elif shards[0].tier != "device":
                room = {"host": made.topology.host_memory, "ssd": made.topology.ssd_capacity}
                assert room[shards[0].tier]
    assert planned >= 8


def test_the_same_input_gives_the_same_plan():
    def outcome(seed):
        try:
            return plan(*random_problem(seed)).to_json()
        except CapacityError as error:
            return str(error)

    seeds = range(6)
    assert [outcome(seed) for seed in seeds] == [outcome(seed) for seed in reversed(seeds)][::-1]
