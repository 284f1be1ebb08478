"""Every backing, beside a dict; and the path between a cache and them."""

import itertools
import threading

import numpy as np
import pytest
import torch

import longtail as lt
from longtail.stores.backing import engine_named
from longtail.stores.cache import Cache
from longtail.stores.host import HostBacking
from longtail.stores.log import segment
from longtail.stores.records import RowBuffer
from tests.reference import all_rows, assert_same_bits, train
from tests.stores.tiers import NARROW_ADAM, TABLES, cache_for

WIDTHS = {0: 12, 1: 12, 2: 4, 7: 520}
POOL = np.concatenate([[-(2**63), 2**63 - 1], np.arange(-600, 600) * 2**33])


def get(backing, prefix, ids):
    records = np.zeros((len(ids), WIDTHS[prefix]), np.uint8)
    found = backing.get(np.full(len(ids), prefix), ids, RowBuffer.of_records(records))
    return as_dict([(ids[found], records[found])])


def as_dict(pieces):
    pairs = [
        pair for ids, rows in pieces for pair in zip(ids.tolist(), map(bytes, rows), strict=True)
    ]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


@pytest.mark.parametrize("kind", ["host", "rocksdb", "log"])
def test_a_backing_holds_what_a_dict_does(tmp_path, kind):
    def opened(create):
        if kind == "host":
            return HostBacking(WIDTHS)
        return engine_named(kind)(tmp_path / "rows", WIDTHS, create)

    rng, backing, model = np.random.default_rng(0), opened(True), {own: {} for own in WIDTHS}
    for turn in range(300):
        prefix = int(rng.choice(list(WIDTHS)))
        ids, rows = rng.permutation(POOL)[: rng.integers(1, 500)], model[prefix]
        if (chance := rng.random()) < 0.8:
            records = rng.integers(0, 256, (len(ids), WIDTHS[prefix] + 8), np.uint8)[:, 8:]
            backing.put(np.full(len(ids), prefix), ids, records)
            rows |= as_dict([(ids, records)])
        elif chance < 0.97:
            ids = rng.permutation(np.array(list(rows), np.int64))[: rng.integers(len(rows) + 1)]
            backing.remove(prefix, ids)
            model[prefix] = {id_: rows[id_] for id_ in rows.keys() - set(ids.tolist())}
        else:
            backing.clear(prefix)
            rows.clear()
        assert get(backing, prefix, POOL) == model[prefix]
        if turn % 60 == 59:
            if kind != "host":
                backing.flush()
                backing.close()
                backing = opened(False)
            for prefix, rows in model.items():
                assert as_dict(backing.scan(prefix, 100)) == rows
                in_order = as_dict(backing.scan(prefix, 100, ascending=True))
                assert list(in_order.items()) == sorted(rows.items())
    if kind != "host":
        backing.close()


@pytest.mark.parametrize("offload_state", [True, False])
def test_a_read_does_not_wait_for_the_write_of_its_own_row(
    tmp_path, monkeypatch, build, engine, offload_state
):
    may_write, waits, put = threading.Event(), [], engine_named(engine).put

    def stalled(*args):
        waits.append(may_write.wait(60))
        put(*args)

    options = {"cache": cache_for(8), "offload_state": offload_state}
    with build(tmp_path, tables=TABLES[1:], **options) as embeddings:
        for value in (1.0, 2.0):  # An older version of the rows reaches the disk.
            embeddings.write_rows("grows", range(8), torch.full((8, 10), value))
            lt.save(tmp_path.with_name(f"{tmp_path.name}-saved"), {"tables": embeddings})
        monkeypatch.setattr(engine_named(engine), "put", stalled)
        for value in (3.0, 4.0):  # Two newer ones wait, one behind the other.
            embeddings.write_rows("grows", range(8), torch.full((8, 10), value))
            embeddings.read_rows("grows", range(8, 16))
            assert embeddings.read_rows("grows", range(8))["weight"].unique().tolist() == [value]
        assert not waits
        may_write.set()
    assert waits[:2] == [True, True]


