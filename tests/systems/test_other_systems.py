"""macOS's and Windows's branches, run here without what those systems lack."""

import errno
import fcntl
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import longtail as lt
from longtail.core import disk
from longtail.data.schema.rows import Bags
from longtail.runs.weights import map_weights
from longtail.serving import approximate
from longtail.training import Config, train
from tests.stores import tiers
from tests.systems import tour

MACOS = """
from safetensors.torch import save_file
save_file(tour.everything(folder), folder / "learnt")
for manifest in ("checkpoint/checkpoint.json", "deepfm/run.json", "log/rows/SEGMENTS"):
    assert (folder / manifest).stat().st_ino in pretending.full_syncs, manifest
"""
WINDOWS = """
import pytest, torch, longtail as lt
for engine in ("rocksdb", "log"):
    with pytest.raises(lt.StorageError, match="WSL"):
        tour.tiers.build(folder / engine, engine=engine)
saved, loaded = (lt.Embeddings([lt.Table("t", 10)], tour.tiers.NARROW_ADAM) for _ in range(2))
tour.train(saved, range(8))
lt.save(folder / "checkpoint", {"tables": saved})
lt.load(folder / "checkpoint", {"tables": loaded})
assert torch.equal(tour.train(saved, [8]), tour.train(loaded, [8]))
"""


def run_on(system, script, folder):
    head = (
        f"from tests.systems import pretending; pretending.{system}()\n"
        "from tests.systems import tour\n"
        f"from pathlib import Path; folder = Path({str(folder)!r})\n"
    )
    command, root = [sys.executable, "-c", head + script], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def test_macos_learns_the_same_bits_on_each_engine_and_in_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    expected = tour.everything(tmp_path / "here")
    run_on("macos", MACOS, tmp_path)
    learnt = load_file(tmp_path / "learnt")
    torch.testing.assert_close(learnt, expected, rtol=0, atol=0)
    assert torch.equal(learnt["log"], learnt["memory"])
    assert torch.equal(learnt["rocksdb"], learnt["memory"])


def test_windows_trains_in_memory_and_is_told_what_ssd_needs(tmp_path):
    run_on("windows", WINDOWS, tmp_path)


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EIO])
def test_a_full_sync_may_be_lacking_but_may_not_fail(tmp_path, monkeypatch, code):
    def control(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    (path := tmp_path / "file").write_bytes(b"old")
    outcome = pytest.raises(OSError, match="file") if code == errno.EIO else nullcontext()
    with outcome, disk.replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == (b"old" if code == errno.EIO else b"new")


@pytest.fixture
def few_open_files():
    """Call it to leave room for only 20 more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def lower():
        free = [os.open(os.devnull, os.O_RDONLY) for _ in range(20)]  # They may lie far apart.
        for descriptor in free:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, limits[1]))

    yield lower
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_low_limit_on_open_files_holds_back_no_log(tmp_path, few_open_files):
    few_open_files()
    with tiers.build(tmp_path, engine="log") as embeddings:
        for start in range(0, 12_000, 300):
            embeddings.write_rows("grows", range(start, start + 300), torch.ones(300, 10))
    assert len(list(tmp_path.rglob("*.seg"))) > 20
    few_open_files()
    with tiers.build(tmp_path) as embeddings:
        assert embeddings.read_rows("grows", range(12_000))["weight"].eq(1).all()


def test_a_low_limit_on_open_files_holds_back_no_model_of_many_tables(tmp_path, few_open_files):
    save_file({"weight": torch.ones(1)}, tmp_path / "f0.safetensors")
    few_open_files()
    tables = [map_weights(tmp_path, "f0") for _ in range(40)]
    assert sum(table["weight"][0] for table in tables) == 40


def litter(folder):
    """As the Finder does, and macOS itself on a disk or share that has no extended attributes."""
    for path in list(folder.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        if path.is_dir():
            (path / ".DS_Store").touch()


def test_the_top_of_a_macs_disk_counts_as_empty(tmp_path, engine):
    for disk_name in ("rows", "saved"):
        for name in (".fseventsd", ".Spotlight-V100", ".Trashes", ".TemporaryItems"):
            (tmp_path / disk_name / name).mkdir(parents=True)
    for value in (1, 2):
        with tiers.build(tmp_path / "rows", engine=engine) as embeddings:
            embeddings.write_rows("grows", [value], torch.full((1, 10), float(value)))
            lt.save(tmp_path / "saved", {"tables": embeddings})
        litter(tmp_path)
    assert len(list(tmp_path.glob("saved/generation-*"))) == 1
    loaded = lt.Embeddings(tiers.TABLES, tiers.NARROW_ADAM)
    lt.load(tmp_path / "saved", {"tables": loaded})
    assert loaded.read_rows("grows", [1, 2])["weight"][:, 0].tolist() == [1, 2]


def test_weights_that_the_finder_has_shown_are_still_replaced(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("user,click\n" + "a,1\nb,0\n" * 50)
    for _ in range(2):
        train(Config(files=[rows], label="click", out=tmp_path / "run", epochs=1), overwrite=True)
        litter(tmp_path / "run")
    assert len(list(tmp_path.glob("run/weights-*"))) == 1


def test_on_macos_faiss_starts_no_threads_whichever_thread_calls_it(monkeypatch):
    faiss = pytest.importorskip("faiss")
    monkeypatch.setattr(approximate, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(approximate, "os", SimpleNamespace(environ=(environment := {})))
    items = np.random.default_rng(0).standard_normal((20_000, 2), np.float32)
    none = Bags(np.zeros(0, np.int64), np.zeros(9, np.int64))

    def in_a_new_thread(work):
        with ThreadPoolExecutor(1, initializer=faiss.omp_set_num_threads, initargs=[4]) as thread:
            result = thread.submit(work).result()
            assert thread.submit(faiss.omp_get_max_threads).result() == 1
        return result

    index = in_a_new_thread(lambda: approximate.index_of(items, lambda: (items[:8], none)))
    in_a_new_thread(lambda: index.search(items[:8], 1, none))
    assert environment == {"KMP_DUPLICATE_LIB_OK": "TRUE"}
