import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from longtail.training import Predictor

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the data sets in ../shared/data")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "longtail", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numba", "pyarrow"}
    assert "threshold" in done.stdout


def test_the_version_is_the_installed_one(longtail):
    assert longtail("--version").out == f"longtail {importlib.metadata.version('longtail')}\n"


def test_demo_comes_near_the_best_possible(longtail, tmp_path):
    result = longtail("demo", "--rows", 10_000, "--out", tmp_path, "--json").json
    assert result["best_auc"] - 0.1 < result["auc"] < result["best_auc"]
    assert result["ndcg@10"] > result["popularity"]["ndcg@10"]
    assert "exists" in longtail("demo", "--out", tmp_path, code=1).err


def test_a_saved_config_repeats_the_run_and_flags_override_it(longtail, clicks, tmp_path):
    config = clicks.run / "config.toml"
    longtail("train", "--config", config, "--out", tmp_path / "same")
    longtail("train", "--config", config, "--out", tmp_path / "other", "--seed", 1)
    first, same, other = (
        contents(next(run.glob("weights-*")))
        for run in (clicks.run, tmp_path / "same", tmp_path / "other")
    )
    assert first == same != other


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(longtail, clicks, tmp_path):
    command = ["train", clicks.train, "--out", tmp_path, "--epochs", 1]
    (tmp_path / "notes.txt").write_text("mine")
    longtail(*command, "--label", "click")
    before = contents(tmp_path)
    assert "--overwrite" in longtail(*command, "--label", "click", code=1).err
    longtail(*command, "--label", "nothing", "--overwrite", code=1)
    assert contents(tmp_path) == before
    longtail(*command, "--label", "click", "--overwrite", "--ignore", "device, price")
    assert [column.name for column in Predictor(tmp_path).run.schema.inputs] == [
        "user_id",
        "item_id",
    ]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.glob("weights-*"))) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label clik", "Did you mean 'click'"),
        ("--label click --threshold 5", "Choose another --threshold"),
        ("--label device --positive fridge", "Give --positive one of"),
        ("--label price", "--task regression"),
        ("--label click --threshold 1 --positive 1", "only one of"),
        ("--label click --sparse click", "is the label"),
        ("--label click --sparse price --ignore price", "one role"),
        ("--label click --dense device", "line 2, column 'device'"),
        ("--label click --ignore user_id,item_id,device,price", "no column to learn from"),
        ("--label click --valid nowhere.csv", "no data file at nowhere.csv"),
        ("--label click --config nowhere.toml", "nowhere.toml"),
        ("--label click --valid ~nobody-at-all/a", "no data file at"),
        ("--label click --buckets 1000000000000000", "or lower --buckets"),
        ("--label click --model gbdt", "--model must be one of deepfm, dlrm, dcnv2"),
        ("--label click --dim 0", "--dim must be above 0"),
        ("--label click --lr nan", "--lr must be a finite number"),
        ("--label click --hidden 8,x", "--hidden must be a whole number"),
        ("--label click --bottom 8", "Add --model dlrm"),
        ("--label click --bins -1", "--bins must be from 0"),
        ("--label click --bins 0 --ignore user_id,item_id,device", "Leave out --bins 0"),
        ("--label click --rule sgd --state-dtype bfloat16", "keeps no state"),
        ("--label click --dense-lr 1e30", "diverged in epoch 1"),
        ("--label click --cuda-graph", "--cuda-graph needs a GPU"),
        ("--label click --cuda-graph --device cuda", "Add --buckets"),
        (f"--label click --device cuda:{torch.cuda.device_count()}", "Use --device cpu"),
        ("--label click --buckets 1000000000000", "on disk with --ssd DIR"),
        ("--label click --buckets 1000000000000000 --memory 1MB", "The saved tables would take"),
        ("--label click --memory lots", "--memory must be a size such as 8GB"),
        ("--label click --memory 100", "too small a cache"),
        ("--label click --memory 1MB --cuda-graph", "Leave out --ssd, --memory, --host-memory"),
        ("--label click --resume --overwrite", "only one of --resume and --overwrite"),
        ("--label click --checkpoint-every -1", "must be 0 or more"),
        ("--label click --nproc 0", "--nproc must be from 1"),
        ("--label click --compress powersgd", "Add --nproc"),
        ("--label click --compress zip", "--compress must be 'powersgd'"),
        ("", "needs --label"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(longtail, clicks, tmp_path, flags, message):
    done = longtail("train", clicks.train, "--out", tmp_path / "run", *flags.split(), code=1)
    assert message in done.err.splitlines()[-1]
    assert not done.out
    assert not list(tmp_path.iterdir())


def test_users_text_stays_text_on_the_terminal(longtail, tmp_path):
    path = tmp_path / "[red]a.csv"
    path.write_text("[bold]x[/y],\x1b[2Jz,../up,click\n" + "\x1b]0;t\x07,a,b,1\nb,c,d,0\n" * 20)
    outputs = [
        longtail("inspect", path),
        longtail("train", path, "--label", "click", "--out", tmp_path / "run", "--epochs", 1),
        longtail("inspect", tmp_path / "run"),
        longtail("train", path, "--label", "y", "--out", tmp_path / "other", code=1),
    ]
    for done in outputs:
        assert "[bold]x[/y]" in done.out + done.err
        assert not {"\x1b", "\x07"} & set(done.out + done.err)
    assert {entry.name for entry in tmp_path.iterdir()} == {path.name, "run"}


@needs_data
def test_movielens_reaches_its_auc_by_default(longtail, tmp_path):
    header, *rows = (SHARED / "ml-latest-small" / "ratings.csv").read_text().splitlines(True)
    train, test, run = tmp_path / "train.csv", tmp_path / "test.csv", tmp_path / "run"
    train.write_text("".join([header, *(row for i, row in enumerate(rows) if i % 5 != 4)]))
    test.write_text("".join([header, *rows[4::5]]))
    longtail("train", train, "--label", "rating", "--threshold", 4, "--out", run)
    longtail("export", run, "--out", tmp_path / "int8", "--dtype", "int8")
    full, small = (
        longtail("evaluate", model, test, "--json").json for model in (run, tmp_path / "int8")
    )
    assert full["auc"] > 0.7835
    assert full["log_loss"] < 0.5621
    assert small["auc"] > full["auc"] - 0.001


@needs_data
def test_adults_test_labels_are_refused_by_line(longtail, tmp_path):
    train, test = SHARED / "adult" / "adult_train.csv", SHARED / "adult" / "adult_test.csv"
    flags = ["--label", "c14", "--positive", ">50K", "--valid", test, "--out", tmp_path]
    message = longtail("train", train, *flags, code=1).err
    assert "adult_test.csv, line 1, column 'c14': the label '<=50K.' is unknown" in message
