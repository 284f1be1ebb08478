"""Sharded tables on real ranks, against one process on the same global batches."""

import copy
import dataclasses
import math
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import longtail as lt
from longtail.core.block import part_of
from longtail.planner.inputs import SHARDINGS
from tests.distributed import ranks
from tests.distributed.helpers import (
    ADAGRAD,
    RULE,
    WIDE,
    assert_trains_like_one_process,
    global_batch,
    gloo_group,
    plan_of,
    tables_like,
)
from tests.embeddings import admission, calls
from tests.reference import all_rows, assert_same_bits


def one_type(sharding):
    tables = tables_like("t")
    plan = plan_of(tables, [sharding] * 2)
    assert_trains_like_one_process(lt.ShardedEmbeddings(tables, RULE, plan=plan, seed=5), RULE)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("size", [2, 4])
def test_each_type_equals_one_process(size, sharding):
    ranks.run(size, one_type, sharding)


def all_types(folder, device="cpu", shardings=SHARDINGS):
    storages = [
        None,
        lt.SSD(folder, cache="200KB", engine="log"),
        None,
        lt.HostMemory(cache="200KB"),
    ]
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
    ranks.run(size, all_types, tmp_path)
    assert (tmp_path / "rank-1" / "longtail-ssd.json").exists()


@pytest.mark.gpu
def test_on_a_gpu_under_nccl(tmp_path):
    shardings = ["table_wise", "replicated", "column_wise"]
    ranks.run(1, all_types, tmp_path, "cuda", shardings, backend="nccl")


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
    ranks.run(2, through_triton)


def fewer_rows_than_ranks():
    tables = [lt.Table("three", 20, rows=3, features={"a": "mean", "b": None}, init=WIDE)]
    for sharding in ("row_wise", "table_wise", "column_wise"):  # The last two leave ranks idle.
        sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, [sharding]), seed=5)
        assert_trains_like_one_process(sharded, RULE)


def test_empty_shards_and_ranks_with_none():
    ranks.run(4, fewer_rows_than_ranks)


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
    ranks.run(4, narrow_rows)


def replica_of_this_rank():
    tables = tables_like("t")
    sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, ["replicated"] * 2), seed=5)
    assert_trains_like_one_process(sharded, RULE)
    return [list(shard.scan(10_000)) for shard in sharded.local_shards()]


def test_replicas_stay_identical():
    assert_same_bits(*ranks.run(2, replica_of_this_rank))


def bfloat16_on_the_wire():
    tables = tables_like("t")
    plan, rule = plan_of(tables, ["row_wise", "table_wise"]), lt.rules.SGD(0.01)
    sharded = lt.ShardedEmbeddings(tables, rule, plan=plan, seed=5, exchange_dtype=torch.bfloat16)
    assert_trains_like_one_process(sharded, rule, steps=2, tolerance=0.02)


def test_rows_can_travel_as_bfloat16():
    ranks.run(2, bfloat16_on_the_wire)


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
    ranks.run(2, inside_ddp)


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
    ranks.run(4, row_access)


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
    ranks.run(2, mistakes, tmp_path)


def one_rank_dies(has_shared_memory, method):
    group = None if has_shared_memory else gloo_group()
    sharded = lt.ShardedEmbeddings([lt.Table("t", 20, rows=50)], RULE, process_group=group)
    if dist.get_rank():
        setattr(sharded.comm, method, lambda *_: os._exit(3))
    sharded(lt.Ids.from_dict({"t": [1]}))


@pytest.mark.parametrize(
    ("has_shared_memory", "method"), [(True, "borrow"), (False, "agree"), (False, "borrow")]
)
def test_a_dead_rank_ends_the_others_with_a_message(monkeypatch, has_shared_memory, method):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 30)
    with pytest.raises(ranks.RankError) as error:
        ranks.run(2, one_rank_dies, has_shared_memory, method)
    assert "PeerError: Lost touch with another rank" in error.value.failures[0]


def test_it_says_when_there_is_no_process_group():
    with pytest.raises(lt.InputError, match="init_process_group"):
        lt.ShardedEmbeddings([lt.Table("t", 20)], RULE)


def test_the_part_of_a_growing_tables_id_is_pinned():
    ids = torch.tensor([0, 1, 2, -1, 2**63 - 1, -(2**63), 12345678901])
    assert part_of(ids, 1000, grows=True).tolist() == [0, 320, 516, 449, 711, 738, 231]


def making_every_call(shardings, rows):
    tables = calls.tables_of(rows)
    plan = plan_of(tables, shardings, expected_ids={} if rows else {"item": 30, "user": 30})
    place = dist.get_rank(), dist.get_world_size()
    with lt.ShardedEmbeddings(tables, calls.RULE, plan=plan) as sharded:
        calls.assert_trains_like_plain(sharded, *place)
        learnt = (sharded.read_rows("user", range(30))["momentum2"][:, 0] > 0).nonzero()[:, 0]
        expected = list(range(30)) if rows else learnt.tolist()
        assert torch.cat(list(sharded.learnt_ids("user"))).tolist() == expected
    if rows:
        tables[0] = dataclasses.replace(tables[0], trainable=False)
        calls.assert_freezes_like_plain(lt.ShardedEmbeddings(tables, calls.RULE, plan=plan), *place)


@pytest.mark.parametrize("rows", [30, None])
@pytest.mark.parametrize(
    "shardings",
    [("row_wise", "replicated"), ("replicated", "table_wise"), ("table_wise", "column_wise")],
)
def test_every_call_trains_like_plain_pytorch(shardings, rows):
    ranks.run(2, making_every_call, shardings, rows)


def summing_rows_of_some_tables():
    """A rule with sums over the row, where a step finds nothing to do on one rank."""
    tables = [lt.Table(name, 20, rows=9, init=WIDE) for name in ("whole", "split")]
    plan = plan_of(tables, ["table_wise", "column_wise"])
    sharded, single = lt.ShardedEmbeddings(tables, RULE, plan=plan), lt.Embeddings(tables, RULE)
    for names in (["whole"], ["split", "whole", "split"], ["split"]):
        for own in (sharded, single):
            sum(own.lookup(name, [at, 5]).sin().sum() for at, name in enumerate(names)).backward()
            own.optimizer.step()
    torch.testing.assert_close(all_rows(sharded, 9), all_rows(single, 9))
    with pytest.raises(lt.PeerError, match="other lookups"):
        sharded.lookup(tables[dist.get_rank()].name, [1])


def test_a_step_may_leave_some_shards_out():
    ranks.run(2, summing_rows_of_some_tables)


def admitting_and_pruning():
    for sharding in ("row_wise", "replicated", "column_wise"):
        plan = plan_of([admission.TABLE], [sharding], expected_ids={"t": 40})
        sharded = lt.ShardedEmbeddings(
            [admission.TABLE], admission.RULE, plan=plan, seed=admission.SEED
        )
        admission.assert_admits_like_plain(sharded, dist.get_rank(), dist.get_world_size())

        table = lt.Table("t", 20, track_usage=True)
        sharded = lt.ShardedEmbeddings([table], ADAGRAD, plan=plan_of([table], [sharding]))
        for ids in (range(10), range(6, 12)):
            sharded.lookup("t", ids).sum().backward()
            sharded.optimizer.step()
        assert sharded.prune("t", max_rows=8).tolist() == [2, 3, 4, 5]
        assert next(sharded.learnt_ids("t")).tolist() == [0, 1, *range(6, 12)]


def test_ranks_admit_and_prune_the_ids_that_one_process_would():
    ranks.run(2, admitting_and_pruning)
