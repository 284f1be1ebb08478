"""`train --init`, for runs with a label."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from longtail.runs.exporting import export
from longtail.runs.run import open_run
from longtail.training import Config, Predictor, train
from longtail.training.trainer import Trainer
from tests.cli.days import arrays, contents, manifest, model_of, rows_of, stop_after, write_clicks

FIRST_RELEASE = Path(__file__).parents[1] / "training" / "format_1"
ONCE = ["--valid-fraction", 0]


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Monday's run is averaged and fitted again. Tuesday has 20 of its 600 users, and 10 more."""
    folder = tmp_path_factory.mktemp("week")
    paths = SimpleNamespace(
        monday=write_clicks(folder / "monday.parquet", np.arange(1800) % 600),
        tuesday=write_clicks(folder / "tuesday.parquet", 580 + np.arange(600) % 30),
        run=folder / "run",
    )
    train(Config(files=[paths.monday], label="click", out=paths.run, epochs=2, batch_size=128))
    return paths


def state_of(checkpoint, field):
    """The sum over all rows in a checkpoint's files."""
    files = map(load_file, checkpoint.glob("generation-*/rows-*"))
    return sum(own[field].sum(dtype=float) for own in files)


def test_an_update_needs_no_flag_and_changes_only_the_rows_that_it_met(longtail, week, tmp_path):
    before, out = contents(week.run), tmp_path / "next"
    done = longtail("train", week.tuesday, "--init", week.run, "--out", out, "--json")
    assert "with its optimizers' state" in done.err
    assert contents(week.run) == before
    old, new = rows_of(week.run, "user_id/id"), rows_of(out, "user_id/id")
    assert [user for user in sorted(new) if new[user] != old.get(user)] == [*range(580, 610)]
    assert [done.json[f"rows_{way}"] for way in ("added", "removed")] == [10, 0]
    assert done.json["table_rows"] == len(new) + 30 == 640
    assert done.json["steps"] == manifest(week.run)["training"]["steps"] + 5  # with held-out rows
    for key in ("schema", "model"):
        assert manifest(out)[key] == manifest(week.run)[key]
    (linked,), (source,) = (run.glob("weights-*/f0.safetensors") for run in (out, week.run))
    assert linked.samefile(source)
    even, odd = Predictor(out).predict({"user_id": [604, 605], "item_id": [1, 1], "price": [1, 1]})
    assert even > odd + 0.02


def test_an_update_starts_from_the_model_and_the_state_of_its_last_fit(longtail, week, tmp_path):
    rates = ["--lr", 1e-30, "--dense-lr", 1e-30, *ONCE]
    tiny = write_clicks(tmp_path / "tiny.parquet", [5], item_id=[99])
    longtail("train", tiny, "--init", week.run, "--out", tmp_path / "next", *rates)
    old, new = model_of(week.run), model_of(tmp_path / "next")
    assert all(new[key] == old[key] for key in arrays(week.run, "dense"))
    kept = state_of(tmp_path / "next" / "checkpoint", "momentum1")
    assert kept == pytest.approx(state_of(week.run / "checkpoint" / "refit", "momentum1"), rel=0.01)
    assert kept != pytest.approx(state_of(week.run / "checkpoint", "momentum1"), rel=0.01)
    (dense,) = (tmp_path / "next" / "checkpoint").glob("generation-*/object-3.safetensors")
    steps = {float(own) for own in load_file(dense).values() if not own.ndim}
    assert steps == {manifest(week.run)["training"]["steps"] + 1}


def test_a_run_that_stopped_early_goes_on_from_its_best_epoch(
    longtail, week, tmp_path, monkeypatch
):
    def record(trainer, loss, measured, real=Trainer._record):
        measured.figures.update(log_loss=trainer.position.epoch, calibrated_loss=1)
        return real(trainer, loss, measured)

    monkeypatch.setattr(Trainer, "_record", record)
    first = ["train", week.tuesday, "--label", "click", "--no-refit", "--batch-size", 128, "--json"]
    assert longtail(*first, "--out", tmp_path / "early").json["epochs"] == 3
    longtail(*first, "--epochs", 1, "--out", tmp_path / "one")
    for run in ("early", "one"):
        longtail(
            "train", week.tuesday, "--init", tmp_path / run, "--out", tmp_path / f"{run}-2", *ONCE
        )
    assert model_of(tmp_path / "early-2") == model_of(tmp_path / "one-2")
    shutil.rmtree(tmp_path / "early" / "checkpoint" / "best")
    done = longtail(
        "train", week.tuesday, "--init", tmp_path / "early", "--out", tmp_path / "x", *ONCE
    )
    assert "is not that of its model, so the optimizers start with fresh state" in done.err


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_export_starts_with_fresh_state_and_takes_no_wild_steps(longtail, week, tmp_path, dtype):
    export(week.run, tmp_path / "live", dtype=dtype)
    done = longtail(
        "train", week.tuesday, "--init", tmp_path / "live", "--out", tmp_path / "next", *ONCE
    )
    assert "fresh state" in done.err
    assert "batch_size = 128" in (tmp_path / "next" / "config.toml").read_text()
    rows = pq.read_table(week.monday)
    old, new = (Predictor(tmp_path / run).predict(rows) for run in ("live", "next"))
    assert np.corrcoef(old, new)[0, 1] > 0.9
    assert len(rows_of(tmp_path / "next", "user_id/id")) == 610


