"""Finds the columns that nearly decide a label alone, as watch time decides a click."""

from collections.abc import Iterator, Sequence

import numpy as np

from longtail.data.schema.columns import Schema
from longtail.data.schema.rows import EncodedRows

_MOST_ROWS, _FEWEST_ROWS, _FOLDS = 3000, 20, 5  # the rows are those of each class
_AUC, _CORRELATION = 0.95, 0.9
# An outcome may settle one class only: a long view is a click, though many clicks are short.
_MOST_OF_ONE_CLASS, _NEXT_TO_NONE = 0.6, 0.01
_REMEDY = "Unless it is known beforehand, --ignore it."


def find_leaks(schema: Schema, rows: EncodedRows, have_classes: Sequence[bool]) -> dict[str, str]:
    """A warning for each such column. `have_classes` is by label."""
    leaks: dict[str, str] = {}
    for label, values, own in zip(schema.labels, rows.label_columns(), have_classes, strict=True):
        named = f"the label {label.name!r}" if schema.labels[1:] else "the label"
        for name, figure in _telling(schema, rows, values, own):
            leaks.setdefault(name, f"nearly gives {named} away: alone, it has {figure}. {_REMEDY}")
    return leaks


def _telling(
    schema: Schema, rows: EncodedRows, labels: np.ndarray, has_classes: bool
) -> Iterator[tuple[str, str]]:
    order = np.random.default_rng(0).permutation(len(rows))
    order = order[~np.isnan(labels[order])]
    groups = [order[labels[order] == target] for target in (0, 1)] if has_classes else [order]
    if min(map(len, groups)) < _FEWEST_ROWS:
        return
    chosen = np.concatenate([group[:_MOST_ROWS] for group in groups])
    labels = labels[chosen].astype(np.float64)
    for name, scores in _scores(schema, rows[chosen], labels):
        if figure := (_auc if has_classes else _correlation)(scores, labels):
            yield name, figure


def _scores(
    schema: Schema, rows: EncodedRows, labels: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Each way in which one column orders the rows."""
    for column, numbers in zip(schema.numbers, rows.numbers(), strict=False):  # vectors follow
        yield column.name, np.fmax(numbers, -np.inf)
        if np.isnan(numbers).any():
            yield column.name, np.isnan(numbers)
    ids, offsets, _ = rows.bags()
    for index, feature in enumerate(schema.features):
        own = offsets[index * len(rows) : (index + 1) * len(rows) + 1]
        if feature.is_jagged:
            yield feature.column.name, np.diff(own)
        elif feature.kind != "bin":
            yield feature.column.name, _cross_fitted(ids[own[0] : own[-1]], labels)


def _cross_fitted(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each id's mean label in the other folds. With its own row, any rare id would seem to tell."""
    codes, folds = np.unique(ids, return_inverse=True)[1], np.arange(len(ids)) % _FOLDS
    cells, centred = codes * _FOLDS + folds, labels - labels.mean()
    sums = np.bincount(codes, centred)[codes] - np.bincount(cells, centred)[cells]
    counts = np.bincount(codes)[codes] - np.bincount(cells)[cells]
    return np.asarray(sums / (counts + 1))


def _auc(scores: np.ndarray, labels: np.ndarray) -> str | None:
    places = np.unique(scores, return_inverse=True)[1]
    ones, zeros = (np.bincount(places, own) / own.sum() for own in (labels, 1 - labels))
    auc = float((ones * (zeros.cumsum() - zeros / 2)).sum())
    below = np.stack([ones.cumsum(), zeros.cumsum()])
    sides = np.concatenate([below, 1 - below], axis=1)  # each class's share on a side of a cut
    settles = (sides.max(axis=0) >= _MOST_OF_ONE_CLASS) & (sides.min(axis=0) <= _NEXT_TO_NONE)
    is_leak = max(auc, 1 - auc) >= _AUC or (
        settles.any() and min(labels.sum(), (1 - labels).sum()) >= 1 / _NEXT_TO_NONE
    )
    return f"an AUC of {max(auc, 1 - auc):.2f}" if is_leak else None


def _correlation(scores: np.ndarray, labels: np.ndarray) -> str | None:
    """Of ranks, so that a long tail neither makes one nor hides one."""
    first, second = _centred_ranks(scores), _centred_ranks(labels)
    found = abs(first @ second) / (np.sqrt((first @ first) * (second @ second)) or 1)
    return f"a correlation of {found:.2f}" if found >= _CORRELATION else None


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[places] - len(values) / 2)
