"""Awkward gradients and models, DDP's options, and overflows."""

import copy
import math
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from longtail.distributed.powersgd import PowerSGD
from tests.distributed import ranks
from tests.distributed.powersgd.helpers import (
    SHAPES,
    TINY_BUCKETS,
    Planted,
    assert_same,
    attached,
    backward,
    draw,
    everyone,
    learnt,
    mean,
    watch_all_reduce,
)
from tests.saving import through_a_file


def check_nothing_to_compress():
    shapes = {"scalar": (), "vector": (300,), "small": (3, 3), "row": (1, 50), "empty": (0, 9)}
    model, hook = attached(Planted(shapes))
    for step in range(3):
        gradients = draw(step, shapes)
        assert_close(backward(model, gradients), {k: mean(v) for k, v in gradients.items()})
    assert hook.stats()["bytes_after"] == hook.stats()["bytes_before"] == 4 * 360
    hook.load_state_dict(through_a_file(hook.state_dict()))


def test_a_model_with_nothing_worth_compressing_is_averaged_exactly():
    ranks.run(2, check_nothing_to_compress)


def check_many_buckets():
    shapes = {f"p{i}": (20 + i, 21) if i % 3 else (i + 1,) for i in range(40)}
    one, _ = attached(Planted(shapes), ddp={})
    with mock.patch.object(PowerSGD, "_hook", counting_hook):
        many, hook = attached(Planted(shapes))
    for step in range(4):
        hook.buckets = 0
        with watch_all_reduce() as calls:
            result = backward(many, draw(step, shapes))
        assert [thread for _, thread in calls] == [threading.get_ident()] * 2
        assert_same(result, backward(one, draw(step, shapes)))
    assert hook.buckets > 30


def counting_hook(hook, bucket, real=PowerSGD._hook):
    hook.buckets += 1
    return real(hook, bucket)


def test_many_buckets_take_two_collectives_and_give_the_bits_of_one_bucket():
    ranks.run(3, check_many_buckets)


def check_zero_gradient():
    model, hook = attached()
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    for _ in range(2):
        assert_same(backward(model, zeros), zeros)
    assert not any(error.any() for error in hook.state_dict()["errors"].values())
    ones = {name: value + 1 for name, value in zeros.items()}
    assert_close(backward(model, ones), ones)


def test_a_zero_gradient_gives_zeros_and_later_ones_still_arrive():
    ranks.run(2, check_zero_gradient)


def check_dtypes():
    dtypes = {"wide": torch.bfloat16, "bias": torch.float16, "tall": torch.float64}
    planted = Planted()
    for name, dtype in dtypes.items():
        setattr(planted, name, nn.Parameter(torch.zeros(SHAPES[name], dtype=dtype)))
    planted.conv = nn.Parameter(planted.conv.detach().to(memory_format=torch.channels_last))
    model, hook = attached(planted)
    gradients = {k: v.to(dtypes.get(k, v.dtype)) for k, v in draw(0).items()}
    result, errors = backward(model, gradients), hook.state_dict()["errors"]
    assert errors["wide"].dtype == torch.float32
    for name, tolerance in {"wide": 1e-2, "conv": 1e-5, "tall": 1e-12}.items():
        total = result[name].flatten(1) + errors[name].mean(dim=0)
        expected = mean(gradients[name].flatten(1).to(total.dtype))
        assert_close(total, expected, rtol=0, atol=tolerance)
    assert_close(result["bias"], mean(gradients["bias"]))


def test_dtypes_and_memory_formats_can_be_mixed():
    ranks.run(2, check_dtypes)


def check_autocast():
    (model, _), (twin, _) = attached(), attached()
    with torch.autocast("cpu"):
        result = backward(model, draw(0))
    assert_same(result, backward(twin, draw(0)))


def test_autocast_does_not_reach_the_hook():
    ranks.run(2, check_autocast)


def check_sparse():
    net = nn.Sequential(nn.Embedding(50, 16, sparse=True), nn.Linear(16, 16))
    twin = DDP(copy.deepcopy(net))
    model, hook = attached(net)
    for step in range(3):
        ids = torch.tensor([step, 7, 20 + dist.get_rank()])
        for each in (model, twin):
            each.zero_grad()
            each(ids).square().sum().backward()
        assert_close(net[0].weight.grad.to_dense(), twin.module[0].weight.grad.to_dense())
    assert list(hook.state_dict()["errors"]) == ["1.weight"]


def test_sparse_gradients_are_averaged_as_ddp_does():
    ranks.run(2, check_sparse)


def check_unused():
    model, hook = attached(ddp={"find_unused_parameters": True, **TINY_BUCKETS})
    backward(model, draw(0))
    before, gradients = hook.state_dict()["errors"], draw(1)
    del gradients["wide"]
    tall = gradients["tall"] if dist.get_rank() == 0 else gradients.pop("tall") * 0
    result, after = backward(model, gradients), hook.state_dict()["errors"]
    assert "wide" not in result
    assert_same(after["wide"], before["wide"])
    assert result["tall"].any()
    assert_close(result["tall"] + after["tall"].mean(0), mean(tall) + before["tall"].mean(0))


