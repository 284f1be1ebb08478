"""Runs that the first release stopped halfway go on as they would have gone on under it.

That release wrote them from made-up rows, with their paths kept relative. `unbroken.json` has what
it gave without the stop. Users hold runs like these, so never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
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
