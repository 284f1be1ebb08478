"""Sharded tables with the rest of PyTorch, and with ranks that fail or go their own way."""

import dataclasses
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import longtail as lt
from tests.distributed import ranks
from tests.distributed.helpers import (
    ADAGRAD,
    RULE,
    global_batch,
    plan_of,
    sent_in_a_step,
    tables_like,
)
from tests.reference import all_rows, assert_same_bits

LIMIT = 200
TABLES = [*tables_like("a"), *tables_like("b")]
MIXED = ["row_wise", "column_wise", "replicated", "table_wise"]


def sharded_and_single(rule=ADAGRAD):
    plan = plan_of(TABLES, MIXED)
    return lt.ShardedEmbeddings(TABLES, rule, plan=plan), lt.Embeddings(TABLES, rule)


class Losses(NamedTuple):
    dense: torch.Tensor
    tables: torch.Tensor


@dataclasses.dataclass(frozen=True)
class DenseOnly:
    dense: torch.Tensor


class Model(nn.Module):
    def __init__(self, embeddings, wrap=lambda function: function):
        super().__init__()
        torch.manual_seed(0)
        self.embeddings, self.head, self.wrap = embeddings, nn.Linear(120, 8), wrap
        # It runs first, and so comes last in backward, but DDP puts it in the first bucket.
        self.early = nn.Linear(1, 1)

    def forward(self, ids, early=True, samples=1, dense_only=False):
        start = torch.ones(1, requires_grad=True)
        dense = self.early(start).square().sum() if early else 0 * start.sum()

        def with_tables(one):
            return (one * self.head(self.embeddings(ids).pooled.tanh()).square().sum(1)).mul(
                samples
            )

        tables = self.wrap(with_tables)(start).sum()
        return DenseOnly(dense) if dense_only else Losses(dense, tables)


def assert_same_training(own_loss, whole_loss, wrap=None, prepare=None, tolerance=1e-5, **options):
    """The losses get a model and its batch. `whole_loss` gives the sum of the ranks'."""
    sharded, single = sharded_and_single()
    models, rng = [Model(sharded, *filter(None, [wrap])), Model(single)], np.random.default_rng(0)
    wrapped = DistributedDataParallel(models[0], **options)
    wrapped = prepare(wrapped) if prepare else wrapped
    for _ in range(3):
        whole, own, _, _ = global_batch(rng, TABLES, [2, 3], weighted=False)
        (2 * own_loss(wrapped, own)).backward()
        whole_loss(models[1], whole).backward()
        for model in models:
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.embeddings.optimizer.step()
            model.zero_grad()
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(all_rows(sharded, 20), all_rows(single, 20), **close)
    torch.testing.assert_close(*([*m.head.parameters(), m.early.bias] for m in models), **close)


def total(model, ids, ranks=1, **options):
    losses = model(ids, **options)
    return losses.tables + ranks * losses.dense


def attach_powersgd(model):
    lt.PowerSGD(matrix_rank=8, start_step=99).attach(model)
    return model


def a_parameter_unused_on_one_rank():
    assert_same_training(
        lambda model, ids: total(model, ids, early=dist.get_rank() == 0),
        total,
        find_unused_parameters=True,
        bucket_cap_mb=1e-6,
    )


def tables_unused_on_one_rank(prepare=None):
    for dropped in (True, False):  # by the model, or else by the loss

        def own_loss(model, ids, dropped=dropped):
            return model(ids, dense_only=dropped).dense if dist.get_rank() else total(model, ids)

        assert_same_training(
            own_loss,
            lambda model, ids: total(model, ids, 2, samples=torch.tensor([1, 1, 0, 0, 0])),
            prepare=prepare,
            find_unused_parameters=True,
        )


def tables_unused_on_one_rank_under_powersgd():
    tables_unused_on_one_rank(attach_powersgd)


def tables_unused_on_all_ranks():
    def dense(model, ids):
        return model(ids, dense_only=True).dense

    assert_same_training(dense, lambda *both: 2 * dense(*both), find_unused_parameters=True)


def as_usual(**options):
    assert_same_training(total, lambda model, ids: total(model, ids, 2), **options)


def activation_checkpointing():
    for reentrant in (False, True):
        as_usual(wrap=lambda f, how=reentrant: lambda x: checkpoint(f, x, use_reentrant=how))


def compiled():
    as_usual(prepare=lambda model: torch.compile(model, backend="aot_eager"))
    torch.compiler.reset()


def a_static_graph_and_bucket_views():
    as_usual(static_graph=True, gradient_as_bucket_view=True)


