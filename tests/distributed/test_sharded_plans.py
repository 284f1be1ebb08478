"""The plan that a module makes, and whether a plan's folders, caches and bytes come true."""

import dataclasses
import shutil

import pytest
import torch
import torch.distributed as dist

import longtail as lt
from longtail.planner.inputs import SHARDINGS
from tests.distributed import ranks
from tests.distributed.helpers import (
    ADAGRAD,
    MB,
    RULE,
    WIDE,
    assert_trains_like_one_process,
    plan_of,
    sent_in_a_step,
    tables_like,
)


def planned_by_itself(folder):
    tables = [
        *tables_like("memory"),
        *tables_like("disk", storage=lt.SSD(folder, cache="20KB")),
        *tables_like("host", storage=lt.HostMemory(cache="20KB")),
    ]
    with lt.ShardedEmbeddings(tables, RULE, seed=5) as sharded:
        assert_trains_like_one_process(sharded, RULE, batches_a_step=4)
        assert all(sharded.stats()[t.name].cache.lookups > 0 for t in tables[2:])
        tiers = {(shard.table.split()[0], shard.tier) for shard in sharded.plan.shards}
        assert tiers == {("memory", "device"), ("disk", "ssd"), ("host", "host")}
    vast = lt.Table("vast", 20, rows=2**40, storage=lt.SSD(folder / "vast", cache="20KB"))
    with lt.ShardedEmbeddings([vast], RULE) as sharded:
        assert sharded(lt.Ids.from_dict({"vast": [2**40 - 1]})).pooled.shape == (1, 20)
    with pytest.raises(lt.CapacityError, match="give the table a storage"):
        lt.ShardedEmbeddings([dataclasses.replace(vast, storage=None)], RULE)


def test_a_module_with_no_plan_makes_one(tmp_path):
    ranks.run(2, planned_by_itself, tmp_path)


def planned_onto_ssd(folder, engine):
    tables = [lt.Table("large", 20, rows=10**8, init=WIDE)]
    topology = lt.Topology(1, 2, "cpu", "2GB", ssd_capacity="1TB", ssd_engine=engine)
    plan = lt.plan(tables, RULE, topology, lt.Workload(4), {"large": lt.Constraint("row_wise")})
    with pytest.raises(lt.InputError, match="ssd=folder"):
        lt.ShardedEmbeddings(tables, RULE, plan=plan)
    for mistake in (lt.SSD(folder, cache="1MB"), True, ""):
        with pytest.raises(lt.InputError, match="give a folder's path"):
            lt.ShardedEmbeddings(tables, RULE, plan=plan, ssd=mistake)
    with lt.ShardedEmbeddings(tables, RULE, plan=plan, ssd=folder) as sharded:
        sharded(lt.Ids.from_dict({"large": [10**8 - 1]})).pooled.sum().backward()
        sharded.optimizer.step()
        assert sharded.read_rows("large", [10**8 - 1])["momentum2"] > 0
        assert sharded.stats()["large"].bytes <= sum(shard.cache_bytes for shard in plan.shards)
        assert sharded.local_shards()[0].disk.engine == engine
        own, crashed = f"rank-{dist.get_rank()}-layout-0", folder / "crashed"
        shutil.copytree(folder / own, crashed / own)
    with pytest.raises(lt.StorageError, match=r"not closed cleanly.*delete them from .*crashed"):
        lt.ShardedEmbeddings(tables, RULE, plan=plan, ssd=crashed)
    shutil.rmtree(crashed / own)
    lt.ShardedEmbeddings(tables, RULE, plan=plan, ssd=crashed).close()


