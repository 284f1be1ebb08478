import json
import re
import shutil
import signal
import tracemalloc
from types import SimpleNamespace

import pytest

from longtail.core.sizes import parse_bytes
from longtail.core.team import Team
from longtail.data.feed.id_counts import DistinctCount
from longtail.runs import layers
from longtail.training import gathering
from longtail.training.learner import Learner
from longtail.training.resuming import saved_position
from longtail.training.trainer import Trainer


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_ROWS", 700)


@pytest.fixture
def peak(monkeypatch):
    """The most bytes that the tables of ids, their indexes and their cache took after any step."""
    sizes, step = [], Learner.step

    def watched(learner, *batches):
        loss = step(learner, *batches)
        stats = learner.embeddings.stats()
        sizes.append(sum(own.bytes for name, own in stats.items() if "/bin" not in name))
        return loss

    monkeypatch.setattr(Learner, "step", watched)
    return lambda: max(sizes)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("flags", ["", "--buckets 5000 --model dlrm --rule adam"])
def test_ssd_learns_the_same_bits_as_memory(longtail, long_tail, outcome, tmp_path, flags, engine):
    (disk := tmp_path / "disk").mkdir()
    (disk / "rows").write_text("mine")
    command = [*long_tail, *flags.split(), "--json", "--out"]
    in_memory = longtail(*command, tmp_path / "ram").json
    on_ssd = ["--ssd", disk, "--memory", "300KB", "--ssd-engine", engine]
    done = longtail(*command, tmp_path / "ssd", *on_ssd)
    assert done.json["ssd_engine"] == engine
    assert outcome(tmp_path / "ssd") == outcome(tmp_path / "ram")
    assert "hit_rate" not in in_memory
    assert 0.1 < done.json["hit_rate"] < 0.9
    assert f"On SSD in {disk}" in done.err
    assert re.search(r"Epoch 2: .*; hit rate \d+\.\d%, .*B read and .*B written", done.err)
    epochs = list(map(json.loads, (tmp_path / "ssd" / "metrics.jsonl").read_text().splitlines()))
    for key in ("ssd_bytes_read", "ssd_bytes_written"):
        assert done.json[key] == sum(epoch[key] for epoch in epochs) > 300_000
    assert {path.name: path.read_text() for path in disk.iterdir()} == {"rows": "mine"}


def test_a_small_cache_is_refused_with_a_size_that_works(longtail, long_tail, tmp_path):
    command = [*long_tail, "--epochs", 1, "--out", tmp_path / "run", "--ssd"]
    message = longtail(*command, tmp_path, "--memory", "20KB", code=1).err
    assert not list(tmp_path.iterdir())
    longtail(*command, tmp_path, "--memory", re.search(r"Give --memory (\w+)", message)[1])
    assert "Give --ssd a folder" in longtail(*command, long_tail[1], code=1).err


def test_a_table_is_saved_and_exported_a_piece_at_a_time(
    longtail, long_tail, tmp_path, monkeypatch
):
    monkeypatch.setattr(gathering, "_MOST_VALUES", 1 << 16)
    monkeypatch.setattr(layers, "_BYTES_AT_ONCE", 1 << 18)
    command = [*long_tail, "--model", "dlrm", "--ignore", "tags,device,item_id", "--no-average"]
    command += ["--ssd", tmp_path, "--memory", "1MB", "--overwrite", "--out", tmp_path / "run"]
    longtail(*command, "--buckets", 10)  # so that no kernel is compiled below
    tracemalloc.start()
    try:
        longtail(*command, "--buckets", 1_000_000)
        flags = ["--out", tmp_path / "half", "--dtype", "float16", "--json"]
        size = longtail("export", tmp_path / "run", *flags).json["bytes"]
        most = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 32_000_000
    assert most < size / 2


@pytest.mark.parametrize(("memory", "moved"), [("8MB", None), ("900KB", "'tags'")])
def test_a_budget_keeps_in_memory_what_fits(
    longtail, long_tail, outcome, tmp_path, peak, memory, moved
):
    said = longtail(*long_tail, "--out", tmp_path / "budget", "--memory", memory).err
    assert peak() <= parse_bytes(memory)
    assert set(re.findall(r"behind a cache of .*: (.*)", said)) == {moved} - {None}
    assert "Warning" not in said
    longtail(*long_tail, "--out", tmp_path / "free")
    assert peak() > parse_bytes("900KB")
    assert outcome(tmp_path / "budget") == outcome(tmp_path / "free")
    assert not list((tmp_path / "budget").glob(".*"))


