"""`max_rows`, the index under pruning, and counts that float32 cannot hold."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import longtail as lt
from longtail.core import counts
from longtail.stores.id_index import IdIndexes
from tests.reference import assert_same_bits
from tests.stores.test_cached import one_table, step
from tests.stores.tiers import storage_of


def learnt(embeddings):
    return [id_ for piece in embeddings.learnt_ids("t") for id_ in piece.tolist()]


@pytest.mark.parametrize("kind", [None, "host", "rocksdb", "log"])
def test_max_rows_keeps_the_most_used_then_the_latest_then_the_lowest(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("longtail.embeddings.pruning.ROWS_AT_ONCE", 16)
    rng, uses, last = np.random.default_rng(0), Counter(), {}
    limits = [(200, 0), (10_000, 0), (230, 0), (90, 2), (150, 3), (3, 0), (0, 0)]
    with one_table(kind and storage_of(kind, tmp_path, "32KB"), track_usage=True) as embeddings:
        for turn, (max_rows, min_uses) in enumerate(limits):
            for now in range(3 * turn, 3 * turn + 3):
                step(embeddings, ids := (rng.integers(-150, 150, 140) << 55).tolist())
                uses.update(set(ids))
                last.update(dict.fromkeys(ids, now))
            ranked = sorted(uses, key=lambda id_: (-uses[id_], -last[id_], id_))
            kept = sorted([id_ for id_ in ranked if uses[id_] >= min_uses][:max_rows])
            before = embeddings.read_rows("t", kept)
            removed = embeddings.prune("t", max_rows=max_rows, min_uses=min_uses or None)
            assert removed.tolist() == sorted(set(uses) - set(kept))
            assert learnt(embeddings) == kept
            assert_same_bits(embeddings.read_rows("t", kept), before)
            uses = Counter({id_: uses[id_] for id_ in kept})


@pytest.mark.parametrize("storage", [None, lt.HostMemory(cache="1MB")])
def test_pruning_a_few_rows_leaves_the_index_in_place(storage):
    embeddings = one_table(storage, track_usage=True)
    step(embeddings, range(5000))
    step(embeddings, range(10, 5000))
    assert len(learnt(embeddings)) == 5000  # The cache has now written its rows out.
    with mock.patch.object(IdIndexes, "_install", side_effect=AssertionError):
        assert embeddings.prune("t", min_uses=2).tolist() == list(range(10))
    assert embeddings.read_rows("t", range(5000))["uses"].tolist() == [0] * 10 + [2] * 4990


def aged(device, steps, uses):
    """Rows 1 to 3, as a release that kept plain floats would have saved them."""
    embeddings = one_table(None, device=device, track_usage=True)
    step(embeddings, [1, 2, 3])
    state = {"step": torch.tensor(steps), "uses": torch.full((3,), float(uses))}
    changed = {f"tables.t.{name}": value for name, value in state.items()}
    embeddings.load_state_dict({**embeddings.state_dict(), **changed})
    return embeddings


@pytest.mark.parametrize("start", [2**24 - 1, 2**30])
def test_counts_stay_exact_past_what_float32_holds(device, start):
    embeddings = aged(device, start, start)
    for ids in ([1, 2, 3], [2, 3], [3]):
        step(embeddings, ids)
    rows = embeddings.read_rows("t", [1, 2, 3])
    assert rows["uses"].tolist() == rows["last_step"].tolist() == [start + 1, start + 2, start + 3]
    assert embeddings.prune("t", max_age=2).tolist() == [1]
    assert embeddings.prune("t", min_uses=start + 3).tolist() == [2]


def test_counts_stop_at_their_largest(device):
    embeddings = aged(device, 2**40, counts.MOST)
    step(embeddings, [3])
    rows = embeddings.read_rows("t", [3])
    assert rows["uses"].tolist() == rows["last_step"].tolist() == [counts.MOST]
    assert embeddings.prune("t", max_age=1).tolist() == [1, 2]


def test_large_counts_survive_writes_state_dicts_and_checkpoints(tmp_path):
    embeddings, copied = aged("cpu", 2**24 + 1, 2**24), one_table(None, track_usage=True)
    embeddings.write_rows("t", [2], torch.ones(1, 10))
    copied.load_state_dict(embeddings.state_dict())
    lt.save(tmp_path / "saved", {"tables": copied})
    with one_table(lt.SSD(tmp_path / "rows", cache="1MB"), track_usage=True) as loaded:
        lt.load(tmp_path / "saved", {"tables": loaded})
        rows = loaded.read_rows("t", [1, 2])
    assert rows["uses"].tolist() == [2**24, 2**24 + 1]
    assert rows["last_step"].tolist() == [1, 2**24 + 1]


@pytest.mark.parametrize("max_rows", [-1, 2.5, True])
def test_max_rows_is_a_count(max_rows):
    with pytest.raises(lt.InputError, match="give a number of rows"):
        one_table(None, track_usage=True).prune("t", max_rows=max_rows)
