"""Where ASGD keeps its state, how it is saved, and the averaged weights."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from longtail.core.errors import InputError
from longtail.optim import ASGD
from tests.optim.helpers import (
    DEVICES,
    SETTINGS,
    assert_same_run,
    every_mode,
    make_params,
    params_of,
    run,
)
from tests.saving import through_a_file


def twin_params(optimizer):
    return [param.detach().clone().requires_grad_() for param in params_of(optimizer)]


def placement(optimizer):
    return [
        {name: (value.device.type, value.dtype) for name, value in optimizer.state[param].items()}
        for param in params_of(optimizer)
    ]


@every_mode
@pytest.mark.parametrize("device", [*DEVICES, "meta"])  # "meta" is a second device without a GPU.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_fresh_loaded_and_unpickled_state_have_the_same_devices_and_dtypes(mode, device, dtype):
    fresh = run(ASGD(make_params(dtype, device), **SETTINGS, **mode), range(2))
    scalar = (device if mode["capturable"] else "cpu", torch.float32)
    ax = (device, torch.float64 if dtype == torch.float64 else torch.float32)
    expected = [{"step": scalar, "eta": scalar, "mu": scalar, "ax": ax}] * 4
    assert placement(fresh) == expected
    assert placement(copy.deepcopy(fresh)) == expected
    assert placement(pickle.loads(pickle.dumps(fresh))) == expected
    for kind in (ASGD, torch.optim.ASGD):
        loaded = ASGD(make_params(dtype, device), **mode)
        loaded.load_state_dict(run(kind(make_params(dtype)), range(2)).state_dict())
        assert placement(loaded) == expected


def test_scalars_move_when_capturable_is_changed_later():
    optimizer = run(ASGD(make_params(device="meta")), range(1))
    optimizer.param_groups[0]["capturable"] = True
    capturable = ASGD(make_params(device="meta"), capturable=True)
    assert placement(run(optimizer, range(1))) == placement(run(capturable, range(1)))


@every_mode
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(mode, device, dtype):
    unbroken = run(ASGD(make_params(dtype, device), **SETTINGS, **mode), range(25))
    loaded = ASGD(twin_params(unbroken), **mode)
    loaded.load_state_dict(through_a_file(unbroken.state_dict()))
    resumed = [loaded, copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken))]
    run(unbroken, range(25, 40))
    for optimizer in resumed:
        assert_same_run(run(optimizer, range(25, 40)), unbroken, tolerance=0)


@every_mode
@pytest.mark.parametrize("device", DEVICES)
def test_state_dicts_go_to_torch_and_back(mode, device):
    first = run(ASGD(make_params(device=device), **SETTINGS, **mode), range(20))
    second = torch.optim.ASGD(twin_params(first))
    second.load_state_dict(through_a_file(first.state_dict()))
    run(second, range(20, 40))
    third = ASGD(twin_params(second), **mode)
    third.load_state_dict(through_a_file(second.state_dict()))
    run(third, range(40, 60))
    assert_same_run(third, run(torch.optim.ASGD(make_params(), **SETTINGS), range(60)))
    for optimizer in (first, third):
        assert mode.items() <= optimizer.param_groups[0].items()


def test_loading_copies_the_state():
    source = run(ASGD(make_params(), **SETTINGS), range(3))
    before = copy.deepcopy(source)
    loaded = ASGD(twin_params(source))
    loaded.load_state_dict(source.state_dict())
    run(loaded, range(3))
    assert_same_run(source, before, tolerance=0)


def test_loads_the_plain_numbers_and_fewer_settings_of_an_old_torch():
    source = run(torch.optim.ASGD(make_params(), **SETTINGS), range(20))
    saved = copy.deepcopy(source.state_dict())
    for state in saved["state"].values():
        state.update({name: state[name].item() for name in ("step", "eta", "mu")})
    for name in ("foreach", "maximize", "differentiable", "capturable"):
        del saved["param_groups"][0][name]
    loaded = ASGD(twin_params(source))
    loaded.load_state_dict(saved)
    assert_same_run(run(loaded, range(5)), run(source, range(5)))


def test_a_tensor_lr_is_loaded_in_place():
    def build(lr, rates):
        return ASGD([{"params": make_params(), **rate} for rate in rates], lr=lr)

    lr = torch.tensor(1.0)
    optimizer = build(lr, [{}, {}, {}])
    optimizer.load_state_dict(build(0.5, [{}, {"lr": 0.25}, {}]).state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25, 0.5]
    assert [group["lr"] is lr for group in optimizer.param_groups] == [True, False, True]


def test_load_hooks_see_and_shape_the_state():
    source = run(ASGD(make_params(torch.bfloat16), **SETTINGS), range(20))
    loaded = ASGD(twin_params(source))
    seen = []
    loaded.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    loaded.register_load_state_dict_post_hook(lambda optimizer: seen.append(placement(optimizer)))
    for _ in range(2):
        loaded.load_state_dict({"inner": source.state_dict()})
    assert seen == [placement(source)] * 2
    assert_same_run(loaded, source, tolerance=0)


@pytest.mark.parametrize(
    ("make_saved", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "lacks 'state'"),
        (lambda: torch.optim.Adam(make_params()), "lacks the settings"),
        (lambda: ASGD(make_params()[:2]), r"hold \[2\] parameters"),
        (lambda: run(ASGD(make_params()[::-1]), range(1)), r"has shape \(5, 3\)"),
    ],
)
def test_an_unsuitable_state_dict_is_refused_and_changes_nothing(make_saved, message):
    optimizer = run(ASGD(make_params(), **SETTINGS), range(3))
    before = copy.deepcopy(optimizer)
    with pytest.raises(InputError, match=message):
        optimizer.load_state_dict(make_saved().state_dict())
    assert_same_run(run(optimizer, range(3)), run(before, range(3)), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_averaged_swaps_the_average_in_and_training_goes_on_unchanged(dtype):
    optimizer = run(ASGD(make_params(dtype), **SETTINGS), range(40))
    undisturbed = copy.deepcopy(optimizer)
    params = params_of(optimizer)
    addresses = [param.data_ptr() for param in params]
    averages = [optimizer.state[param]["ax"].to(dtype, copy=True) for param in params]
    assert not torch.equal(params[0], averages[0])
    with torch.inference_mode(), optimizer.averaged():
        with optimizer.averaged():
            assert_close(params, averages, rtol=0, atol=0)
        assert_close(params, averages, rtol=0, atol=0)
    assert [param.data_ptr() for param in params] == addresses
    assert_same_run(run(optimizer, range(5)), run(undisturbed, range(5)), tolerance=0)


def test_averaged_leaves_a_parameter_that_never_stepped_alone():
    optimizer = run(ASGD(make_params(), **SETTINGS), range(20), lambda _, index: index != 1)
    with optimizer.averaged():
        assert torch.equal(params_of(optimizer)[1], make_params()[1])
    assert len(optimizer.state) == 3


def test_a_step_inside_averaged_is_refused_and_the_weights_come_back():
    optimizer = run(ASGD(make_params(), **SETTINGS), range(20))
    before = copy.deepcopy(optimizer)
    with pytest.raises(InputError, match="Leave the block"), optimizer.averaged():
        optimizer.step()
    assert_same_run(run(optimizer, range(1)), run(before, range(1)), tolerance=0)
