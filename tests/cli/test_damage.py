"""Flipped bits, files cut short, failed writes and signals never pass in silence."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from longtail.core.disk import replacing
from longtail.core.errors import InputError
from longtail.runs import checksums, mapped
from longtail.runs.weights import WeightFile
from longtail.serving import Predictor
from longtail.training.trainer import Trainer

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and signals")
ROW = {"user_id": [1], "item_id": [2], "device": ["phone"], "price": [3.0]}


@pytest.fixture
def run(clicks, tmp_path):
    return shutil.copytree(clicks.run, tmp_path / "run")


def flip(path, at=-4):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def weight_file(run, name):
    return next(run.glob(f"weights-*/{name}.safetensors"))


def drop_checksums(run):
    stored = json.loads((run / "run.json").read_text())
    del stored["checksums"]
    (run / "run.json").write_text(json.dumps(stored))


def test_checksums_are_of_each_arrays_pieces_however_it_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_BYTES", 16)
    arrays = {"weight": np.arange(21, dtype=np.float16).reshape(7, 3), "ids": np.arange(8)}
    turns = [(key, array[at : at + 3]) for at in (0, 3, 6) for key, array in arrays.items()]
    sections = WeightFile("f0", WeightFile.of("", arrays).shapes, turns).write(tmp_path)
    for section, key in zip(sections[1:], ["ids", "weight"], strict=True):
        data = arrays[key].tobytes()
        sums = [zlib.crc32(data[at : at + 16]) for at in range(0, len(data), 16)]
        assert section.crc32 == np.array(sums, ">u4").tobytes().hex()
    path = tmp_path / "f0.safetensors"
    for at in range(path.stat().st_size):
        assert checksums.mismatch(path, sections) is None
        flip(path, at)
        assert "checksum" in checksums.mismatch(path, sections)
        flip(path, at)


@pytest.mark.parametrize("name", ["dense", "f1"])
@pytest.mark.parametrize("exported", [False, True])
def test_a_flipped_bit_is_noticed_by_all(longtail, clicks, run, tmp_path, name, exported):
    if exported:
        longtail("export", run, "--dtype", "int8", "--out", run := tmp_path / "small")
    assert longtail("inspect", run, "--verify", "--json").json["weights"] == "verified"
    flip(weight_file(run, name))
    out = tmp_path / "out"
    for command in (
        ["predict", run, clicks.test, "--out", out],
        ["evaluate", run, clicks.test],
        ["export", run, "--out", out],
        ["inspect", run],
    ):
        assert f"{name}.safetensors is damaged" in longtail(*command, code=1).err
    assert not out.exists()
    with pytest.raises(InputError, match="is damaged"):
        Predictor(run)


def test_large_tables_open_unread(longtail, clicks, run, tmp_path, monkeypatch):
    flip(weight_file(run, "f0"))
    monkeypatch.setattr(mapped, "BYTES_ON_OPENING", 0)
    assert 0 < Predictor(run).predict(ROW)[0] < 1
    assert "f0.safetensors is damaged" in longtail("evaluate", run, clicks.test, code=1).err
    monkeypatch.setattr("longtail.serving.opening._BYTES_CHECKED", 0)
    assert "inspect --verify" in longtail("evaluate", run, clicks.test).err
    assert "is damaged" in longtail("export", run, "--out", tmp_path / "out", code=1).err
    assert "is damaged" in longtail("inspect", run, "--verify", code=1).err


def test_verify_covers_every_file_of_the_checkpoint_without_torch(longtail, run, start):
    process = start("inspect", run, "--verify", "--json", fresh=True, PYTHONPROFILEIMPORTTIME="1")
    out, imports = process.communicate()
    assert json.loads(out)["checkpoint"] == "verified"
    assert " typer\n" in imports
    assert " torch\n" not in imports
    for path in (run / "checkpoint").rglob("*.*"):
        flip(path)
        assert f"{path.name} is damaged" in longtail("inspect", run, "--verify", code=1).err
        flip(path)


def test_the_manifest_may_be_laid_out_and_annotated_but_not_changed(longtail, run):
    expected, path = Predictor(run).predict(ROW), run / "run.json"
    stored = json.loads(path.read_text())
    stored["model"]["scale"] = 1
    path.write_text(json.dumps(stored | {"owner": "Zoë"}, sort_keys=True))
    assert Predictor(run).predict(ROW) == expected
    stored["model"]["offset"] += 1e-9
    path.write_text(json.dumps(stored))
    assert "run.json is damaged" in longtail("inspect", run, code=1).err
    drop_checksums(run)
    assert "without checksums" in longtail("inspect", run, "--verify").out
    path.write_text(path.read_text().replace('"dim": 16', '"dim": 8'))
    with pytest.raises(InputError, match="dense weights do not fit"):
        Predictor(run)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_no_score_is_nan_or_from_an_infinite_output(longtail, clicks, run, tmp_path, value):
    drop_checksums(run)
    dense = load_file(weight_file(run, "dense"))
    save_file(dense | {"output.bias": np.float32([value])}, weight_file(run, "dense"))
    out = tmp_path / "scores.csv"
    assert "not finite" in longtail("predict", run, clicks.test, "--out", out, code=1).err
    assert not out.exists()
    assert "not finite" in longtail("evaluate", run, clicks.test, code=1).err
    with pytest.raises(InputError, match="not finite"):
        Predictor(run).predict(ROW)


@pytest.mark.parametrize("harm", ["flipped", "cut", "cut, with no checksums", "lost"])
def test_resuming_reports_a_damaged_best_epoch(longtail, long_tail, tmp_path, harm):
    command = [*long_tail[:4], "--patience", 1, "--dense-lr", 0.02, "--out", tmp_path, "--json"]
    command += ["--no-refit"]
    report = longtail(*command).json
    assert report["best_epoch"] < report["epochs"]
    longtail(*command, "--resume")  # which keeps the checksums with the weights
    path = weight_file(tmp_path, "f0")
    if harm == "flipped":
        flip(path)
    elif harm == "lost":
        path.unlink()
    else:
        os.truncate(path, 1000)
    if "no checksums" in harm:
        drop_checksums(tmp_path)
    (best := tmp_path / "checkpoint" / "best").rename(aside := tmp_path / "aside")
    assert "f0.safetensors is damaged" in longtail(*command, "--resume", code=1).err
    aside.rename(best)
    assert "will restore it" in longtail(*command, "--resume").err
    longtail("inspect", tmp_path, "--verify")


def test_resuming_restores_a_model_that_the_checkpoint_holds(longtail, clicks, run):
    flip(weight_file(run, "f0"))
    assert "is damaged" in longtail("train", "--resume", "--out", run).err
    assert weight_file(run, "f0").read_bytes() == weight_file(clicks.run, "f0").read_bytes()


@pytest.mark.parametrize("left", [b'{\n  "format": "longtail-run",\n  "ver', b"", b"[]", None])
def test_overwrite_replaces_a_damaged_manifest(longtail, clicks, run, left):
    (run / "run.json").unlink() if left is None else (run / "run.json").write_bytes(left)
    assert "--overwrite" in longtail("export", clicks.run, "--out", run, code=1).err
    flags = ["--label", "click", "--epochs", 1, "--out", run, "--overwrite"]
    longtail("train", clicks.test, *flags)
    assert longtail("inspect", run, "--verify", "--json").json["epochs"] == 1


def test_overwrite_spares_another_programs_run_json(longtail, clicks, tmp_path):
    (tmp_path / "run.json").write_text("{} {}")
    done = longtail("export", clicks.run, "--out", tmp_path, "--overwrite", code=1)
    assert "not a run's" in done.err
    assert (tmp_path / "run.json").read_text() == "{} {}"


def test_a_model_behind_its_best_epoch_is_pointed_out(longtail, clicks, tmp_path, monkeypatch):
    run = tmp_path / "run"
    flags = ["--label", "click", "--valid-fraction", 0, "--ssd", tmp_path, "--memory", "2MB"]
    validate = Trainer._validate
    with monkeypatch.context() as patch:  # as a kill would, this skips the last write
        patch.setattr(
            Trainer,
            "_validate",
            lambda self: sys.exit(9) if self.position.epoch > 2 else validate(self),
        )
        longtail("train", clicks.test, *flags, "--out", run, code=9)
    for command in (
        ["evaluate", run, clicks.test],
        ["predict", run, clicks.test, "--out", tmp_path / "scores.csv"],
        ["export", run, "--out", tmp_path / "export"],
    ):
        assert "model of epoch 1, not that of its best, epoch 2" in longtail(*command).err
    found = longtail("inspect", run, "--verify", "--json").json
    assert "only by size" in found["best_checkpoint"]
    flip(weight_file(run, "f0"))
    longtail("train", "--resume", "--out", run)
    assert "Warning" not in longtail("evaluate", run, clicks.test).err


@linux
@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_a_failed_write_names_the_file(longtail, clicks, tmp_path, name):
    import resource

    command, limits = (
        ["predict", clicks.run, clicks.test, "--out"],
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    longtail(*command, out := tmp_path / name)
    before = out.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        said = longtail(*command, out, code=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert said.endswith(f"File too large: {out}\n")
    assert (list(tmp_path.iterdir()), out.read_bytes()) == ([out], before)


@linux
def test_a_killed_writers_draft_is_removed_and_a_living_ones_is_not(longtail, clicks, tmp_path):
    out = tmp_path / "scores[1].csv"
    program = "import os, pathlib, sys; from longtail.core.disk import replacing\n"
    program += "with replacing(pathlib.Path(sys.argv[1])): os._exit(0)"
    with replacing(out):
        (living,) = tmp_path.iterdir()
        subprocess.run([sys.executable, "-c", program, out], check=True)
        assert len(list(tmp_path.iterdir())) == 2
        longtail("predict", clicks.run, clicks.test, "--out", out)
        assert set(tmp_path.iterdir()) == {living, out}


@linux
@pytest.mark.parametrize(("module", "number"), [("typer", 2), ("numpy", 2), ("numba", 15)])
def test_a_signal_during_an_import_gives_no_traceback(clicks, tmp_path, module, number):
    # As some libraries do, this import turns any exception into another.
    program = f"""
import signal, sys, time
class Slow:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal({number})
                time.sleep(0.1)
            except BaseException:
                raise ImportError(name)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Slow())
from longtail.cli import main
main()"""
    command = [sys.executable, "-c", program, "inspect", clicks.train]
    done = subprocess.run(command, capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if not line.startswith("Compiling")]
    assert (done.returncode, said) == (128 + number, [])


@linux
def test_sigterm_leaves_no_draft(longtail, clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(Predictor, "scores", lambda *_: signal.raise_signal(signal.SIGTERM))
    longtail("predict", clicks.run, clicks.test, "--out", tmp_path / "scores.csv", code=143)
    assert not list(tmp_path.iterdir())