def a_hook_that_sends_float16():
    def prepare(model):
        model.register_comm_hook(None, fp16_compress_hook)
        return model

    as_usual(prepare=prepare, tolerance=0.01)


@pytest.mark.parametrize(
    "case",
    [
        a_parameter_unused_on_one_rank,
        tables_unused_on_one_rank,
        tables_unused_on_one_rank_under_powersgd,
        tables_unused_on_all_ranks,
        activation_checkpointing,
        compiled,
        a_static_graph_and_bucket_views,
        a_hook_that_sends_float16,
    ],
)
def test_inside_ddp_it_equals_one_process(case):
    ranks.run(2, case, timeout=LIMIT)


def compressed_with_a_scaler():
    model, rng = Model(sharded_and_single()[0]), np.random.default_rng(0)
    wrapped, scaler = DistributedDataParallel(model), torch.amp.GradScaler("cpu", 2.0**10)
    hook = lt.PowerSGD(1, start_step=0).attach(wrapped, scaler=scaler)
    optimizer = lt.optim.combine(
        torch.optim.SGD(model.parameters(), 0.01), model.embeddings.optimizer
    )
    for step in range(3):
        factor = float("inf") if step == 1 and dist.get_rank() else 1
        scaler.scale(
            factor * total(wrapped, global_batch(rng, TABLES, [2, 3], False)[1])
        ).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert hook.stats()["bytes_after"] < hook.stats()["bytes_before"] / 4
    assert {shard.step for shard in model.embeddings.local_shards()} == {2}
    assert scaler.get_scale() == 2**9
    return model.head.state_dict()


def test_with_powersgd_an_overflow_skips_one_step_everywhere():
    assert_same_bits(*ranks.run(2, compressed_with_a_scaler, timeout=LIMIT))


def weights_on_one_rank():
    (sharded, single), rng = sharded_and_single(), np.random.default_rng(0)
    batches = [global_batch(rng, TABLES, [2, 2], weighted)[0] for weighted in (True, False)]
    batches[0].weights.requires_grad_()
    own = batches[dist.get_rank()]
    (2 * sharded(own).pooled.sin().sum()).backward()
    found, batches[0].weights.grad = batches[0].weights.grad, None
    sum(single(ids).pooled.sin().sum() for ids in batches).backward()
    if dist.get_rank() == 0:
        torch.testing.assert_close(found / 2, batches[0].weights.grad)
    for module in (sharded, single):
        module.optimizer.step()
    torch.testing.assert_close(all_rows(sharded, 20), all_rows(single, 20))


def test_only_one_rank_may_have_weights():
    ranks.run(2, weights_on_one_rank, timeout=LIMIT)


def one_rank_runs_out():
    """Rank 0 has three batches, and rank 1 has one."""
    table, rank = lt.Table("t", 20, init=lt.Uniform(0, 0)), dist.get_rank()
    sharded = lt.ShardedEmbeddings([table], lt.rules.SGD(0.01), plan=plan_of([table], ["row_wise"]))
    batches = [lt.Ids.from_dict({"t": own}) for own in [[[0], [1], [2]], [[3], [], []]][rank]]
    for ids in batches:
        sharded.prefetch(ids)
    # The empty batches are alike, and still each prefetch is used: no ids travel in forward.
    for ids in reversed(batches):
        forward, _ = sent_in_a_step(sharded, ids)
        assert [message.dtype for message in forward] == [torch.int64, torch.float32]
    assert_same_bits(sharded.read_rows("t", range(4))["weight"], torch.full((4, 20), -0.005))


def test_a_rank_that_runs_out_passes_empty_batches_and_each_row_counts_once():
    ranks.run(2, one_rank_runs_out, timeout=LIMIT)


def stale_overflows():
    """The second backward pass finds the first one's infinities where its batch is padded."""
    (sharded, _), rng = sharded_and_single(), np.random.default_rng(0)
    full, padded = (sharded(global_batch(rng, TABLES, s, False)[1]) for s in ([3, 3], [3, 0]))
    (full.pooled.sum() * float("inf")).backward()
    sharded.zero_grad()
    padded.pooled.sum().backward()
    sharded.optimizer.step()
    assert {shard.step for shard in sharded.local_shards()} == {1}


def test_padding_never_counts_as_an_overflow():
    ranks.run(2, stale_overflows, timeout=LIMIT)


def time_outs():
    groups = dist.group.WORLD, sharded_and_single()[0]._engine.comm.group
    assert groups[0] is not groups[1]
    return [group._get_backend(torch.device("cpu")).options._timeout.seconds for group in groups]


