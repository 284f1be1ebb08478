"""Runs that the first release stopped halfway go on as they would have gone on under it.

That release wrote them from made-up rows, with their paths kept relative. `unbroken.json` has what
it gave without the stop. Users hold runs like these, so never write them again.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.training import Config, Predictor, train

UNFINISHED = Path(__file__).parents[1] / "training" / "format_1" / "unfinished"
UNBROKEN = json.loads((UNFINISHED / "unbroken.json").read_text())


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(UNFINISHED, tmp_path / "copy"))


def assert_as_unbroken(name, scores):
    log = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
    losses = [epoch["train_loss"] for epoch in log]
    np.testing.assert_allclose(losses, UNBROKEN[name]["train_loss"], atol=1e-5)
    np.testing.assert_allclose(scores[:20], UNBROKEN[name]["scores"], atol=1e-5)


@pytest.mark.parametrize("name", UNBROKEN)
def test_the_command_resumes_with_the_saved_settings(longtail, name):
    assert "Resuming in epoch" in longtail("train", "--resume", "--out", name).err
    longtail("predict", name, UNBROKEN[name]["rows"], "--out", "scores.csv")
    assert_as_unbroken(name, np.loadtxt("scores.csv", skiprows=1))


@pytest.mark.parametrize(("name", "place"), [("ram", {"ssd": "disk"}), ("ssd", {})])
def test_a_run_moves_to_another_tier_and_resumes_twice(name, place):
    settings = Config.load("ram/config.toml", files=["rows.csv"], out=name, epochs=2, **place)
    assert train(settings, resume=True)["epochs"] == 2
    train(Config(**vars(settings) | {"epochs": 3}), resume=True)
    header, *rows = (line.split(",") for line in Path("rows.csv").read_text("utf-8").splitlines())
    columns = dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
    assert_as_unbroken(name, Predictor(name).predict(columns))


def test_a_run_resumes_without_the_partitions_and_struct_fields_that_it_never_had():
    header, *rows = csv.reader(Path("rows.csv").read_text("utf-8").splitlines())
    columns = dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
    Path("lake/day=1").mkdir(parents=True)
    nested = columns | {"device": [{"age": n % 3} for n in range(len(rows))]}
    pq.write_table(pa.table(nested), "lake/day=1/rows.parquet")
    train(Config.load("ram/config.toml", files=["lake"], out="ram"), resume=True)
    assert not {"day", "device.age"} & {own.name for own in Predictor("ram").run.schema.columns}
    assert_as_unbroken("ram", Predictor("ram").predict(columns))
