import copy
import pickle

import pytest
import torch
from torch import nn

import longtail as lt
from tests.reference import all_rows, assert_same_bits, train
from tests.saving import through_a_file

BF16 = torch.bfloat16
RULE = lt.rules.PartialRowwiseAdam(0.01, momentum1_dtype=BF16, momentum2_dtype=BF16)
TABLES = [lt.Table("a.b", 10, rows=30), lt.Table("c", 10)]


def test_a_run_resumes_bit_for_bit_through_torch_load(real_device):
    unbroken = lt.Embeddings(TABLES, RULE, seed=2**64 - 1, device=real_device)
    unbroken.optimizer.param_groups[1].update(lr=0.5, betas=(0.5, 0.75))
    train(unbroken, 3, pool_size=6)
    saved = through_a_file([nn.Sequential(unbroken).state_dict(), unbroken.optimizer.state_dict()])

    other_start = [TABLES[0], lt.Table("c", 10, init=lt.Uniform(5, 6))]
    resumed = lt.Embeddings(other_start, RULE, seed=9, device=real_device)
    train(resumed, 1, seed=7)
    nn.Sequential(resumed).load_state_dict(saved[0])
    resumed.optimizer.load_state_dict(saved[1])
    for embeddings in (unbroken, resumed):
        train(embeddings, 3, seed=1)
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())


def test_the_entries_of_a_state_dict_are_pinned():
    embeddings = lt.Embeddings(TABLES, RULE, seed=4)
    embeddings.write_rows("c", [9, -9], torch.ones(2, 10))
    state = embeddings.state_dict()
    assert {
        key: (tuple(value.shape), value.dtype) for key, value in state.items() if ".c." in key
    } == {
        "tables.c.weight": ((2, 10), torch.float32),
        "tables.c.momentum1": ((2, 10), BF16),
        "tables.c.momentum2": ((2,), BF16),
        "tables.c.ids": ((2,), torch.int64),
        "tables.c.step": ((), torch.int64),
        "tables.c.generator": ((2,), torch.int64),
        "tables.c.init": ((2,), torch.float64),
    }
    assert [state[f"tables.c.{key}"].tolist() for key in ("ids", "generator", "init")] == [
        [-9, 9],
        [1, 4],
        [-0.01, 0.01],
    ]
    assert state["tables.a.b.weight"].shape == (30, 10)


def test_loading_its_own_state_changes_nothing_even_with_a_gradient_waiting():
    reloaded, plain = (lt.Embeddings(TABLES, RULE) for _ in range(2))
    for embeddings in (reloaded, plain):
        train(embeddings, 2)
        embeddings(lt.Ids.from_dict({"a.b": [1, 2], "c": [2**63 - 1, 0]})).pooled.sum().backward()
    reloaded.load_state_dict(reloaded.state_dict())
    for embeddings in (reloaded, plain):
        embeddings.optimizer.step()
    assert_same_bits(reloaded.state_dict(), plain.state_dict())


