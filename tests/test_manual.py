"""The manual's code runs, and its links lead somewhere."""

import copy
import csv
import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import longtail as lt
from tests import processes

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def run_block(page, position=0, **names):
    exec(blocks(page, "python")[position], names)
    return names


def run_commands(page, folder):
    """Runs the page's `longtail` lines. Of `make` it asks only that targets exist."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("make "):
            subprocess.run(f"make --dry-run {line[5:]}", shell=True, cwd=ROOT, check=True)
        elif line.startswith("longtail "):
            words = shlex.split(line, comments=True)
            *words, _, target = words if ">" in words else [*words, ">", os.devnull]
            done = processes.run([sys.executable, "-m", *words], cwd=folder)
            assert done.returncode == 0, done.stderr
            (folder / target).write_text(done.stdout)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_first_example_trains(page):
    assert run_block(page)["embeddings"].stats()["user"].rows == 2


def test_the_readmes_commands_train_predict_and_recommend(tmp_path):
    """Even users mostly rate highly, and odd users mostly do not. The noise ends training early."""
    noise = [-1, 0, 0, 0, 1]
    rows = [f"u{at % 40},m{at % 7},{4 - at % 2 + noise[at // 40 % 5]}" for at in range(1000)]
    (tmp_path / "ratings.csv").write_text("\n".join(["user,movie,rating", *rows]))
    (tmp_path / "new.csv").write_text("user,movie\nu2,m1\nu3,m1\n")
    events = [f"u{user},m{(user + at) % 9},{at}" for user in range(90) for at in range(4)]
    (tmp_path / "events.csv").write_text("\n".join(["user,movie,time", *events]))
    run_commands("README.md", tmp_path)
    assert "\nu0,1,m4," in (tmp_path / "top.csv").read_text()
    even, odd = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert float(even["score"]) > 0.5 > float(odd["score"])


def test_the_planners_page_runs(tmp_path):
    assert {shard.table for shard in run_block("docs/planner.md")["plan"].shards} == {
        "user",
        "item",
    }
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run_commands("docs/planner.md", tmp_path)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_the_ssd_pages_loop_trains_all_but_the_last_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batches = [lt.Ids.from_dict({"user": [at], "item": [at]}) for at in range(4)]
    given = {"batches": batches, "loss_of": lambda out: out.pooled.sum()}
    tables = run_block("docs/ssd.md", lt=lt, itertools=itertools, **given)["tables"]
    with lt.Embeddings(tables, lt.rules.RowwiseAdagrad(0.05)) as embeddings:
        assert embeddings.read_rows("item", range(4))["momentum1"].tolist() == [1, 1, 1, 0]


def test_a_converted_model_comes_back_with_what_it_learnt():
    torch.manual_seed(0)
    first = nn.EmbeddingBag(1000, 16, padding_idx=0).weight
    torch.manual_seed(0)
    bag = run_block("docs/migrating.md")["model"][0]
    assert (bag.weight != first).any(1).nonzero()[:, 0].tolist() == [5, 6, 9]


def test_a_model_moved_from_torch_takes_the_step_that_it_would_have_taken():
    names = run_block("docs/migrating.md", 1)
    modules = names["modules"]
    inputs = {"history": names["history"], "word": names["words"]}
    sum(modules[name](ids).square().sum() for name, ids in inputs.items()).backward()
    torch.optim.Adagrad(modules.parameters(), lr=0.05, eps=1e-8).step()
    for name, module in modules.items():
        moved = names["embeddings"].read_rows(name, range(module.num_embeddings))
        assert_close(moved["weight"], module.weight)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (torch.optim.SGD, lt.rules.SGD(0.1)),
        (torch.optim.SparseAdam, lt.rules.Adam(0.1)),
    ],
)
def test_torchs_sparse_optimizers_have_the_rules_that_the_manual_names(kind, rule):
    bag = nn.EmbeddingBag(9, 16, mode="sum", sparse=True, include_last_offset=True)
    embeddings = lt.Embeddings.from_modules({"t": copy.deepcopy(bag)}, rule)
    optimizer = lt.optim.combine(kind(bag.parameters(), 0.1), embeddings.optimizer)
    for ids in torch.tensor([[1, 2, 2], [3, 1, 4], [2, 5, 1]]):
        offsets = torch.tensor([0, 1, 3])
        (bag(ids, offsets) + embeddings(lt.Ids(["t"], ids, offsets))["t"]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(embeddings.read_rows("t", range(9))["weight"], bag.weight)


def test_a_model_moved_from_torchrec_gives_its_output():
    pytest.importorskip("torchrec")
    names = run_block("docs/migrating.md", 2)
    ours, theirs = (names[name](names["batch"]) for name in ("embeddings", "collection"))
    assert_close(dict(ours), theirs.to_dict())


def test_every_link_leads_to_a_file_and_to_a_heading_in_it():
    def leads_somewhere(page, file, anchor):
        if not (target := page.parent / file if file else page).exists():
            return False
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        return anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]

    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, *link)
        for page in pages
        for prose in page.read_text().split("```")[::2]
        for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose)
    ]
    assert len(links) > len(pages)
    assert [link for link in links if not leads_somewhere(*link)] == []
