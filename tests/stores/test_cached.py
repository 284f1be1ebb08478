import signal

import numpy as np
import pytest
import torch

import longtail as lt
from tests.reference import all_rows, assert_same_bits, backward, random_bags, random_grads, train
from tests.stores.tiers import BF16, KINDS, NARROW_ADAM, TABLES, cache_for, storage_of, stored


def one_table(storage, rule=NARROW_ADAM, device="cpu", **options):
    return lt.Embeddings([lt.Table("t", 10, storage=storage, **options)], rule, device=device)


def step(embeddings, ids):
    embeddings(lt.Ids.from_dict({"t": ids})).pooled.sum().backward()
    embeddings.optimizer.step()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [32, 64], ids=["barely one batch", "two batches"])
def test_prefetching_into_a_small_cache_equals_memory(real_device, tmp_path, kind, rows):
    rng = np.random.default_rng(0)
    batches = [lt.Ids.from_dict(random_bags(rng, TABLES, 5, 2, 100)) for _ in range(40)]
    results = []
    for tables in (TABLES, stored(TABLES, storage_of(kind, tmp_path, cache_for(rows)))):
        with lt.Embeddings(tables, NARROW_ADAM, device=real_device) as embeddings:
            outputs, rng = [], np.random.default_rng(1)
            for at, ids in enumerate(batches):
                outputs.append(dict(embeddings(ids)))
                for later in batches[at + 1 : at + 1 + at % 7]:
                    embeddings.prefetch(later)
                backward(outputs[-1], random_grads(rng, outputs[-1]))
                embeddings.optimizer.step()
            stats = embeddings.stats()
            results.append((outputs, all_rows(embeddings, 100), stats["grows"].rows))
    assert_same_bits(*results)
    assert stats["fixed"].cache.bytes_read > 0
    assert stats["fixed"].cache.capacity == rows
    # Only RocksDB with whole rows keeps nothing in memory beside the cache.
    beside = sum(own.bytes for own in stats.values()) - cache_for(rows)
    assert (beside > 0) == (kind != "rocksdb")


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_more_rows_than_the_cache_holds(real_device, tmp_path, kind):
    results = []
    for tables in (
        TABLES,
        [*stored(TABLES[:1], storage_of(kind, tmp_path, cache_for(16))), TABLES[1]],
    ):
        with lt.Embeddings(tables, NARROW_ADAM, device=real_device) as embeddings:
            rng, seen = np.random.default_rng(0), []
            for _ in range(2):
                batches = [lt.Ids.from_dict(random_bags(rng, TABLES, 4, 2, 60)) for _ in range(9)]
                for ids in batches:
                    ids.weights = torch.ones(len(ids.values), requires_grad=True)
                for out in [embeddings(ids) for ids in batches]:
                    backward(out, random_grads(rng, out))
                seen += [
                    lt.clip_grad_norm_(embeddings, 1.0),
                    *(ids.weights.grad for ids in batches),
                ]
                embeddings.optimizer.step()
            results.append((seen, all_rows(embeddings, 60)))
    assert_same_bits(*results)


def test_a_cache_under_the_triton_kernels(device):
    plain = lt.Embeddings(TABLES, NARROW_ADAM, device=device)
    cached = lt.Embeddings(
        stored(TABLES, lt.HostMemory(cache=cache_for(12))), NARROW_ADAM, device=device
    )
    for embeddings in (plain, cached):
        train(embeddings, 3, batch_size=2, longest=2, pool_size=30)
    assert_same_bits(all_rows(cached, 30), all_rows(plain, 30))


@pytest.mark.parametrize("name", lt.rules.BY_NAME)
def test_every_rule_equals_memory(tmp_path, name, engine):
    rule = lt.rules.BY_NAME[name](0.05)
    tables = [*TABLES, lt.Table("frozen", 10, trainable=False)]
    plain = lt.Embeddings(tables, rule)
    with lt.Embeddings(
        stored(tables, lt.SSD(tmp_path, cache="7KB", engine=engine)), rule
    ) as cached:
        for embeddings in (plain, cached):
            train(embeddings, 20, batch_size=3, longest=2, pool_size=50)
        assert_same_bits(all_rows(cached, 50), all_rows(plain, 50))
        assert cached.stats()["fixed"].cache.bytes_written > 0


