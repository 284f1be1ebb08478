"""Several labels in one model, weights, and negatives that were sampled."""

import json
import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch import nn

from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoder
from longtail.data.schema.infer import survey
from longtail.models import Network
from longtail.serving import Predictor
from longtail.tasks.choosing import LabelFlags
from longtail.training import Config, train
from longtail.training.charts import write_events
from longtail.training.learner import Learner

ROWS = 3000
MODEL = f"{__name__}:Heads"
OWN = ["--model", MODEL]
LABELS = ["click", "like", "watch"]


class Heads(Network):
    def __init__(self, schema, design):
        super().__init__(schema, design)
        self.heads = nn.Linear(len(schema.features) * design.dim, len(schema.labels))

    def forward(self, lookups, batch):
        return self.heads(lookups(batch.ids).pooled).squeeze(1)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Likes are known for half of the rows, and watch times for clicks."""
    folder, rng = tmp_path_factory.mktemp("labels"), np.random.default_rng(0)
    user, item = rng.integers(20, size=(2, ROWS))
    click = rng.random(ROWS) < (user + 1) / 22
    like = np.where(rng.random(ROWS) < (item + 1) / 40, "yes", "no")
    frame = pd.DataFrame({"user_id": user, "item_id": item, "click": click.astype(int)})
    frame["like"] = np.where(rng.random(ROWS) < 0.5, like, None)
    frame["watch"] = np.where(click, rng.normal(500 + 10 * item, 30).round(), np.nan)
    frame["w"] = rng.integers(0, 5, ROWS)
    log = SimpleNamespace(frame=frame, test=frame[2000:], run=folder / "run")
    log.train_file, log.test_file = folder / "train.csv", folder / "test.parquet"
    frame[:2000].to_csv(log.train_file, index=False)
    log.test.to_parquet(log.test_file, index=False)
    log.settings = {"files": [log.train_file], "valid": [log.test_file], "model": MODEL}
    log.settings |= {"label": LABELS, "weight": "w", "epochs": 3, "batch_size": 64}
    log.report = train(Config(**log.settings, out=log.run, plot=True))
    return log


def test_each_label_is_learnt_and_measured_where_it_has_a_value(longtail, log):
    scores, test = Predictor(log.run, MODEL).predict(log.test[["user_id", "item_id"]]), log.test
    evaluated = longtail("evaluate", log.run, log.test_file, *OWN, "--json")
    liked, watched, loss = test.like.notna(), test.watch.notna(), 0
    learnt = log.frame[:2000]
    rates = [
        np.average(learnt.click, weights=learnt.w),
        np.average(learnt.like == "yes", weights=learnt.w * learnt.like.notna()),
    ]
    for figures in (log.report["labels"], evaluated.json["labels"]):
        for at, rows, labels in ((0, test.w >= 0, test.click), (1, liked, test.like == "yes")):
            given, weights = (labels[rows], scores[rows, at]), {"sample_weight": test.w[rows]}
            own = figures[LABELS[at]]
            assert own["rows"] == rows.sum()
            assert 0.65 < own["auc"] == pytest.approx(metrics.roc_auc_score(*given, **weights))
            assert own["log_loss"] == pytest.approx(metrics.log_loss(*given, **weights))
            factor = (4 * rates[at] * (1 - rates[at])) ** -0.7
            loss += factor * metrics.log_loss(*given, **weights, normalize=False) / 2
        given = test.watch[watched], scores[watched, 2]
        r2 = metrics.r2_score(*given, sample_weight=test.w[watched])
        assert 0.6 < figures["watch"]["r2"] == pytest.approx(r2)
    known = learnt.dropna(subset="watch")
    variance = np.cov(known.watch, aweights=known.w, ddof=0)
    loss += (test.w * (test.watch - scores[:, 2]) ** 2).sum() / variance / 2
    assert log.report["loss"] == pytest.approx(loss / test.w.sum())
    last = json.loads((log.run / "metrics.jsonl").read_text().splitlines()[-1])
    assert list(last["labels"]) == LABELS
    assert last["train_loss"] == pytest.approx(last["loss"], rel=0.1)


def test_predict_writes_a_score_for_each_and_needs_none_of_them(longtail, log, tmp_path):
    log.test[["item_id", "user_id"]].to_csv(tmp_path / "new.csv", index=False)
    longtail("export", log.run, "--out", tmp_path / "export")
    command = ["predict", tmp_path / "export", tmp_path / "new.csv", *OWN]
    longtail(*command, "--out", tmp_path / "scores.csv")
    written, predictor = pd.read_csv(tmp_path / "scores.csv"), Predictor(log.run, MODEL)
    assert list(written) == ["score_click", "score_like", "score_watch"]
    np.testing.assert_allclose(written, predictor.predict(log.test))
    assert predictor.predict(log.test[:0]).shape == (0, 3)
    assert [column.name for column in predictor.run.schema.inputs] == ["user_id", "item_id"]


def test_evaluate_measures_the_labels_that_a_file_has(longtail, log, tmp_path):
    log.test[["user_id", "item_id", "like"]].rename(columns=str.upper).to_csv(tmp_path / "a.csv")
    result = longtail("evaluate", log.run, tmp_path / "a.csv", *OWN, "--json").json
    known = log.test.dropna(subset="like")
    auc = metrics.roc_auc_score(known.like, Predictor(log.run, MODEL).predict(known)[:, 1])
    assert result["labels"]["like"]["auc"] == pytest.approx(auc)
    log.test[["user_id", "item_id"]].to_csv(tmp_path / "b.csv")
    said = longtail("evaluate", log.run, tmp_path / "b.csv", *OWN, code=1).err
    assert "has none of the labels: 'click', 'like', 'watch'" in said


def test_tensorboard_has_each_labels_figures(log, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_events(str(tmp_path), log.report | {"epoch": 1})
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    for name, label in (("auc", "like"), ("rmse", "watch")):
        (event,) = events.Scalars(f"{name}/{label}")
        assert event.value == pytest.approx(log.report["labels"][label][name])


def test_a_leak_is_named_with_its_label(longtail, log):
    result = longtail("inspect", log.train_file, "--label", "like,click", "--json").json
    (warning,) = result["warnings"]
    assert "'watch' nearly gives the label 'click' away" in warning


def test_inspect_shows_each_label(longtail, log):
    lines = [line.split() for line in longtail("inspect", log.run).out.splitlines()]
    rmse = f"{log.report['labels']['watch']['rmse']:.4f}"
    assert any(line[:2] == ["watch", "regression"] and rmse in line for line in lines)
    assert ["w", "weight", "0"] in lines


@pytest.fixture
def tasks_of(longtail, tmp_path):
    path, rows = tmp_path / "a.csv", np.arange(400)
    columns = {"user": rows % 7, "click": rows % 2, "stars": rows % 5 + 1, "a,b": rows % 3 == 0}
    columns |= {"spend": np.where(rows == 9, 2.5, 0), "end": np.where(rows % 11, "left", "buy")}
    pd.DataFrame(columns | {"a": rows % 2 * 2 - 1, "b": rows % 2}).to_csv(path, index=False)

    def tasks_of(flags, code=0):
        done = longtail("inspect", path, *flags.split(), "--json", code=code)
        if code:
            return done.err
        assert not done.json["problems"]
        chosen = {own["name"]: {} for own in done.json["columns"] if own["role"] == "label"}
        labels = done.json.get("labels", chosen).items()
        return {name: " ".join(map(str, filter(None, own.values()))) for name, own in labels}

    return tasks_of


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--label a,b", {"a,b": ""}),
        ("--label click --label CLICK", {"click": ""}),
        ("--label b,a", {"b": "binary", "a": "binary"}),
        ("--label a,b --label spend", {"a,b": "binary", "spend": "regression"}),
        ('--label stars,"a,b" --threshold 4', {"stars": "binary 4.0", "a,b": "binary"}),
        ("--label end,stars --positive buy", {"end": "binary buy", "stars": "regression"}),
        ("--label click,stars --task regression", {"click": "regression", "stars": "regression"}),
        ("--label b,a --task regression,binary", {"b": "regression", "a": "binary"}),
    ],
)
def test_flags_and_values_choose_the_tasks(tasks_of, flags, expected):
    assert tasks_of(flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label click,star", "no column 'star'. Did you mean 'stars'?"),
        ("--label click,end", "Name the positive class with --positive"),
        ("--label click,stars --task binary", "The label 'stars' holds"),
        ("--label click,a --threshold 1", "leave out --threshold"),
        ("--label click,stars --positive 1", "leave out --positive"),
        ("--label click --task binary,binary", "--task names 2 tasks"),
        ("--label click,stars --dense stars", "'stars' is the label, so it cannot be an input"),
        ("--label click --weight stars --dense stars", "is the weight, so it cannot be an input"),
        ("--label click,a --negative-rate 0.5", "--negative-rate is for one label"),
        ("--label stars --task regression --negative-rate 0.5", "is for two classes"),
        ("--label click --negative-rate 0", "above 0 and at most 1"),
    ],
)
def test_flags_with_no_meaning_are_refused(tasks_of, flags, message):
    assert message in tasks_of(flags, code=1)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ("1,,1,1", "--label a", "the label '' is missing"),
        ("1,maybe,1,1", "--label a,b", "'maybe' is not one of"),
        ("1,1,inf,1", "--label a,b", "'inf' is no usable label"),
        *((f"1,1,1,{cell}", "--label a --weight w", "is no weight") for cell in ("", -1, "inf")),
    ],
)
def test_a_bad_label_or_weight_makes_a_bad_row(longtail, tmp_path, row, flags, message):
    rows = [f"{at % 7},{at % 2},{at % 9},1" for at in range(200)]
    (tmp_path / "a.csv").write_text("\n".join(["user,a,b,w", *rows, row]))
    (problem,) = longtail("inspect", tmp_path / "a.csv", *flags.split(), "--json").json["problems"]
    assert "line 202" in problem
    assert message in problem


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--label a,b", "has a value in 'b'"), ("--label a --weight w", "more than 0 in 'w'")],
)
def test_a_label_that_counts_nowhere_is_refused(longtail, tmp_path, flags, message):
    (tmp_path / "a.csv").write_text("user,a,b,w\n" + "1,0,,0\n2,1,NA,0\n" * 20)
    command = ["train", tmp_path / "a.csv", *flags.split(), "--out", tmp_path / "run"]
    assert message in longtail(*command, code=1).err


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl"])
def test_missing_labels_read_alike_however_they_are_saved(tmp_path, suffix):
    frame = pd.DataFrame({"user": ["a", "b", "c", "a"], "flag": [True, None, False, True]})
    frame = frame.assign(number=[1.0, 0.0, None, None], time=[None, 2.5, 0.0, 7.0], never=None)
    path = tmp_path / f"a.{suffix}"
    {
        "csv": partial(frame.to_csv, sep=";", decimal=",", na_rep="#N/A"),
        "tsv": partial(frame.to_csv, sep="\t", na_rep="\\N"),
        "parquet": frame.to_parquet,
        "jsonl": partial(frame.to_json, orient="records", lines=True),
    }[suffix](path, index=False)
    found = survey([path], Reading(), {}, LabelFlags(label=list(frame)[1:]).targets)
    encoder = Encoder(found.schema, Reading(), found.targets)
    (part,) = encoder.read(encoder.fragments([path]))
    np.testing.assert_array_equal(part.rows.labels(), frame.iloc[:, 1:].astype(float))
    assert [label.task[0] for label in found.schema.labels] == list("bbrb")


def test_files_with_no_header_may_lack_all_the_targets(longtail, log, tmp_path):
    log.frame.to_csv(path := tmp_path / "a.csv", index=False, header=False)
    new = tmp_path / "b.csv"
    flags = ["--label", "c2,c4", "--weight", "c5", "--epochs", 1, "--ignore", "c3", *OWN]
    longtail("train", path, *flags, "--valid-fraction", 0, "--plot", "--out", tmp_path / "run")
    log.frame[["user_id", "item_id", "like"]].to_csv(new, index=False, header=False)
    for file in (path, new):
        longtail("predict", tmp_path / "run", file, *OWN, "--out", file.with_suffix(".tsv"))
    assert path.with_suffix(".tsv").read_text() == new.with_suffix(".tsv").read_text()


def test_a_config_keeps_its_label_as_it_was_given(tmp_path):
    assert (Config(label="a").label, Config(label="a").task) == ("a", "binary")
    for label, kept in (("a,b", "a,b"), (["a", "b"], ("a", "b"))):
        (tmp_path / "a.toml").write_text(Config(label=label).to_toml())
        config = Config.load(tmp_path / "a.toml")
        assert (config.label, config.task) == (kept, None)


def weights_of(run):
    return {path.name: path.read_bytes() for path in next(run.glob("weights-*")).iterdir()}


def test_it_resumes_exactly_on_ssd_whatever_the_weights_unit(longtail, log, tmp_path, monkeypatch):
    frame, run = log.frame[:2000], tmp_path / "run"
    frame.assign(w=frame.w * 4096).to_csv(tmp_path / "a.csv", index=False)
    step, left = Learner.step, iter(range(40, -1, -1))

    def stopping(*arguments):
        if next(left, 1) == 0:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        train(Config(**log.settings | {"files": [tmp_path / "a.csv"]}, out=run))
    command = ["train", "--resume", "--out", run, *OWN]
    assert "trained with --weight w" in longtail(*command, "--weight", "click", code=1).err
    said = longtail(*command, "--ssd", tmp_path / "disk").err
    assert "Labels: 'click' (binary), 'like' (binary), 'watch' (regression)" in said
    assert weights_of(run) == weights_of(log.run)


def test_ranks_learn_the_same(log, tmp_path):
    report = train(Config(**log.settings, out=tmp_path, nproc=2))
    for name, figures in log.report["labels"].items():
        assert report["labels"][name] == pytest.approx(figures, rel=1e-3)


def test_weights_move_the_scores_as_repeated_rows_would(tmp_path):
    rows = np.arange(4000)
    frame = pd.DataFrame({"shop": np.where(rows % 2, "a", "b"), "click": rows // 2 % 2})
    frame["w"] = np.where((frame.shop == "a") & (frame.click == 1), 0.004, 0.001)
    frame.to_csv(tmp_path / "a.csv", index=False)
    settings = {"label": "click", "weight": "w", "valid_fraction": 0, "batch_size": 100}
    train(Config(files=[tmp_path / "a.csv"], out=tmp_path, **settings))
    assert Predictor(tmp_path).predict({"shop": ["a", "b"]}) == pytest.approx([0.8, 0.5], abs=0.05)


def test_sampled_negatives_give_the_full_logs_scores(longtail, tmp_path):
    rows, run = np.arange(20_000), tmp_path / "run"
    full = pd.DataFrame({"shop": np.where(rows % 2, "a", "b")})
    full["click"] = rows // 2 % 100 < np.where(rows % 2, 10, 30)
    full.to_csv(tmp_path / "full.csv", index=False)
    full[full.click | (rows // 2 % 10 == 0)].to_csv(kept := tmp_path / "kept.csv", index=False)
    flags = ["--label", "click", "--negative-rate", 0.1, "--valid", kept, "--epochs", 3]
    trained = longtail("train", kept, *flags, "--out", run, "--json").json
    assert Predictor(run).predict({"shop": ["a", "b"]}) == pytest.approx([0.1, 0.3], rel=0.15)
    for given in ([tmp_path / "full.csv"], [kept, "--negative-rate", 0.1]):
        measured = longtail("evaluate", run, *given, "--json").json
        for name in ("auc", "log_loss", "calibration"):
            assert measured[name] == pytest.approx(trained[name])


def test_a_missing_label_has_no_gradient(log):
    task, outputs = Predictor(log.run, MODEL).run.task, torch.ones(2, 3, requires_grad=True)
    labels = torch.tensor([[0, np.nan, np.nan], [np.nan, 1, 0]])
    task.loss(outputs, labels, None).backward()
    assert torch.equal(outputs.grad != 0, ~labels.isnan())
