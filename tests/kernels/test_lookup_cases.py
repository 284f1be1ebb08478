import numpy as np
import pytest
import torch

import longtail as lt
from tests.reference import all_rows, assert_same_bits, first_row, train

SGD = lt.rules.SGD(0.5)
ROWS = pytest.mark.parametrize("rows", [8, None], ids=["fixed", "growing"])


def build(device, rows=8, rule=SGD, **features):
    table = lt.Table("t", 10, rows=rows, features=features or None)
    return lt.Embeddings([table], rule, device=device)


def look_up_and_check(embeddings, ids):
    embeddings(ids).pooled.sum().backward()
    embeddings.optimizer.step()
    embeddings.check()


@ROWS
def test_empty_bags_give_zeros(device, rows):
    embeddings = build(device, rows, a="sum", b="mean")
    out = embeddings(lt.Ids.from_dict({"a": [[1], [], [2], []], "b": [[1], [], [2], []]}))
    expected = torch.zeros(4, 10, device=device)
    expected[::2] = embeddings.read_rows("t", [1, 2])["weight"]
    assert_same_bits(out.pooled, torch.cat([expected, expected], dim=1))


@ROWS
@pytest.mark.parametrize("batch_size", [0, 3])
def test_a_batch_with_no_ids_changes_no_row(device, rows, batch_size):
    embeddings = build(device, rows, lt.rules.SGD(0.5, weight_decay=1), a="mean", b=None)
    before = all_rows(embeddings)
    out = embeddings(lt.Ids.from_dict({"a": [[]] * batch_size, "b": [[]] * batch_size}))
    assert_same_bits(out["a"], torch.zeros(batch_size, 10, device=device))
    assert out["b"].shape == (0, 10)
    (out["a"].sum() + out["b"].sum()).backward()
    assert lt.clip_grad_norm_(embeddings, 1) == 0
    embeddings.optimizer.step()
    assert_same_bits(all_rows(embeddings), before)


@ROWS
@pytest.mark.parametrize(
    "offsets",
    [
        [0, 2, 1, 3, 3],
        [0, 1, 2, 2, 2],
        [0, 1, 2, 3, 10**9],
        [1, 1, 2, 3, 3],
        [0, -(10**9), 2, 3, 3],
        [0, 1, 2, 9, 3],
    ],
)
def test_bad_offsets_are_refused_and_nothing_is_written(device, rows, offsets):
    embeddings = build(device, rows)
    before = all_rows(embeddings)
    ids = lt.Ids(["t", "unused"], torch.tensor([1, 2, 3]), torch.tensor(offsets)).to(device)
    with pytest.raises(lt.InputError, match="start at 0, never decrease, and end at the number"):
        look_up_and_check(embeddings, ids)
    assert_same_bits(all_rows(embeddings), before)


@pytest.mark.parametrize("bad", [8, -1, 2**32 + 1, -(2**63), 2**63 - 1])
def test_an_id_out_of_range_is_named_and_training_can_go_on(device, bad):
    embeddings, untroubled = (build(device, a="sum", b="sum") for _ in range(2))
    ids = lt.Ids.from_dict({"b": [3, bad], "a": [1, 2]}).to(device)
    with pytest.raises(lt.IdError, match=f"'b' has the id {bad}, .* 't' takes ids from 0 to 7"):
        look_up_and_check(embeddings, ids)
    assert ids.values.tolist() == [3, bad, 1, 2]
    # With no zero_grad() in between: whatever waits of the bad batch must be harmless.
    train(embeddings, 1)
    train(untroubled, 1)
    assert_same_bits(all_rows(embeddings), all_rows(untroubled))


