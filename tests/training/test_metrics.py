import numpy as np
import pytest
from sklearn import calibration, metrics

from longtail.tasks.binary import BinaryMetrics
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
