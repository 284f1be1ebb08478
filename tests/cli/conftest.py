import json
import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from longtail.cli import main
from longtail.data.synthetic import click_log
from longtail.training import Config, train
from tests.processes import Forked


@pytest.fixture
def longtail(capsys, monkeypatch):
    """Runs the command in this process. Anything that would print a traceback fails the test.

    With `--nproc` its ranks start at once: see `forked_ranks` in `tests/conftest.py`.
    """

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["longtail", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        assert exit_info.value.code == code, err
        parsed = json.loads(out) if "--json" in arguments and not code else None
        return SimpleNamespace(out=out, err=err, json=parsed)

    return run


@pytest.fixture
def start():
    """Starts the command, or another `program`, as a process that ends with the test.

    It is forked with the imports done, as `tests.processes` says, unless it is to be `fresh`.
    """
    with ExitStack() as stack:

        def run(*arguments, program="longtail", fresh=False, **environment):
            process = (subprocess.Popen if fresh else Forked)(
                [sys.executable, "-m", program, *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | environment,
            )
            stack.callback(stack.enter_context(process).kill)
            return process

        yield run


@pytest.fixture(scope="session")
def outcome():
    """What a run learnt and measured, apart from times and traffic."""

    def of(run):
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        (weights,) = run.glob("weights-*")
        return {
            "weights": {path.name: path.read_bytes() for path in weights.iterdir()},
            "report": json.loads((run / "run.json").read_text())["training"],
            "losses": [(line["train_loss"], line["log_loss"]) for line in lines],
        }

    return of


@pytest.fixture(scope="session")
def long_tail(tmp_path_factory):
    """A log with a column of 6,000 ids, and lists. The command that trains on it lacks --out."""
    path, (log, _) = tmp_path_factory.mktemp("tail") / "log.parquet", click_log(4000, seed=3)
    rng = np.random.default_rng(0)
    tags = [rng.integers(-4000, 4000, rng.integers(7)).tolist() for _ in range(len(log))]
    pyarrow.parquet.write_table(log.append_column("tags", pyarrow.array(tags)), path)
    return ["train", path, "--label", "click", "--epochs", 2, "--batch-size", 128]


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A small log, a test file, and a run trained on the log. No test may change them."""
    folder, (log, _) = tmp_path_factory.mktemp("clicks"), click_log(6000, seed=1)
    paths = SimpleNamespace(
        train=folder / "train.csv", test=folder / "test.csv", run=folder / "run"
    )
    pyarrow.csv.write_csv(log[:5000], paths.train)
    pyarrow.csv.write_csv(log[5000:], paths.test)
    train(Config(files=[paths.train], label="click", out=paths.run, epochs=2))
    return paths
