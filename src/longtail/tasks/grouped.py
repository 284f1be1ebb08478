"""How well rows are ranked within each of their groups, for all the groups at once.

Groups are numbered from 0 with no gap, and weights are above 0. A figure is NaN for a group whose
labels are all the same.
"""

import numpy as np


def aucs(groups: np.ndarray, scores: np.ndarray, zeros: np.ndarray, ones: np.ndarray) -> np.ndarray:
    """`zeros` and `ones` are each row's weight as a negative and as a positive."""
    if not len(groups):
        return np.empty(0)
    totals = np.bincount(groups, zeros), np.bincount(groups, ones)
    order = np.lexsort((scores, groups))
    groups, scores = groups[order], scores[order]
    ties = np.flatnonzero(np.append(True, (np.diff(groups) != 0) | (np.diff(scores) != 0)))
    groups = groups[ties]
    # As shares of their group, so that a light group keeps its digits in the running sum.
    zeros, ones = (
        np.add.reduceat(own[order], ties) / np.where(total > 0, total, 1)[groups]
        for own, total in zip((zeros, ones), totals, strict=True)
    )
    below = zeros.cumsum() - zeros
    below -= below[np.flatnonzero(np.diff(groups, prepend=-1))][groups]
    found = np.bincount(groups, ones * (below + zeros / 2))
    return np.where((totals[0] > 0) & (totals[1] > 0), found.clip(0, 1), np.nan)


def correlations(
    groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Pearson's. Scores that are all the same give 0."""
    firsts, totals = np.unique(groups, return_index=True)[1], np.bincount(groups, weights)

    def centred(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64) - values[firsts][groups]  # so equal ones give exactly 0
        return np.asarray(values - (np.bincount(groups, weights * values) / totals)[groups])

    scores, labels = centred(scores), centred(labels)
    shared, of_scores, of_labels = (
        np.bincount(groups, weights * own) for own in (scores * labels, scores**2, labels**2)
    )
    scale = np.sqrt(of_scores) * np.sqrt(of_labels)
    return np.where(of_labels > 0, shared / np.where(scale > 0, scale, 1), np.nan)
