"""What sharded tables send, in how many messages, and how often a GPU's host waits."""

import dataclasses
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import longtail as lt
from longtail.distributed.dispatch import Dispatch
from longtail.planner.inputs import SHARDINGS
from tests.distributed import ranks
from tests.distributed.helpers import (
    ADAGRAD,
    RULE,
    WIDE,
    assert_trains_like_one_process,
    gloo_group,
    loss_of,
    plan_of,
    sent_in_a_step,
    tables_like,
)
from tests.reference import all_rows, assert_same_bits, random_bags
from tests.stand_in_gpu import StandInGpu

ROWS = 300
FEATURES = {"sum": "sum", "mean": "mean", "max": "max", "list": None}


def tables_of(shardings):
    return [
        lt.Table(
            f"{at}",
            10 if at == 1 else 20,
            rows=None if at % 3 == 2 else ROWS,
            features={f"{at} {name}": how for name, how in FEATURES.items()},
            init=WIDE,
            trainable=at != 1,
        )
        for at in range(len(shardings))
    ]


def batch_of(seed, tables, size, weighted):
    """Each feature's bags are short, so that its rows travel, or long, so that its sums do."""
    rng = np.random.default_rng(seed)
    names = [name for table in tables for name in table.features]
    means = rng.choice([0.7, 12, 12, 12] if seed[0] % 2 else [0.7, 0.7, 0.7, 12], (len(names), 1))
    offsets = torch.from_numpy(np.append(0, rng.poisson(means, (len(names), size)).cumsum()))
    values = torch.from_numpy(rng.zipf(1.2, int(offsets[-1])) % ROWS)
    weights = torch.from_numpy(rng.random(len(values), np.float32)) if weighted else None
    return lt.Ids(names, values, offsets, weights if weights is None else weights.requires_grad_())


def short_and_long_bags(shardings):
    rank, size, tables = dist.get_rank(), dist.get_world_size(), tables_of(shardings)
    sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, shardings))
    single, close = lt.Embeddings(tables, RULE), {"rtol": 2e-4, "atol": 2e-4}
    for step in range(6):
        sizes = [(5, 17, 3, 0)[(own + step) % (3 + step // 4)] for own in range(size)]
        batches, twins = (
            [batch_of((step, at), tables, n, (step + at) % 3 == 0) for at, n in enumerate(sizes)]
            for _ in range(2)
        )
        out, expected = sharded(batches[rank]), [single(own) for own in twins]
        torch.testing.assert_close(dict(out), dict(expected[rank]), **close)
        (size * loss_of(out)).backward()
        sum(map(loss_of, expected)).backward()
        if batches[rank].weights is not None:
            found = batches[rank].weights.grad / size
            torch.testing.assert_close(found, twins[rank].weights.grad, **close)
        for model in (sharded, single):
            model.optimizer.step()
    torch.testing.assert_close(all_rows(sharded, ROWS), all_rows(single, ROWS), **close)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_rows_and_sums_may_travel_in_any_mix(size):
    ranks.run(size, short_and_long_bags, [*SHARDINGS, "replicated", "row_wise"])


def whatever_was_prefetched():
    shardings = ["row_wise", "table_wise", "row_wise"]
    tables, rank, results = tables_of(shardings), dist.get_rank(), []
    batches = [batch_of((step, rank), tables, 9, False) for step in range(4)]
    # The right hints, none, and hints that only rank 0 keeps to.
    for hints in (batches, [], batches[::-1] if rank else batches):
        sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, shardings))
        for step, ids in enumerate(batches):
            for hint in hints[step : step + 1]:
                sharded.prefetch(hint)
            loss_of(sharded(ids)).backward()
            sharded.optimizer.step()
        results.append(all_rows(sharded, ROWS))
    assert_same_bits(results[1:], results[:1] * 2)


def test_prefetching_changes_no_bit():
    ranks.run(2, whatever_was_prefetched)


def between_hosts():
    group = gloo_group()
    for shardings in (SHARDINGS, ["table_wise"]):  # The second leaves ranks idle.
        tables = [table for name in shardings for table in tables_like(name)]
        plan = plan_of(tables, [name for name in shardings for _ in range(2)])
        sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan, seed=5, process_group=group)
        assert_trains_like_one_process(sharded, RULE)