@pytest.mark.parametrize("run", ["deepfm", "dlrm", "unfinished/ram"])
def test_a_run_of_the_first_release_goes_on(longtail, tmp_path, run):
    source = Path(shutil.copytree(FIRST_RELEASE / run, tmp_path / "old"))
    rows = (FIRST_RELEASE / run).parent / "rows.csv"
    if "unfinished" in run:
        longtail("train", rows, "--config", source / "config.toml", "--resume", "--out", source)
    else:
        header, *lines = rows.read_text("utf-8").splitlines()
        labelled = [f"{header},y", *(f"{line},{at % 2 * 2 - 1}" for at, line in enumerate(lines))]
        (rows := tmp_path / "rows.csv").write_text("\n".join(labelled), "utf-8")
    longtail("train", rows, "--init", source, "--out", tmp_path / "new", "--epochs", 3, *ONCE)
    old, new = (
        longtail("evaluate", own, rows, "--json").json for own in (source, tmp_path / "new")
    )
    loss = "rmse" if run == "dlrm" else "log_loss"
    assert new[loss] < old[loss]
    assert open_run(tmp_path / "new")[0].schema == open_run(source)[0].schema


def test_an_update_keeps_the_first_releases_batch_size(longtail, week, tmp_path):
    source = Path(shutil.copytree(week.run, tmp_path / "old"))
    (source / "config.toml").unlink()  # whose batch size would win
    stored = manifest(source)
    del stored["lineage"]  # as that release wrote none
    stored["training"]["train_rows"] = 100_000
    (source / "run.json").write_text(json.dumps(stored))
    longtail("train", week.tuesday, "--init", source, "--out", tmp_path / "new", *ONCE)
    assert manifest(tmp_path / "new")["lineage"]["batch_size"] == 1024


def test_no_placement_or_stop_changes_a_chain(longtail, week, tmp_path, monkeypatch):
    def update(origin, out, *flags, code=0):
        command = ["train", week.tuesday, "--init", tmp_path / origin, "--out", tmp_path / out]
        return longtail(*command, "--admit-after", 3, "--max-rows", 590, *flags, code=code)

    shutil.copytree(week.run, tmp_path / "first")
    update("first", "ram", *ONCE)
    update("ram", "ram-2")
    update("first", "ssd", *ONCE, "--ssd", tmp_path / "disk", "--memory", "4MB")
    before = contents(tmp_path / "ssd")
    stop_after(monkeypatch, 2, 7)
    assert "with the log engine" in update("ssd", "ssd-2", code=143).err
    longtail("train", "--resume", "--out", tmp_path / "ssd-2", code=143)
    assert "Resuming" in update("ssd", "ssd-2", "--resume").err
    assert model_of(tmp_path / "ssd-2") == model_of(tmp_path / "ram-2")
    assert manifest(tmp_path / "ssd-2")["training"] == manifest(tmp_path / "ram-2")["training"]
    assert contents(tmp_path / "ssd") == before
    assert "does not hold the model" in update("first", "ssd-2", "--resume", code=1).err

    update("ssd", "ranks", "--nproc", 2, "--memory", "1GB")
    ours, theirs = (rows_of(tmp_path / run, "user_id/id") for run in ("ranks", "ram-2"))
    assert ours.keys() == theirs.keys()
    values = [np.frombuffer(b"".join(own[key] for key in ours), "f4") for own in (ours, theirs)]
    np.testing.assert_allclose(*values, atol=1e-4)


