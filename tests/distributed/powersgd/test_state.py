"""Saving and resuming, and mistakes."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from longtail.core.errors import InputError
from longtail.distributed.powersgd import PowerSGD
from tests.distributed import ranks
from tests.distributed.powersgd.helpers import (
    SHAPES,
    Planted,
    assert_same,
    attached,
    backward,
    draw,
)
from tests.saving import through_a_file


def run_training(first, last, saved=None, *, device="cpu", early=False, **settings):
    """Train a new model, with small buckets, and return all its state."""
    net = nn.Sequential(nn.Linear(37, 51), nn.Tanh(), nn.Linear(51, 29), nn.Linear(29, 1))
    model = DDP(net.to(device), bucket_cap_mb=1e-3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    hook = PowerSGD(**{"start_step": 3, **settings})
    if not early:
        hook.attach(model)
    parts = {"model": model, "optimizer": optimizer, "hook": hook}
    for name, state in (saved or {}).items():
        parts[name].load_state_dict(state)
    if early:
        hook.attach(model)
    for step in range(first, last):
        x = draw(step, {"x": (16, 37)})["x"].to(device)
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    return {name: part.state_dict() for name, part in parts.items()}


@pytest.mark.parametrize(
    ("stop", "options"),
    [(0, {}), (2, {}), (3, {}), (5, {}), (5, {"warm_start": False}), (5, {"early": True})],
)
def test_resuming_from_rank_0_into_a_new_model_equals_the_unbroken_run(stop, options):
    # With three ranks the order of a sum matters, and a new DDP starts with other buckets.
    unbroken = ranks.run(3, run_training, 0, 8, **options)[0]
    saved = through_a_file(ranks.run(3, run_training, 0, stop, **options)[0])
    for resumed in ranks.run(3, run_training, stop, 8, saved, seed=99, **options):
        assert_same(resumed["model"], unbroken["model"])
        assert_same(resumed["hook"], unbroken["hook"])


@pytest.mark.parametrize(("old", "new"), [(2, 3), (3, 2)])
def test_another_number_of_ranks_keeps_the_mean_error(old, new):
    saved = through_a_file(ranks.run(old, run_training, 0, 6)[0])
    loaded = ranks.run(new, run_training, 6, 6, saved)[0]["hook"]
    for name in ("0.weight", "2.weight"):
        errors = saved["hook"]["errors"][name]
        assert not torch.equal(errors[0], errors[1])
        assert len(loaded["errors"][name]) == new
        assert_close(loaded["errors"][name].mean(dim=0), errors.mean(dim=0), rtol=0, atol=1e-7)
    for part in ("factors", "generator", "stats"):
        assert_same(loaded[part], saved["hook"][part])


def check_state_is_a_copy():
    (model, hook), (twin, _) = attached(), attached()
    for step in range(3):
        state = hook.state_dict()
        hook.load_state_dict(state)
        for tensor in (*state["errors"].values(), *state["factors"].values(), state["generator"]):
            tensor.fill_(1)
        assert_same(backward(model, draw(step)), backward(twin, draw(step)))


def test_saving_does_not_change_a_run_and_shares_no_memory_with_it():
    ranks.run(2, check_state_is_a_copy)


def check_compiled():
    saved = attached()[1].state_dict()
    for model in (
        DDP(torch.compile(Planted(), backend="eager")),
        torch.compile(DDP(Planted()), backend="eager"),
    ):
        assert_same(PowerSGD().attach(model).state_dict(), saved)


def test_compiling_does_not_change_the_state_dict():
    ranks.run(2, check_compiled)


def check_gpu_resume():
    def train(*args):
        torch.manual_seed(0)
        return run_training(*args, device="cuda")

    unbroken, resumed = train(0, 8), train(5, 8, through_a_file(train(0, 5)))
    assert_same(resumed["model"], unbroken["model"])
    assert_same(resumed["hook"], unbroken["hook"])


@pytest.mark.gpu
def test_nccl_resumes_bit_for_bit():
    ranks.run(1, check_gpu_resume, backend="nccl")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("matrix_rank", 0),
        ("matrix_rank", 1.5),
        ("matrix_rank", True),
        ("start_step", -1),
        ("seed", None),
        ("seed", 2**63),
        ("warm_start", "no"),
        ("min_compression", 0.5),
        ("min_compression", math.nan),
        ("min_compression", "2"),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        PowerSGD(**{name: value})


def check_bad_attachments():
    with pytest.raises(InputError, match="Wrap the model first"):
        PowerSGD().attach(Planted())
    with pytest.raises(InputError, match="Call attach"):
        PowerSGD().state_dict()
    model, hook = attached()
    with pytest.raises(InputError, match="already attached"):
        hook.attach(DDP(Planted()))
    with pytest.raises(InputError, match="already has a communication hook"):
        PowerSGD().attach(model)
    with pytest.raises(InputError, match="GradScaler, not float"):
        attached(scaler=1024.0)
    with pytest.raises(InputError, match="skip_all_reduce_unused_params=False"):
        attached(ddp={"skip_all_reduce_unused_params": True})
    with pytest.raises(InputError, match="complex parameter 'weight'"):
        attached(nn.Linear(9, 9, dtype=torch.complex64))
    with (
        mock.patch("torch._dynamo.utils.get_optimize_ddp_mode", return_value="python_reducer"),
        mock.patch("torch._inductor.config._fuse_ddp_communication", False),
        pytest.raises(InputError, match="optimize_ddp"),
    ):
        attached()
    for name in ("matrix_rank", "start_step", "seed", "min_compression"):
        with pytest.raises(InputError, match=f"{name} differs between rank 0 and rank 1"):
            attached(**{name: 1 + dist.get_rank()})


def test_bad_attachments_fail_on_every_rank():
    ranks.run(2, check_bad_attachments)


def check_bad_states():
    def saved_by(shapes=SHAPES, **settings):
        return attached(Planted(shapes), **settings)[1].state_dict()

    model, hook = attached()
    backward(model, draw(0))
    before = hook.state_dict()
    for state, message in [
        (model.state_dict(), "not a PowerSGD state dict"),
        (None, "not a PowerSGD state dict"),
        ({**saved_by(), "stats": {}}, "not a PowerSGD state dict"),
        ({**saved_by(), "version": 2}, "version 2"),
        ({**saved_by(), "generator": torch.zeros(3, dtype=torch.uint8)}, "generator .* damaged"),
        (saved_by(matrix_rank=1), "17 × 45 at matrix_rank=2"),
        (saved_by({**SHAPES, "tall": (68, 19)}), "does not fit 'tall'"),
        (saved_by({**SHAPES, "tall": (3,)}), "lacks 'tall'"),
        (saved_by({**SHAPES, "extra": (30, 30)}), "unexpected matrix 'extra'"),
    ]:
        with pytest.raises(InputError, match=message):
            hook.load_state_dict(state)
        assert_same(hook.state_dict(), before)


def test_a_state_dict_that_does_not_fit_is_refused_and_changes_nothing():
    ranks.run(2, check_bad_states)
