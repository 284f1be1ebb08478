"""Folders that earlier versions wrote. Never write them again: add one for each new format.

Each was left by `learn` on `build(folder, RULE, TABLES, seed=5, offload_state=...)`, then closed.
"""

import shutil
from pathlib import Path

import pytest
import torch

import longtail as lt
from tests.stores.tiers import BF16, build

RULE = lt.rules.PartialRowwiseAdam(0.01, momentum1_dtype=BF16, stochastic_rounding=False)
TABLES = [
    lt.Table("user", 3, track_usage=True, init=lt.Uniform(-1, 2)),
    lt.Table("item", 3, rows=10, dtype=torch.float16),
]
IDS = {"user": [-(2**63), -1, 0, 2**63 - 1], "item": [0, 9, 3, 4]}


def learn(embeddings):
    """Trains each table's first three ids, one of them twice. The fourth is never stored."""
    for span in (slice(0, 2), slice(1, 3)):
        pooled = embeddings(lt.Ids.from_dict({name: ids[span] for name, ids in IDS.items()})).pooled
        pooled.backward(torch.arange(-5.0, 7).view(2, 6))
        embeddings.optimizer.step()


@pytest.mark.parametrize("name", ["whole-rows", "weights-only"])
def test_a_folder_of_format_1_opens_and_goes_on_learning(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parent / "format_1" / name, tmp_path / name)
    plain = lt.Embeddings(TABLES, RULE, seed=5)
    learn(plain)
    with build(folder, RULE, TABLES, offload_state=name == "whole-rows") as opened:
        assert opened.stats()["user"].rows == 3
        for _ in range(2):
            for table, ids in IDS.items():
                torch.testing.assert_close(
                    opened.read_rows(table, ids), plain.read_rows(table, ids)
                )
            learn(opened)
            learn(plain)
