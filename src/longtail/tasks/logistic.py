"""The log-loss of logits, and the least that a straight line through them can reach."""

import math

import numpy as np
from numpy.typing import NDArray

from longtail.tasks.task import Floats

_MOST_STEPS, _MOST_HALVINGS, _TOLERANCE = 60, 30, 1e-12


def sigmoid(logits: Floats) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def entropy(zeros: float, ones: float) -> float:
    """Of two classes with these weights."""
    shares = zeros / (zeros + ones), ones / (zeros + ones)
    return -sum(share * math.log(share) for share in shares if share)


def fitted_line(logits: Floats, zeros: Floats, ones: Floats) -> tuple[float, float]:
    """The least loss of `slope * logits + intercept`, and its slope, which is 0 or more.

    `zeros` and `ones` are the weights of the classes at each logit, and neither is all 0.
    """
    total = zeros.sum() + ones.sum()
    shares, ones, zeros = (zeros + ones) / total, ones / total, zeros / total
    centred, loss = logits - shares @ logits, entropy(zeros.sum(), ones.sum())
    # The loss is convex, so if it rises from a slope of 0, that slope is the best.
    if np.ptp(logits) == 0 or ones @ centred <= 0:
        return loss, 0.0
    inputs = np.stack([centred / np.sqrt(shares @ centred**2), np.ones_like(centred)])
    line = np.full_like(centred, math.log(ones.sum() / zeros.sum()))
    softplus = np.logaddexp(0, line)
    for _ in range(_MOST_STEPS):
        scores = np.exp(line - softplus)
        gradient = inputs @ (shares * scores - ones)
        step = np.linalg.lstsq((inputs * (shares * scores * (1 - scores))) @ inputs.T, gradient)[0]
        if gradient @ step < _TOLERANCE * loss:
            break
        for halvings in range(_MOST_HALVINGS):
            tried = line - step @ inputs / 2**halvings
            softplus = np.logaddexp(0, tried)
            if (reached := float(shares @ softplus - ones @ tried)) < loss:
                break
        else:
            break
        line, loss = tried, reached
    return loss, float(np.ptp(line) / np.ptp(logits))


def shift_to_keep_mean(logits: Floats, weights: Floats, slope: float) -> float:
    """The intercept with which `slope * logits` has the mean score that `logits` have."""
    wanted, low, high = weights @ sigmoid(logits), *np.sort((1 - slope) * logits)[[0, -1]]
    for _ in range(_MOST_HALVINGS):
        middle = (low + high) / 2
        is_short = weights @ sigmoid(slope * logits + middle) < wanted
        low, high = (middle, high) if is_short else (low, middle)
    return float(low)