def test_a_row_past_two_to_the_31_values_and_a_slot_past_two_to_the_24(real_device):
    last = 2**24 + 1
    table = lt.Table("t", 128, rows=last + 1, dtype=torch.bfloat16, init=lt.Uniform(1, 2))
    rule = lt.rules.SGD(1.0, stochastic_rounding=False)
    with lt.Embeddings([table], rule, device=real_device) as embeddings:
        first = np.stack([first_row(table, 0, id_) for id_ in (last - 1, last)])
        out = embeddings(lt.Ids.from_dict({"t": [last]}))["t"]
        np.testing.assert_array_equal(out.detach().cpu(), first[1:])
        out.sum().backward()
        embeddings.optimizer.step()
        stored = embeddings.read_rows("t", [last - 1, last])["weight"].double().cpu()
        np.testing.assert_array_equal(stored, first - [[0], [1]])


@ROWS
def test_int32_and_strided_tensors_read_like_plain_int64(device, rows):
    embeddings = build(device, rows)
    values, offsets = torch.tensor([1, 7, 2, 7, 3, 7]), torch.tensor([0, 9, 2, 9, 3])
    weights = torch.tensor([0.5, 9, 2, 9, 3, 9])
    expected = embeddings(lt.Ids.from_dict({"t": [[1, 2], [3]]}, {"t": [[0.5, 2], [3]]})).pooled
    for dtype, weight_dtype in [(torch.int32, torch.float16), (torch.int64, torch.float32)]:
        tensors = (
            values.to(device, dtype),
            offsets.to(device, dtype),
            weights.to(device, weight_dtype),
        )
        assert_same_bits(embeddings(lt.Ids(["t"], *(t[::2] for t in tensors))).pooled, expected)


def test_unlearnt_ids_are_zeros_in_eval_and_count_in_a_mean(device):
    embeddings = build(device, None, t="mean")
    embeddings.write_rows("t", [5], torch.ones(1, 10))
    ids = lt.Ids.from_dict({"t": [[5, 6], [7]]})
    expected = torch.tensor([[0.5] * 10, [0.0] * 10], device=device)
    assert_same_bits(embeddings.eval()(ids)["t"], expected)
    with torch.no_grad():  # Values follow `training`, never grad mode.
        assert_same_bits(embeddings.train()(ids)["t"][1:], embeddings.read_rows("t", [7])["weight"])
    assert embeddings.stats()["t"].rows == 1


def test_a_missing_feature_is_named(device):
    with pytest.raises(lt.InputError, match=r"lacks the features \['b'\]"):
        build(device, a="sum", b="sum")(lt.Ids.from_dict({"a": [1], "B": [2]}))


def test_a_bad_id_writes_nothing_outside_the_batchs_slots(device):
    embeddings = build(device, a="sum", b="sum")
    operator = embeddings._engine.operator
    ids = lt.Ids.from_dict({"b": [1], "a": [2]}).to(device)
    routing = operator.router.route(embeddings._select(None), ids)
    batch = operator.resolve(routing, ids.values, ids.offsets, None).batch
    guarded = torch.full((10,), 777, dtype=torch.int32, device=device)
    batch.slots = guarded[4:6]

    def resolve_badly():
        operator.kernels.use_ids_as_slots(batch, torch.tensor([5, 5, 1, 99], device=device)[2:])
        operator.kernels.check(wait=True)

    with pytest.raises(lt.IdError):
        resolve_badly()
    assert guarded[:4].tolist() == guarded[6:].tolist() == [777] * 4


@pytest.mark.parametrize("bag", [1, 8191, 8192, 8193, 40_000, 69_998])
def test_one_falling_offset_is_found_wherever_threads_cut_a_long_batch(real_device, bag):
    embeddings = lt.Embeddings([lt.Table("t", 4, rows=1)], None, device=real_device)
    offsets = torch.arange(70_001)
    offsets[bag] += 2
    ids = lt.Ids(["t"], torch.zeros(70_000, dtype=torch.int64), offsets).to(real_device)

    def look_up():
        embeddings(ids)
        embeddings.check()

    with pytest.raises(lt.InputError, match="offsets"):
        look_up()
