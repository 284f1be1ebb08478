"""Runs on several hosts, which share nothing but --out. `tests.hosts` says what stands for them."""

import json
import re
import shutil
import sys
import threading
import time

import numpy as np
import pyarrow.csv
import pytest
from safetensors.numpy import load

from longtail.data.feed import rounds
from longtail.data.formats import sources
from longtail.data.synthetic import click_log
from tests import hosts

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="torchrun's ranks are forked")

SIZES = {"ROUND_BYTES": 40_000, "FRAGMENT_BYTES": 4000}

# Scales the sizes down, says what each rank does, and stalls the one that is to be lost.
RANK = f"""
import os, sys, time
from longtail.cli import main
from longtail.data.feed import parsing, rounds
from longtail.data.formats import sources
from longtail.stores import rocks
from longtail.stores.backing import engine_named
from longtail.training import gathering
from longtail.training.trainer import Trainer

def telling(owner, name, told):
    def watched(*arguments, real=getattr(owner, name), **options):
        os.write(2, f"> {{told(*arguments)}}\\n".encode())
        return real(*arguments, **options)

    setattr(owner, name, watched)

def attend(trainer, *arguments, real=Trainer._attend, **options):
    if stalls and (trainer.position.epoch, trainer.position.steps) == (2, 3):
        os.write(2, b"> stalls\\n")
        time.sleep(100)
    return real(trainer, *arguments, **options)

vars(rounds).update({SIZES})
sources._SNIFFED_BYTES, stalls = 2000, sys.argv.pop(1) == "stalls"
Trainer._attend = attend
telling(parsing.Opener, "blocks", lambda _, lot: f"parses {{lot.number}}")
telling(gathering, "written", lambda file, _: f"writes {{file.name}}")
for name in ("rocksdb", "log"):
    telling(engine_named(name), "__init__", lambda _, folder, *__: f"opens {{folder}}")
main()
"""


@pytest.fixture(params=["namespaces", "folders"])
def cluster(request, tmp_path, monkeypatch):
    """Each host has a copy of the log, under a name of its own."""
    if request.param == "namespaces" and (reason := hosts.why_no_namespaces()):
        pytest.skip(reason)
    for name, size in SIZES.items():
        monkeypatch.setattr(rounds, name, size)
    monkeypatch.setattr(sources, "_SNIFFED_BYTES", 2000)
    (tmp_path / "rank.py").write_text(RANK)
    log = click_log(4000, seed=2)[0].append_column("session_id", [np.arange(4000) % 2000])
    pyarrow.csv.write_csv(log, tmp_path / "log.csv")
    return lambda: made(tmp_path, request)


def made(folder, request):
    cluster = hosts.Cluster(folder, 3, request.node.callspec.params["cluster"] == "namespaces")
    request.addfinalizer(cluster.__enter__().close)
    for host in range(3):
        (cluster.disk(host) / f"log{host}.csv").write_bytes((folder / "log.csv").read_bytes())
    return cluster


FLAGS = ["--label", "click", "--epochs", 2, "--batch-size", 400, "--no-refit", "--json"]


def launch(cluster, chosen, *flags, stalling=None, ssd=True, ranks_each=1):
    def arguments(host):
        disk, role = cluster.disk(host), "stalls" if host == stalling else "runs"
        own = [disk / f"log{host}.csv", "--memory", f"{150 + 20 * host}KB"]
        own += ["--ssd", disk / "ssd"] if ssd else []
        program = ["--start-method", "fork", "--run-path", cluster.folder / "rank.py", role]
        return [*program, "train", *FLAGS, "--out", cluster.shared / "run", *own, *flags]

    return cluster.launch(chosen, arguments, ranks_each)


def finished(processes, code=0):
    """All that was printed, and what each host said."""
    printed, said = zip(*(process.communicate(120) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [code] * len(processes), said
    return "".join(printed), said


def said_until(process, beginning):
    said, deadline = "", threading.Timer(120, hosts.kill, [process])
    deadline.start()
    for line in process.stderr:
        said += line
        if line.startswith(beginning):
            break
    deadline.cancel()
    assert beginning in said, said
    return said


def told(said, what):
    return re.findall(rf"^> {what} (.*)", said, re.M)


def assert_close(ours, theirs):
    assert ours["report"] == pytest.approx(theirs["report"], abs=1e-4)
    np.testing.assert_allclose(ours["losses"], theirs["losses"], atol=1e-5)
    assert ours["weights"].keys() == theirs["weights"].keys()
    for name, content in theirs["weights"].items():
        found, expected = load(ours["weights"][name]), load(content)
        assert np.array_equal(found.pop("ids", ()), expected.pop("ids", ()))
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], atol=1e-4)


