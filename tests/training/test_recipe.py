"""What the default recipe is for, each on data that needs it."""

import cProfile
import json
import pstats
import signal
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from longtail.core.errors import InputError
from longtail.serving import Predictor
from longtail.tasks.binary import BinaryMetrics
from longtail.tasks.logistic import sigmoid
from longtail.training import Config, train
from longtail.training.learner import Learner


@pytest.fixture
def config(tmp_path):
    def of(columns, label="y", **settings):
        pq.write_table(pa.table(columns), tmp_path / "log.parquet")
        return Config(
            files=[tmp_path / "log.parquet"], out=tmp_path / "run", label=label, **settings
        )

    return of


def weights_of(run):
    return {path.name: path.read_bytes() for path in run.glob("weights-*/*")}


def late_shops(rows=3000):
    """The last tenth are of shops that no other row has."""
    shops = np.random.default_rng(0).integers(6, size=rows) + 6 * (np.arange(rows) >= 0.9 * rows)
    return {"shop_id": shops, "y": shops % 2}


def test_the_last_fit_learns_the_held_out_rows_and_reports_none_of_them(config):
    settings, late = config(late_shops(), valid_last=True, epochs=3), {"shop_id": [6, 7]}
    report = train(settings)
    even, odd = Predictor(settings.out).predict(late)
    assert (report["refit"], report["auc"], report["valid_rows"]) == (True, 0.5, 300)
    assert odd > even + 0.05
    assert "refit" not in train(replace(settings, no_refit=True), overwrite=True)
    assert np.ptp(Predictor(settings.out).predict(late)) == 0


def test_a_stop_in_either_fit_and_more_epochs_end_as_an_unbroken_run(config, tmp_path, monkeypatch):
    settings = config(late_shops(), epochs=4, batch_size=100)
    report = train(replace(settings, out=tmp_path / "whole"))
    assert report["best_epoch"] == 4
    train(replace(settings, epochs=2))
    steps, step = [], Learner.step

    def stopping(*arguments):
        steps.append(None)
        if len(steps) in (40, 70, 100):
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", stopping)
    for place in ({}, {"ssd": tmp_path}, {}):
        with pytest.raises(KeyboardInterrupt):
            train(replace(settings, **place), resume=True)
    assert train(settings, resume=True)["log_loss"] == report["log_loss"]
    assert len(steps) == 2 * -(-report["train_rows"] // 100) + 2 * 30
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "whole")
    stored = (json.loads((tmp_path / own / "run.json").read_text()) for own in ("run", "whole"))
    assert len({str([own["model"], own["training"]]) for own in stored}) == 1


def test_ids_that_occur_once_are_not_learnt_by_heart(config):
    rng = np.random.default_rng(0)
    shops = rng.integers(10, size=3000)
    columns = {"shop_id": shops, "visit_id": np.arange(3000), "y": rng.random(3000) < shops / 9}
    settings = config(columns, sparse=["visit_id"], valid_fraction=0, epochs=12)

    def auc_when_seen(**changes):
        train(replace(settings, **changes), overwrite=True)
        return roc_auc_score(columns["y"], Predictor(settings.out).predict(columns))

    assert auc_when_seen(min_count=1) > 0.97
    assert auc_when_seen() < 0.93


