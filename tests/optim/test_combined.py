"""`combine`, over torch's optimizers and one that behaves like the tables'."""

import copy
import pickle

import pytest
import torch
from torch.optim import SGD, Adam, lr_scheduler

from longtail.core.errors import InputError, NonFiniteGradientError
from longtail.optim import ASGD, combine
from tests.optim.helpers import SETTINGS, assert_same_run, gradients, make_params, params_of, run
from tests.saving import through_a_file


class WatchedGroup(dict):
    """A param group that notices writes."""

    last_write = None

    def __setitem__(self, name, value):
        self.last_write = (name, value)
        super().__setitem__(name, value)


class Picky(SGD):
    """May refuse a step, claims to handle loss scaling, and has a group without parameters."""

    _step_supports_amp_scaling = True
    answer = True
    asked = 0

    def __init__(self, params):
        super().__init__([WatchedGroup(params=params), WatchedGroup(params=[])], lr=0.1)

    def accepts_step(self):
        self.asked += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def build():
    return combine(Adam(make_params()), ASGD(make_params(), **SETTINGS), Picky(make_params()))


def test_a_step_equals_stepping_each_member():
    joint, apart = build(), build()
    run(apart, range(20), step_with=lambda: [member.step() for member in apart.optimizers])
    assert isinstance(joint, torch.optim.Optimizer)
    assert_same_run(run(joint, range(20)), apart, tolerance=0)
    assert not torch.equal(params_of(joint)[-1], make_params()[-1])


@pytest.mark.parametrize("refuser", [0, 1])
@pytest.mark.parametrize("nested", [False, True])
def test_one_refusal_stops_all_and_everyone_is_asked(refuser, nested):
    picky = [Picky(make_params()), Picky(make_params())]
    joint = combine(Adam(make_params()), *([combine(*picky)] if nested else picky))
    before = copy.deepcopy(joint)
    picky[refuser].answer = False
    assert_same_run(run(joint, range(1)), before, tolerance=0)
    assert [member.asked for member in picky] == [1, 1]


def test_an_error_from_a_member_comes_before_any_step():
    joint = build()
    joint.optimizers[-1].answer = NonFiniteGradientError("NaN")
    with pytest.raises(NonFiniteGradientError):
        run(joint, range(1))
    assert_same_run(joint, build(), tolerance=0)


def test_the_closure_runs_once_before_members_are_asked():
    first, second = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
    picky = Picky([second])
    asked_at_call = []

    def closure():
        asked_at_call.append(picky.asked)
        loss = first * second
        loss.backward()
        return loss

    with torch.no_grad():
        assert combine(SGD([first], lr=1), picky).step(closure) == 6
    assert asked_at_call == [0]
    assert [first.item(), second.item()] == pytest.approx([-1, 2.8])


@pytest.mark.parametrize("overflowing", [0, -1])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_all_and_skips_all(overflowing, unscale_first):
    joint = build()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(3):
        joint.zero_grad()
        pairs = zip(params_of(joint), gradients(joint, step), strict=True)
        scaler.scale(sum((param * grad).sum() for param, grad in pairs)).backward()
        if step == 1:
            params_of(joint)[overflowing].grad[0, 0] = torch.inf
        if unscale_first:
            scaler.unscale_(joint)
        scaler.step(joint)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_same_run(joint, run(build(), [0, 2]), tolerance=0)


@pytest.mark.filterwarnings("error")
def test_a_scheduler_writes_to_the_members_own_groups():
    joint = build()
    scheduler = lr_scheduler.ExponentialLR(joint, 0.5)
    run(joint, range(1))
    scheduler.step()
    rates = [group["lr"] for member in joint.optimizers for group in member.param_groups]
    assert rates == [0.0005, 0.025, 0.05, 0.05]
    assert joint.optimizers[-1].param_groups[-1].last_write == ("lr", 0.05)