@pytest.mark.parametrize("size", [2, 4])
def test_it_is_the_same_without_shared_memory(size):
    ranks.run(size, between_hosts)


def repeated_ids():
    table = lt.Table("t", 16, features={"item": "sum", "history": None})
    bags = {"item": torch.arange(1000) % 10, "history": torch.arange(9000).view(1000, 9) % 30}
    for sharding in ("table_wise", "row_wise"):
        sharded = lt.ShardedEmbeddings([table], ADAGRAD, plan=plan_of([table], [sharding]))
        (_, ids, rows), (_, gradients, _) = sent_in_a_step(sharded, lt.Ids.from_dict(bags))
        assert ids.bytes_out == 8 * (30 + len(sharded.plan.shards))  # and a count for each shard
        assert rows.bytes_in == gradients.bytes_out == 4 * 16 * (30 + 2)  # and a note from each


def test_each_distinct_id_of_a_table_travels_once():
    ranks.run(2, repeated_ids)


def replicas_without_gradients():
    table, ids = lt.Table("t", 16, rows=ROWS), lt.Ids.from_dict({"t": torch.arange(100)})
    sharded = lt.ShardedEmbeddings([table], ADAGRAD, plan=plan_of([table], ["replicated"]))
    sizes = []
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), mock.patch.object(sharded.comm, "carry", wraps=sharded.comm.carry) as carry:
            rows = sharded(ids).pooled.detach()
        assert_same_bits(rows, sharded.read_rows("t", ids.values)["weight"])
        sizes.append(carry.call_args_list[0].args[1][1 - dist.get_rank()])
    return sizes


def test_a_replicas_ids_travel_only_if_a_gradient_may_follow():
    assert ranks.run(2, replicas_without_gradients) == [[101, 1]] * 2  # with their count


def counting_messages():
    for copies in (1, 3):
        tables = [t for at in range(copies * 7) for t in tables_like(str(at))]
        plan = plan_of(tables, [name for name in SHARDINGS * copies for _ in range(2)])
        sharded = lt.ShardedEmbeddings(tables, lt.rules.SGD(0.01), plan=plan)
        ids = lt.Ids.from_dict(random_bags(np.random.default_rng(0), tables, 2))
        assert list(map(len, sent_in_a_step(sharded, ids))) == [3, 3]
        sharded.prefetch(ids)
        assert list(map(len, sent_in_a_step(sharded, ids))) == [2, 3]


def test_a_step_has_six_collectives_whatever_the_tables():
    ranks.run(2, counting_messages)


def overlapping():
    """Rank 1 posts its ids late, so rank 0's prefetch must not need them."""
    table = lt.Table("t", 20, rows=50)
    for group in (None, gloo_group()):
        sharded = lt.ShardedEmbeddings(
            [table], ADAGRAD, plan=plan_of([table], ["row_wise"]), process_group=group
        )
        ids, start = lt.Ids.from_dict({"t": [1, 2]}), Dispatch.__init__

        def late(*args, start=start):
            dist.barrier()
            start(*args)

        with mock.patch.object(Dispatch, "__init__", late if dist.get_rank() else start):
            sharded.prefetch(ids)
        if dist.get_rank() == 0:
            dist.barrier()
        assert_same_bits(sharded(ids).pooled.detach(), sharded.read_rows("t", [1, 2])["weight"])


def test_prefetch_returns_while_the_ids_travel():
    ranks.run(2, overlapping, timeout=60)


def after_a_step():
    tables = tables_of(shardings := ["row_wise", "replicated", "replicated"])
    sharded = lt.ShardedEmbeddings(tables, RULE, plan=plan_of(tables, shardings))
    for step in range(3):
        loss_of(sharded(batch_of((step, 0), tables, 9, False))).backward()
    gradients = [weakref.ref(own) for _, own in sharded._engine.pending.waiting()]
    sharded.optimizer.step()
    return [own() is None for own in gradients]