@pytest.mark.parametrize(
    ("engine", "lost", "then", "ranks_each"),
    [
        ("rocksdb", 1, [0, 1, 2], 1),
        ("log", 0, [1], 1),
        pytest.param("log", 1, [0, 1, 2], 1, marks=pytest.mark.full),
        pytest.param("rocksdb", 0, [1], 2, marks=pytest.mark.full),
    ],
)
def test_two_hosts_lose_one_and_any_number_go_on_to_what_one_process_learns(
    cluster, longtail, outcome, tmp_path, engine, lost, then, ranks_each
):
    on_ssd = ["--ssd", tmp_path, "--ssd-engine", engine]  # so that the hosts find their kernels
    longtail("train", tmp_path / "log.csv", *FLAGS, *on_ssd, "--out", tmp_path / "one")
    cluster, flags = cluster(), ["--ssd-engine", engine, "--resume"]
    processes = launch(cluster, [0, 1], *flags, stalling=lost, ranks_each=ranks_each)
    victim, survivor = processes[lost], processes[1 - lost]
    heard = said_until(victim, "> stalls")
    if cluster.is_isolated:
        time.sleep(3)  # A host that is only slow is not lost, whatever the time-out.
        assert survivor.poll() is None
        cluster.plug(lost, False)
    hosts.kill(victim)
    said = said_until(survivor, "Error: ")
    assert re.search(r"Error: Another rank.* cannot be reached.* --resume", said), said
    assert survivor.wait(60) == 1
    for what in ("parses", "writes"):
        ours, theirs = told(said, what), told(heard, what)
        assert ours, what
        assert theirs, what
        assert len({*ours, *theirs}) == len(ours + theirs)

    if cluster.is_isolated:
        cluster.plug(lost, True)
    printed, later = finished(launch(cluster, then, *flags))
    assert "".join(later).count("Resuming in epoch 1") == 1
    assert json.loads(printed)["ssd_engine"] == engine
    assert_close(outcome(cluster.shared / "run"), outcome(tmp_path / "one"))
    for host, own in [(lost, heard), (1 - lost, said), *zip(then, later, strict=True)]:
        folders = told(own, "opens")
        assert any(folder.startswith(f"{cluster.disk(host)}/ssd/") for folder in folders)
        assert not any(folder.startswith(str(cluster.shared)) for folder in folders)
    assert not list((cluster.shared / "run").glob(".*"))
    assert not [path for host in then for path in (cluster.disk(host) / "ssd").iterdir()]


@pytest.mark.parametrize("cluster", ["folders"], indirect=True)
def test_without_an_ssd_each_host_keeps_its_rows_in_its_temporary_folder(cluster):
    said = finished(launch(cluster := cluster(), [0, 1], "--epochs", 1, ssd=False))[1]
    for host, own in enumerate(said):
        assert {path.split("/longtail-")[0] for path in told(own, "opens")} == {
            f"{cluster.disk(host)}/tmp"
        }, own


@pytest.mark.parametrize("cluster", ["folders"], indirect=True)
def test_an_earlier_runs_ssd_that_only_some_hosts_have_is_not_taken_over(cluster, longtail):
    cluster = cluster()
    first, log = cluster.disk(0) / "first", cluster.folder / "log.csv"
    longtail("train", log, *FLAGS, "--epochs", 1, "--out", first, "--ssd", cluster.disk(0) / "ssd")
    (shutil.copytree(first, cluster.disk(1) / "first") / "config.toml").unlink()

    def arguments(host):
        program = ["--start-method", "fork", "--run-path", cluster.folder / "rank.py", "runs"]
        earlier = ["--init", cluster.disk(host) / "first", "--no-refit", "--json"]
        return [*program, "train", log, *earlier, "--out", cluster.shared / "run"]

    assert json.loads(finished(cluster.launch([0, 1], arguments))[0])["epochs"] == 1


@pytest.mark.parametrize("cluster", ["folders"], indirect=True)
@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--ssd", "{shared}/run/rows"], "lies in --out, which the hosts share"),
        (["--out", "{disk}/run"], "is not the same folder on ranks 0 and 1"),
        (["--valid-fraction", "0.{host}"], "Ranks 0 and 1 differ in --valid-fraction"),
    ],
)
def test_hosts_that_do_not_fit_together_are_refused(cluster, flags, problem):
    def arguments(host):
        names = {"shared": cluster.shared, "disk": cluster.disk(host), "host": host}
        program = ["--start-method", "fork", "--run-path", cluster.folder / "rank.py", "runs"]
        command = ["train", cluster.folder / "log.csv", *FLAGS, "--out", cluster.shared / "run"]
        return [*program, *command, *(own.format(**names) for own in flags)]

    cluster = cluster()
    assert all(problem in own for own in finished(cluster.launch([0, 1], arguments), code=1)[1])
