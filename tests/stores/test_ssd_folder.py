import errno
import gc
import json
import os
import re
import shutil
import stat
import sys
import threading

import numpy as np
import pytest
import rocksdict
import torch

import longtail as lt
from longtail.stores.backing import engine_named
from tests.reference import all_rows, assert_same_bits, first_row, train
from tests.stores import tiers
from tests.stores.tiers import BF16, NARROW_ADAM, TABLES, cache_for


def raw_items(folder):
    database = rocksdict.Rdict(str(folder / "rows"), rocksdict.Options(raw_mode=True))
    items = dict(database.items())
    database.close()
    return items


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("offload_state", [True, False])
def test_raw_values_hold_weights_then_zeroed_state_and_padding(tmp_path, offload_state):
    table = lt.Table("t", 1, dtype=torch.float16)
    rule = lt.rules.Adam(0.5, momentum1_dtype=BF16, stochastic_rounding=False)
    with tiers.build(
        tmp_path, rule, [table], cache=cache_for(1, table, rule), offload_state=offload_state
    ) as embeddings:
        for id_, grad in ((-2, 8.0), (5, 0.0)):  # The second takes over the first one's slot.
            (grad * embeddings(lt.Ids.from_dict({"t": [id_]})).pooled).sum().backward()
            embeddings.optimizer.step()
        embeddings(lt.Ids.from_dict({"t": [77]}))
    items = raw_items(tmp_path)
    trained, untouched = b"\0\0\x7f" + b"\xff" * 6 + b"\xfe", b"\0\0\x80" + b"\0" * 6 + b"\x05"
    assert [key for key in items if key.startswith(b"\0\0")] == [trained, untouched]
    first = np.float16(first_row(table, 0, 5)).tobytes()
    assert items[untouched] == first + bytes(10 if offload_state else 2)
    state = items[trained][4:] if offload_state else items[b"\x80" + trained[1:]]
    assert (
        state[:4] == torch.tensor([0.8], dtype=BF16).view(torch.uint8).numpy().tobytes() + b"\0\0"
    )
    assert np.frombuffer(state[4:], np.float32)[0] == pytest.approx(0.064)


def test_a_frozen_table_stores_weights_only(tmp_path):
    with tiers.build(tmp_path, tables=[lt.Table("t", 10, trainable=False)]) as embeddings:
        embeddings.write_rows("t", [1], torch.ones(1, 10))
    assert list(raw_items(tmp_path).values()) == [np.ones(10, np.float32).tobytes()]


@pytest.mark.parametrize("offload_state", [True, False])
def test_a_closed_folder_reopens_with_its_rows_steps_and_seed(tmp_path, offload_state, build):
    folder = tmp_path / "naïve [rows] $x"
    unbroken = lt.Embeddings(TABLES, NARROW_ADAM, seed=3)
    for session in range(3):
        tables = TABLES[::-1] if session == 2 else TABLES
        with build(
            folder, tables=tables, seed=3 + session, offload_state=offload_state
        ) as reopened:
            assert_same_bits(all_rows(reopened, 60), all_rows(unbroken, 60))
            assert reopened.stats()["grows"].rows == unbroken.stats()["grows"].rows
            for embeddings in (unbroken, reopened):
                train(embeddings, 5, session, batch_size=3, pool_size=60)


def test_a_module_that_is_dropped_closes_its_folder(tmp_path, build):
    gc.disable()
    try:
        embeddings = build(tmp_path)
        train(embeddings, 2, batch_size=3)
        rows = all_rows(embeddings)
        del embeddings
        with build(tmp_path) as reopened:
            assert_same_bits(all_rows(reopened), rows)
    finally:
        gc.enable()


def test_a_process_that_exits_closes_its_folder_and_one_that_is_killed_does_not(
    tmp_path, build, run_script
):
    table = [lt.Table("t", 10)]
    result = run_script(tmp_path, "", is_fresh=True)
    assert (result.returncode, result.stderr) == (0, "")
    with build(tmp_path, None, table) as embeddings:
        assert embeddings.read_rows("t", range(2000))["weight"].min() == 1

    assert run_script(tmp_path, "os.kill(os.getpid(), 9)").returncode == -9
    left = contents(tmp_path)
    with pytest.raises(lt.StorageError, match=r"not closed cleanly.*fresh=True"):
        build(tmp_path, None, table)
    assert contents(tmp_path) == left
    with build(tmp_path, None, table, fresh=True) as embeddings:
        assert embeddings.read_rows("t", range(2000))["weight"].max() < 1


def test_a_full_disk_gives_a_clear_error_and_the_folder_is_not_trusted(tmp_path, build, run_script):
    body = (
        "import resource, signal\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))\n"
        "embeddings.close()\n"
    )
    assert re.search(r"(RocksDB|The log) failed in.*too large", run_script(tmp_path, body).stderr)
    with pytest.raises(lt.StorageError, match="not closed cleanly"):
        build(tmp_path, None, [lt.Table("t", 10)])


