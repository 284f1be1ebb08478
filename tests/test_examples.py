"""Each example runs as a user would run it."""

import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import longtail as lt
from tests import processes

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def run(folder, *arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, *arguments]
    done = processes.run(command, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_train_learns_nearly_all_that_can_be_learnt(tmp_path):
    *_, users, accuracy = run(tmp_path, EXAMPLES / "train.py").splitlines()
    assert users == "users learnt: 2000"
    assert float(accuracy.split()[-1]) > 0.88  # Always answering no gives 0.7.


@pytest.mark.parametrize("name", ["sasrec.py", "two_towers.py"])
def test_a_recommender_finds_nearly_all_the_right_items(capsys, name):
    runpy.run_path(EXAMPLES / name)
    assert float(capsys.readouterr().out.split()[-1]) > 0.95  # Chance gives 0.1 at most.


def test_lightning_clips_and_resumes_as_it_does_for_a_plain_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(configure_gradient_clipping|Another optimizer)")
        names = runpy.run_path(EXAMPLES / "with_lightning.py")
    monkeypatch.setattr(lt, "convert", lambda *_: None)
    torch.manual_seed(0)
    torch.randint(100, (4000,))  # The example draws its ratings first.
    plain = names["Ratings"]()
    rows = [plain.users.weight, plain.items.weight]
    optimizers = (
        torch.optim.Adam(plain.top.parameters(), 0.01),
        torch.optim.Adagrad(rows, 0.3, eps=1e-8),
    )
    for batch in 4 * list(names["batches"]):
        plain.zero_grad()
        plain.training_step(batch).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        lt.optim.combine(*optimizers).step()
    torch.testing.assert_close(
        names["model"].state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3
    )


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
    forking = "--start-method=fork", "--run-path"  # so that the ranks need not import again
    printed = run(tmp_path, *torchrun, *forking, "--nproc-per-node=2", EXAMPLES / "sharded.py")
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
