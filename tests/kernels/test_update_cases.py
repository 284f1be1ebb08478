import math

import numpy as np
import pytest
import torch

import longtail as lt
from longtail.kernels.cpu import grouping
from longtail.kernels.cpu import threads as cpu_threads
from tests.reference import all_rows, assert_same_bits, backward, random_bags, random_grads, train

BF16 = torch.bfloat16
NARROW_ADAM = lt.rules.PartialRowwiseAdam(0.01, momentum1_dtype=BF16, momentum2_dtype=BF16)


def step(embeddings, bags, grad=1.0, weights=None):
    pooled = embeddings(lt.Ids.from_dict(bags, weights)).pooled
    pooled.backward(torch.full_like(pooled, grad))
    embeddings.optimizer.step()


def constant(value, dim=10, **options):
    return [lt.Table("t", dim, init=lt.Uniform(value, value), **options)]


def test_a_repeated_id_is_summed_and_its_state_updated_once(device):
    tables = constant(0, features={"a": "sum", "b": "sum"})
    embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(0.1), device=device)
    step(embeddings, {"a": [[4, 4], [4]], "b": [[4], [4]]})
    row = embeddings.read_rows("t", [4])
    assert row["momentum1"].item() == pytest.approx(25)
    assert row["weight"][0].tolist() == pytest.approx([-0.1] * 10)


def test_tables_of_mixed_dims_each_equal_the_table_alone(device):
    tables = [lt.Table("a", 1, rows=20), lt.Table("b", 10), lt.Table("c", 64, rows=20)]
    together, *alone = (
        lt.Embeddings(some, lt.rules.Adam(0.01), device=device)
        for some in (tables, *([table] for table in tables))
    )
    rng = np.random.default_rng(0)
    for _ in range(2):
        ids = lt.Ids.from_dict(random_bags(rng, tables, 4))
        grads = random_grads(rng, together(ids))
        for embeddings in (together, *alone):
            backward(
                embeddings(ids), {table.name: grads[table.name] for table in embeddings.tables}
            )
            embeddings.optimizer.step()
    apart = {key: rows for embeddings in alone for key, rows in all_rows(embeddings).items()}
    assert_same_bits(all_rows(together), apart)


def test_a_weighted_mean_divides_by_the_length_both_ways(device):
    embeddings = lt.Embeddings(constant(1, features={"t": "mean"}), lt.rules.SGD(1), device=device)
    bags, weights = {"t": [[1, 2]]}, {"t": [[3.0, 5.0]]}
    assert embeddings(lt.Ids.from_dict(bags, weights))["t"][0, 0] == 4
    step(embeddings, bags, weights=weights)
    assert embeddings.read_rows("t", [1, 2])["weight"][:, 0].tolist() == [-0.5, -1.5]


def test_decoupled_decay_comes_before_the_gradient(device):
    rule = lt.rules.RowwiseAdagrad(0.1, weight_decay=0.5, decoupled=True)
    embeddings = lt.Embeddings(constant(1), rule, device=device)
    step(embeddings, {"t": [0]})
    assert embeddings.read_rows("t", [0])["weight"][0].tolist() == pytest.approx([0.85] * 10)


@pytest.mark.parametrize("kind", [lt.rules.LAMB, lt.rules.PartialRowwiseLAMB, lt.rules.LARS])
def test_a_trust_ratio_with_a_zero_norm_is_one(device, kind):
    embeddings = lt.Embeddings(constant(0), kind(0.1), device=device)
    step(embeddings, {"t": [0]})
    step(embeddings, {"t": [1]}, grad=0.0)
    moved = -0.1 * (0.001 if kind is lt.rules.LARS else 1)
    assert embeddings.read_rows("t", [0, 1])["weight"][:, 0].tolist() == pytest.approx([moved, 0])


@pytest.mark.parametrize(
    ("dtype", "start"), [(BF16, 1.0), (torch.float16, 1.0), (torch.float16, -(2.0**-17))]
)
def test_small_steps_add_up_in_narrow_weights(real_device, dtype, start):
    means = {}
    for stochastic in (True, False):
        rule = lt.rules.SGD(1e-4, stochastic_rounding=stochastic)
        embeddings = lt.Embeddings(constant(start, dtype=dtype, rows=100), rule, device=real_device)
        for _ in range(1000 if stochastic else 10):
            step(embeddings, {"t": torch.arange(100)}, grad=start)
        means[stochastic] = embeddings.read_rows("t", range(100))["weight"].double().mean() / start
    assert means[True].item() == pytest.approx(0.9, abs=0.003)
    assert means[False] == 1


def test_bfloat16_momentum2_decays_and_state_takes_half_the_bytes(real_device):
    wide, narrow = (
        lt.Embeddings(constant(0, rows=1000), rule, device=real_device)
        for rule in (lt.rules.PartialRowwiseAdam(0.01), NARROW_ADAM)
    )
    for grad in [1.0] + [0.0] * 500:
        step(narrow, {"t": torch.arange(1000)}, grad)
    momentum2 = narrow.read_rows("t", range(1000))["momentum2"].double().mean().item()
    assert momentum2 == pytest.approx(0.001 * 0.999**500, rel=0.01)

    def state_bytes(embeddings):
        return sum(t.nbytes for key, t in embeddings.state_dict().items() if "momentum" in key)

    assert (state_bytes(wide), state_bytes(narrow)) == (44_000, 22_000)
    assert narrow.stats()["t"].bytes == 40_000 + 22_000