def test_the_tables_own_group_keeps_the_users_time_out():
    assert ranks.run(2, time_outs, timeout=LIMIT) == [[ranks.START_SECONDS] * 2] * 2


def going_their_own_ways():
    rank, (sharded, _), (other, _) = dist.get_rank(), sharded_and_single(), sharded_and_single()
    ids = global_batch(np.random.default_rng(0), TABLES, [2, 3], False)[1]
    before = all_rows(sharded, 20)
    first, second = (sharded(ids).pooled.sum() for _ in range(2))
    for calls, wanted in [
        ((first.backward, sharded.optimizer.step), "step with no gradient.*loss must use"),
        ((first.backward, second.backward), "for other lookups.*loss must use"),
        (
            (lambda: sharded(ids), sharded.stats),
            "0 is in forward, and rank 1 in stats.*empty batch",
        ),
        ((lambda: sharded(ids), lambda: other(ids)), "forward of another module"),
        ((lambda: sharded(ids), torch.no_grad()(lambda: sharded(ids))), "in another mode"),
        ((lambda: sharded.prune("a grows", min_uses=rank),) * 2, "prune in another mode"),
    ]:
        with pytest.raises(lt.PeerError, match=wanted):
            calls[rank]()
        first, second = (sharded(ids).pooled.sum() for _ in range(2))
    assert_same_bits(all_rows(sharded, 20), before)


def test_ranks_that_make_different_calls_are_told_so():
    ranks.run(2, going_their_own_ways, timeout=LIMIT)


def failing_on_rank_1(target):
    """A disk that fails, or memory that runs out, inside one method."""
    full = lt.StorageError("The disk is full.")
    return mock.patch(target, side_effect=full) if dist.get_rank() else mock.MagicMock()


def failures(folder):
    operator = "longtail.embeddings.operator.Operator"
    ids = global_batch(np.random.default_rng(0), TABLES, [2, 3], False)[1]

    def fails_everywhere(target, action):
        with failing_on_rank_1(target), pytest.raises(lt.StorageError, match="disk is full"):
            action()

    on_ssd = [dataclasses.replace(table, storage=lt.SSD(folder, cache="1MB")) for table in TABLES]
    with pytest.raises(lt.StorageError) as kept, failing_on_rank_1(f"{operator}.__init__"):
        lt.ShardedEmbeddings(on_ssd, RULE)
    # The traceback is still held, and the folder that rank 0 had opened is free all the same.
    with lt.ShardedEmbeddings(on_ssd, RULE) as sharded:
        assert "disk is full" in str(kept.value)
        fails_everywhere(
            f"{operator}.prefetch_routed", lambda: [sharded.prefetch(ids), sharded(ids)]
        )
        fails_everywhere("longtail.embeddings.shards.LocalShard.stats", sharded.stats)

    for rule in (RULE, lt.rules.SGD(0.01)):  # with and without sums to share
        sharded, single = sharded_and_single(rule)
        fails_everywhere(f"{operator}.resolve", lambda m=sharded: m(ids))
        for target in (f"{operator}.resolve", "longtail.distributed.assembly.Assembly.scatter"):
            fails_everywhere(target, sharded(ids).pooled.sum().backward)
        assert not sharded.has_pending()
        assert_same_bits(all_rows(sharded, 20), all_rows(single, 20))
        sharded(ids).pooled.sum().backward()
        fails_everywhere(f"{operator}.squared_norm", lambda m=sharded: lt.clip_grad_norm_(m, 1))
        fails_everywhere(f"{operator}.step", sharded.optimizer.step)
        with pytest.raises(lt.PeerError, match="load a checkpoint"):
            sharded(ids)
        with pytest.raises(lt.PeerError, match="load a checkpoint"):
            lt.save(folder / "torn", {"tables": sharded})


def test_a_failure_on_one_rank_raises_on_all_in_every_call(tmp_path):
    ranks.run(2, failures, tmp_path, timeout=LIMIT)


def on_some_ranks():
    group, tables = dist.new_group([1]), [lt.Table("t", 20, rows=50)]
    if dist.get_rank() == 0:
        with pytest.raises(lt.InputError, match="only on that group's ranks"):
            lt.ShardedEmbeddings(tables, RULE, process_group=group)
        return
    ids, sharded = (
        lt.Ids.from_dict({"t": [1]}),
        lt.ShardedEmbeddings(tables, RULE, process_group=group),
    )
    assert_same_bits(sharded(ids).pooled.detach(), lt.Embeddings(tables, RULE)(ids).pooled.detach())


def test_it_runs_on_a_group_of_some_ranks():
    ranks.run(2, on_some_ranks, timeout=LIMIT)