def test_a_prefetch_its_lookup_and_its_step_probe_the_ids_once(tmp_path, monkeypatch, build):
    probes, probe = [], Cache._probe
    monkeypatch.setattr(Cache, "_probe", lambda *a, **k: probes.append(1) or probe(*a, **k))
    rng = np.random.default_rng(0)
    batches = [lt.Ids.from_dict({"c": rng.integers(0, 900, 20)}) for _ in range(41)]
    with build(tmp_path, tables=TABLES[1:], cache=cache_for(200)) as embeddings:
        embeddings.prefetch(batches[0])
        for ids, later in itertools.pairwise(batches):
            pooled = embeddings(ids).pooled
            embeddings.prefetch(later)
            pooled.sum().backward()
            embeddings.optimizer.step()
        assert embeddings.stats()["grows"].cache.bytes_written > 0
    assert len(probes) == len(batches)


def test_ids_that_change_after_their_prefetch_are_looked_up_as_they_are(tmp_path, build):
    ids = lt.Ids.from_dict({"c": [1, 2, 3]})
    with build(tmp_path, tables=TABLES[1:]) as embeddings:
        embeddings.write_rows("grows", range(5), torch.arange(5.0).expand(10, 5).T)
        embeddings.prefetch(ids)
        ids.values[2] = 4
        assert embeddings(ids).pooled[:, 0].tolist() == [1, 2, 4]


def test_rows_that_did_not_change_are_not_written(tmp_path, build):
    tables = [TABLES[1], lt.Table("frozen", 10, trainable=False)]
    with build(tmp_path / "live", tables=tables) as embeddings:
        for table in tables:
            embeddings.write_rows(table.name, range(300), torch.ones(300, 10))
    with build(tmp_path / "live", tables=tables) as embeddings:
        for start in range(0, 300, 10):
            ids = lt.Ids.from_dict(dict.fromkeys(["c", "frozen"], range(start, start + 10)))
            embeddings(ids).pooled.sum().backward()
            embeddings.optimizer.step() if start == 50 else embeddings.optimizer.zero_grad()
        for _ in range(2):
            lt.save(tmp_path / "saved", {"tables": embeddings})
        written = [own.cache.bytes_written for own in embeddings.stats().values()]
    assert written == [10 * (40 + 20 + 4), 0]


def test_rows_staged_as_for_a_gpu_equal_memory(tmp_path, build):
    plain = lt.Embeddings(TABLES, NARROW_ADAM)
    with build(tmp_path) as cached:
        for cache in cached._engine.operator.store_of[0].caches:
            cache.mover._planes = None
        for embeddings in (plain, cached):
            train(embeddings, 30, batch_size=3, pool_size=100)
        assert_same_bits(all_rows(cached, 100), all_rows(plain, 100))


def test_batches_large_enough_for_several_readers_equal_memory(tmp_path, build, monkeypatch):
    """Without `preadv2`, the log leaves its rows to the background readers, as if cold."""
    table, rng = [lt.Table("t", 10)], np.random.default_rng(0)
    batches = [lt.Ids.from_dict({"t": rng.integers(0, 20_000, 2500)}) for _ in range(41)]
    plain = lt.Embeddings(table, NARROW_ADAM)
    with build(tmp_path, tables=table, cache=cache_for(6000)) as cached:
        for step, ids in enumerate(batches[:-1]):
            if step == 20:
                monkeypatch.setitem(segment._SYSTEM_CALLS, "preadv2", 0)
            for embeddings in (plain, cached):
                pooled = embeddings(ids).pooled
                embeddings.prefetch(batches[step + 1])
                pooled.square().sum().backward()
                embeddings.optimizer.step()
        assert_same_bits(*(own.read_rows("t", range(20_000)) for own in (cached, plain)))
