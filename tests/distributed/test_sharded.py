"""Sharded tables on real ranks, against one process on the same global batches."""

import copy
import dataclasses
import math
import os
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import longtail as lt
from longtail.core.block import part_of
from longtail.planner.inputs import BY_COLUMN, SHARDINGS
from tests.distributed import ranks
from tests.reference import all_rows, assert_same_bits, random_bags, random_weights

# With max_norm it takes three stages of sums over the row.
RULE = lt.rules.PartialRowwiseLAMB(0.05, eps=1e-3, weight_decay=0.1, max_norm=0.9)
ADAGRAD = lt.rules.RowwiseAdagrad(0.1, eps=1e-3)
WIDE = lt.Uniform(-0.5, 0.5)
MB = 2**20


def plan_of(tables, shardings, batch_size=4, device="cpu", **workload):
    size = dist.get_world_size()
    hosts = 2 if size == 4 else 1
    constraints = {
        table.name: lt.Constraint(sharding, table.dim // 2 if sharding in BY_COLUMN else None)
        for table, sharding in zip(tables, shardings, strict=True)
    }
    topology = lt.Topology(hosts, size // hosts, device, "8GB")
    return lt.plan(tables, RULE, topology, lt.Workload(batch_size, **workload), constraints)


def tables_like(prefix, **options):
    features = {f"{prefix} sum": "sum", f"{prefix} mean": "mean", f"{prefix} sequence": None}
    return [
        lt.Table(f"{prefix} fixed", 20, rows=4091, features=features, init=WIDE, **options),
        lt.Table(
            f"{prefix} grows",
            20,
            features={f"{prefix} any": "mean", f"{prefix} all": None},
            init=WIDE,
            **options,
        ),
    ]


def loss_of(out):
    return sum((3 * part).sin().sum() for part in out.values())


def global_batch(rng, tables, sizes, weighted):
    """The whole batch, this rank's share, and where that share lies among each feature's ids."""
    bags = random_bags(rng, tables, sum(sizes), pool_size=20)
    weights = random_weights(rng, bags) if weighted else None
    start = sum(sizes[: dist.get_rank()])
    own = slice(start, start + sizes[dist.get_rank()])
    shares = [part and {name: part[name][own] for name in part} for part in (bags, weights)]
    places = {
        name: slice(sum(map(len, all_[: own.start])), sum(map(len, all_[: own.stop])))
        for name, all_ in bags.items()
    }
    return lt.Ids.from_dict(bags, weights), lt.Ids.from_dict(*shares), own, places


def assert_trains_like_one_process(sharded, rule, steps=4, tolerance=1e-4, batches_a_step=2):
    size, rng = dist.get_world_size(), np.random.default_rng(0)
    tables = [dataclasses.replace(table, storage=None) for table in sharded.tables]
    poolings = {name: how for table in tables for name, how in table.features.items()}
    single = lt.Embeddings(tables, rule, seed=5, device=sharded.device)
    close = {"rtol": tolerance, "atol": tolerance}
    for step in range(steps):
        for part in range(batches_a_step):
            sizes = [3] * size if step == 0 else [(rank + step + part) % 4 for rank in range(size)]
            whole, own, samples, places = global_batch(rng, tables, sizes, weighted=step == 2)
            if step == 2:
                whole.weights.requires_grad_()
                own.weights.requires_grad_()
            if step % 2:
                sharded.prefetch(own)
            out, expected = sharded(own), single(whole)
            for name, how in poolings.items():
                torch.testing.assert_close(
                    out[name], expected[name][samples if how else places[name]], **close
                )
            (size * loss_of(out)).backward()
            loss_of(expected).backward()
            if step == 2:
                grads = whole.weights.grad.split(whole.offsets[:: sum(sizes)].diff().tolist())
                shares = [
                    grad[places[name]] for name, grad in zip(whole.features, grads, strict=True)
                ]
                torch.testing.assert_close(own.weights.grad / size, torch.cat(shares), **close)
        norms = [lt.clip_grad_norm_(model, 20.0) for model in (sharded, single)]
        torch.testing.assert_close(*norms, **close)
        for model in (sharded, single):
            model.optimizer.step()
            model.optimizer.param_groups[-1]["lr"] *= 0.5
            model.zero_grad()
    torch.testing.assert_close(all_rows(sharded, 20), all_rows(single, 20), **close)
    assert [own.rows for own in sharded.stats().values()] == [
        own.rows for own in single.stats().values()
    ]
    unseen = lt.Ids.from_dict({name: [[1, 2]] for name in poolings})
    torch.testing.assert_close(dict(sharded.eval()(unseen)), dict(single.eval()(unseen)), **close)


def one_type(sharding):
    tables = tables_like("t")
    plan = plan_of(tables, [sharding] * 2)
    assert_trains_like_one_process(lt.ShardedEmbeddings(tables, RULE, plan=plan, seed=5), RULE)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("size", [2, 4])
def test_each_type_equals_one_process(size, sharding):
    ranks.run(size, one_type, sharding, timeout=200)


def all_types(folder, device="cpu", shardings=SHARDINGS):
    storages = [None, lt.SSD(folder, cache="200KB"), None, lt.HostMemory(cache="200KB")]
    tables = [t for at, name in enumerate(shardings) for t in tables_like(name)]
    tables[0] = dataclasses.replace(tables[0], trainable=False)
    tables[3] = dataclasses.replace(tables[3], trainable=False)
    tables[-1] = dataclasses.replace(tables[-1], rule=ADAGRAD)
    tables = [dataclasses.replace(t, storage=storages[at // 3 % 4]) for at, t in enumerate(tables)]
    plan = plan_of(tables, [name for name in shardings for _ in range(2)], device=device)
    with lt.ShardedEmbeddings(tables, RULE, plan=plan, seed=5, device=device) as sharded:
        assert_trains_like_one_process(sharded, RULE)


@pytest.mark.parametrize("size", [2, 4])
def test_all_types_and_tiers_in_one_plan(size, tmp_path):
    ranks.run(size, all_types, tmp_path, timeout=200)
    assert (tmp_path / "rank-1" / "longtail-ssd.json").exists()


@pytest.mark.gpu
def test_on_a_gpu_under_nccl(tmp_path):
    shardings = ["table_wise", "replicated", "column_wise"]
    ranks.run(1, all_types, tmp_path, "cuda", shardings, backend="nccl", timeout=200)


def through_triton():
    from longtail.embeddings import operator
    from longtail.kernels.cuda.backend import CudaKernels

    tables, before = (
        [lt.Table("t", 20, rows=50, features={"a": "mean", "b": None}, init=WIDE)],
        operator.kernels_for,
    )
    operator.kernels_for = CudaKernels
    try:
        sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, ["column_wise"]), seed=5)
    finally:
        operator.kernels_for = before
    assert_trains_like_one_process(sharded, RULE, steps=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the Triton kernels run on the GPU here")
def test_triton_kernels_share_their_sums():
    pytest.importorskip("triton")
    ranks.run(2, through_triton, timeout=200)


def fewer_rows_than_ranks():
    tables = [lt.Table("three", 20, rows=3, features={"a": "mean", "b": None}, init=WIDE)]
    for sharding in ("row_wise", "table_wise", "column_wise"):  # The last two leave ranks idle.
        sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, [sharding]), seed=5)
        assert_trains_like_one_process(sharded, RULE)


def test_empty_shards_and_ranks_with_none():
    ranks.run(4, fewer_rows_than_ranks, timeout=200)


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
    ranks.run(2, planned_by_itself, tmp_path, timeout=200)


def planned_onto_ssd(folder):
    tables = [lt.Table("large", 20, rows=10**8, init=WIDE)]
    topology = lt.Topology(1, 2, "cpu", "1GB", ssd_capacity="1TB")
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
    planned, _ = ranks.run(2, planned_folders, tmp_path, timeout=200)
    opened = [path.parent.name.split("-")[1] for path in tmp_path.rglob("longtail-ssd.json")]
    assert planned == [opened.count("0"), opened.count("1")] == [3, 4]


def test_the_planners_ssd_tier_runs(tmp_path):
    ranks.run(2, planned_onto_ssd, tmp_path, timeout=200)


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
    ranks.run(2, planned_caches, tier, tmp_path, timeout=200)


def narrow_rows():
    """Sums of powers of two are exact in any order, so only the rounding's keys could differ."""
    table = lt.Table("t", 20, rows=64, dtype=torch.bfloat16)
    rule, ids = lt.rules.SGD(2**-14), lt.Ids.from_dict({"t": range(64)})
    single = lt.Embeddings([table], rule)
    models = [
        lt.ShardedEmbeddings([table], rule, plan=plan_of([table], [how]))
        for how in ("grid", "replicated")
    ]
    for model in (single, *models):
        for _ in range(3):
            model(ids).pooled.sum().backward()
            model.optimizer.step()
        assert_same_bits(model.read_rows("t", range(64)), single.read_rows("t", range(64)))


def test_first_values_and_rounding_do_not_depend_on_the_plan():
    ranks.run(4, narrow_rows, timeout=200)


def replica_of_this_rank():
    tables = tables_like("t")
    sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, ["replicated"] * 2), seed=5)
    assert_trains_like_one_process(sharded, RULE)
    return [list(holding.scan(10_000)) for holding in sharded._holdings()]


