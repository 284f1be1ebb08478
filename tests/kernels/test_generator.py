"""Absent rows are regenerated, so these values are part of the stored format."""

import numpy as np
import pytest
import torch

import longtail as lt
from tests.reference import first_row


def test_golden_first_values():
    embeddings = lt.Embeddings([lt.Table("user", 10)], None, seed=7)
    rows = embeddings.read_rows("user", [0, -1, 2**60])["weight"]
    assert rows[:, [0, 9]].view(torch.int32).tolist() == [
        [957945349, -1153090585],
        [-1141725186, 1007674127],
        [1006965191, 989856485],
    ]


def test_golden_stochastic_rounding(device):
    """The settings are powers of two, so the exact values are the same on every backend."""
    narrow = torch.bfloat16
    rule = lt.rules.LARS(1.0, eta=2**-9, momentum1_dtype=narrow)
    table = lt.Table("user", 10, dtype=narrow, init=lt.Uniform(0, 0))
    embeddings = lt.Embeddings([table], rule, seed=7, device=device)
    out = embeddings(lt.Ids.from_dict({"user": [-1]})).pooled
    out.backward(torch.full_like(out, 1 + 2**-8))
    embeddings.optimizer.step()
    row = embeddings.read_rows("user", [-1])
    rounded_up = [(row[field][0].abs() > 2**-9).int().tolist() for field in ("weight", "momentum1")]
    assert rounded_up == [[0, 1, 0, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0, 1, 1, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [40, None])
def test_first_values_follow_the_written_recipe(device, dtype, rows):
    table = lt.Table("naïve", 10, rows=rows, dtype=dtype, init=lt.Uniform(-0.3, 0.7))
    embeddings = lt.Embeddings([table], lt.rules.SGD(1), seed=-(2**40), device=device)
    ids = [0, 1, 39] if rows else [0, -(2**63), 2**63 - 1]
    expected = np.stack([first_row(table, -(2**40), id_) for id_ in ids])
    np.testing.assert_array_equal(
        embeddings.read_rows("naïve", ids)["weight"].double().cpu(), expected
    )
    np.testing.assert_array_equal(
        embeddings(lt.Ids.from_dict({"naïve": ids})).pooled.detach().cpu(), expected
    )


def test_first_values_are_even_and_uncorrelated():
    def values(name, seed):
        table = lt.Table(name, 10, rows=50_000, init=lt.Uniform(0, 1))
        return lt.Embeddings([table], None, seed=seed).state_dict()[f"tables.{name}.weight"]

    base = values("a", 0)
    counts = base.histc(100, 0, 1)
    assert ((counts - 5000) ** 2 / 5000).sum() < 150  # Chi-square with 99 degrees of freedom.
    columns = torch.cat([base, base.roll(1, 0), values("a", 1), values("b", 0)], dim=1)
    assert (columns.T.corrcoef() - torch.eye(40)).abs().max() < 0.02
