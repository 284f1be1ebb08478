import json
import os
import shutil
import signal

import pyarrow.parquet as pq
import pytest

from longtail.runs.writer import RunWriter
from longtail.training.learner import Learner
from longtail.training.resuming import Position

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and locks")


@pytest.fixture
def signal_at(monkeypatch):
    """Makes a method raise signals during its `calls`-th call. Returns its calls' arguments."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def arrange(method, calls, *numbers, owner=Learner):
        seen, original = [], getattr(owner, method)

        def watched(self, *arguments):
            seen.append(arguments)
            for number in numbers if len(seen) == calls else ():
                signal.raise_signal(number)
            return original(self, *arguments)

        monkeypatch.setattr(owner, method, watched)
        return seen

    yield arrange
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("flags", "number"),
    [
        ("", signal.SIGINT),
        ("--model dlrm --dense-optimizer asgd --rule adam --buckets 5000", signal.SIGTERM),
    ],
)
def test_a_signal_saves_and_no_row_is_repeated_or_skipped(
    longtail, long_tail, outcome, tmp_path, signal_at, flags, number
):
    command, run = [*long_tail, *flags.split(), "--out"], tmp_path / "my run"
    steps = signal_at("step", 40, number)
    said = longtail(*command, run, code=128 + number).err
    assert said.splitlines()[-1].endswith(f"longtail train --resume --out '{run}'")
    assert len(steps) == 40
    assert "epoch 2, after step 12" in longtail("train", "--resume", "--out", run).err
    broken = len(steps)
    longtail(*command, tmp_path / "whole")
    seen = [batch.ids.values.tolist() for batch, _ in steps]
    assert seen[:broken] == seen[broken:]
    assert outcome(run) == outcome(tmp_path / "whole")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_stops_anywhere_and_moves_between_tiers_change_nothing(
    longtail, long_tail, outcome, tmp_path, signal_at
):
    longtail(*long_tail, "--epochs", 30, "--out", tmp_path / "whole")
    command = [*long_tail, "--epochs", 30, "--resume", "--out", run := tmp_path / "run"]
    on_ssd = ["--ssd", tmp_path / "disk", "--memory", "300KB"]

    signal_at("step", 5, signal.SIGTERM)
    assert "from the beginning" in longtail(*command, *on_ssd, code=143).err
    assert "--resume" in longtail(*long_tail, "--out", run, code=1).err
    signal_at("step", 3, signal.SIGINT, signal.SIGINT)  # the second does not wait
    assert "Interrupted. Add --resume" in longtail(*command, code=130).err
    signal_at("outputs", 2, signal.SIGINT)
    assert "epoch 1, after step 5" in longtail(*command, code=130).err
    signal_at("commit", 1, signal.SIGINT, signal.SIGINT, owner=RunWriter)
    longtail(*command, *on_ssd, code=130)
    assert not (run / "run.json").exists()

    longtail(*command, *on_ssd, "--epochs", 1, "--ssd-engine", "log")
    first = longtail(*command, "--json").json
    assert first["best_epoch"] + 2 == first["epochs"]
    assert outcome(run) == outcome(tmp_path / "whole")
    steps = signal_at("step", 0)
    assert longtail(*command, "--json").json | {"seconds": 0} == first | {"seconds": 0}
    assert not steps
    assert outcome(run) == outcome(tmp_path / "whole")


def test_a_killed_run_resumes_to_the_same_bits(longtail, long_tail, outcome, start, tmp_path):
    disk, run = tmp_path / "disk", tmp_path / "run"
    command = [*long_tail, "--epochs", 4, "--patience", 4, "--out", run]
    command += ["--ssd", disk, "--memory", "2MB"]
    process = start(*command, "--checkpoint-every", 0.02)
    assert any(line.startswith("Epoch 2: training") for line in process.stderr)
    process.send_signal(signal.SIGSTOP)
    assert "Another longtail" in longtail(*command, "--resume", code=1).err
    # Another run may share the folder, and leaves this one's rows alone.
    (live,) = disk.iterdir()
    longtail(*command, "--out", tmp_path / "whole")
    process.kill()
    process.wait()
    assert list(disk.iterdir()) == [live]
    assert longtail("evaluate", run, long_tail[1], "--json").json["auc"] > 0.6
    assert "Resuming" in longtail(*command, "--resume").err
    assert outcome(run) == outcome(tmp_path / "whole")
    assert not list(disk.iterdir())


def test_only_the_same_run_is_resumed_and_a_refusal_changes_nothing(longtail, long_tail, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    longtail(*long_tail, "--out", run := tmp_path / "run")
    log, before = pq.read_table(long_tail[1]), contents()
    pq.write_table(log[1:], tmp_path / "fewer.parquet")
    pq.write_table(log.sort_by("price"), tmp_path / "sorted.parquet")
    for file, flags, message in [
        (long_tail[1], "--dim 8", "trained with --dim 16, and this has --dim 8"),
        (long_tail[1], "--buckets 9", "trained with no --buckets, and this has --buckets 9"),
        (long_tail[1], "--epochs 1", "has reached epoch 2"),
        (long_tail[1], "--ignore price", "not the rows"),
        (tmp_path / "fewer.parquet", "", "for training and"),
        (tmp_path / "sorted.parquet", "", "their values, order or roles differ"),
    ]:
        command = ["train", file, *long_tail[2:], *flags.split(), "--resume", "--out", run]
        assert message in longtail(*command, code=1).err.splitlines()[-1]
        assert contents() == before

    command = [*long_tail, "--resume", "--out", run]
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"training": {}}))
    assert "no longer holds the model" in longtail(*command, code=1).err
    (run / "run.json").write_text(json.dumps(manifest))
    next(run.rglob("rows-*")).write_bytes(b"cut")
    assert "damaged" in longtail(*command, code=1).err
    shutil.rmtree(run / "checkpoint")
    assert "no checkpoint to resume from" in longtail(*command, code=1).err
    assert "whole command again" in longtail("train", "--resume", "--out", run, code=1).err


def test_a_checkpoint_of_the_first_version_goes_on_in_its_order(
    longtail, long_tail, tmp_path, signal_at, monkeypatch
):
    def first_version(position):
        data = {name: position.data[name] for name in ("rows", "parts")} | {"checksums": [1, 2]}
        settings = {k: v for k, v in position.settings.items() if k not in ("bins", "bottom")}
        return vars(position) | {"version": 1, "data": data, "settings": settings}

    steps = signal_at("step", 3, signal.SIGTERM)
    with monkeypatch.context() as patch:
        patch.setattr(Position, "state_dict", first_version)
        longtail(*long_tail, "--out", tmp_path, code=143)
    longtail("train", "--resume", "--out", tmp_path)
    # That version gave these batches so many ids.
    assert [len(steps[at][0].ids.values) for at in (0, 3, 40)] == [1784, 1798, 1734]


def test_somebodys_checkpoint_folder_is_left_alone(longtail, long_tail, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "model.pt").write_text("mine")
    assert "not a run's" in longtail(*long_tail, "--out", tmp_path, "--overwrite", code=1).err
    assert [path.name for path in tmp_path.rglob("*")] == ["checkpoint", "model.pt"]


def test_a_run_inside_its_input_folder_is_not_read_as_data(longtail, long_tail, tmp_path):
    shutil.copy(long_tail[1], tmp_path)
    flags = ["--epochs", 1, "--ssd", tmp_path, "--memory", "1MB", "--out", tmp_path / "run"]
    longtail("train", tmp_path, *long_tail[2:], *flags)
    assert list(tmp_path.rglob("*.seg"))
    done = longtail("train", "--resume", "--out", tmp_path / "run", "--epochs", 2, "--json")
    assert (done.json["epochs"], done.json["train_rows"] + done.json["valid_rows"]) == (2, 4000)


def test_an_interrupted_overwrite_never_advises_resuming_the_old_run(
    longtail, clicks, tmp_path, signal_at
):
    run = shutil.copytree(clicks.run, tmp_path / "run")
    command = ["train", clicks.test, "--label", "click", "--out", run, "--overwrite"]
    signal_at("__init__", 1, signal.SIGINT, owner=RunWriter)
    said = longtail(*command, code=130).err
    assert "repeat the command" in said
    assert "--resume" not in said
    signal_at("outputs", 1, signal.SIGINT, signal.SIGINT)
    assert longtail(*command, code=130).err.endswith(f"longtail train --resume --out {run}\n")