def test_momentum_can_be_cycled_only_if_every_member_has_it():
    joint = combine(Adam(make_params()), Adam(make_params()))
    lr_scheduler.OneCycleLR(joint, max_lr=0.1, total_steps=10, max_momentum=0.97)
    assert [member.param_groups[0]["betas"][0] for member in joint.optimizers] == [0.97, 0.97]
    with pytest.raises(ValueError, match="momentum"):
        lr_scheduler.OneCycleLR(build(), max_lr=0.1, total_steps=10)


def test_groups_follow_a_member_that_loads_or_grows():
    joint = build()
    adam = joint.optimizers[0]
    adam.load_state_dict(adam.state_dict())
    adam.add_param_group({"params": make_params()})
    own = [id(group) for member in joint.optimizers for group in member.param_groups]
    assert [id(group) for group in joint.param_groups] == own
    assert len(own) == 5
    with pytest.raises(InputError, match="on that member"):
        joint.add_param_group({"params": make_params()})


def test_state_is_a_view_of_the_members():
    joint = build()
    asgd = joint.optimizers[1]
    param = params_of(asgd)[0]
    assert param not in joint.state
    assert joint.state.get(param) is None
    assert not joint.state
    joint.state[param]["note"] = 1
    assert asgd.state[param] == {"note": 1}
    del joint.state[param]
    run(joint, range(1))
    assert len(joint.state) == len(list(joint.state)) == 8
    assert joint.state[param] is asgd.state[param]
    joint.state[param] = replacement = {}
    assert asgd.state[param] is replacement
    with pytest.raises(KeyError):
        joint.state[torch.zeros(1)]


def test_zero_grad_reaches_every_member():
    joint = run(build(), range(1))
    joint.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params_of(joint))
    joint.zero_grad()
    assert all(param.grad is None for param in params_of(joint))


def test_loaded_copied_and_unpickled_runs_go_on_as_the_original():
    joint = build()
    lr_scheduler.ConstantLR(joint, 0.5)
    run(joint, range(20))
    loaded = build()
    loaded.load_state_dict(through_a_file(joint.state_dict()))
    for param, trained in zip(params_of(loaded), params_of(joint), strict=True):
        param.detach().copy_(trained.detach())
    resumed = [loaded, copy.deepcopy(joint), pickle.loads(pickle.dumps(joint))]
    run(joint, range(20, 30))
    for optimizer in resumed:
        assert_same_run(run(optimizer, range(20, 30)), joint, tolerance=0)


def test_a_state_dict_that_one_member_refuses_changes_none():
    joint = run(build(), range(3))
    other = combine(Adam(make_params(), lr=1), Adam(make_params()), Picky(make_params()))
    with pytest.raises(InputError, match=r"Optimizer 1 \(ASGD\).*same order"):
        joint.load_state_dict(run(other, range(1)).state_dict())
    with pytest.raises(InputError, match="holds 0 combined optimizers, not 3"):
        joint.load_state_dict(Adam(make_params()).state_dict())
    assert_same_run(run(joint, range(3, 6)), run(build(), range(6)), tolerance=0)


def test_hooks_run_as_on_any_optimizer():
    joint = build()
    calls = []
    joint.register_step_pre_hook(lambda *_: calls.append("step"))
    joint.optimizers[0].register_step_post_hook(lambda *_: calls.append("member stepped"))
    joint.register_state_dict_pre_hook(lambda _: calls.append("save"))
    joint.register_state_dict_post_hook(lambda _, saved: {"inner": saved})
    joint.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    joint.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    joint.load_state_dict(run(joint, range(1)).state_dict())
    assert calls == ["step", "member stepped", "save", "loaded"]


@pytest.mark.parametrize(
    ("make_members", "message"),
    [
        (lambda params: [], "no optimizers"),
        (lambda params: [[Adam(params)]], "of type list"),
        (lambda params: [torch.optim.LBFGS(params)], "LBFGS"),
        (lambda params: [Adam(params), SGD(params[:1])], "0 and 1 .* share"),
        (lambda params: [Picky([])] * 2, "0 and 1 .* share"),
    ],
)
def test_unsuitable_members_are_refused(make_members, message):
    with pytest.raises(InputError, match=message):
        combine(*make_members(make_params()))