def test_tables_that_outgrow_their_estimate_move_to_ssd(
    longtail, long_tail, outcome, tmp_path, monkeypatch
):
    monkeypatch.setattr(DistinctCount, "estimate", lambda _: 100)
    done = longtail(*long_tail, "--out", tmp_path / "budget", "--memory", "400KB", "--json")
    assert re.search(r"fit in 400 KB.*outgrew.*On SSD.*Resuming in epoch 1", done.err, re.S)
    assert done.json["ssd_bytes_written"] > 0
    longtail(*long_tail, "--out", tmp_path / "free")
    assert outcome(tmp_path / "budget") == outcome(tmp_path / "free")


@pytest.mark.parametrize(("memory", "engine"), [("4MB", "log"), ("300KB", "rocksdb")])
def test_the_log_is_chosen_if_its_index_fits(longtail, long_tail, tmp_path, peak, memory, engine):
    flags = ["--out", tmp_path / "run", "--ssd", tmp_path, "--memory", memory, "--json"]
    done = longtail(*long_tail, "--no-refit", *flags)
    assert done.json["ssd_engine"] == engine
    assert f"with the {engine} engine" in done.err
    assert "Warning" not in done.err
    assert peak() <= parse_bytes(memory)


def test_an_engine_needs_tables_on_disk(longtail, long_tail, tmp_path):
    command = [*long_tail, "--out", tmp_path / "run", "--ssd-engine"]
    assert "Add --ssd" in longtail(*command, "log", code=1).err
    assert "'rocksdb' or 'log'" in longtail(*command, "lmdb", "--ssd", tmp_path, code=1).err


def test_an_index_that_outgrows_its_estimate_gives_way_to_rocksdb(
    longtail, long_tail, outcome, tmp_path, monkeypatch
):
    monkeypatch.setattr(DistinctCount, "estimate", lambda _: 10)
    flags = ["--ssd", tmp_path, "--memory", "300KB", "--json"]
    done = longtail(*long_tail, "--out", tmp_path / "budget", *flags)
    assert re.search(r"log engine.*outgrew.*rocksdb engine", done.err, re.S)
    longtail(*long_tail, "--out", tmp_path / "free")
    assert outcome(tmp_path / "budget") == outcome(tmp_path / "free")


class Killed(BaseException):
    """As SIGKILL, it lets nothing more be saved."""


@pytest.mark.parametrize("stop", [None, "signal", "kill", "kill and damage"])
def test_a_model_on_ssd_is_not_written_after_every_better_epoch(
    longtail, long_tail, outcome, tmp_path, monkeypatch, stop
):
    def record(trainer, train_loss, measured, real=Trainer._record):
        """Epochs 1 to 3 are better, and 4 and 5 are not."""
        measured.figures.update(log_loss=abs(trainer.position.epoch - 3.25), calibrated_loss=1.0)
        return real(trainer, train_loss, measured)

    def train_epoch(trainer, real=Trainer._train_epoch):
        if trainer.position.epoch == 5 and stops:
            if "kill" in stops.pop():
                raise Killed
            trainer._setup.stop.number = signal.SIGTERM
        return real(trainer)

    def written():
        (weights,) = (tmp_path / "ssd").glob("weights-*")
        return weights.name, outcome(tmp_path / "ssd")["report"]["best_epoch"]

    stops = []
    monkeypatch.setattr(Trainer, "_record", record)
    monkeypatch.setattr(Trainer, "_train_epoch", train_epoch)
    command = [
        *long_tail,
        "--epochs",
        9,
        "--batch-size",
        512,
        "--dense-optimizer",
        "asgd",
        "--no-refit",
        "--out",
    ]
    longtail(*command, tmp_path / "ram")
    command += [tmp_path / "ssd", "--ssd", tmp_path, "--memory", "2MB"]
    stops += [stop] if stop else []
    if stop in ("kill", "kill and damage"):
        with pytest.raises(Killed):
            longtail(*command)
        assert written() == ("weights-1", 1)
        assert len(outcome(tmp_path / "ssd")["losses"]) == 4
    elif stop == "signal":
        longtail(*command, code=143)
        assert written() == ("weights-2", 3)
    if stop == "kill and damage":
        (best := tmp_path / "ssd" / "checkpoint" / "best").joinpath("checkpoint.json").unlink()
        (best / "checkpoint.json").write_text("{")
        assert f"delete {best}" in longtail(*command, "--resume", code=1).err
        shutil.rmtree(best)
        assert "epoch 3 was in" in longtail(*command, "--resume").err
        assert written() == ("weights-2", 4)
        return
    longtail(*command, "--resume")
    assert written() == ("weights-2", 3)
    assert outcome(tmp_path / "ssd") == outcome(tmp_path / "ram")
    assert saved_position(tmp_path / "ssd", Team(), "checkpoint/best").epoch == 3  # for --init


def test_a_disk_that_may_be_too_small_is_warned_of(longtail, long_tail, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    flags = ["--epochs", 1, "--no-refit", "--ssd", tmp_path, "--out", tmp_path / "run"]
    assert f"in {tmp_path}, which has 293 KB free" in longtail(*long_tail, *flags).err
