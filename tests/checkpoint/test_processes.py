"""What takes a process of its own: limits on memory and disk, and kills."""

import json
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import longtail as lt
from longtail.checkpoint import parts
from tests import processes, reference
from tests.checkpoint import helpers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and /proc")


@pytest.fixture(scope="module")
def in_a_child():
    with ProcessPoolExecutor(1, processes.context()) as pool:
        yield lambda function, *args: pool.submit(function, *args).result(timeout=120)


def _save_past_a_limit(folder, engine):
    import resource

    storage = lt.SSD(folder / "live", cache="4MB", engine=engine) if engine else None
    module = helpers.trained(storage=storage)
    lt.save(folder / "saved", {"tables": module})
    before = helpers.contents(folder / "saved")
    module.write_rows("user", torch.arange(1, 5000), torch.ones(4999, 10))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(lt.StorageError, match=r"File too large.*disk"):
            lt.save(folder / "saved", {"tables": module})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert helpers.contents(folder / "saved") == before
    if not engine:
        lt.save(folder / "again", {"tables": module})


@pytest.mark.parametrize("engine", [None, "rocksdb", "log"])
def test_a_full_disk_loses_nothing_that_was_saved(tmp_path, in_a_child, engine):
    in_a_child(_save_past_a_limit, tmp_path, engine)
    lt.load(tmp_path / "saved", {"tables": (loaded := helpers.embeddings())})
    reference.assert_same_bits(helpers.rows(loaded), helpers.rows(helpers.trained()))
    if not engine:
        lt.load(tmp_path / "again", {"tables": loaded})
        assert loaded.read_rows("user", [4999])["weight"].tolist() == [[1] * 10]


def _extra_memory(function, *args):
    def status(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak back to the present.
    before = status("VmRSS")
    function(*args)
    return status("VmHWM") - before


def _save_and_load_a_large_table(folder):
    lt.save(folder, {"tables": helpers.trained()})  # Pays for imports and kernels.
    lt.load(folder, {"tables": helpers.embeddings()})
    module = lt.Embeddings([lt.Table("item", 10, rows=2_000_000)], helpers.ADAM)
    module.write_rows("item", torch.arange(2_000_000), torch.ones(2_000_000, 10))
    chunk_bytes, parts.CHUNK_BYTES = parts.CHUNK_BYTES, 4 << 20
    saving = _extra_memory(lt.save, folder, {"tables": module})
    module.write_rows("item", [1_999_999], torch.zeros(1, 10))
    loading = _extra_memory(lt.load, folder, {"tables": module})
    parts.CHUNK_BYTES = chunk_bytes
    assert module.read_rows("item", [1_999_999])["weight"].tolist() == [[1] * 10]
    return module.stats()["item"].bytes, saving, loading


def test_memory_is_bounded_by_a_chunk_and_not_by_the_table(tmp_path, in_a_child):
    table, saving, loading = in_a_child(_save_and_load_a_large_table, tmp_path)
    assert table > 200 << 20
    assert max(saving, loading) < 32 << 20


def test_killed_runs_resume_to_the_same_bits():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    command = [sys.executable, script, "--runs", "1", "--kills", "1", "--json"]
    done = processes.run(command)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["failed"] == []
    assert [sum(counts.values()) for counts in report["kills"].values()] == [1, 1, 1]