def test_replicas_stay_identical():
    assert_same_bits(*ranks.run(2, replica_of_this_rank, timeout=200))


def bfloat16_on_the_wire():
    tables = tables_like("t")
    plan, rule = plan_of(tables, ["row_wise", "table_wise"]), lt.rules.SGD(0.01)
    sharded = lt.ShardedEmbeddings(tables, rule, plan=plan, seed=5, exchange_dtype=torch.bfloat16)
    assert_trains_like_one_process(sharded, rule, steps=2, tolerance=0.02)


def test_rows_can_travel_as_bfloat16():
    ranks.run(2, bfloat16_on_the_wire, timeout=200)


def sent_in_a_step(sharded, ids):
    """The dtype, the bytes out and the bytes in of each all-to-all of a forward and a step."""
    calls, send = [], dist.all_to_all_single

    def counted(received, sent, *args, **kwargs):
        calls.append((sent.dtype, sent.nbytes, received.nbytes))
        return send(received, sent, *args, **kwargs)

    dist.all_to_all_single = counted
    try:
        pooled = sharded(ids).pooled
        forward = len(calls)
        pooled.sum().backward()
        sharded.optimizer.step()
    finally:
        dist.all_to_all_single = send
    return calls[:forward], calls[forward:]


def traffic():
    size, tables = dist.get_world_size(), [lt.Table("t", 20, rows=4096)]
    ids = lt.Ids.from_dict({"t": torch.arange(4096).view(256, 16)})
    for sharding in SHARDINGS:
        for dtype in (torch.float32, torch.bfloat16):
            plan = plan_of(tables, [sharding], 256, ids_per_sample={"t": 16}, output_dtype=dtype)
            sharded = lt.ShardedEmbeddings(
                tables, lt.rules.SGD(0.01), plan=plan, exchange_dtype=dtype
            )
            forward, backward = sent_in_a_step(sharded, ids)
            _, _, (_, _, ids_in), _, (wire_dtype, rows_out, _) = forward
            # A replica's own batch is counted in the plan, and never enters a collective.
            own = [s for s in plan.shards if s.rank == dist.get_rank() and sharding != "replicated"]
            assert (wire_dtype, ids_in) == (dtype, sum(shard.input_mb for shard in own) * MB)
            # The pooled sums that a rank gives to itself do not enter the collective.
            to_others = sum(shard.output_mb for shard in own) * MB * (size - 1) / size
            assert rows_out == backward[1][2] == to_others

    # Every row of this table is in every batch. What a rank sends to itself is not in sync_mb.
    few, ids = [lt.Table("t", 20, rows=16)], lt.Ids.from_dict({"t": ids.values.view(256, 16) % 16})
    for sharding in ("replicated", "column_wise", "grid"):
        plan = plan_of(few, [sharding], 256, ids_per_sample={"t": 16}, skew=0)
        _, backward = sent_in_a_step(lt.ShardedEmbeddings(few, RULE, plan=plan), ids)
        own = [shard for shard in plan.shards if shard.rank == dist.get_rank()]
        if sharding == "replicated":
            sent = (backward[3][1] + backward[4][1]) * (size - 1) / size
        else:
            sent = sum(out for dtype, out, _ in backward[2:] if dtype == torch.float32) / 2
        assert sent == pytest.approx(sum(shard.sync_mb for shard in own) * MB)

    def collectives(copies):
        tables = [t for at in range(copies * 7) for t in tables_like(str(at))]
        plan = plan_of(tables, [name for name in SHARDINGS * copies for _ in range(2)])
        ids = lt.Ids.from_dict(random_bags(np.random.default_rng(size), tables, 2))
        return list(map(len, sent_in_a_step(lt.ShardedEmbeddings(tables, RULE, plan=plan), ids)))

    assert collectives(1) == collectives(3)


