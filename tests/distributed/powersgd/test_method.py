"""The method's invariant, its bytes and its generator."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from longtail.distributed.powersgd import PowerSGD, low_rank
from tests.distributed import ranks
from tests.distributed.powersgd.helpers import (
    COMPRESSED,
    PLAIN,
    SHAPES,
    TINY_BUCKETS,
    Planted,
    assert_same,
    attached,
    backward,
    draw,
    everyone,
    mean,
    watch_all_reduce,
)


def check_invariant(matrix_rank, warm_start, ddp):
    model, hook = attached(ddp=ddp, matrix_rank=matrix_rank, warm_start=warm_start)
    for step in range(4):
        before, gradients = hook.state_dict()["errors"], draw(step)
        result = backward(model, gradients)
        after = hook.state_dict()["errors"]
        assert list(after) == COMPRESSED
        for name in COMPRESSED:
            # [ranks, rows, columns]: gradient + earlier error - kept error
            sent = everyone(gradients[name].flatten(1)) + before[name] - after[name]
            assert_close(sent.mean(dim=0), result[name].flatten(1))
            for part in (*sent, result[name].flatten(1)):
                assert torch.linalg.matrix_rank(part, rtol=1e-4) == matrix_rank
        for name in PLAIN:
            assert_close(result[name], mean(gradients[name]))
        for value in result.values():
            assert (everyone(value) == value).all()


@pytest.mark.parametrize(
    ("world_size", "matrix_rank", "warm_start", "ddp"),
    [
        (2, 1, True, {}),
        (2, 2, False, TINY_BUCKETS),
        (3, 3, True, TINY_BUCKETS),
        (2, 2, True, {"gradient_as_bucket_view": True, **TINY_BUCKETS}),
        (2, 2, True, {"static_graph": True, **TINY_BUCKETS}),
    ],
)
def test_sent_plus_kept_error_is_gradient_plus_earlier_error(
    world_size, matrix_rank, warm_start, ddp
):
    ranks.run(world_size, check_invariant, matrix_rank, warm_start, ddp)


def check_low_rank_is_exact(size, true_rank, transposed):
    planted = Planted({"w": (40, 30)})
    if transposed:
        planted.w = nn.Parameter(torch.zeros(30, 40).T)
    model, _ = attached(planted)
    for step in range(3):
        shared = draw(step, {"w": (40, true_rank)}, rank=0)["w"]
        gradient = shared @ draw(step, {"w": (true_rank, 30)})["w"]
        result = backward(model, {"w": gradient * size})["w"]
        assert_close(result / size, mean(gradient), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("size", "true_rank", "transposed"),
    [(1, 1, False), (1, 2, False), (1, 2, True), (1e-25, 2, False), (1e25, 2, False)],
)
def test_a_gradient_of_low_rank_arrives_whole(size, true_rank, transposed):
    ranks.run(2, check_low_rank_is_exact, size, true_rank, transposed)


def run_on_one_matrix(warm_start):
    """Return what is missed of a matrix seen 12 times, over the least that rank 2 can miss."""
    model, hook = attached(Planted({"w": (40, 30)}), warm_start=warm_start)
    values = 0.7 ** torch.arange(30)
    matrix = torch.linalg.qr(torch.randn(40, 30)).Q * values
    for _ in range(12):
        error = hook.state_dict()["errors"]["w"][dist.get_rank()]
        result = backward(model, {"w": matrix - error})["w"]
    return float((matrix - result).norm() / values[2:].norm())


def test_a_warm_start_finds_the_best_approximation():
    assert ranks.run(2, run_on_one_matrix, True)[0] == pytest.approx(1, abs=1e-3)
    assert ranks.run(2, run_on_one_matrix, False)[0] > 1.02


def check_new_columns_are_found():
    model, _ = attached(Planted({"w": (20, 20)}), matrix_rank=1)
    early, late = torch.zeros(2, 20, 20)
    early[:5, :5], late[10:, 10:] = 1, 1
    backward(model, {"w": early})
    assert_close(backward(model, {"w": late})["w"], late, rtol=0, atol=0.05)


def test_a_warm_start_notices_a_gradient_in_columns_that_were_zero():
    ranks.run(2, check_new_columns_are_found)


def check_start_and_bytes():
    model, hook = attached(start_step=2)
    whole = 4 * sum(math.prod(shape) for shape in SHAPES.values())
    small = 4 * (2 * (17 + 45) + 17 + 2 * (24 + 27) + 33 + 2 * (67 + 19))
    for step, expected in enumerate([whole, whole, small, small]):
        gradients = draw(step)
        with watch_all_reduce() as calls:
            result = backward(model, gradients)
        assert sum(size for size, _ in calls) == hook.stats()["bytes_after"] == expected
        assert torch.allclose(result["wide"], mean(gradients["wide"])) == (step < 2)
    assert hook.stats() == {
        "steps": 4,
        "bytes_before": whole,
        "bytes_after": small,
        "total_bytes_before": 4 * whole,
        "total_bytes_after": 2 * whole + 2 * small,
    }


def test_compression_starts_at_start_step_and_the_bytes_are_those_sent():
    ranks.run(2, check_start_and_bytes)


def run_compressed_names(min_compression):
    planted = Planted({"small": (7, 8), "edge": (8, 8), "large": (40, 40), "frozen": (40, 40)})
    planted.frozen.requires_grad_(False)
    planted.ignored = nn.Parameter(torch.zeros(40, 40))
    DDP._set_params_and_buffers_to_ignore_for_model(planted, ["ignored"])
    return list(attached(planted, min_compression=min_compression)[1].state_dict()["errors"])


@pytest.mark.parametrize(
    ("min_compression", "names"),
    [(1, ["small", "edge", "large"]), (2, ["edge", "large"]), (10, ["large"]), (10.1, [])],
)
def test_min_compression_chooses_the_matrices(min_compression, names):
    assert ranks.run(2, run_compressed_names, min_compression)[0] == names


def run_regression():
    truth = torch.randn(32, 16)
    model = DDP(nn.Linear(32, 16))
    PowerSGD(start_step=0).attach(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
    for step in range(150):
        x = draw(step, {"x": (64, 32)})["x"]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x @ truth).backward()
        optimizer.step()
    return float((model.module.weight.detach().T - truth).norm() / truth.norm())


def test_training_reaches_a_solution_of_full_rank():
    assert max(ranks.run(2, run_regression)) < 0.01


def run_draws(shapes, seed, warm_start):
    """Return each step's `Q`s, from ranks whose global generators differ and must not move."""
    planted, starts, real = Planted(shapes), [], low_rank._starts

    def record(*args):
        starts.append(real(*args))
        return starts[-1]

    def global_state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    torch.manual_seed(dist.get_rank())
    before = global_state()
    model, hook = attached(planted, seed=seed, warm_start=warm_start)
    with mock.patch.object(low_rank, "_starts", record):
        for _ in range(5):
            backward(model, draw(0, shapes))
            hook.load_state_dict(hook.state_dict())
    assert global_state() == before
    return starts