def test_a_parameter_that_no_rank_used_keeps_its_error():
    ranks.run(2, check_unused)


def check_accumulation():
    (model, hook), (twin, _) = attached(), attached()
    for step in range(2):
        first, second = draw(2 * step), draw(2 * step + 1)
        model.zero_grad()
        with model.no_sync():
            model(first).backward()
        model(second).backward()
        expected = backward(twin, {name: first[name] + second[name] for name in SHAPES})
        assert_same({name: p.grad for name, p in model.module.named_parameters()}, expected)
    assert hook.stats()["steps"] == 2


def test_accumulated_gradients_are_compressed_once():
    ranks.run(2, check_accumulation)


def check_join():
    (model, hook), (twin, twin_hook) = attached(), attached()
    batches = [draw(step) for step in range(2 + 2 * dist.get_rank())]
    with model.join():
        results = [backward(model, batch) for batch in batches]
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    expected = [backward(twin, batch) for batch in [*batches, zeros, zeros][:4]]
    assert_same(results, expected[: len(results)])
    assert_same(hook.state_dict(), twin_hook.state_dict())


def test_a_rank_that_has_joined_counts_as_zeros():
    ranks.run(2, check_join)


class Exchange(torch.autograd.Function):
    """Stands in for sharded tables: collectives in both passes, and a marker's tiny gradient."""

    @staticmethod
    def forward(ctx, marker, seen):
        ctx.seen = seen
        return everyone(torch.ones(5)).sum()

    @staticmethod
    def backward(ctx, gradient):
        value = torch.full((7,), dist.get_rank() + 1.0)
        dist.all_reduce(value)
        ctx.seen.append(value.tolist())
        return torch.full((1,), 2.0**-60), None


class Exchanging(Planted):
    def __init__(self):
        super().__init__({**SHAPES, "marker": (1,)})
        self.seen = []

    def forward(self, gradients):
        # Each rank exchanges at another point of its backward pass, among other buckets.
        items, at = list(gradients.items()), 2 * dist.get_rank()
        loss = super().forward(dict(items[:at])) + Exchange.apply(self.marker, self.seen)
        return loss + super().forward(dict(items[at:]))


def check_other_collectives():
    model, _ = attached(Exchanging(), start_step=1)
    twin, _ = attached(Planted({**SHAPES, "marker": (1,)}), start_step=1)
    for step in range(4):
        result = backward(model, draw(step))
        assert_same(result, backward(twin, {**draw(step), "marker": torch.tensor([2.0**-60])}))
        assert result["marker"].item() * 2**60 == pytest.approx(1)
    assert model.module.seen == [[6.0] * 7] * 4


def test_a_module_with_its_own_collectives_and_a_tiny_marker_gradient():
    ranks.run(3, check_other_collectives)


def check_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    model, hook = attached(ddp={"process_group": group})
    result, state = backward(model, draw(0)), hook.state_dict()
    expected = (draw(0, rank=1)["wide"] + draw(0, rank=2)["wide"]) / 2
    assert_close(result["wide"] + state["errors"]["wide"].mean(dim=0), expected)
    hook.load_state_dict(state)
    assert_same(hook.state_dict(), state)
    dist.destroy_process_group(group)


def test_the_hook_uses_the_models_process_group():
    ranks.run(3, check_subgroup)


def check_overflow(name, value):
    model, hook = attached()
    backward(model, draw(0))
    before, gradients = learnt(hook), draw(1)
    if dist.get_rank() == 1:
        gradients[name].view(-1)[3] = value
    assert not backward(model, gradients)[name].isfinite().all()
    assert_same(learnt(hook), before)
    assert all(result.isfinite().all() for result in backward(model, draw(2)).values())


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["wide", "bias"])
def test_an_overflow_on_one_rank_shows_on_all_and_changes_no_state(name, value):
    ranks.run(2, check_overflow, name, value)


def check_grad_scaler(device):
    runs = []
    for enabled in (True, False):
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=2, enabled=enabled)
        model, hook = attached(Planted().to(device), scaler=scaler)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        scales = []
        for step in range(6):
            gradients = {name: value.to(device) for name, value in draw(step).items()}
            if step == 3 and dist.get_rank() == 0:
                gradients["tall"][5, 5] = 1e37 if enabled else math.inf
            optimizer.zero_grad()
            scaler.scale(model(gradients)).backward()
            if enabled or step != 3:
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == ([1024, 2048, 2048, 1024, 1024, 2048] if enabled else [1] * 6)
        runs.append((model.state_dict(), hook.state_dict()))
    assert_same(*runs)


def test_a_changing_loss_scale_leaves_no_trace():
    ranks.run(2, check_grad_scaler, "cpu")


@pytest.mark.gpu
def test_nccl_with_a_grad_scaler():
    ranks.run(1, check_grad_scaler, "cuda", backend="nccl")