def test_evaluating_between_steps_changes_nothing(device):
    tables = [lt.Table("a", 10, rows=30), lt.Table("b", 10)]
    plain, evaluated = (lt.Embeddings(tables, NARROW_ADAM, device=device) for _ in range(2))
    for seed in range(2):
        train(plain, 1, seed)
        evaluated.eval()(lt.Ids.from_dict({"a": [29, 3], "b": [seed + 100, -1]}))
        train(evaluated.train(), 1, seed)
    assert_same_bits(evaluated.state_dict(), plain.state_dict())


def test_a_growing_table_learns_the_same_bits_as_a_fixed_one(real_device):
    rng = np.random.default_rng(0)
    batches = [torch.from_numpy(rng.zipf(1.2, (3000, 4)) % 50_000) for _ in range(4)]
    rows = []
    for size in (50_000, None):
        table = lt.Table("t", 10, rows=size, dtype=BF16)
        embeddings = lt.Embeddings([table], NARROW_ADAM, device=real_device)
        for ids in batches:
            embeddings(lt.Ids.from_dict({"t": ids})).pooled.sin().sum().backward()
            embeddings.optimizer.step()
        rows.append(embeddings.read_rows("t", range(50_000)))
    assert_same_bits(*rows)
    assert embeddings.stats()["t"].rows == len(torch.cat(batches).unique())


@pytest.mark.parametrize("table_count", [1, 3])
def test_any_number_of_threads_gives_the_same_bits(threads, monkeypatch, table_count):
    tables = [
        lt.Table("a", 10, rows=5000, features={"a": "sum", "b": None}, dtype=BF16),
        lt.Table("c", 10, features={"c": "mean"}),
        lt.Table("d", 10),
    ][-table_count:]

    def trained(count):
        threads(count)
        embeddings, rng = lt.Embeddings(tables, NARROW_ADAM), np.random.default_rng(0)
        for _ in range(3):
            out = embeddings(lt.Ids.from_dict(random_bags(rng, tables, 700, 9, 2000)))
            backward(out, random_grads(rng, out))
            lt.clip_grad_norm_(embeddings, 1.0)
            embeddings.optimizer.step()
        return {**embeddings.state_dict(), "output": out.pooled}

    expected = trained(1)
    assert_same_bits(trained(2), expected)
    assert_same_bits(trained(7), expected)
    monkeypatch.setattr(cpu_threads, "_openmp_parallel", lambda: None)
    assert_same_bits(trained(3), expected)


def test_rows_that_are_sorted_get_the_same_bits_as_rows_that_are_hashed(threads):
    """One thread sorts so many ids. Several have few enough each to hash them."""
    count = 3 * grouping._MOST_HASHED_ROWS // 2
    ids = torch.from_numpy(np.random.default_rng(0).zipf(1.1, (count // 3, 3)) % 100_000)
    weights, rows = torch.rand(ids.shape), []
    for thread_count in (1, 2):
        threads(thread_count)
        embeddings = lt.Embeddings([lt.Table("t", 10, rows=100_000)], NARROW_ADAM)
        embeddings(lt.Ids.from_dict({"t": ids}, {"t": weights})).pooled.backward(
            torch.arange(len(ids) * 10.0).view(-1, 10).remainder(7.1)
        )
        embeddings.optimizer.step()
        rows.append(embeddings.state_dict())
    assert_same_bits(*rows)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["gradient", "weight"])
def test_a_gradient_that_is_not_finite_is_refused(device, bad, source):
    tables = constant(1, rows=None if source == "weight" else 4)
    embeddings = lt.Embeddings(tables, lt.rules.Adam(0.01), device=device)
    before = {key: value.clone() for key, value in embeddings.state_dict().items()}

    def bad_step():
        grad, weight = (bad, 1.0) if source == "gradient" else (1.0, bad)
        step(embeddings, {"t": [[1, 2]]}, grad, {"t": [[1.0, weight]]})
        embeddings.check()

    with pytest.raises(lt.NonFiniteGradientError, match="no row changed"):
        bad_step()
    embeddings.optimizer.on_nonfinite = "skip"
    bad_step()
    assert_same_bits(embeddings.state_dict(), before)
    step(embeddings, {"t": [1]})
    assert embeddings.read_rows("t", [1])["weight"][0, 0].item() == pytest.approx(0.99)


def test_the_gradient_of_an_empty_bag_does_not_count(device):
    embeddings = lt.Embeddings(constant(1), lt.rules.SGD(1), device=device)
    pooled = embeddings(lt.Ids.from_dict({"t": [[], [2]]})).pooled
    pooled.backward(torch.tensor([[math.nan], [1]], device=device).expand(2, 10))
    embeddings.optimizer.step()
    assert embeddings.read_rows("t", [2])["weight"].count_nonzero() == 0