def test_evaluating_unseen_ids_gives_zeros_and_stores_nothing(tmp_path, engine):
    with one_table(lt.SSD(tmp_path, cache=cache_for(8), engine=engine)) as embeddings:
        for start in range(0, 80, 8):
            ids = lt.Ids.from_dict({"t": range(start, start + 8)})
            assert embeddings.eval()(ids).pooled.count_nonzero() == 0
            assert embeddings.train()(ids).pooled.count_nonzero() == 80
        stats = embeddings.stats()["t"]
        assert (stats.rows, stats.cache.bytes_written) == (0, 0)


def test_an_unlearnt_row_of_a_fixed_table_keeps_its_first_value_in_eval(device):
    ids = lt.Ids.from_dict({"t": [3, 99]})
    cached = one_table(lt.HostMemory(cache="4KB"), device=device, rows=100).eval()
    assert_same_bits(cached(ids).pooled, one_table(None, device=device, rows=100)(ids).pooled)


def test_a_reused_slot_has_fresh_weights_and_zero_state(tmp_path):
    with one_table(lt.SSD(tmp_path, cache=cache_for(1))) as embeddings:
        step(embeddings, [1])
        assert_same_bits(embeddings.read_rows("t", [2]), one_table(None).read_rows("t", [2]))
        assert embeddings.read_rows("t", [1])["momentum1"].count_nonzero() == 10


def test_a_batch_larger_than_the_cache_is_told_the_size_needed(tmp_path):
    def build(cache):
        other = lt.Table("other", 10, dtype=BF16, storage=lt.SSD(tmp_path, cache=cache))
        return lt.Embeddings([lt.Table("t", 10, storage=other.storage), other], NARROW_ADAM)

    ids = lt.Ids.from_dict({"t": [range(50), range(50)], "other": [range(60), range(1)]})
    with build("4KB") as embeddings:
        embeddings.prefetch(ids)
        with pytest.raises(lt.CapacityError, match="60 distinct rows") as error:
            embeddings(ids)
        embeddings(lt.Ids.from_dict({"t": [1], "other": [1]}))
    needed = int(str(error.value).rsplit("cache=", 1)[1].rstrip("."))
    with build(needed) as embeddings:
        embeddings(ids)
    with build(needed - 1) as embeddings, pytest.raises(lt.CapacityError):
        embeddings(ids)


def test_a_fixed_table_may_have_more_rows_than_memory_and_checks_its_ids(tmp_path, engine):
    with one_table(lt.SSD(tmp_path, cache="1MB", engine=engine), rows=2**62) as embeddings:
        step(embeddings, [2**62 - 1])
        for bad in (2**62, -1):
            with pytest.raises(lt.IdError, match=f"'t' has the id {bad},"):
                step(embeddings, [0, bad])
        step(embeddings, [0])
        assert embeddings.read_rows("t", [0, 1, 2**62 - 1])["momentum2"].count_nonzero() == 2
    with pytest.raises(lt.CapacityError, match=r"largest is 't'.*storage=longtail\.SSD"):
        one_table(None, rows=2**40)


def test_frequent_rows_survive_a_scan_of_cold_ones():
    embeddings = one_table(lt.HostMemory(cache=cache_for(1000)))
    hot = lt.Ids.from_dict({"t": range(500)})
    for _ in range(5):
        embeddings(hot)
    for start in range(1000, 6000, 50):
        embeddings(lt.Ids.from_dict({"t": range(start, start + 50)}))
    before = embeddings.stats()["t"].cache
    embeddings(hot)
    after = embeddings.stats()["t"].cache
    assert (before.misses, after.misses, after.lookups) == (5500, 5500, 8000)


def test_rows_that_were_frequent_long_ago_make_way():
    embeddings = one_table(lt.HostMemory(cache=cache_for(100)))
    for _ in range(200):
        embeddings(lt.Ids.from_dict({"t": range(100)}))
    batches = [lt.Ids.from_dict({"t": range(start, start + 5)}) for start in range(100, 180, 5)]
    for ids in batches * 150:
        embeddings(ids)
    before = embeddings.stats()["t"].cache.misses
    for ids in batches:
        embeddings(ids)
    assert embeddings.stats()["t"].cache.misses == before


def test_a_new_popular_set_soon_replaces_the_old_one():
    embeddings, rng = one_table(lt.HostMemory(cache=cache_for(1000))), np.random.default_rng(0)
    for first in (0, 1000):
        for _ in range(300):
            embeddings(lt.Ids.from_dict({"t": first + rng.integers(0, 900, 50)}))
    before = embeddings.stats()["t"].cache.misses
    embeddings(lt.Ids.from_dict({"t": range(1000, 1900)}))
    assert embeddings.stats()["t"].cache.misses - before < 90


