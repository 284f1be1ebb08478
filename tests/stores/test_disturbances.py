"""Signals, forks, other threads and the garbage collector, at the worst moments."""

import gc
import os
import signal
import threading

import pytest
import torch

import longtail as lt
from longtail.stores.backing import engine_named
from longtail.stores.cache import Cache
from tests.reference import all_rows, assert_same_bits, train
from tests.stores import tiers
from tests.stores.tiers import NARROW_ADAM, TABLES

SHAPE = {"batch_size": 3, "pool_size": 100}


def trained_twins(build, folder):
    twins = build(folder), lt.Embeddings(TABLES, NARROW_ADAM)
    for embeddings in twins:
        train(embeddings, 10, **SHAPE)
    return twins


@pytest.mark.parametrize("during", ["_exchange", "_tally", "close"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda own: own.name)
def test_a_signal_while_rows_move_loses_none(tmp_path, monkeypatch, during, number, build):
    cached, plain = trained_twins(build, tmp_path)
    name = "_exchange" if during == "close" else during
    original = vars(Cache)[name].__get__

    def interrupted(cache, *args):
        signal.raise_signal(number)
        return original(cache)(*args)

    before = signal.signal(number, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Cache, name, interrupted)
            with pytest.raises(KeyboardInterrupt):
                cached.close() if during == "close" else all_rows(cached, 100)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    cached.close()
    with build(tmp_path) as reopened:
        assert_same_bits(all_rows(reopened, 100), all_rows(plain, 100))


def test_a_module_collected_in_the_background_thread_is_closed(
    tmp_path, monkeypatch, build, engine
):
    cached, plain = trained_twins(build, tmp_path)
    dropped, collected, get = threading.Event(), threading.Event(), engine_named(engine).get

    def collect_and_get(*args):
        dropped.wait()
        gc.collect()
        collected.set()
        return get(*args)

    before = set(threading.enumerate())
    monkeypatch.setattr(engine_named(engine), "get", collect_and_get)
    cached.prefetch(lt.Ids.from_dict({"a": [499], "b": [498], "c": [12345]}))
    cached.cycle = [cached]
    del cached
    dropped.set()
    assert collected.wait(60)
    for closer in set(threading.enumerate()) - before:
        closer.join(60)
    monkeypatch.undo()
    with build(tmp_path) as reopened:
        assert_same_bits(all_rows(reopened, 100), all_rows(plain, 100))


def test_a_prefetch_from_another_thread_waits_for_the_next_lookup(tmp_path, build):
    with build(tmp_path) as embeddings:
        later = lt.Ids.from_dict({"a": [1, 2], "b": [3, 4], "c": [5, 6]})
        loader = threading.Thread(target=embeddings.prefetch, args=[later])
        loader.start()
        loader.join()
        assert embeddings.stats()["grows"].cache.misses == 0
        embeddings(lt.Ids.from_dict({"a": [0], "b": [0], "c": [0]}))
        assert embeddings.stats()["grows"].cache.misses == 3


def test_a_forked_worker_can_neither_use_nor_harm_the_tables(tmp_path, build, run_script):
    body = """
import gc
held = [embeddings]
del embeddings

def collate(_):
    try:
        held[0].prefetch(lt.Ids.from_dict({'t': [-1]}))
    except lt.InputError as error:
        message = str(error)
    held.pop().close()
    gc.collect()
    return message

list(held[0].learnt_ids('t'))  # Waits for the writer, which may yet begin a file.
held[0].write_rows('t', [0], torch.ones(1, 10))
files = set(os.listdir(sys.argv[1] + '/rows'))
print(*torch.utils.data.DataLoader(
    [0], collate_fn=collate, num_workers=1, multiprocessing_context='fork', timeout=30
))
assert set(os.listdir(sys.argv[1] + '/rows')) == files
held[0].write_rows('t', [2000], torch.ones(1, 10))
"""
    result = run_script(tmp_path, body)
    assert result.returncode == 0, result.stderr
    assert "cannot be used in a forked process" in result.stdout
    with build(tmp_path, None, [lt.Table("t", 10)]) as embeddings:
        assert embeddings.read_rows("t", range(2001))["weight"].min() == 1


def test_a_worker_that_outlives_a_killed_trainer_does_not_hold_the_folder(tmp_path):
    body = """
import time
ready, tell = os.pipe()
if (worker := os.fork()) == 0:
    os.closerange(0, 3)
    os.write(tell, b'.')
    time.sleep(60)
    os._exit(0)
os.read(ready, 1)
print(worker, flush=True)
os.kill(os.getpid(), 9)
"""
    worker = int(tiers.run_script(tmp_path, body, "log").stdout)
    try:
        with tiers.build(tmp_path, None, [lt.Table("t", 10)], fresh=True) as embeddings:
            assert not torch.any(embeddings.read_rows("t", [0])["weight"] == 1)
    finally:
        os.kill(worker, signal.SIGKILL)