def test_a_libsvm_rows_terms_pair_with_each_other(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.integers(30, size=(2, 6000))
    lines = [f"{(u + i) % 2} {u + 1}:1 {i + 100}:1\n" for u, i in zip(users, items, strict=True)]
    (path := tmp_path / "a.svm").write_text("".join(lines))
    # One unit cannot learn a product.
    settings = Config(files=[path], label="c0", out=tmp_path / "run", hidden=[1], epochs=4)
    assert train(replace(settings, patience=4, no_refit=True))["auc"] > 0.99


def histories(rows, rng):
    items = rng.integers(200, size=rows)
    seen = [rng.integers(200, size=rng.integers(25)).tolist() for _ in items]
    for item, own in zip(items[::2], seen[::2], strict=True):
        own.insert(rng.integers(len(own) + 1), item)
    return items, seen


@pytest.mark.parametrize("model", ["deepfm", "dlrm", "dcnv2"])
def test_attention_finds_the_item_in_a_history(config, model):
    items, seen = histories(4000, np.random.default_rng(0))
    labels = [item in own for item, own in zip(items, seen, strict=True)]
    columns = {"item": items, "seen": seen, "y": labels}
    settings = config(columns, sequences=["seen:item"], model=model, epochs=3, no_refit=True)
    assert train(settings)["auc"] > 0.97
    predictor = Predictor(settings.out)
    assert "seen/sequence" in predictor.run.tables["item/id"].features
    rows = {"item": [5] * 4, "seen": ["9|5|7", "9|7", None, "|".join(["5"] + ["9"] * 256)]}
    found, *others = predictor.predict(rows)
    assert found > 0.5 > max(others)


def test_a_sequence_knows_its_order_on_any_tier(config, tmp_path):
    rng = np.random.default_rng(0)
    seen = [rng.integers(20, size=rng.integers(1, 9)).tolist() for _ in range(4000)]
    columns = {"seen": [" ".join(f"N{i}" for i in own) for own in seen]}
    columns["y"] = [own[-1] % 2 for own in seen]
    settings = config(columns, sequences=["seen"], epochs=4, no_refit=True)
    report = train(settings)
    assert report["auc"] > 0.95
    spread = train(replace(settings, ssd=tmp_path), overwrite=True)
    assert spread["log_loss"] == report["log_loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequences": ["seen:itme"]}, "Did you mean 'item'"),
        ({"sequences": ["seen:item"], "dense": ["item"]}, "no table of ids"),
        ({"sequences": ["seen:seen"]}, "no table of its own"),
        ({"sequences": ["seen:item"], "ignore": ["seen"]}, "one role"),
    ],
)
def test_a_bad_sequence_is_refused(config, settings, message):
    with pytest.raises(InputError, match=message):
        train(config({"item": [1, 2], "seen": [[1], [3]], "y": [0, 1]}, **settings))


@pytest.mark.parametrize("model", ["deepfm", "dlrm", "dcnv2"])
def test_one_model_learns_a_common_a_rare_and_a_numeric_label(config, model):
    rng = np.random.default_rng(0)
    users, items = rng.integers(40, size=(2, 6000))
    columns = {"user_id": users, "item_id": items, "y": rng.random(6000) < 0.1 + 0.8 * (users % 2)}
    columns |= {"rare": rng.random(6000) < 0.5 * (items < 2), "spend": 100.0 + 5 * (items % 7)}
    settings = config(columns, ["y", "rare", "spend"], model=model, epochs=4)
    figures = train(settings)["labels"]
    assert min(figures["y"]["auc"], figures["rare"]["auc"], figures["spend"]["r2"]) > 0.85
    scores = Predictor(settings.out).predict(columns)
    assert scores.mean(axis=0) == pytest.approx([0.5, 0.025, 114], rel=0.3)


def test_tempering_undoes_overconfidence_and_keeps_the_mean():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 1, 100_000)
    (metrics := BinaryMetrics()).add(2 * logits + 2, rng.random(len(logits)) < sigmoid(logits))
    ((slope, shift),) = metrics.tempering()
    assert slope == pytest.approx(0.5, abs=0.02)
    tempered = sigmoid(slope * (2 * logits + 2) + shift)
    assert tempered.mean() == pytest.approx(sigmoid(2 * logits + 2).mean())


def test_work_grows_with_the_columns_and_no_faster(config):
    def calls(count):
        columns = {f"k{at}_id": np.arange(50) % 7 for at in range(count)} | {"y": np.arange(50) % 2}
        settings = config(columns, epochs=1, no_refit=True)
        with cProfile.Profile() as profile:
            train(settings, overwrite=True)
            Predictor(settings.out).predict(columns)
        return pstats.Stats(profile).total_calls

    _, few, some, many = map(calls, (10, 10, 40, 130))
    assert many - some < 3.2 * (some - few)
