import csv
import json
import runpy
import sys
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from sklearn import metrics

from longtail.core.errors import InputError
from longtail.data.schema.columns import Column, Schema
from longtail.data.synthetic import click_log
from longtail.runs.run import open_run
from longtail.runs.weights import map_weights
from longtail.training import Config, Predictor, export, train
from longtail.training.graph import check_shapes
from longtail.training.learner import Learner
from longtail.training.recipe import plain_rule

CUT = 5000


@pytest.fixture(scope="module")
def log():
    """Clicks with a column of each role."""
    table, logits = click_log(CUT + 1500, seed=2)
    rng = np.random.default_rng(0)
    extra = {
        "tags": [rng.integers(0, 30, rng.integers(4)).tolist() for _ in logits],
        "timestamp": rng.integers(1.6e9, 1.7e9, len(logits)),
        "spend": 1000 + 50 * logits,
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | extra)


@pytest.fixture
def config(log, tmp_path):
    pq.write_table(log[:CUT], tmp_path / "train.parquet")
    pq.write_table(log[CUT:], tmp_path / "valid.parquet")
    paths = {"files": [tmp_path / "train.parquet"], "valid": [tmp_path / "valid.parquet"]}
    return Config(**paths, out=tmp_path / "run", label="click", ignore=["spend"], epochs=3)


def assert_saved_as_validated(config, log):
    """Training looks rows up in live tables, and prediction in files: they must agree."""
    result = train(config, overwrite=True)
    scores, labels = Predictor(config.out).predict(log[CUT:]), log["click"][CUT:]
    assert result["log_loss"] == pytest.approx(metrics.log_loss(labels, scores), abs=1e-5)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-4)
    assert result["auc"] > 0.66
    return scores


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "dlrm"},
        {"model": "dlrm", "bottom": [8, 4], "bins": 0},
        {"model": "dcnv2"},
        {"no_average": True, "prior": 0, "min_count": 1},
        {"sequences": ["tags"], "model": "dlrm"},
        {"buckets": 1000},
        {"dense_optimizer": "asgd"},
        {"rule": "partial-rowwise-adam", "state_dtype": "bfloat16"},
    ],
    ids=str,
)
def test_the_saved_model_is_the_one_that_was_validated(config, log, settings):
    assert_saved_as_validated(replace(config, **settings), log)


def test_bins_and_bottom_shape_the_model(config, tmp_path):
    for bins, tables in ((0, 6), (4, 7)):
        train(replace(config, model="dlrm", bottom=[8, 4], bins=bins, epochs=1), overwrite=True)
        run, weights = open_run(tmp_path / "run")
        assert len(list(weights.glob("f*"))) == tables
    dense = map_weights(weights, "dense")
    assert [dense[f"bottom.{at}.weight"].shape for at in (0, 2, 4)] == [(8, 1), (4, 8), (16, 4)]
    assert 3 <= len(run.schema.numbers[0].scaling.edges) <= 5


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, "int8"),
        ({"model": "dlrm", "buckets": 500, "bins": 0}, "float16"),
        ({"model": "dcnv2", "label": "price", "task": "regression"}, "float32"),
    ],
    ids=str,
)
def test_the_plain_pytorch_example_scores_as_longtail_does(
    config, log, tmp_path, monkeypatch, capsys, settings, dtype
):
    train(replace(config, epochs=1, **settings))
    export(config.out, tmp_path / "serving", dtype=dtype)
    rows = log[CUT : CUT + 40].to_pylist()
    for row in rows:
        row["tags"] = "|".join(map(str, row["tags"]))
        row["timestamp"] = datetime.fromtimestamp(row["timestamp"], timezone(timedelta(hours=3)))
    rows += [dict.fromkeys(rows[0]), rows[0] | {"user_id": 7, "device": "fridge", "tags": "1|é"}]
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    expected = Predictor(tmp_path / "serving").predict(pa.Table.from_pylist(rows))

    for name in [name for name in sys.modules if name.partition(".")[0] == "longtail"]:
        monkeypatch.setitem(sys.modules, name, None)  # so that importing it fails
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "serving"), str(tmp_path / "rows.csv")])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "read_export.py", run_name="__main__")
    found = np.array(capsys.readouterr().out.split()[1:], float)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_early_stopping_keeps_the_best_epoch(config, log, tmp_path):
    assert_saved_as_validated(replace(config, epochs=30, dense_lr=0.02), log)
    lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["log_loss"] for line in lines]
    report = open_run(tmp_path / "run")[0].training
    assert report["log_loss"] == min(losses) == losses[report["best_epoch"] - 1]
    assert len(losses) == report["best_epoch"] + config.patience < 30


def test_asgd_saves_the_average_of_its_later_steps(config, tmp_path, monkeypatch):
    biases, step = [], Learner.step

    def watched(learner, *batches):
        loss = step(learner, *batches)
        biases.append(learner.network.output.bias.item())
        return loss

    monkeypatch.setattr(Learner, "step", watched)
    train(replace(config, dense_optimizer="asgd", epochs=1, batch_size=250))
    saved = map_weights(open_run(tmp_path / "run")[1], "dense")["output.bias"]
    assert len(biases) == 20
    assert saved[0] == pytest.approx(np.mean(biases[11:]), abs=1e-6) != biases[-1]