def test_an_error_in_the_background_reaches_the_trainer(tmp_path, monkeypatch, build, engine):
    def fail(*_):
        raise OSError("the disk went away")

    with build(tmp_path) as embeddings:
        monkeypatch.setattr(engine_named(engine), "put", fail)
        for _ in range(2):
            with pytest.raises(lt.StorageError, match=r"(?s)the disk went away.*load a checkpoint"):
                train(embeddings, 50, batch_size=3, pool_size=400)
    with pytest.raises(lt.StorageError, match="not closed cleanly"):
        build(tmp_path)


def test_closing_reports_a_background_error_that_nothing_else_has(
    tmp_path, monkeypatch, build, engine
):
    may_fail = threading.Event()

    def fail(*_):
        may_fail.wait()
        raise OSError("the disk went away")

    embeddings = build(tmp_path, tables=TABLES[1:], cache=cache_for(1))
    embeddings.write_rows("grows", [1], torch.ones(1, 10))
    monkeypatch.setattr(engine_named(engine), "put", fail)
    embeddings.read_rows("grows", [2])  # Pushes the written row out.
    may_fail.set()
    with pytest.raises(lt.StorageError, match="the disk went away"):
        embeddings.close()
    with pytest.raises(lt.StorageError, match="not closed cleanly"):
        build(tmp_path)


@pytest.mark.parametrize("offload_state", [True, False])
def test_a_crash_spoils_a_folder_only_after_a_change(tmp_path, offload_state, build):
    def after_a_crash(name):
        return build(shutil.copytree(live, tmp_path / name), offload_state=offload_state)

    live = tmp_path / "live"
    with build(live, offload_state=offload_state) as embeddings:
        train(embeddings, 5, batch_size=3)
        rows = all_rows(embeddings)
    with build(live, offload_state=offload_state) as embeddings:
        embeddings(lt.Ids.from_dict({"a": [0], "b": [7], "c": [0]}))
        with after_a_crash("read") as survivor:
            assert_same_bits(all_rows(survivor), rows)
        train(embeddings, 1, batch_size=3)  # It has changed the cache alone.
        with pytest.raises(lt.StorageError, match="not closed cleanly"):
            after_a_crash("trained")


def test_rows_that_are_missing_or_from_another_time_are_refused(tmp_path, build):
    live = tmp_path / "live"
    for name in ("earlier", "later"):
        with build(live) as embeddings:
            train(embeddings, 2, batch_size=3)
        shutil.copytree(live / "rows", tmp_path / name)
    shutil.rmtree(live / "rows")
    with pytest.raises(lt.StorageError, match=r"are missing.*fresh=True"):
        build(live)
    (tmp_path / "earlier").rename(live / "rows")
    threads = threading.active_count()
    with pytest.raises(lt.StorageError, match="not those that its manifest") as kept:
        build(live)
    assert threading.active_count() <= threads
    shutil.rmtree(live / "rows")
    (tmp_path / "later").rename(live / "rows")
    with build(live) as embeddings:  # The traceback that is kept holds no lock.
        assert kept.tb is not None
        assert embeddings.stats()["grows"].rows > 0


@pytest.mark.parametrize("fresh", [False, True])
def test_a_folder_in_use_or_with_other_files_is_left_alone(tmp_path, fresh, build):
    with build(tmp_path / "busy"), pytest.raises(lt.StorageError, match="in use"):
        build(tmp_path / "busy", fresh=fresh)
    (tmp_path / "mine" / "rows").mkdir(parents=True)
    (tmp_path / "mine" / "rows" / "thesis.txt").write_text("years of work")
    left = contents(tmp_path / "mine")
    with pytest.raises(lt.StorageError, match="not longtail's rows, such as 'rows'"):
        build(tmp_path / "mine", fresh=fresh)
    with pytest.raises(lt.StorageError, match="cannot hold"):
        build(tmp_path / "mine" / "rows" / "thesis.txt", fresh=fresh)
    assert contents(tmp_path / "mine") == left


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rule": lt.rules.SGD(0.1)}, "has fields"),
        ({"tables": TABLES[:1]}, r"they are \['fixed', 'grows'\]"),
        ({"tables": [lt.Table("fixed", 10, rows=9), TABLES[1]]}, "has rows 500, not 9"),
        ({"offload_state": False}, "offload_state=True"),
    ],
)
def test_a_folder_with_another_layout_is_refused_and_kept(tmp_path, change, cause, build):
    with build(tmp_path) as embeddings:
        train(embeddings, 2, batch_size=3)
    left = contents(tmp_path)
    with pytest.raises(lt.StorageError, match=cause):
        build(tmp_path, **change)
    assert contents(tmp_path) == left


