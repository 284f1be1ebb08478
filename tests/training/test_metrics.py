import numpy as np
import pytest
from sklearn import calibration, linear_model, metrics

from longtail.data.schema import Label
from longtail.tasks.binary import BinaryMetrics
from longtail.tasks.choosing import stored_task
from longtail.tasks.regression import RegressionMetrics


def measured(accumulator, outputs, labels):
    for start in range(0, len(labels), 777):
        accumulator.add(outputs[start : start + 777], labels[start : start + 777])
    return accumulator.result()


@pytest.mark.parametrize(
    ("shape", "capacity", "tolerance"),
    [
        (lambda logits: logits, 1 << 19, 1e-7),
        (lambda logits: logits.round(), 1 << 19, 1e-12),
        (lambda logits: logits, 2048, 1e-4),
        (lambda logits: logits / 500 - 5, 2048, 1e-4),
    ],
    ids=["exact", "ties", "past capacity", "past capacity, nearly constant"],
)
def test_binary_metrics_agree_with_scikit_learn(shape, capacity, tolerance):
    rng = np.random.default_rng(0)
    labels = (rng.random(50_000) < 0.2).astype(np.float32)
    logits = shape(labels + rng.normal(-1, 1.5, len(labels)))
    scores = 1 / (1 + np.exp(-logits))
    log_loss = metrics.log_loss(labels, scores)
    base = metrics.log_loss(labels, np.full(len(labels), labels.mean(dtype=float)))
    result = measured(BinaryMetrics(capacity), logits, labels)
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(labels, logits), abs=tolerance)
    assert result["log_loss"] == pytest.approx(log_loss)
    assert result["normalized_entropy"] == pytest.approx(log_loss / base)
    assert result["calibration"] == pytest.approx(scores.sum() / labels.sum())


def test_the_calibration_curve_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=5000), rng.integers(0, 2, 5000).astype(np.float32)
    measured(accumulator := BinaryMetrics(), logits, labels)
    scores = 1 / (1 + np.exp(-logits))
    expected = calibration.calibration_curve(labels, scores, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(accumulator.curve(), expected[::-1], rtol=1e-6)


def test_one_class_leaves_auc_undefined():
    result = measured(BinaryMetrics(), np.zeros(3), np.zeros(3, np.float32))
    assert result.pop("log_loss") == pytest.approx(np.log(2))
    assert set(result.values()) == {None}


def test_regression_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.normal(1e9, 2, 5000)
    scores = labels + rng.normal(size=5000)
    assert measured(RegressionMetrics(), scores, labels) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(labels, scores),
            "mae": metrics.mean_absolute_error(labels, scores),
            "r2": metrics.r2_score(labels, scores),
        }
    )


def test_weighted_metrics_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(0, 2, 5000).astype(np.float32), rng.integers(0, 4, 5000) / 3
    logits, accumulator = (
        (labels + rng.normal(size=5000)).round(1),
        BinaryMetrics(negative_rate=0.2),
    )
    accumulator.add(logits, labels, weights)
    scores, full = 1 / (1 + np.exp(-logits)), np.where(labels, weights, 5 * weights)
    result = accumulator.result()
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(labels, logits, sample_weight=full))
    assert result["log_loss"] == pytest.approx(metrics.log_loss(labels, scores, sample_weight=full))
    assert result["calibration"] == pytest.approx(full @ scores / (full @ labels))


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (300, 40), (0.002, -5)])
@pytest.mark.parametrize("rate", [0.3, 0.004])
def test_the_calibrated_loss_is_that_of_a_logistic_regression(slope, intercept, rate):
    rng = np.random.default_rng(0)
    labels, weights = (rng.random(5000) < rate).astype(np.float32), rng.random(5000)
    logits = (2 * labels + rng.normal(size=5000))[:, None]
    fit = linear_model.LogisticRegression(C=1e12, tol=1e-10).fit(logits, labels, weights)
    (accumulator := BinaryMetrics()).add(logits[:, 0] * slope + intercept, labels, weights)
    expected = metrics.log_loss(labels, fit.predict_proba(logits), sample_weight=weights)
    assert accumulator.calibrated_loss() == pytest.approx(expected, rel=1e-4)


def calibrated(kind, linked, labels):
    (accumulator := kind()).add(np.array(linked, float), np.array(labels, np.float32))
    return accumulator.calibrated_loss()


def test_a_worse_ranking_never_has_a_better_calibrated_loss():
    labels = [0, 0, 1, 1]
    ranked = [[-9, -8, 8, 9], [1, 2, 3, 4], [1, 2, 2, 3], [1, 3, 2, 4], [0] * 4, [4, 3, 2, 1]]
    losses = [calibrated(BinaryMetrics, logits, labels) for logits in ranked]
    assert losses == sorted(losses)
    assert losses[0] < losses[1] < 1e-9
    assert [losses[2], *losses[4:]] == pytest.approx([np.log(2) / 2, np.log(2), np.log(2)])
    assert calibrated(BinaryMetrics, [1, 2], [1, 1]) == pytest.approx(0, abs=1e-9)
    assert calibrated(RegressionMetrics, [4, 3, 2, 1], labels) == 0.5
    assert calibrated(BinaryMetrics, [], []) is calibrated(RegressionMetrics, [], []) is None


def test_several_labels_calibrated_losses_count_alike():
    rng = np.random.default_rng(0)
    labels = np.stack([rng.integers(0, 2, 900), rng.normal(1e4, 50, 900), np.zeros(900)], axis=1)
    linked = 3 * labels + rng.normal(size=(900, 3)) * [3, 100, 1]
    labels[:300, 1], kinds = np.nan, ("binary", "regression", "binary")
    named = [Label(name=str(at), task=kind) for at, kind in enumerate(kinds)]
    accumulator = stored_task(named, [0] * 3, [1] * 3).metrics()
    accumulator.add(linked, labels, None)
    baseline = metrics.log_loss(labels[:, 0], np.full(900, labels[:, 0].mean()))
    first = calibrated(BinaryMetrics, linked[:, 0], labels[:, 0]) / baseline
    second = np.sqrt(1 - np.corrcoef(linked[300:, 1], labels[300:, 1])[0, 1] ** 2)
    assert accumulator.calibrated_loss() == pytest.approx((first + second) / 2)
