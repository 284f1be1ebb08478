import dataclasses

import pytest
import torch

import longtail as lt
from tests.embeddings.admission import RULE, SEED, TABLE, assert_admits_like_plain
from tests.embeddings.twin import DIM
from tests.reference import assert_same_bits, is_admitted
from tests.stores.tiers import cache_for, storage_of


def step(embeddings, ids):
    embeddings.lookup("t", ids).sum().backward()
    embeddings.optimizer.step()


def test_ids_give_zeros_and_learn_nothing_until_they_are_admitted(device):
    assert_admits_like_plain(lt.Embeddings([TABLE], RULE, seed=SEED, device=device))


@pytest.mark.parametrize("kind", ["rocksdb", "log without state", "host"])
@pytest.mark.parametrize("held", [10, 31, 100], ids=["one batch", "barely a step", "all"])
def test_every_tier_admits_the_same_ids(tmp_path, kind, held):
    storage = storage_of(kind, tmp_path, cache_for(held, TABLE, RULE))
    with lt.Embeddings([dataclasses.replace(TABLE, storage=storage)], RULE, seed=SEED) as own:
        assert_admits_like_plain(own)


def test_each_step_admits_one_waiting_id_in_n():
    embeddings = lt.Embeddings([dataclasses.replace(TABLE, admit_after=4)], RULE)
    for steps in range(1, 4):
        step(embeddings, torch.arange(20_000).repeat(2))
        assert embeddings.stats()["t"].rows / 20_000 == pytest.approx(1 - 0.75**steps, abs=0.015)


@pytest.mark.parametrize("storage", [None, lt.HostMemory(cache="1MB")])
def test_a_written_row_needs_no_admission(storage):
    table = dataclasses.replace(TABLE, admit_after=2**62, storage=storage)
    embeddings = lt.Embeddings([table, lt.Table("open", DIM, storage=storage)], RULE)
    embeddings.write_rows("t", [1], torch.ones(1, DIM))
    embeddings(lt.Ids.from_dict({"t": [1, 2], "open": [1, 2]})).pooled.sum().backward()
    embeddings.optimizer.step()
    assert [own.rows for own in embeddings.stats().values()] == [1, 2]
    assert embeddings.lookup("t", [1, 2])[:, 0].tolist() == pytest.approx([1 - RULE.lr, 0])


def test_the_weight_of_an_id_that_waits_gets_no_gradient(device):
    embeddings = lt.Embeddings([TABLE], RULE, device=device)
    weights = torch.ones(12, requires_grad=True)
    embeddings(lt.Ids.from_dict({"t": range(12)}, {"t": weights})).pooled.sum().backward()
    assert (weights.grad != 0).tolist() == [is_admitted(TABLE, 0, id_, 0) for id_ in range(12)]


def test_admission_resumes_exactly(tmp_path):
    unbroken, resumed = (lt.Embeddings([TABLE], RULE, seed=seed) for seed in range(2))
    step(unbroken, range(50))
    lt.save(tmp_path, {"tables": unbroken})
    lt.load(tmp_path, {"tables": resumed})
    for embeddings in (unbroken, resumed):
        step(embeddings, range(50))
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())
