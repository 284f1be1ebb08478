"""PowerSGD on real ranks. A function whose name starts with `check` or `run` executes on each."""

import contextlib
import copy
import io
import math
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from longtail.core.errors import InputError
from longtail.distributed import low_rank
from longtail.distributed.powersgd import PowerSGD
from tests.distributed import ranks

SHAPES = {"wide": (17, 45), "bias": (17,), "conv": (24, 3, 3, 3), "thin": (1, 33), "tall": (67, 19)}
COMPRESSED = ["wide", "conv", "tall"]
PLAIN = ["bias", "thin"]
TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


class Planted(nn.Module):
    """A model whose gradients are its inputs."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, gradients):
        return sum((getattr(self, name) * value).sum() for name, value in gradients.items())


def attached(model=None, ddp=TINY_BUCKETS, scaler=None, **settings):
    model = DDP(Planted() if model is None else model, **ddp)
    return model, PowerSGD(**{"start_step": 0, **settings}).attach(model, scaler=scaler)


def draw(step, shapes=SHAPES, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def backward(model, gradients):
    model.zero_grad()
    model(gradients).backward()
    params = model.module.named_parameters()
    return {name: param.grad.clone() for name, param in params if param.grad is not None}


def everyone(tensor):
    gathered = [torch.empty_like(tensor.contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.contiguous())
    return torch.stack(gathered)


def mean(tensor):
    return everyone(tensor).mean(dim=0)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def learnt(hook):
    state = hook.state_dict()
    return {"errors": state["errors"], "factors": state["factors"]}


@contextlib.contextmanager
def watch_all_reduce():
    """Yields a list of the (bytes, thread) of each call."""
    calls, real = [], dist.all_reduce

    def all_reduce(tensor, **options):
        calls.append((tensor.nbytes, threading.get_ident()))
        return real(tensor, **options)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield calls


# The method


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


# Awkward gradients and models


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


# Overflow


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


# The generator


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


# Saving and resuming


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


# Mistakes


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


# NCCL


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


@pytest.mark.gpu
def test_nccl_with_a_grad_scaler():
    ranks.run(1, check_grad_scaler, "cuda", backend="nccl")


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
