"""Networks and tasks plug in with no change to the code around them."""

import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn

from longtail.models import Network
from longtail.serving import Predictor
from longtail.tasks import TASKS
from longtail.tasks.regression import Regression
from longtail.training.learner import Learner

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_network.py"
ATTENTION = ["--model", "own_network:Attention"]


class Odd(Network):
    """One table for two features, a sequence, a direct lookup, buffers and a narrow layer."""

    def __init__(self, schema, design):
        super().__init__(schema, design)
        self.norm, self.output = nn.BatchNorm1d(12), nn.Linear(12, 1, dtype=torch.bfloat16)

    def tables(self):
        user, _, device, *_ = self.schema.features
        both = {"user_id/id": "sum", "item_id/id": None}
        return [
            self.table(user, name="ids", dim=4, features=both),
            self.table(device, dim=4, dtype=torch.bfloat16),
        ]

    def forward(self, lookups, batch):
        rows = lookups(batch.ids, only=["user_id/id", "item_id/id"])
        devices = lookups.lookup("device/id", batch.ids.values.view(4, -1)[2])
        joined = torch.cat([rows["user_id/id"], rows["item_id/id"], devices], dim=1)
        return self.output(self.norm(joined).bfloat16()).float().squeeze(1)


class Factors(Network):
    """It has no parameters."""

    def forward(self, lookups, batch):
        rows = lookups(batch.ids)
        return rows.pooled.sum(1) + (rows["user_id/id"] * rows["item_id/id"]).sum(1)


class Misshapen(Network):
    def forward(self, lookups, batch):
        return lookups(batch.ids).pooled[:, :1]


class Median(Regression):
    def loss(self, outputs, labels, weights):
        return (outputs - (labels - self.offset) / self.scale).abs().sum()


@pytest.fixture(autouse=True)
def in_examples(monkeypatch):
    monkeypatch.chdir(EXAMPLE.parent)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.mark.parametrize("model", [ATTENTION[1], f"{__name__}:Odd", f"{__name__}:Factors"])
def test_it_scores_as_it_was_validated(longtail, clicks, tmp_path, model):
    flags = ["--label", "click", "--valid", clicks.test, "--model", model, "--epochs", 3]
    trained = longtail("train", clicks.train, *flags, "--out", tmp_path / "run", "--json").json
    longtail("export", tmp_path / "run", "--out", tmp_path / "export")
    rows = pyarrow.csv.read_csv(clicks.test)
    scores = Predictor(tmp_path / "export", model).predict(rows)
    assert trained["auc"] > 0.62
    assert trained["log_loss"] == pytest.approx(log_loss(rows["click"], scores), abs=1e-4)
    columns = longtail("inspect", tmp_path / "run", "--json").json["columns"]
    assert columns[0]["table_rows"] >= 60


def test_it_resumes_exactly_on_ssd_and_no_file_imports_it(
    longtail, clicks, outcome, tmp_path, monkeypatch
):
    command = ["train", clicks.train, "--label", "click", "--epochs", 2, *ATTENTION, "--out"]
    longtail(*command, tmp_path / "whole")
    step, left, run = Learner.step, iter(range(100, -1, -1)), tmp_path / "run"

    def stopping(*arguments):
        if next(left, 1) == 0:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", stopping)
    said = longtail(*command, run, "--ssd", tmp_path / "disk", code=143).err
    assert said.endswith(f"--resume --out {run} --model own_network:Attention\n")

    del sys.modules["own_network"]
    for refused in (
        ["train", "--resume", "--out", run],
        ["train", "--config", run / "config.toml", "--out", tmp_path / "other"],
        ["predict", run, clicks.test, "--out", tmp_path / "scores.csv"],
        ["evaluate", run, clicks.test],
    ):
        assert "give it again with --model" in longtail(*refused, code=1).err
    assert "own_network" not in sys.modules
    longtail("train", "--resume", "--out", run, *ATTENTION)
    assert outcome(run) == outcome(tmp_path / "whole")
    assert "do not fit" in longtail("evaluate", run, clicks.test, "--model", "dlrm", code=1).err


def test_ranks_find_it_in_the_current_folder(longtail, clicks, tmp_path):
    flags = ["--label", "click", "--epochs", 2, "--no-refit", "--nproc", 2, *ATTENTION, "--json"]
    assert longtail("train", clicks.train, *flags, "--out", tmp_path).json["auc"] > 0.62


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nowhere:Net", "No module named 'nowhere'"),
        ("own_network:Absent", "no attribute 'Absent'"),
        ("torch.nn:Linear", "a subclass of longtail.models.Network"),
        (f"{__name__}:Misshapen", "Make it give [batch],"),
    ],
)
def test_a_mistake_is_named(longtail, clicks, tmp_path, model, message):
    flags = ["--label", "click", "--model", model, "--out", tmp_path]
    assert message in longtail("train", clicks.train, *flags, code=1).err


def test_a_new_task_is_a_class_and_a_line(longtail, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "median", f"{__name__}:Median")
    spend = np.where(np.arange(2000) % 5, 1, 21)  # its mean is 5
    pyarrow.csv.write_csv(pyarrow.table({"shop": ["a"] * 2000, "spend": spend}), tmp_path / "a.csv")
    flags = ["--label", "spend", "--task", "median", "--valid-fraction", 0, "--out", tmp_path]
    longtail("train", tmp_path / "a.csv", *flags)
    assert Predictor(tmp_path).predict({"shop": ["a"]})[0] == pytest.approx(1, abs=0.7)


def test_serving_imports_nothing_of_training(clicks):
    program = (
        "import sys; from longtail.serving import Predictor\n"
        "row = dict(user_id=[1], item_id=[1], device=['tv'], price=[1])\n"
        "Predictor(sys.argv[1]).predict(row); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, clicks.run], capture_output=True)
    loaded = set(done.stdout.decode().split())
    assert "longtail.runs.mapped" in loaded
    assert not loaded & {"longtail.training", "longtail.planner", "longtail.distributed"}


@pytest.mark.parametrize(
    "name",
    [
        *("data.options:Reading", "data.schema:Label", "training.exporting:export"),
        *("training.loop:train", "training.predictor:Predictor", "training.progress:Progress"),
        *("training.scoring:evaluate", "training.config:Config", "data.synthetic:click_log"),
    ],
)
def test_the_first_releases_modules_still_import(name):
    module, attribute = name.split(":")
    assert getattr(import_module(f"longtail.{module}"), attribute).__name__ == attribute
