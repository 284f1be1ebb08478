"""ASGD's arithmetic, against torch's and against the rule written out."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing import assert_close

from longtail.core.errors import InputError
from longtail.optim import ASGD
from tests.optim.helpers import DEVICES, SETTINGS, assert_same_run, every_mode, make_params, run


@every_mode
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "extra",
    [{}, {"maximize": True}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "maximize": True}],
    ids=lambda extra: "+".join(extra) or "plain",
)
def test_matches_torch_over_100_steps_across_t0(mode, device, extra):
    ours = ASGD(make_params(device=device), **SETTINGS, **extra, **mode)
    torch_mode = mode if device == "cuda" else {"foreach": mode["foreach"]}
    theirs = torch.optim.ASGD(make_params(device=device), **SETTINGS, **extra, **torch_mode)
    for start in range(0, 100, 10):
        for optimizer in (ours, theirs):
            run(optimizer, range(start, start + 10))
        assert_same_run(ours, theirs)
    param = ours.param_groups[0]["params"][0]
    assert not torch.allclose(param, ours.state[param]["ax"], atol=1e-2)


def test_has_the_defaults_of_torch():
    assert ASGD(make_params()).defaults == torch.optim.ASGD(make_params()).defaults


@every_mode
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_matches_torch_in_other_dtypes(mode, dtype):
    ours = run(ASGD(make_params(dtype), **SETTINGS, **mode), range(50))
    assert_same_run(ours, run(torch.optim.ASGD(make_params(dtype), **SETTINGS), range(50)))


@every_mode
@pytest.mark.parametrize("device", DEVICES)
def test_each_parameter_counts_only_the_steps_in_which_it_had_a_gradient(mode, device):
    ours, theirs = (
        run(optimizer, range(100), has_grad=lambda step, index: step % (index + 1) == index)
        for optimizer in (
            ASGD(make_params(device=device), **SETTINGS, **mode),
            torch.optim.ASGD(make_params(device=device), **SETTINGS),
        )
    )
    assert_same_run(ours, theirs)
    assert [state["step"].item() for state in ours.state.values()] == [100, 50, 33, 25]


@every_mode
def test_groups_keep_their_own_settings_and_may_mix_dtypes(mode):
    def groups():
        mixed = make_params() + make_params(torch.float64)
        return [{"params": mixed}, {"params": make_params(), "lr": 0.2, "t0": 3}, {"params": []}]

    ours = run(ASGD(groups(), **SETTINGS, **mode), range(30))
    assert_same_run(ours, run(torch.optim.ASGD(groups(), **SETTINGS), range(30)))


@every_mode
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [None, (), (1,)], ids=["float", "0-dim", "1-dim"])
def test_follows_a_scheduler_as_torch_does(mode, shape):
    lr = 0.05 if shape is None else torch.full(shape, 0.05)
    ours = ASGD(make_params(), **SETTINGS | {"lr": lr}, **mode)
    theirs = torch.optim.ASGD(make_params(), **SETTINGS)
    for optimizer in (ours, theirs):
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
        for step in range(30):
            run(optimizer, [step])
            warm_up.step()
    assert_same_run(ours, theirs)


@every_mode
def test_a_change_of_lr_takes_effect_one_step_late(mode):
    param = torch.zeros((), requires_grad=True)
    param.grad = torch.ones(())
    optimizer = ASGD([param], lr=1.0, lambd=0, **mode)
    values = []
    for lr in (1.0, 10.0, 10.0):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        values.append(param.item())
    assert values == [-1, -2, -12]


@every_mode
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_parameter_is_rounded_once_and_averaged_in_float32(mode, device, dtype):
    param = torch.linspace(1, 2, 16, dtype=dtype, device=device, requires_grad=True)
    optimizer = ASGD([param], lr=2**-4, lambd=0, t0=0, **mode)
    generator = torch.Generator().manual_seed(0)
    history = []
    for _ in range(300):
        param.grad = torch.randn(16, generator=generator).to(param)
        expected = (param.detach().float() - param.grad.float() / 16).to(dtype)
        optimizer.step()
        assert torch.equal(param, expected)
        history.append(expected.double())
    # `mu` lags by a step, so the second value replaces the first.
    mean = torch.stack(history[1:]).mean(0).float()
    assert_close(optimizer.state[param]["ax"], mean, rtol=0, atol=1e-5)


@pytest.mark.parametrize("foreach", [False, True])
def test_steps_the_sharded_parameters_of_fsdp(foreach, mesh):
    plain = torch.linspace(-1, 1, 4)
    sharded = torch.nn.Parameter(distribute_tensor(plain.clone(), mesh, [Shard(0)]))
    ours = ASGD([sharded], **SETTINGS, foreach=foreach)
    theirs = torch.optim.ASGD([plain], **SETTINGS)
    for optimizer, param in ((ours, sharded), (theirs, plain)):
        for _ in range(20):
            param.grad = param.detach().cos()
            optimizer.step()
    assert_close(sharded.full_tensor(), plain)
    with ours.averaged():
        assert_close(sharded.full_tensor(), theirs.state[plain]["ax"])


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@every_mode
def test_leaves_gradients_and_grad_mode_alone(mode):
    params = make_params()
    for param in params:
        param.grad = torch.ones_like(param)
    ASGD(params, weight_decay=0.1, maximize=True, **mode).step()
    assert all(torch.equal(param.grad, torch.ones_like(param)) for param in params)
    assert torch.is_grad_enabled()


def test_calls_the_closure_with_gradients_enabled_and_returns_its_loss():
    param = torch.tensor(3.0, requires_grad=True)

    def closure():
        loss = param.square()
        loss.backward()
        return loss

    with torch.no_grad():
        assert ASGD([param], lr=0.25, lambd=0).step(closure) == 9
    assert param == 1.5


@every_mode
def test_autograd_sees_through_several_differentiable_steps(mode, float64_default):
    def train(start, lr):
        param = start.clone()
        optimizer = ASGD([param], lr, 0.1, t0=1, weight_decay=0.2, differentiable=True, **mode)
        for _ in range(4):
            param.grad = param.clone().sin()
            optimizer.step()
        return param, optimizer.state[param]["ax"]

    start = torch.tensor([0.3, -1.2], requires_grad=True)
    lr = torch.tensor(0.3, requires_grad=True)
    assert torch.autograd.gradcheck(train, (start, lr))

    param = start.detach().clone()
    theirs = torch.optim.ASGD([param], 0.3, 0.1, t0=1, weight_decay=0.2)
    for _ in range(4):
        param.grad = param.sin()
        theirs.step()
    assert_close(train(start, lr), (param, theirs.state[param]["ax"]))


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["lr", "lambd", "alpha", "weight_decay"], [-1, float("nan"), "0.1"]),
        ("lr", float("inf")),
        ("lr", torch.tensor(-1.0)),
        ("lr", torch.ones(2)),
        ("lr", torch.tensor(1)),
        ("t0", float("nan")),
        ("t0", None),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"ASGD's {name} is"):
        ASGD(make_params(), **{name: value})
    with pytest.raises(InputError, match=f"ASGD's {name} is"):
        ASGD([{"params": make_params(), name: value}])


def test_a_sparse_gradient_is_refused_before_any_parameter_moves():
    dense, table = torch.ones(2, requires_grad=True), torch.nn.Embedding(3, 2, sparse=True)
    optimizer = ASGD([{"params": [dense]}, {"params": table.parameters()}])
    (dense * table(torch.tensor(0))).sum().backward()
    with pytest.raises(InputError, match="sparse=False"):
        optimizer.step()
    assert dense.tolist() == [1, 1]
    with optimizer.averaged():
        assert dense.tolist() == [1, 1]
