"""Each habit is one training loop, run on our tables and on an nn.EmbeddingBag twin."""

import math
import warnings

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint

import longtail as lt
from longtail.embeddings import pending
from tests.embeddings.twin import LR, ROWS, Ours, Twin, batch
from tests.reference import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:.*(configure_gradient_clipping|Another optimizer)")


@pytest.fixture(params=[ROWS, None], ids=["fixed", "growing"])
def same(request, real_device):
    def run(loop, steps=3, tolerance=2e-5):
        ours = Ours(real_device, request.param)
        twin, first = Twin(ours), ours.rows()
        results = []
        for model in (ours, twin):
            model.scaler = torch.amp.GradScaler(real_device, init_scale=2.0**10)
            results.append([])
            for step in range(steps):
                results[-1].append(
                    loop(model, [batch(3 * step + n, real_device) for n in range(3)], step)
                )
                model.zero_grad()
        torch.testing.assert_close(ours.values(), twin.values(), rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
        assert (ours.rows() - first).abs().max() > 100 * tolerance

    return run


def clip(model, max_norm):
    if isinstance(model, Ours):
        return lt.clip_grad_norm_(model, max_norm)
    return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def test_accumulation(same):
    def loop(model, batches, _):
        for ids in batches:
            model(ids).backward()
        model.step()

    same(loop)


def test_accumulation_is_one_update_for_a_rule_with_state(device):
    ours = Ours(device, rule=lt.rules.Adagrad(LR, eps=1e-3))
    twin = Twin(ours)
    twin.optimizers[1] = torch.optim.Adagrad(twin.bag.parameters(), LR, eps=1e-3)
    for model in (ours, twin):
        for seed in range(3):
            model(batch(seed, device, size=2 + seed, weighted=seed == 1)).backward()
        model.step()
    torch.testing.assert_close(ours.values(), twin.values())


def test_two_calls_in_one_graph(same):
    def loop(model, batches, _):
        (model(batches[0]) * model(batches[1])).backward()
        model.step()

    same(loop)


def test_retain_graph(same):
    def loop(model, batches, _):
        loss = model(batches[0])
        loss.backward(retain_graph=True)
        (0.5 * loss).backward()
        model.step()

    same(loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(same, reentrant):
    def loop(model, batches, _):
        factor = torch.ones((), device=batches[0].values.device, requires_grad=True)
        before = model(batches[1])
        inside = checkpoint(lambda x: x * model(batches[0]), factor, use_reentrant=reentrant)
        (before + inside + model(batches[2])).backward()
        model.step()

    same(loop)


def test_tensors_reused_before_the_step(same):
    def loop(model, batches, step):
        ids = batch(step, batches[0].values.device, weighted=True)
        pooled = model.pool(ids)
        grad = torch.ones_like(pooled)
        pooled.backward(grad)
        for tensor in (ids.values, ids.offsets, ids.weights, grad):
            tensor.fill_(-7)
        model.step()

    same(loop)


def test_weights_that_learn(same):
    def loop(model, batches, step):
        ids = batch(step, batches[0].values.device, weighted=True)
        ids.weights.requires_grad_()
        model(ids).backward()
        model.step()
        return ids.weights.grad

    same(loop)


@pytest.mark.parametrize("how", ["model", "model to zero", "optimizers", "dense optimizer"])
def test_zero_grad_drops_what_waits(same, how):
    def loop(model, batches, _):
        model(batches[0]).backward()
        if how.startswith("model"):
            model.zero_grad(set_to_none=how == "model")
        elif how == "optimizers" or isinstance(model, Twin):
            for optimizer in model.optimizers:
                optimizer.zero_grad()
        else:
            model.optimizers[0].zero_grad()
        model(batches[1]).backward()
        model.step()

    same(loop)


def test_zero_grad_between_forward_and_backward(same):
    def loop(model, batches, _):
        model(batches[0]).backward()
        loss = model(batches[1])
        model.zero_grad()
        loss.backward()
        model.step()

    same(loop)


def test_autograd_grad_leaves_nothing_for_the_step(same):
    def loop(model, batches, _):
        torch.autograd.grad(model(batches[0]), list(model.parameters()))
        model(batches[1]).backward()
        model.step()

    same(loop)


def test_a_step_between_forward_and_backward(same):
    def loop(model, batches, _):
        early, late = model.pool(batches[0]), model.pool(batches[1])
        for pooled in (early, late):
            pooled.sum().backward()
            model.step()
            model.zero_grad()

    same(loop)


def test_a_closure(same):
    def loop(model, batches, _):
        def closure():
            loss = model(batches[0])
            loss.backward()
            return loss.detach()

        return model.optimizers[1].step(closure)

    same(loop)


def test_autocast(same):
    def loop(model, batches, _):
        with torch.autocast(batches[0].values.device.type, torch.bfloat16):
            assert model.pool(batches[0]).dtype == torch.float32
            loss = model(batches[0])
        loss.backward()
        model.step()

    same(loop, tolerance=1e-4)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("combined", [False, True])
def test_grad_scaler_skips_a_step_that_overflows(same, clips, combined):
    def loop(model, batches, step):
        optimizers = [lt.optim.combine(*model.optimizers)] if combined else model.optimizers
        model.scaler.scale(model(batches[0]) * (1e38 if step == 1 else 1)).backward()
        model.scaler.scale(model(batches[1])).backward()
        if clips:
            for optimizer in optimizers:
                model.scaler.unscale_(optimizer)
            clip(model, 1.0)
        for optimizer in optimizers:
            model.scaler.step(optimizer)
        model.scaler.update()
        assert model.scaler.get_scale() == 2 ** (10 if step == 0 else 9)

    same(loop)


@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clipping_covers_dense_and_table_gradients(same, max_norm):
    def loop(model, batches, _):
        model(batches[0]).backward()
        norms = [clip(model, max_norm)]
        model(batches[1]).backward()  # What came before stays clipped, and this does not.
        norms += [clip(model, 4 * max_norm), clip(model, math.inf)]
        model.step()
        return norms

    same(loop)


@pytest.mark.parametrize("combined", [False, True])
def test_schedulers(same, combined):
    def loop(model, batches, step):
        if step == 0:
            own = [lt.optim.combine(*model.optimizers)] if combined else model.optimizers
            model.schedules = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in own]
        model(batches[0]).backward()
        for schedule in model.schedules:
            schedule.optimizer.step()
            schedule.step()

    same(loop)


def test_hooks_and_the_profiler_see_each_step_once():
    model, seen = Ours("cpu"), []
    optimizer = model.embeddings.optimizer

    def step():
        before = model.rows()
        assert optimizer.step(lambda: model(batch(0, "cpu")).backward() or 7) == 7
        assert not torch.equal(model.rows(), before)

    registers = [
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ]
    for register in registers:
        with register(lambda own, *_: seen.append(own)):
            step()
    assert seen == [optimizer] * 4
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert sum(event.name.startswith("Optimizer.step#") for event in profile.events()) == 1


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_combined_optimizers_all_refuse_a_bad_table_gradient(real_device, action):
    ours = Ours(real_device)
    before = {name: value.clone() for name, value in ours.values().items()}
    ours.embeddings.optimizer.on_nonfinite = action
    (ours(batch(0, real_device)) + math.inf * ours.pool(batch(1, real_device)).sum()).backward()
    if action == "raise":
        with pytest.raises(lt.NonFiniteGradientError):
            lt.optim.combine(*ours.optimizers).step()
    else:
        lt.optim.combine(*ours.optimizers).step()
    assert_same_bits(ours.values(), before)


def test_a_step_after_the_models_zero_grad_says_so(real_device):
    ours = Ours(real_device)
    before = ours.rows()
    ours(batch(0, real_device)).backward()
    ours.zero_grad()
    with pytest.warns(UserWarning, match="The tables did not step"):
        ours.embeddings.optimizer.step()
    assert_same_bits(ours.rows(), before)


def test_gradients_that_pile_up_give_one_warning(monkeypatch):
    monkeypatch.setattr(pending, "PILE_UP", 3)
    ours = Ours("cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(9):
            ours(batch(seed, "cpu")).backward()
    assert ["call that, or freeze" in str(warning.message) for warning in caught] == [True]


def test_a_loop_that_never_steps_the_tables_is_warned_of_at_once():
    ours = Ours("cpu")
    dense = ours.optimizers[0]

    def loop():
        for seed in range(3):
            ours(batch(seed, "cpu")).backward()
            dense.step()
            dense.zero_grad()

    with pytest.warns(UserWarning, match="learn only in embeddings.optimizer.step"):
        loop()


@pytest.mark.parametrize("how", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_clipping_that_cannot_see_the_tables_is_warned_of(how):
    """Lightning clips the parameters that it finds in the optimizer."""
    ours = Ours("cpu")
    optimizer = lt.optim.combine(*ours.optimizers)
    ours(batch(0, "cpu")).backward()
    how([own for group in optimizer.param_groups for own in group["params"]], 1.0)
    with pytest.warns(UserWarning, match="configure_gradient_clipping"):
        optimizer.step()


def test_requires_grad_false_freezes_the_tables():
    ours = Ours("cpu")
    before = ours.rows()
    ours.embeddings.requires_grad_(False)
    ours(batch(0, "cpu")).backward()
    ours.step()
    assert_same_bits(ours.rows(), before)


def test_a_feature_first_read_under_no_grad_still_trains():
    ours = Ours("cpu")
    out = ours.embeddings(batch(0, "cpu"))
    with torch.no_grad():
        out["a"].mean()
    assert out["a"].requires_grad


def test_inference_mode_leaves_the_module_trainable(real_device):
    with torch.inference_mode():
        embeddings = lt.Embeddings([lt.Table("a", 10)], lt.rules.SGD(1), device=real_device)
        embeddings.write_rows("a", range(1000), torch.ones(1000, 10))
        embeddings(batch(0, real_device))
    embeddings(lt.Ids.from_dict({"a": [1]})).pooled.sum().backward()
    embeddings.optimizer.step()
    embeddings.write_rows("a", [2], torch.zeros(1, 10))
    assert embeddings.read_rows("a", [0, 1, 2])["weight"][:, 0].tolist() == [1, 0, 0]


def test_gradients_from_autograd_grad_are_freed_and_a_step_says_so():
    ours = Ours("cpu")
    parameters = list(ours.parameters())
    for parameter, grad in zip(
        parameters, torch.autograd.grad(ours(batch(0, "cpu")), parameters), strict=True
    ):
        parameter.grad = grad
    assert ours.embeddings._engine.pending._arriving == []
    with pytest.warns(UserWarning, match=r"through torch\.autograd\.grad"):
        ours.step()


def test_the_largest_loss_scale_still_trains():
    scaled, plain = Ours("cpu"), Ours("cpu")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**120)
    scaler.scale(scaled(batch(0, "cpu"))).backward()
    for optimizer in scaled.optimizers:
        scaler.step(optimizer)
    plain(batch(0, "cpu")).backward()
    plain.step()
    torch.testing.assert_close(scaled.values(), plain.values())