@pytest.mark.parametrize(
    "shapes",
    [
        {"a": (30, 5)},  # torch draws fewer than 16 values by another method
        {"a": (8, 8), "b": (8, 8)},
        {"a": (30, 312)},  # as many values as the generator has words of state
        {"a": (9, 1001), "b": (500, 7), "c": (4,)},
    ],
)
def test_q_is_the_same_on_every_rank_and_new_at_every_step(shapes):
    first, *others = ranks.run(3, run_draws, shapes, 0, False)
    for other in others:
        assert_same(other, first)
    columns = [tuple(q[i, :5].tolist()) for step in first for q in step for i in range(2)]
    assert len(set(columns)) == len(columns) >= 10


def test_the_seed_decides_q():
    one, again, other = (ranks.run(2, run_draws, SHAPES, seed, True) for seed in (1, 1, 2))
    assert_same(one[0], one[1])
    assert_same(one, again)
    assert not torch.equal(one[0][0][0], other[0][0][0])


def check_gpu():
    model, hook = attached(Planted().cuda(), start_step=1)
    random_state = torch.cuda.get_rng_state()
    for step in range(4):
        before = hook.state_dict()["errors"]
        gradients = {name: value.cuda() for name, value in draw(step).items()}
        result = backward(model, gradients)
        after = hook.state_dict()["errors"]
        for name in COMPRESSED:
            sent = gradients[name].flatten(1).cpu() + before[name][0] - after[name][0]
            assert_close(result[name].flatten(1).cpu(), sent)
            assert (torch.linalg.matrix_rank(sent, rtol=1e-4) == 2) == (step >= 1)
        assert_same(result["bias"], gradients["bias"])
    assert all(m.error.is_cuda and m.factor.is_cuda for m in hook._matrices.values())
    assert_same(torch.cuda.get_rng_state(), random_state)

    zeros = {name: torch.zeros(shape, device="cuda") for name, shape in SHAPES.items()}
    assert_same(backward(attached(Planted().cuda())[0], zeros), zeros)


@pytest.mark.gpu
def test_nccl_keeps_the_invariant_on_the_device():
    ranks.run(1, check_gpu, backend="nccl")
