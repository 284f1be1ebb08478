"""Each example runs as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import longtail as lt

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run(folder, *arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_train_learns_nearly_all_that_can_be_learnt(tmp_path):
    *_, users, accuracy = run(tmp_path, EXAMPLES / "train.py").splitlines()
    assert users == "users learnt: 2000"
    assert float(accuracy.split()[-1]) > 0.88  # Always answering no gives 0.7.


def test_ssd_resume_goes_on_as_the_unbroken_run_does(tmp_path):
    def train(folder, steps):
        return run(tmp_path, EXAMPLES / "ssd_resume.py", folder, f"--steps={steps}").splitlines()

    *losses, traffic = train("unbroken", 100)
    train("broken", 30)
    assert train("broken", 100)[:-1] == ["resumed after step 30", *losses]
    assert float(losses[1].split()[-1]) < float(losses[0].split()[-1])
    assert " 0 bytes read" not in traffic


def test_sharded_trains_under_torchrun_and_one_process_can_use_its_model(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    printed = run(tmp_path, *torchrun, "--nproc-per-node=2", EXAMPLES / "sharded.py")
    after, before = map(int, re.search(r"(\d+) in place of (\d+)", printed).groups())
    assert after < before / 5

    tables = [lt.Table("user", dim=16), lt.Table("item", dim=16, rows=1000)]
    top = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))
    model = nn.ModuleDict({"embeddings": lt.Embeddings(tables, None), "top": top})
    lt.load(tmp_path / "runs" / "sharded", {"model": model})
    users, items = torch.arange(2000), torch.arange(2000) // 2
    ratings = top(model.embeddings(lt.Ids.from_dict({"user": users, "item": items})).pooled)
    assert (ratings[:, 0] - (users % 3 + items % 2)).abs().mean() < 0.1


def test_every_example_is_named_by_a_test_and_by_the_manual():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    manual = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    names = [path.name for path in EXAMPLES.iterdir() if path.is_file()]
    assert [name for name in names if name not in tests] == []
    assert [name for name in names if f"examples/{name}" not in manual] == []