def test_state_dtype_narrows_every_field_of_the_rule():
    rule = plain_rule(Config(rule="partial-rowwise-adam", state_dtype="bfloat16"))
    assert [field.dtype for field in rule.fields()] == [torch.bfloat16] * 2


def test_regression_predicts_in_the_labels_units(config, log):
    result = train(replace(config, label="spend", task="regression", ignore=["click"]))
    scores = Predictor(config.out).predict(log[CUT:])
    assert result["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(log["spend"][CUT:], scores), rel=1e-4
    )
    assert result["r2"] > 0.5


def test_the_last_rows_validate_as_a_file_of_them_would(config, log, tmp_path):
    by_file = train(config)
    pq.write_table(log, tmp_path / "all.parquet")
    settings = {
        "valid": [],
        "valid_last": True,
        "no_refit": True,
        "valid_fraction": 1 - CUT / len(log),
    }
    by_rows = train(replace(config, files=[tmp_path / "all.parquet"], **settings), overwrite=True)
    assert by_rows | {"seconds": 0} == by_file | {"seconds": 0}


def test_csv_in_many_files_trains_to_the_same_bits_as_parquet(config, log, tmp_path):
    config = replace(config, valid=[], ignore=["spend", "tags"], epochs=1)
    first = train(config)
    (tmp_path / "parts").mkdir()
    for start in range(0, CUT, 1250):
        part = log.drop_columns("tags")[start : start + 1250]
        pyarrow.csv.write_csv(part, tmp_path / "parts" / f"{start}.csv")
    second = train(replace(config, files=[tmp_path / "parts"], ignore=["spend"]), overwrite=True)
    assert first["log_loss"] == second["log_loss"]
    assert 400 < first["valid_rows"] < 600


def test_a_file_sorted_by_label_trains_as_well(config, log, tmp_path):
    shuffled = train(config)
    pq.write_table(log[:CUT].sort_by("click"), tmp_path / "train.parquet")
    assert train(config, overwrite=True)["log_loss"] < shuffled["log_loss"] + 0.01


def test_two_rows_and_no_validation(tmp_path):
    (tmp_path / "a.csv").write_text("user,click\na,1\nb,0\n")
    result = train(
        Config(files=[tmp_path / "a.csv"], label="click", out=tmp_path, valid_fraction=0)
    )
    liked, disliked = Predictor(tmp_path).predict({"user": ["a", "b"]})
    assert (result["valid_rows"], result["auc"]) == (0, None)
    assert liked > 0.5 > disliked


def test_libffm_weights_reach_the_model(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1500).round(2)
    lines = [f"{int(value > 0)} 0:1:{value} 1:{rng.integers(9)}:1\n" for value in values]
    (path := tmp_path / "a.ffm").write_text("".join(lines))
    result = train(Config(files=[path], valid=[path], label="c0", out=tmp_path, epochs=2))
    columns = {f"c{at}": [[line.split()[at][2:]] for line in lines] for at in (1, 2)}
    scores = Predictor(tmp_path).predict(columns)
    assert result["auc"] > 0.99
    assert result["log_loss"] == pytest.approx(metrics.log_loss(values > 0, scores), abs=1e-5)


def test_a_picture_is_drawn_and_goes_with_its_run(config, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    train(replace(config, plot=True, epochs=2))
    pixels = image.imread(tmp_path / "run" / "curves.png")
    for half in np.array_split(pixels, 2, axis=1):
        assert (half[..., 2] > half[..., 0] + 0.3).sum() > 300  # a blue line
    train(replace(config, epochs=1), overwrite=True)
    assert not (tmp_path / "run" / "curves.png").exists()


def test_tensorboard_reads_each_epoch(config, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = train(replace(config, tensorboard=tmp_path / "events", epochs=2))
    events = reader.EventAccumulator(str(tmp_path / "events")).Reload().Scalars("auc")
    assert [event.step for event in events] == [1, 2]
    assert events[result["best_epoch"] - 1].value == pytest.approx(result["auc"])


def test_a_graph_says_why_shapes_would_vary():
    with pytest.raises(InputError, match="'tags' holds lists"):
        check_shapes(Schema((Column("tags", "list"),)), 1000, 64)
    with pytest.raises(InputError, match="--batch-size below 64"):
        check_shapes(Schema((Column("user", "id"),)), 10, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"buckets": 1000, "model": "dlrm"}], ids=str)
def test_a_gpu_learns_what_the_cpu_does(config, log, settings):
    config = replace(config, epochs=2, **settings)
    on_cpu = assert_saved_as_validated(config, log)
    on_gpu = assert_saved_as_validated(replace(config, device="cuda"), log)
    assert np.abs(on_gpu - on_cpu).mean() < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"dense_optimizer": "asgd"}, {"rule": "partial-rowwise-adam", "model": "dcnv2"}],
    ids=str,
)
def test_graph_replay_equals_eager_steps(config, log, settings, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    shapes = {"buckets": 1000, "ignore": ["spend", "tags"], "batch_size": 64, "epochs": 2}
    config = replace(config, device="cuda", **shapes, **settings)
    eager = assert_saved_as_validated(config, log)
    graphed = assert_saved_as_validated(replace(config, cuda_graph=True), log)
    assert len(replays) == 2 * (CUT // 64) - 3
    np.testing.assert_allclose(graphed, eager, atol=1e-3)