def test_hashed_tables_are_patched_as_they_would_be_written(longtail, week, tmp_path, monkeypatch):
    first = ["--label", "click", "--buckets", 1000, "--epochs", 1, *ONCE]
    longtail("train", week.monday, *first, "--out", tmp_path / "first")
    update = ["train", week.tuesday, *first, "--init", tmp_path / "first", "--out"]
    longtail(*update, tmp_path / "patched")
    monkeypatch.setattr("longtail.training.patching.LARGEST_PATCH", 0)
    longtail(*update, tmp_path / "whole")
    assert manifest(tmp_path / "patched")["patches"]
    assert "patches" not in manifest(tmp_path / "whole")
    assert model_of(tmp_path / "patched") == model_of(tmp_path / "whole")
    assert "--buckets" in longtail(*update, tmp_path / "x", "--max-rows", 5, code=1).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dim", 8], "with --dim 16, and this has --dim 8"),
        (["--label", "price"], "with --label click, and this has --label price"),
        (["--rule", "adam"], "--rule rowwise-adagrad"),
        (["--threshold", 1], "with no --threshold"),
        (["--sparse", "price"], "reads column 'price' as 'number'"),
        (["--ignore", "item_id"], "reads column 'item_id' as 'id'"),
        (["--user", "user_id", "--item", "item_id"], "with no --item"),
    ],
)
def test_a_flag_that_conflicts_is_refused(longtail, week, tmp_path, flags, words):
    command = ["train", week.tuesday, "--init", week.run, "--out", tmp_path / "next"]
    assert words in longtail(*command, *flags, code=1).err
    assert not (tmp_path / "next").exists()


def test_the_run_is_never_the_output_and_never_chooses_code(longtail, week, tmp_path):
    (tmp_path / "link").symlink_to(week.run)
    command = ["train", week.tuesday, "--overwrite", "--out", tmp_path / "link", "--init"]
    assert "another --out" in longtail(*command, week.run, code=1).err
    copy = Path(shutil.copytree(FIRST_RELEASE / "dlrm", tmp_path / "copy"))
    (copy / "run.json").write_text((copy / "run.json").read_text().replace('"dlrm"', '"this:s"'))
    assert "no file may choose code" in longtail(*command, copy, code=1).err


def test_changed_columns_are_named(longtail, week, tmp_path):
    def update(*flags, code=1, **changed):
        day = write_clicks(tmp_path / "day.parquet", np.arange(40), **changed)
        command = ["train", day, "--init", week.run, "--out", tmp_path / "next"]
        return longtail(*command, *flags, *ONCE, code=code).err

    error = update(price=None, item_id=None, cost=[1] * 40, shop=[2] * 40)
    assert "lacks 'item_id', 'price', and has 'cost', 'shop'" in error
    assert "cells of 'price', 'click'" in update(
        "--skip-bad-rows", price=["a"] * 40, click=["b"] * 40
    )
    respelt = [f"u{at}" for at in range(40)]
    warning = update("--ignore", "shop", shop=[2] * 40, user_id=respelt, click=[0] * 40, code=0)
    assert "column 'user_id' has no id that" in warning
    longtail(
        "train",
        tmp_path / "day.parquet",
        "--init",
        tmp_path / "next",
        "--out",
        tmp_path / "x",
        *ONCE,
    )


def test_joined_rows_are_kept_replaced_and_added(longtail, week, tmp_path):
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    old.write_text(
        "item_id,tags,size\n" + "".join(f"{at},a|b{at % 3},{at}.5\n" for at in range(20))
    )
    new.write_text("item_id,size,tags\n25,1.5,c\n3,70.5,a|b1|b2\n")
    command = ["train", week.tuesday, "--epochs", 1, *ONCE, "--out"]
    longtail(*command, tmp_path / "1", "--label", "click", "--join", old)
    old.unlink()
    longtail(*command, tmp_path / "2", "--init", tmp_path / "1", "--join", new)
    longtail(*command, tmp_path / "3", "--init", tmp_path / "2")
    keys = {"user_id": [581] * 3, "item_id": [3, 4, 25], "price": [1] * 3}
    spelt = keys | {"tags": ["a|b1|b2", "a|b1", "c"], "size": [70.5, 4.5, 1.5]}
    predictor = Predictor(tmp_path / "3")
    np.testing.assert_array_equal(predictor.predict(keys), predictor.predict(spelt))
    assert arrays(tmp_path / "3", "j0")["keys"].tolist() == [*range(20), 25]
    new.write_text("item_id,size,tags,colour\n25,1.5,c,red\n")
    assert (
        "'colour'"
        in longtail(*command, tmp_path / "4", "--init", tmp_path / "2", "--join", new, code=1).err
    )