@pytest.mark.parametrize("size", [2, 4])
def test_bytes_agree_with_the_plan_and_collectives_do_not_grow_with_tables(size):
    ranks.run(size, traffic, timeout=200)


class Model(nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings, self.head = embeddings, nn.Linear(60, 1)

    def forward(self, ids):
        return self.head(self.embeddings(ids).pooled.tanh()).square().sum()


def inside_ddp():
    size, rank, rng = dist.get_world_size(), dist.get_rank(), np.random.default_rng(0)
    tables = tables_like("t")
    plan = plan_of(tables, ["row_wise", "column_wise"])
    single = Model(lt.Embeddings(tables, ADAGRAD))
    sharded = Model(lt.ShardedEmbeddings(tables, ADAGRAD, plan=plan))
    wrapped = DistributedDataParallel(sharded)
    optimizers = [
        lt.optim.combine(torch.optim.SGD(model.parameters(), 0.1), model.embeddings.optimizer)
        for model in (single, sharded)
    ]
    scalers = [torch.amp.GradScaler("cpu", init_scale=2.0**10) for _ in range(2)]
    for step in range(4):
        first, second = (global_batch(rng, tables, sizes, False) for sizes in ([2, 3], [step, 0]))
        scalers[0].scale(single(first[0]) + single(second[0])).backward()
        with wrapped.no_sync():
            scalers[1].scale(size * wrapped(first[1])).backward()
        scalers[1].scale(size * wrapped(second[1])).backward()
        if step == 1:  # In one rank's table gradient only: the dense gradients are all finite.
            for model, scaler in zip((single, sharded), scalers, strict=True):
                pooled = model.embeddings(first[1]).pooled
                scaler.scale(
                    pooled.sum() * (1 if model is sharded and rank else math.inf)
                ).backward()
        for model, optimizer, scaler in zip((single, wrapped), optimizers, scalers, strict=True):
            scaler.unscale_(optimizer)
            lt.clip_grad_norm_(model, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [scaler.get_scale() for scaler in scalers] == [2**9, 2**9]
    torch.testing.assert_close(sharded.head.state_dict(), single.head.state_dict())
    torch.testing.assert_close(all_rows(sharded.embeddings, 20), all_rows(single.embeddings, 20))

    with pytest.raises(lt.InputError, match=r"longtail\.ShardedEmbeddings"):
        DistributedDataParallel(single)(first[1])
    DistributedDataParallel(Model(lt.Embeddings(tables, None)))(first[1]).backward()


def test_ddp_with_accumulation_clipping_and_an_overflow_on_one_rank():
    ranks.run(2, inside_ddp, timeout=200)


def row_access():
    rank, table = dist.get_rank(), lt.Table("t", 20, track_usage=True)
    for sharding in ("grid", "replicated"):
        sharded = lt.ShardedEmbeddings([table], ADAGRAD, plan=plan_of([table], [sharding]))
        sharded.write_rows(
            "t", [-1, rank], torch.arange(20.0) + torch.tensor([[100.0], [0]]) * (rank + 1)
        )
        rows = sharded.read_rows("t", [-1, 3][:rank])
        expected = torch.arange(20.0) + torch.tensor([[100.0], [0]])
        assert_same_bits(rows["weight"], expected[:rank])
        assert rows["uses"].tolist() == [1, 1][:rank]
        sharded(lt.Ids.from_dict({"t": [2]})).pooled.sum().backward()
        sharded.optimizer.step()
        assert sharded.prune("t", min_uses=2).tolist() == [-1, 0, 1, 3]
        assert sharded.stats()["t"].rows == 1
    for action in (sharded.state_dict, lambda: copy.deepcopy(sharded)):
        with pytest.raises(lt.InputError, match=r"longtail\.save"):
            action()


def test_rows_are_read_written_and_pruned_together():
    ranks.run(4, row_access, timeout=200)


def mistakes(folder):
    rank, tables = dist.get_rank(), [lt.Table("t", 20, rows=50)]
    plan = plan_of(tables, ["row_wise"])
    for name, options in {
        "tables": {"tables": [lt.Table("t", 20, rows=50 + rank)]},
        "rules": {"rule": lt.rules.SGD(0.1 + rank)},
        "seeds": {"seed": rank},
        "plans": {"plan": plan if rank else plan_of(tables, ["table_wise"])},
    }.items():
        with pytest.raises(lt.InputError, match=f"Ranks 0 and 1 were given different {name}"):
            lt.ShardedEmbeddings(**{"tables": tables, "rule": RULE, **options})

    sharded, good = lt.ShardedEmbeddings(tables, RULE, plan=plan), lt.Ids.from_dict({"t": [rank]})
    with pytest.raises(lt.IdError, match="'t' has the id 50"):
        sharded(lt.Ids.from_dict({"t": [49 + rank]}))
    with pytest.raises(lt.InputError, match="offsets"):
        sharded(good if rank else lt.Ids(["t"], torch.tensor([1]), torch.tensor([0, 7])))
    with pytest.raises(lt.PeerError, match="not making the same call"):
        sharded.prefetch(good) if rank else sharded(good)
    with pytest.raises(lt.IdError, match="no id 50"):
        sharded.read_rows("t", [49 + rank])

    sharded.prefetch(good)
    good.values += 2 * rank  # Only a hint: one rank comes back with other ids.
    assert_same_bits(sharded(good).pooled.detach(), sharded.read_rows("t", good.values)["weight"])

    tiny = [lt.Table("t", 20, rows=50, storage=lt.SSD(folder, cache="2KB"))]
    with pytest.raises(lt.CapacityError, match="distinct rows"):
        lt.ShardedEmbeddings(tiny, RULE)(lt.Ids.from_dict({"t": range(0, 50, 2)}))


def test_one_ranks_mistake_raises_on_all_and_they_can_go_on(tmp_path):
    ranks.run(2, mistakes, tmp_path, timeout=200)


def one_rank_dies():
    sharded = lt.ShardedEmbeddings([lt.Table("t", 20, rows=50)], RULE)
    if dist.get_rank():
        os._exit(3)
    sharded(lt.Ids.from_dict({"t": [1]}))


def test_a_dead_rank_ends_the_others_with_a_message(monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 30)
    with pytest.raises(ranks.RankError) as error:
        ranks.run(2, one_rank_dies, timeout=200)
    assert "PeerError: Lost touch with another rank" in error.value.failures[0]


def test_it_says_when_there_is_no_process_group():
    with pytest.raises(lt.InputError, match="init_process_group"):
        lt.ShardedEmbeddings([lt.Table("t", 20)], RULE)


def test_the_part_of_a_growing_tables_id_is_pinned():
    ids = torch.tensor([0, 1, 2, -1, 2**63 - 1, -(2**63), 12345678901])
    assert part_of(ids, 1000, grows=True).tolist() == [0, 320, 516, 449, 711, 738, 231]
