"""Tables that outgrow a GPU go to host memory, and only then to SSD."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

from longtail.data.feed.id_counts import DistinctCount
from longtail.training import budgets, trainer
from longtail.training.learner import Learner
from tests.cli.conftest import longtail  # noqa: F401
from tests.gpu.test_command import assert_same_model
from tests.stand_in_gpu import ENTER


class Placed(BaseException):
    """Ends a run at its first step, since the interpreter is slow."""


@pytest.fixture
def train(gpu, longtail, tmp_path, monkeypatch):  # noqa: F811
    """On a user for each row, an item for every two, and three kinds."""
    monkeypatch.chdir(tmp_path)
    command = "train log.csv --label click --sparse user,item,kind --model dlrm --json --hidden 4"
    command += " --batch-size 16 --epochs 1 --valid-fraction 0 --no-average --resume"

    def run(flags, rows=96, dim=4, code=0):
        at = np.arange(rows)
        log = {"user": at, "item": at // 2, "kind": at % 3, "click": at % 7 % 2}
        pd.DataFrame(log).to_csv("log.csv", index=False)
        words = f"{command} --dim {dim} --out gpu --device cuda {flags}".split()
        return longtail(*words, code=code)

    return run


@pytest.fixture
def tiers(train, monkeypatch, capsys):
    """Where users of 5 MB and items of half that go."""

    def stop(*_):
        raise Placed

    def run(flags):
        with monkeypatch.context() as patch, pytest.raises(Placed):  # noqa: PT012
            patch.setattr(Learner, "step", stop)
            train(flags, rows=16_000, dim=64)
        return tiers_in(capsys.readouterr().err)

    return run


def tiers_in(said):
    return re.findall(r"^(In host|On SSD).* a cache of .*: (.*)", said, re.M)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", []),
        ("--memory 4MB", [("In host", "'user'")]),
        ("--memory 1MB --host-memory 3MB", [("In host", "'item'"), ("On SSD", "'user'")]),
        ("--memory 4MB --host-memory 0 --ssd disk", [("On SSD", "'user'")]),
        ("--memory 4MB --ssd disk", [("On SSD", "'user', 'item', 'kind'")]),
    ],
)
def test_each_tier_takes_what_the_one_above_cannot(tiers, flags, expected):
    assert tiers(flags) == expected


def test_with_no_flag_the_budgets_follow_the_gpu_and_the_host(tiers, gpu, monkeypatch):
    gpu.memory, real = 6 << 20, budgets.device_memory
    assert tiers("") == [("In host", "'user'")]
    monkeypatch.setattr(budgets, "device_memory", lambda own: min(real(own), 8 << 20))
    assert tiers("") == [("On SSD", "'user'")]


def test_tables_that_outgrow_their_estimate_go_down_a_tier_at_a_time(train, tmp_path, monkeypatch):
    monkeypatch.setattr(DistinctCount, "estimate", lambda _: 1)
    monkeypatch.setattr(trainer, "_STEPS_BETWEEN_WEIGHINGS", 1)
    done = train("--memory 4KB --host-memory 4500")
    assert [tier for tier, _ in tiers_in(done.err)] == ["In host", "On SSD"]
    assert re.search(r"outgrew.*--memory.*Resuming.*outgrew.*--host-memory.*Resum", done.err, re.S)
    assert "no effect on a CPU" in train("--host-memory 1GB --device cpu --out cpu").err
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


def test_a_checkpoint_that_the_gpu_cannot_hold_is_loaded_into_host_memory(
    train, gpu, tmp_path, monkeypatch
):
    large = {"rows": 16_000, "dim": 64}
    train("--device cpu --batch-size 8000", **large)
    shutil.copytree(tmp_path / "gpu", tmp_path / "cpu")
    monkeypatch.setattr(DistinctCount, "estimate", lambda _: 1)
    monkeypatch.setattr("longtail.stores.cache._BYTES_AT_ONCE", 100_000)
    gpu.memory = 5 << 20
    done = train("--batch-size 8000", **large)
    assert tiers_in(done.err) == [("In host", "'user', 'item', 'kind'")]
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


def test_a_hosts_ranks_divide_its_memory(train, gpu, forked_ranks, tmp_path):
    gpu.count, forked_ranks.first = 2, ENTER
    done = train("--nproc 2 --memory 4KB --host-memory 9KB", rows=48)
    assert [tier for tier, _ in tiers_in(done.err)] == ["In host", "On SSD"]
    train("--device cpu --out cpu", rows=48)
    assert_same_model(tmp_path / "gpu", tmp_path / "cpu")


def test_host_memory_is_a_size(train):
    assert "a size such as 64GB, or 0" in train("--host-memory much", code=1).err
