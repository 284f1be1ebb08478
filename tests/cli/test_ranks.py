import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds ranks through /proc")

CTRL_C_IN_EPOCH_2 = """
import itertools, os, signal, time
from longtail.training.learner import Learner

def step(*arguments, real=Learner.step, count=itertools.count()):
    if next(count) == 20 and os.environ["RANK"] == "0":
        os.kill({command}, signal.SIGINT)
        time.sleep(0.3)  # for the command to pass it on
    return real(*arguments)

Learner.step = step
"""


def assert_close(ours, theirs):
    assert ours["report"].pop("unmatched_rows", 0) == theirs["report"].pop("unmatched_rows", 0)
    assert ours["report"] == pytest.approx(theirs["report"], abs=1e-4)
    np.testing.assert_allclose(ours["losses"], theirs["losses"], atol=1e-5)
    for name, content in theirs["weights"].items():
        found, expected = load(ours["weights"][name]), load(content)
        assert found.keys() == expected.keys()
        assert np.array_equal(found.pop("ids", ()), expected.pop("ids", ()))
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], atol=1e-4)


def wait_for(process, beginning):
    assert any(line.startswith(beginning) for line in process.stderr)


def ranks_of(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())


def listening_addresses(pids):
    """As the kernel writes them, in hexadecimal."""
    sockets = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            sockets.add(link.readlink().name)
    tables = (table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for lines in tables for line in lines)
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


def test_three_ranks_learn_what_one_does_from_uneven_and_empty_batches(
    longtail, long_tail, outcome, tmp_path
):
    # 3,799 and 201 rows in batches of 211: the last to train on has one row.
    flags = ["--valid-last", "--valid-fraction", 201 / 4000, "--batch-size", 211, "--json"]
    (tmp_path / "devices.csv").write_text("device,inches\nphone,6.1\ntablet,10.9\n")
    flags += ["--join", tmp_path / "devices.csv"]
    longtail(*long_tail, *flags, "--out", tmp_path / "one")
    done = longtail(*long_tail, *flags, "--out", tmp_path / "three", "--nproc", 3)
    assert done.json["train_rows"] % 211 == 1
    assert done.err.count("Epoch 1: training") == 1
    assert_close(outcome(tmp_path / "three"), outcome(tmp_path / "one"))
    assert not list((tmp_path / "three").glob(".*"))


def test_ranks_on_ssd_with_powersgd_stop_and_resume_under_torchrun_to_the_same_bits(
    longtail, long_tail, outcome, start, forked_ranks, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [*long_tail, "--epochs", 3, "--batch-size", 256, "--no-refit"]
    command += ["--compress", "powersgd", "--json"]
    command += ["--ssd", tmp_path / "disk", "--memory", "300KB", "--out"]
    report = longtail(*command, tmp_path / "whole", "--nproc", 2).json
    assert report["compression"] > 3
    assert report["ssd_bytes_read"] > 0
    assert report["auc"] > 0.6

    forked_ranks.first = CTRL_C_IN_EPOCH_2.format(command=os.getpid())
    said = longtail(*command, tmp_path / "run", "--nproc", 2, code=130).err
    assert said.splitlines()[-1].startswith("Interrupted, and saved")

    launcher = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    process = start(
        *(*launcher, "--local-addr", "127.0.0.1", "-m", "--", "longtail", *command),
        *(tmp_path / "run", "--resume"),
        program="torch.distributed.run",
        GLOO_SOCKET_IFNAME="lo",
    )
    printed, said = process.communicate(timeout=200)
    assert said.count("Resuming in epoch") == 1, said
    assert json.loads(printed)["auc"] == report["auc"]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_killed_rank_ends_the_run_and_one_process_goes_on_with_it(
    longtail, long_tail, outcome, start, tmp_path
):
    command = [*long_tail, "--epochs", 6, "--patience", 6, "--buckets", 1001, "--model", "dlrm"]
    process = start(*command, "--out", tmp_path / "run", "--nproc", 2, "--memory", "150KB")
    wait_for(process, "Epoch 1: training")
    assert listening_addresses([process.pid, *ranks_of(process)]) == {"0100007F"}  # loopback
    os.kill(ranks_of(process)[1], signal.SIGKILL)
    said = process.communicate(timeout=200)[1]
    assert process.returncode == 1
    assert "Error: Rank 1 was killed by SIGKILL" in said
    assert "Traceback" not in said
    longtail(*command, "--out", tmp_path / "run", "--resume")
    longtail(*command, "--out", tmp_path / "one")
    assert_close(outcome(tmp_path / "run"), outcome(tmp_path / "one"))
    assert not list((tmp_path / "run").glob(".*"))


def test_a_mistake_is_told_once(longtail, long_tail, forked_ranks, tmp_path):
    (of_ranks := tmp_path / "stderr").touch()
    forked_ranks.first = f"import os; os.dup2(os.open({str(of_ranks)!r}, os.O_WRONLY), 2)"
    done = longtail(
        *long_tail[:2], "--label", "clik", "--out", tmp_path / "run", "--nproc", 2, code=1
    )
    assert (done.out, len(done.err.splitlines()), of_ranks.read_text()) == ("", 1, "")
    assert "Did you mean 'click'" in done.err
    assert list(tmp_path.iterdir()) == [of_ranks]


FULL_DISK = """
import errno, os
from longtail.runs.weights import WeightFile
from longtail.training import gathering

def write(file, target, real=WeightFile.write):
    if os.environ["RANK"] == "1" and target.name == "weights-2":
        next(iter(file.pieces))
        raise OSError(errno.ENOSPC, "No space left on device")
    return real(file, target)

WeightFile.write, gathering._MOST_ROWS = write, 100
"""

# Rank 1 fails just after rank 0 has heard that all the files are written.
LATE_FAILURE = """
from longtail.core.team import Team

def each(team, stage, *arguments, real=Team.each):
    results = real(team, stage, *arguments)
    if team.rank and stage.__name__ == "write_own":
        team.lead(None)  # Meanwhile that one commits.
        raise OSError("Too late")
    return results

Team.each = each
"""


def test_a_rank_that_cannot_write_its_file_ends_the_run_and_the_old_model_stays(
    longtail, long_tail, forked_ranks, tmp_path
):
    forked_ranks.first = FULL_DISK
    flags = ["--batch-size", 2000, "--no-refit", "--valid-fraction", 0, "--memory", "1GB"]
    said = longtail(*long_tail, *flags, "--nproc", 2, "--out", tmp_path, code=1).err
    assert f"On rank 1: [Errno 28] No space left on device: '{tmp_path}/weights-2'" in said
    assert [path.name for path in tmp_path.glob("weights-*")] == ["weights-1"]
    longtail("inspect", tmp_path, "--verify")


def test_a_rank_that_fails_late_leaves_the_model_that_rank_0_commits(
    longtail, long_tail, forked_ranks, tmp_path
):
    forked_ranks.first = LATE_FAILURE
    said = longtail(*long_tail, "--batch-size", 2000, "--nproc", 2, "--out", tmp_path, code=1).err
    assert "Too late" in said
    longtail("inspect", tmp_path, "--verify")