def test_a_step_lets_go_of_its_gradients():
    assert ranks.run(2, after_a_step) == [[True] * 3] * 2


def unreadable_weights():
    tables, group = tables_of(["row_wise"]), gloo_group()
    sharded = lt.ShardedEmbeddings(
        tables, RULE, plan=plan_of(tables, ["row_wise"]), process_group=group
    )
    bad, good = (batch_of((1, 0), tables, 9, True) for _ in range(2))
    bad.weights = bad.weights.to("meta")
    with pytest.raises(lt.InputError, match="holds no values"):
        sharded(bad if dist.get_rank() else good)
    torch.testing.assert_close(dict(sharded(good)), dict(lt.Embeddings(tables, RULE)(good)))


def test_weights_that_one_rank_cannot_read_raise_on_all():
    ranks.run(2, unreadable_weights, timeout=60)


class Model(nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        self.embeddings, self.scale = embeddings, nn.Parameter(torch.ones(1))

    def forward(self, ids):
        out, rows = self.embeddings(ids), self.embeddings.lookup("0", [[3, 0]], padding_id=0)
        return self.scale * (out.pooled.sum() + out.padded("0 list")[0].sum() + rows.sum())


def on_stand_in_gpus(all_fixed):
    shardings = ["row_wise", "table_wise", "column_wise", "replicated", "table_wise"]
    with StandInGpu(count=2) as gpu:
        torch.cuda.set_device(dist.get_rank())
        gpu.backends[dist.group.WORLD.group_name] = "nccl"
        group, tables = dist.new_group(backend="nccl"), tables_of(shardings)
        tables[0] = dataclasses.replace(tables[0], storage=lt.HostMemory(cache="1MB"))
        tables = [
            dataclasses.replace(t, dim=dim) for t, dim in zip(tables, (4, 3, 8, 4, 4), strict=True)
        ]
        if all_fixed:
            tables = [dataclasses.replace(t, rows=ROWS, storage=None) for t in tables]
        plan = plan_of(tables, shardings, device="cuda")
        sharded = lt.ShardedEmbeddings(
            tables, ADAGRAD, plan=plan, device="cuda", process_group=group
        )
        single = Model(lt.Embeddings(tables, ADAGRAD))
        model = DistributedDataParallel(Model(sharded).cuda())
        batches = [batch_of((1, rank), tables, 2, rank == 0) for rank in range(2)]
        for ids in batches[:1]:
            ids.weights.requires_grad_(False)
        for _ in range(2):
            gpu.collectives.clear()
            with gpu.counting() as waits:
                model(batches[dist.get_rank()]).backward()
                lt.clip_grad_norm_(sharded, 1.0)
                sharded.optimizer.step()
            (sum(map(single, batches)) / 2).backward()
            lt.clip_grad_norm_(single.embeddings, 1.0)
            single.embeddings.optimizer.step()
        through_nccl = [name for name, backend in gpu.collectives if backend == "nccl"]
        found = all_rows(sharded, 20), all_rows(single.embeddings, 20)
        torch.testing.assert_close(*found, check_device=False)
        sharded.close()
    return list(map(str, waits)), through_nccl


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs Triton's interpreter")
@pytest.mark.parametrize("all_fixed", [False, True])
def test_a_gpus_host_waits_once_in_a_step_and_status_stays_off_nccl(all_fixed):
    pytest.importorskip("triton")
    for waits, through_nccl in ranks.run(2, on_stand_in_gpus, all_fixed):
        assert len(waits) == 1, waits
        # For two lookups rows and gradients, and ids that no host needs. Then the weights, and
        # the blocks' sums over the row.
        assert through_nccl.count("alltoall_base_") == 2 * (2 + all_fixed) + 2


def on_a_cpu_and_a_gpu():
    with StandInGpu(), pytest.raises(lt.InputError, match="different devices"):
        lt.ShardedEmbeddings([lt.Table("t", 4)], RULE, device=("cpu", "cuda")[dist.get_rank()])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in needs Triton's interpreter")
def test_ranks_must_have_one_kind_of_device():
    pytest.importorskip("triton")
    ranks.run(2, on_a_cpu_and_a_gpu, timeout=60)
