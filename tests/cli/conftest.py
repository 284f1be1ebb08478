import json
import sys
from types import SimpleNamespace

import pyarrow.csv
import pytest

from longtail.cli import main
from longtail.data.synthetic import click_log
from longtail.training import Config, train


@pytest.fixture
def longtail(capsys, monkeypatch):
    """Runs the command in this process. Anything that would print a traceback fails the test."""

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


@pytest.fixture(scope="package")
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