@pytest.mark.parametrize("depth", [1, 4])
def test_prefetched_rows_wait_in_a_cache_full_of_more_frequent_ones(depth):
    embeddings = one_table(lt.HostMemory(cache=cache_for(200)))
    for _ in range(5):
        step(embeddings, range(1000, 1200))
    batches = [range(start, start + 10) for start in range(0, 400, 10)]
    for at in range(-depth, len(batches)):
        if at + depth < len(batches):
            embeddings.prefetch(lt.Ids.from_dict({"t": batches[at + depth]}))
        if at >= 0:
            step(embeddings, batches[at])
    assert embeddings.stats()["t"].cache.misses == 200 + 400


def test_a_prefetched_batch_needs_no_further_read():
    embeddings, ids = one_table(lt.HostMemory(cache="1MB")), lt.Ids.from_dict({"t": range(100)})
    embeddings.prefetch(ids)
    assert embeddings.stats()["t"].cache.misses == 100
    step(embeddings, range(100))
    assert embeddings.stats()["t"].cache.misses == 100


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_pruning_by_uses_and_by_age(real_device, tmp_path, kind):
    storage = kind and storage_of(kind, tmp_path, "1.5KB")
    with one_table(storage, device=real_device, track_usage=True) as embeddings:
        for ids in ([1, 1, 2, 3], [2, 4, 5], [2, 3, 6], [7]):
            step(embeddings, ids)
        embeddings.write_rows("t", [6], torch.ones(1, 10))
        embeddings.eval()(lt.Ids.from_dict({"t": [1]}))
        before = embeddings.read_rows("t", range(1, 8))
        assert before["uses"].tolist() == [1, 3, 2, 1, 1, 2, 1]
        assert before["last_step"].tolist() == [1, 3, 3, 2, 2, 4, 4]

        assert embeddings.prune("t", max_age=3).tolist() == [1]
        assert embeddings.prune("t", min_uses=2).tolist() == [4, 5, 7]
        assert embeddings.stats()["t"].rows == 3
        kept = {name: values[[1, 2, 5]] for name, values in before.items()}
        assert_same_bits(embeddings.read_rows("t", [2, 3, 6]), kept)
        assert embeddings(lt.Ids.from_dict({"t": [1, 4, 5, 7]})).pooled.count_nonzero() == 0
        step(embeddings, [7, 8])
        again = embeddings.read_rows("t", [7, 8])
        assert again["uses"].tolist() == [1, 1]
        assert again["momentum1"].float().mean().item() == pytest.approx(0.1, rel=0.01)


def test_pruning_leaves_the_other_rows_in_the_cache():
    embeddings = one_table(lt.HostMemory(cache="1MB"), track_usage=True)
    step(embeddings, range(100))
    step(embeddings, range(50))
    assert embeddings.prune("t", min_uses=2).tolist() == list(range(50, 100))
    step(embeddings, range(50))
    assert embeddings.stats()["t"].cache.misses == 100


def test_pruning_says_what_it_needs():
    with pytest.raises(lt.InputError, match="track_usage=True"):
        one_table(None).prune("t", min_uses=1)
    with pytest.raises(lt.InputError, match="min_uses, max_age or both"):
        one_table(None, track_usage=True).prune("t")


def test_a_cached_table_has_no_state_dict():
    with pytest.raises(lt.InputError, match=r"longtail\.save"):
        one_table(lt.HostMemory(cache="1MB")).state_dict()


def test_ctrl_c_does_not_split_a_step_of_several_passes(monkeypatch):
    embeddings = one_table(lt.HostMemory(cache=cache_for(4)))
    kernels = embeddings._engine.operator.kernels
    update = kernels.update
    monkeypatch.setattr(
        kernels, "update", lambda *a: update(*a) or signal.raise_signal(signal.SIGINT)
    )
    for start in range(0, 12, 4):
        embeddings(lt.Ids.from_dict({"t": range(start, start + 4)})).pooled.sum().backward()
    with pytest.raises(KeyboardInterrupt):
        embeddings.optimizer.step()
    embeddings.optimizer.step()  # Nothing is left to apply twice.
    momentum2 = embeddings.read_rows("t", range(12))["momentum2"].float()
    assert momentum2.tolist() == pytest.approx([0.001] * 12, rel=0.01)
