from dataclasses import replace

import numpy as np
import pytest
import torch

import longtail as lt
from tests import reference

TABLE = lt.Table("t", 5, init=lt.Uniform(-1, 1))
USES = {1: [3], 2: [3, 4], 5: [3], 6: [4, 9], 7: [4]}  # the ids of each step; 0 fills the others


def step(embeddings, ids, grad):
    out = embeddings(lt.Ids.from_dict({"t": ids})).pooled
    out.backward(torch.as_tensor(grad).to(out).expand_as(out))
    embeddings.optimizer.step()


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rowwise-adagrad", "adam"])
def test_a_row_pays_for_the_steps_since_its_last_use(name, device):
    plain = lt.rules.BY_NAME[name](0.1)
    embeddings = lt.Embeddings(
        [TABLE], replace(plain, prior_precision=2, prior_steps=4), device=device
    )
    rows, last, grad = {}, {}, np.linspace(-1, 2, 5)
    for t in range(1, 8):
        step(embeddings, USES.get(t, [0]), grad)
        for id_ in USES.get(t, ()):
            first = {"weight": reference.first_row(TABLE, 0, id_), "momentum1": 0, "momentum2": 0}
            row, precision = rows.get(id_, first), 2 * ((t - last[id_]) / 4 if id_ in last else 1)
            if name == "adam":
                row = reference.updated(plain, row, grad + precision * row["weight"], t)
            else:
                row = reference.updated(plain, row, grad, t)
                row["weight"] /= 1 + precision * 0.1 / np.sqrt(row.get("momentum1", 1))
            rows[id_], last[id_] = row, t
    found = embeddings.read_rows("t", list(rows))["weight"].cpu()
    np.testing.assert_allclose(found, [row["weight"] for row in rows.values()], atol=1e-5)


def test_common_and_rare_rows_reach_the_ridge_solution():
    rule = lt.rules.Adagrad(0.05, prior_precision=4, prior_steps=10, average_power=3)
    embeddings = lt.Embeddings([lt.Table("t", 1)], rule)
    for t in range(1500):  # each use says 1: id 0 has ten an epoch, and id 1 has one
        out = embeddings(lt.Ids.from_dict({"t": [0] if t % 10 else [0, 1]})).pooled
        ((out - 1).square().sum() / 2).backward()
        embeddings.optimizer.step()
    with embeddings.averaged():
        found = embeddings.read_rows("t", [0, 1])["weight"].ravel()
    assert found.tolist() == pytest.approx([10 / 14, 1 / 5], abs=0.01)


@pytest.mark.parametrize(("power", "on_ssd"), [(0, False), (2, False), (2, True)])
def test_the_average_is_over_every_step_and_leaves_no_trace(power, on_ssd, tmp_path):
    table = replace(TABLE, storage=lt.SSD(tmp_path, cache="64KB") if on_ssd else None)
    with lt.Embeddings([table], lt.rules.RowwiseAdagrad(0.3, average_power=power)) as embeddings:
        history = []
        for t in range(1, 10):
            step(embeddings, USES.get(t, [0]), np.linspace(-1, t, 5))
            history.append(embeddings.read_rows("t", [3, 4, 9]))
        with embeddings.averaged():
            found = embeddings.read_rows("t", [3, 4, 9])["weight"]
        after = embeddings.read_rows("t", [3, 4, 9])
    shares = np.diff(np.arange(10) ** (power + 1))
    expected = np.average([rows["weight"] for rows in history], axis=0, weights=shares)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    torch.testing.assert_close(after, history[-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"prior_precision": 1},
        {"prior_steps": 5},
        {"prior_precision": -1, "prior_steps": 5},
        {"average_power": 4},
    ],
    ids=str,
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(lt.InputError, match=r"(prior_precision|prior_steps|average_power) is"):
        lt.rules.SGD(0.1, **settings)