def test_a_newer_or_damaged_manifest_is_refused(tmp_path, build):
    build(tmp_path).close()
    manifest = tmp_path / "longtail-ssd.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    with pytest.raises(lt.StorageError, match="newer longtail"):
        build(tmp_path)
    for text in ("[]", "{", ""):
        manifest.write_text(text)
        with pytest.raises(lt.StorageError, match="damaged"):
            build(tmp_path)


def test_a_damaged_block_is_an_error_and_not_a_missing_row(tmp_path, build, engine):
    table = [lt.Table("t", 10, track_usage=True)]
    with build(tmp_path, tables=table) as embeddings:
        embeddings.write_rows("t", range(1000), torch.ones(1000, 10))
    file = min((tmp_path / "rows").glob(f"*{engine_named(engine).DATA_SUFFIX}"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)
    with build(tmp_path, tables=table) as embeddings:
        with pytest.raises(lt.StorageError, match="checksum"):
            embeddings.prune("t", min_uses=1)
        with pytest.raises(lt.StorageError, match="checksum"):
            embeddings.read_rows("t", range(1000))


def test_one_folder_needs_one_set_of_settings(tmp_path):
    tables = [lt.Table(name, 10, storage=lt.SSD(tmp_path, cache=name)) for name in ("1MB", "2MB")]
    with pytest.raises(lt.InputError, match="different settings"):
        lt.Embeddings(tables, None)


@pytest.mark.parametrize("loads_again", [False, True])
def test_a_folder_that_is_half_loaded_is_not_trusted(tmp_path, monkeypatch, loads_again, build):
    def interrupt(*_):
        raise KeyboardInterrupt

    source = lt.Embeddings(TABLES, NARROW_ADAM)
    train(source, 2)
    lt.save(tmp_path / "saved", {"tables": source})
    with build(tmp_path / "live") as embeddings:
        train(embeddings, 2, seed=1, batch_size=3)
        with monkeypatch.context() as patch:
            patch.setattr("longtail.embeddings.shards.LocalShard.write", interrupt)
            with pytest.raises(KeyboardInterrupt):
                lt.load(tmp_path / "saved", {"tables": embeddings})
        if loads_again:
            lt.load(tmp_path / "saved", {"tables": embeddings})
    if loads_again:
        with build(tmp_path / "live") as reopened:
            assert_same_bits(all_rows(reopened), all_rows(source))
    else:
        with pytest.raises(lt.StorageError, match="not closed cleanly"):
            build(tmp_path / "live")


@pytest.mark.skipif(sys.platform == "darwin", reason="its file systems take only UTF-8")
def test_a_path_that_rocksdb_cannot_name_is_explained(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(lt.StorageError, match="not UTF-8"):
        tiers.build(odd / "rows")
    with tiers.build(tmp_path / "rows") as embeddings:  # A checkpoint may lie there.
        embeddings.write_rows("grows", [7], torch.ones(1, 10))
        lt.save(odd / "checkpoint", {"tables": embeddings})
    lt.load(odd / "checkpoint", {"tables": (loaded := lt.Embeddings(TABLES, NARROW_ADAM))})
    assert loaded.read_rows("grows", [7])["weight"].tolist() == [[1] * 10]


def test_a_file_system_that_cannot_sync_a_folder_serves(tmp_path, monkeypatch, build):
    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with build(tmp_path) as embeddings:
        embeddings.write_rows("grows", [7], torch.ones(1, 10))
    with build(tmp_path) as embeddings:
        assert embeddings.read_rows("grows", [7])["weight"].tolist() == [[1] * 10]


def test_a_folder_keeps_its_engine_until_another_is_asked_for(tmp_path, build, engine):
    def reopened(**options):
        with tiers.build(tmp_path, **options) as embeddings:
            rows = embeddings.stats()["grows"].rows
        return json.loads((tmp_path / "longtail-ssd.json").read_text())["engine"], rows

    other = {"log": "rocksdb", "rocksdb": "log"}[engine]
    with build(tmp_path) as embeddings:
        embeddings.write_rows("grows", [7], torch.ones(1, 10))
    with pytest.raises(lt.StorageError, match=f"engine '{engine}', not '{other}'"):
        reopened(engine=other)
    assert reopened() == (engine, 1)
    assert reopened(fresh=True) == (engine, 0)
    assert reopened(fresh=True, engine=other) == (other, 0)


def test_a_new_folder_is_rocksdbs_and_an_unknown_engine_is_refused(tmp_path):
    tiers.build(tmp_path).close()
    assert raw_items(tmp_path) == {}
    assert json.loads((tmp_path / "longtail-ssd.json").read_text())["version"] == 1
    with pytest.raises(lt.InputError, match="'rocksdb', 'log' or None"):
        lt.SSD(tmp_path, cache="1MB", engine="lmdb")
