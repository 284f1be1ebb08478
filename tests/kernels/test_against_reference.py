"""The shared suite: every rule and dtype, on every backend, through the public module."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import longtail as lt
from tests.reference import (
    Reference,
    assert_matches,
    backward,
    id_pool,
    random_bags,
    random_grads,
    random_weights,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
WIDE = lt.Uniform(-0.5, 0.5)


def make_rule(name, state=(F32, F32), **settings):
    kind = lt.rules.BY_NAME[name]
    accepted = {field.name for field in dataclasses.fields(kind)}
    wanted = {"momentum1_dtype": state[0], "momentum2_dtype": state[1], "eps": 1e-3, "eta": 0.5}
    return kind(0.05, **{key: wanted[key] for key in wanted.keys() & accepted}, **settings)


def one_step(rng, embeddings, reference, weighted=False, batch_size=5, **shape):
    bags = random_bags(rng, reference.tables, batch_size, **shape)
    weights = random_weights(rng, bags) if weighted else None
    out = embeddings(lt.Ids.from_dict(bags, weights))
    expected = reference.forward(bags, weights)
    rtol = max(2e-4, torch.finfo(embeddings.output_dtype).eps)
    for feature, part in out.items():
        assert part.dtype == embeddings.output_dtype
        np.testing.assert_allclose(part.detach().double().cpu(), expected[feature], rtol, 5e-5)
    grads = random_grads(rng, out)
    backward(out, grads)
    reference.backward(bags, grads, weights)
    embeddings.optimizer.step()
    reference.step()


@pytest.mark.parametrize("name", lt.rules.BY_NAME)
def test_each_rule_follows_its_equation_over_many_steps(device, name):
    rule = make_rule(name, weight_decay=0.1)
    tables = [
        lt.Table("a", 10, rows=30, features={"a": "sum", "b": "mean", "c": None}, init=WIDE),
        lt.Table("d", 10, init=WIDE),
    ]
    embeddings, reference = (
        lt.Embeddings(tables, rule, seed=3, device=device),
        Reference(tables, rule, 3),
    )
    rng = np.random.default_rng(0)
    for step in range(4 if embeddings._engine.operator.kernels.asynchronous else 25):
        one_step(rng, embeddings, reference, weighted=step % 2 == 1)
    assert_matches(embeddings, reference)


@pytest.mark.parametrize("dim", [1, 129, 300])
def test_awkward_dims_with_every_stage_of_a_rule(device, dim):
    rule = make_rule("partial-rowwise-lamb", weight_decay=0.1, max_norm=0.25 * dim**0.5)
    tables = [lt.Table("a", dim, features={"a": "mean", "b": None}, init=WIDE)]
    embeddings, reference = lt.Embeddings(tables, rule, device=device), Reference(tables, rule)
    rng = np.random.default_rng(dim)
    for step in range(3):
        one_step(rng, embeddings, reference, weighted=step == 1, batch_size=3)
    assert_matches(embeddings, reference)


def test_tables_may_differ_in_rule_and_be_frozen(device):
    decoupled = lt.rules.RowwiseAdagrad(0.1, weight_decay=0.2, decoupled=True)
    tables = [
        lt.Table("frozen", 10, rows=9, trainable=False),
        lt.Table("own", 10, rows=1, rule=decoupled),
        lt.Table("still", 1, trainable=False, features={"still": None}),
        lt.Table("faster", 10, rule=lt.rules.SGD(0.5)),
        lt.Table("default", 10, rows=40),
    ]
    rule = lt.rules.SGD(0.05)
    embeddings, reference = lt.Embeddings(tables, rule, device=device), Reference(tables, rule)
    rng = np.random.default_rng(1)
    for _ in range(3):
        one_step(rng, embeddings, reference)
    assert_matches(embeddings, reference)
    assert embeddings.stats()["still"].rows == 0


@pytest.mark.parametrize("weighted", [False, True])
def test_hot_rows_sum_all_their_gradients(device, weighted):
    rule, tables = lt.rules.SGD(0.01), [lt.Table("first", 10, rows=5), lt.Table("hot", 10, rows=9)]
    embeddings, reference = lt.Embeddings(tables, rule, device=device), Reference(tables, rule)
    rng = np.random.default_rng(2)
    ids = rng.permutation(np.repeat(range(8), [31, 32, 33, 2 * 1024 + 70, 1, 1024, 64, 1023]))
    bags = {"first": [[1]] * 111, "hot": [bag.tolist() for bag in np.array_split(ids, 111)]}
    weights = random_weights(rng, bags) if weighted else None
    out = embeddings(lt.Ids.from_dict(bags, weights))
    grads = random_grads(rng, out)
    backward(out, grads)
    reference.backward(bags, grads, weights)
    expected_norm = sum(np.sum(grad**2) for grad in reference.grads.values()) ** 0.5
    assert float(lt.clip_grad_norm_(embeddings, 1e9)) == pytest.approx(expected_norm, rel=1e-5)
    embeddings.optimizer.step()
    reference.step()
    assert_matches(embeddings, reference)


PRECISIONS = {
    "weight": [F32, BF16, F16],
    "momentum1": [F32, BF16],
    "momentum2": [F32, BF16],
    "output": [F32, BF16, F16],
    "stochastic": [True, False],
}


def pairwise(choices):
    """A few combinations that hold every pair of choices, picked greedily."""
    every = list(itertools.product(*choices))

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    uncovered, chosen = set().union(*map(pairs, every)), []
    while uncovered:
        chosen.append(max(every, key=lambda case: len(pairs(case) & uncovered)))
        uncovered -= pairs(chosen[-1])
    return chosen


def pytest_generate_tests(metafunc):
    if "row" in metafunc.fixturenames:
        rows = [(3, F16), (23, BF16)]  # In each, the last block overlaps the one before it.
        if metafunc.config.getoption("--full"):
            rows = itertools.product([*range(1, 35), 47, 50, 63, 100, 255, 279], [F32, BF16, F16])
        metafunc.parametrize("row", list(rows), ids=str)
    if "case" in metafunc.fixturenames:
        choices = [list(lt.rules.BY_NAME), *PRECISIONS.values()]
        full = metafunc.config.getoption("--full")
        cases = itertools.product(*choices) if full else pairwise(choices)
        distinct = {
            (make_rule(name, (m1, m2)), w, out, sr): (name, w, m1, m2, out, sr)
            for name, w, m1, m2, out, sr in cases
        }
        names = ["-".join(map(str, case)).replace("torch.", "") for case in distinct.values()]
        metafunc.parametrize("case", distinct.values(), ids=names)


def test_narrow_fields_are_a_neighbour_of_the_exact_value(device, case):
    assert_neighbours_of_exact_values(device, 10, *case)


def test_no_column_of_a_row_is_left_out_or_updated_twice(row):
    dim, dtype = row
    assert_neighbours_of_exact_values(
        "cpu", dim, "partial-rowwise-lamb", dtype, BF16, F32, F32, True
    )


def assert_neighbours_of_exact_values(
    device, dim, name, dtype, momentum1, momentum2, output_dtype, stochastic
):
    """Rounding errors add up, so each step is checked from the rows as they were stored."""
    rule = make_rule(name, (momentum1, momentum2), weight_decay=0.1, stochastic_rounding=stochastic)
    table = lt.Table("a", dim, dtype=dtype, features={"a": "mean"}, init=WIDE)
    embeddings = lt.Embeddings([table], rule, device=device, output_dtype=output_dtype)
    reference, rng, ids = Reference([table], rule), np.random.default_rng(4), id_pool(table)
    for _ in range(2):
        one_step(rng, embeddings, reference)
        stored = embeddings.read_rows("a", ids)
        dtypes = {"weight": dtype, "momentum1": momentum1, "momentum2": momentum2}
        for field, values in stored.items():
            assert values.dtype == dtypes[field]
            spacing = torch.finfo(values.dtype).eps * (1 if stochastic else 0.5)
            for id_, value in zip(ids, values.double().cpu().numpy(), strict=True):
                exact = reference.row(table, id_)[field]
                np.testing.assert_allclose(value, exact, spacing + 1e-5, 1e-6, err_msg=field)
        reference.rows["a"] = {
            id_: {field: values[at].double().cpu().numpy() for field, values in stored.items()}
            for at, id_ in enumerate(ids)
        }


def test_weights_get_their_gradient(device):
    tables = [
        lt.Table("a", 10, rows=30, features={"a": "sum", "b": "mean"}, init=WIDE),
        lt.Table("c", 10, features={"c": None, "d": "mean"}, init=WIDE),
        lt.Table("frozen", 10, rows=30, init=WIDE, trainable=False),
        lt.Table("empty", 10, init=WIDE, trainable=False),
    ]
    embeddings = lt.Embeddings(tables, lt.rules.SGD(0.1), device=device)
    reference, rng = Reference(tables, lt.rules.SGD(0.1)), np.random.default_rng(5)
    bags = random_bags(rng, tables, 3)
    weights = random_weights(rng, bags)
    ids = lt.Ids.from_dict(bags, weights)
    ids.weights.requires_grad_()
    out = embeddings(ids)
    grads = random_grads(rng, out)
    backward(out, grads)

    def loss():
        outputs = reference.forward(bags, weights)
        return sum(np.sum(outputs[name] * grad.cpu().numpy()) for name, grad in grads.items())

    expected, before = [], loss()
    for bag in (bag for own in weights.values() for bag in own):
        for place in range(len(bag)):  # The loss is linear in each weight.
            bag[place] += 1
            expected.append(loss() - before)
            bag[place] -= 1
    np.testing.assert_allclose(ids.weights.grad, expected, 1e-4, 1e-5)