def planned_folders(folder):
    dims = {"a": 10, "b": 10, "narrow": 4, "copied": 10, "own": 10}
    tables = [lt.Table(name, dim, rows=1000) for name, dim in dims.items()]
    tables[-1] = dataclasses.replace(tables[-1], storage=lt.SSD(folder / "own", cache="1MB"))
    constraints = {name: lt.Constraint("row_wise", tier="ssd") for name in dims}
    constraints["copied"] = lt.Constraint("replicated", tier="ssd")
    constraints["narrow"] = lt.Constraint("table_wise", ranks=[1], tier="ssd")
    plan = lt.plan(tables, ADAGRAD, lt.Topology(1, 2, "cuda", "1GB"), lt.Workload(4), constraints)
    lt.ShardedEmbeddings(tables, ADAGRAD, plan=plan, ssd=folder).close()
    return [stats.host_bytes // (192 << 20) for stats in plan.rank_stats()]


def test_the_plan_counts_write_buffers_for_the_folders_that_a_rank_opens(tmp_path):
    planned, _ = ranks.run(2, planned_folders, tmp_path)
    opened = [path.parent.name.split("-")[1] for path in tmp_path.rglob("longtail-ssd.json")]
    assert planned == [opened.count("0"), opened.count("1")] == [3, 4]


def test_the_planners_ssd_tier_runs(tmp_path, engine):
    ranks.run(2, planned_onto_ssd, tmp_path, engine)


def planned_caches(tier, folder):
    """The narrow table's step has far more rows than an even share of the caches would hold."""
    tables = [lt.Table("narrow", 10, rows=10**6), lt.Table("wide", 20, rows=10**6)]
    workload = lt.Workload(100, {"narrow": 100}, skew=0, dense_memory=0)
    constraints = {table.name: lt.Constraint("row_wise", tier=tier) for table in tables}
    topology = lt.Topology(1, 2, "cuda", "3.6MB")
    plan, rule = lt.plan(tables, ADAGRAD, topology, workload, constraints), ADAGRAD
    with lt.ShardedEmbeddings(tables, rule, plan=plan, ssd=folder) as sharded:
        narrow, wide = (sharded.stats()[table.name].cache.capacity for table in tables)
        assert narrow > 10 * wide
        for name, planned in plan.table_stats().items():
            assert (
                0.95 * planned.cache_bytes
                < sharded.stats()[name].bytes
                < planned.cache_bytes + 4096
            )


@pytest.mark.parametrize("tier", ["host", "ssd"])
def test_each_shard_gets_the_cache_that_the_plan_gave_it(tier, tmp_path):
    ranks.run(2, planned_caches, tier, tmp_path)


def traffic():
    size, tables = dist.get_world_size(), [lt.Table("t", 20, rows=4096)]
    ids = lt.Ids.from_dict({"t": torch.arange(4096).view(256, 16)})
    for sharding in (how for how in SHARDINGS if how != "replicated"):
        for dtype in (torch.float32, torch.bfloat16):
            plan = plan_of(tables, [sharding], 256, ids_per_sample={"t": 16}, output_dtype=dtype)
            sharded = lt.ShardedEmbeddings(
                tables, lt.rules.SGD(0.01), plan=plan, exchange_dtype=dtype
            )
            (_, asked, answers), (_, gradients, _) = sent_in_a_step(sharded, ids)
            own = [shard for shard in plan.shards if shard.rank == dist.get_rank()]
            counts_and_lengths = size * len(own) * (8 + 4 * 256)
            assert asked.bytes_in - counts_and_lengths == sum(s.input_mb for s in own) * MB
            assert answers.dtype == gradients.dtype == dtype
            rows = sum(shard.output_mb for shard in own) * MB
            assert answers.bytes_out == gradients.bytes_in == rows + size * 16 * dtype.itemsize

    # What a rank sends to itself is not in sync_mb. Every row of `few` is in every batch.
    few = [lt.Table("t", 20, rows=16)], lt.Ids.from_dict({"t": ids.values.view(256, 16) % 16})
    for sharding, (own_tables, own_ids) in [
        ("replicated", few),
        ("column_wise", (tables, ids)),
        ("grid", (tables, ids)),
    ]:
        plan = plan_of(own_tables, [sharding], 256, ids_per_sample={"t": 16}, skew=0)
        forward, backward = sent_in_a_step(
            lt.ShardedEmbeddings(own_tables, RULE, plan=plan), own_ids
        )
        own = [shard for shard in plan.shards if shard.rank == dist.get_rank()]
        if sharding == "replicated":
            sent = (forward[1].bytes_out + backward[1].bytes_out) / size - 8 - 64
            sent *= size - 1
        else:
            sent = sum(out for dtype, out, _ in backward[2:] if dtype == torch.float32) / 2
        assert sent == pytest.approx(sum(shard.sync_mb for shard in own) * MB)


@pytest.mark.parametrize("size", [2, 4])
def test_bytes_agree_with_the_plan(size):
    ranks.run(size, traffic)