def test_a_frozen_module_takes_the_weights_alone():
    trained, frozen = lt.Embeddings(TABLES, RULE), lt.Embeddings(TABLES, None)
    train(trained, 2)
    result = frozen.load_state_dict(trained.state_dict(), strict=False)
    assert (result.missing_keys, len(result.unexpected_keys)) == ([], 4)
    assert_same_bits(
        all_rows(frozen), {k: v for k, v in all_rows(trained).items() if "weight" in k}
    )


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("tables.c.weight", lambda value: value[:, :5], "its weight has shape"),
        ("tables.c.ids", lambda value: value.float(), "keep that entry as int64"),
        ("tables.c.ids", torch.zeros_like, "an id occurs twice"),
        ("tables.c.generator", lambda value: value + 1, "newer longtail"),
        ("tables.a.b.ids", lambda _: torch.arange(30), "comes from a growing table"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(key, change, message):
    source, target = (lt.Embeddings(TABLES, RULE, seed=seed) for seed in range(2))
    train(source, 2)
    state, before = source.state_dict(), copy.deepcopy(target.state_dict())
    state[key] = change(state.get(key))
    with pytest.raises(lt.InputError, match=message):
        target.load_state_dict(state, strict=False)
    assert_same_bits(target.state_dict(), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_by_itself(real_device, clone):
    original = lt.Embeddings(TABLES, RULE, device=real_device)
    original.optimizer.param_groups[0]["lr"] = 0.25
    train(original, 2)
    twin, before = clone(original), all_rows(original)
    twin.optimizer.param_groups[1]["lr"] = 0.5
    train(twin, 2)
    assert_same_bits(all_rows(original), before)
    original.optimizer.param_groups[1]["lr"] = 0.5
    train(original, 2)
    assert_same_bits(twin.state_dict(), original.state_dict())


def test_schedulers_that_move_betas_reach_the_kernels(real_device):
    tables = [
        lt.Table("frozen", 10, trainable=False),
        lt.Table("t", 10),
        lt.Table("plain", 10, rule=lt.rules.SGD(1)),
    ]
    embeddings = lt.Embeddings(tables, lt.rules.Adam(0.01), device=real_device)
    row = embeddings.read_rows("t", [3])["weight"].requires_grad_()
    optimizers = [embeddings.optimizer, torch.optim.Adam([row], 0.01)]
    schedules = [torch.optim.lr_scheduler.OneCycleLR(own, 0.1, total_steps=9) for own in optimizers]
    for step in range(8):
        row.grad = torch.linspace(-1, step + 1, 10, device=real_device)[None]
        embeddings(lt.Ids.from_dict({"frozen": [3], "t": [3], "plain": [3]}))["t"].backward(
            row.grad
        )
        for schedule in schedules:
            schedule.optimizer.step()
            schedule.step()
    torch.testing.assert_close(embeddings.read_rows("t", [3])["weight"], row)


def test_a_tensor_learning_rate_is_read_at_each_step(real_device):
    table = lt.Table("t", 10, init=lt.Uniform(0, 0))
    embeddings, rate = (
        lt.Embeddings([table], lt.rules.SGD(9), device=real_device),
        torch.tensor(1.0),
    )
    embeddings.optimizer.param_groups[0]["lr"] = rate
    for _ in range(2):
        embeddings(lt.Ids.from_dict({"t": [3]})).pooled.sum().backward()
        embeddings.optimizer.step()
        rate /= 2
    assert embeddings.read_rows("t", [3])["weight"][0, 0] == -1.5


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("lr", -1.0, "lr is -1.0"),
        ("max_norm", 1.0, "only the numbers"),
        ("momentum1_dtype", torch.float32, "only the numbers"),
    ],
)
def test_a_param_group_refuses_what_would_not_take_effect(key, value, message):
    group = lt.Embeddings(TABLES, RULE).optimizer.param_groups[0]
    before = dict(group)
    with pytest.raises(lt.InputError, match=message):
        group[key] = value
    assert group == before


def test_an_optimizer_refuses_the_state_of_other_tables_or_rules():
    optimizer = lt.Embeddings(TABLES, RULE).optimizer
    with pytest.raises(lt.InputError, match="is for the tables"):
        optimizer.load_state_dict(lt.Embeddings(TABLES[:1], RULE).optimizer.state_dict())
    with pytest.raises(lt.InputError, match=r"lacks \['betas', 'eps'\]"):
        optimizer.load_state_dict(lt.Embeddings(TABLES, lt.rules.SGD(1)).optimizer.state_dict())


def test_a_state_sent_to_another_process_leaves_the_module_whole():
    sent, plain = (lt.Embeddings(TABLES, RULE) for _ in range(2))
    for tensor in (*sent.state_dict().values(), sent._engine.__getstate__()["settings"]):
        tensor.share_memory_()  # As a multiprocessing queue does.
    for embeddings in (sent, plain):
        embeddings.optimizer.param_groups[0] |= {"lr": 0.5}
        train(embeddings, 2)
    assert_same_bits(sent.state_dict(), plain.state_dict())
    assert sent.state_dict()["tables.a.b.weight"].abs().max() > 0.25
