"""What the first round tells of the whole input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from longtail.data.schema.columns import Schema
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.scaling import with_scaling


@dataclass(frozen=True)
class Estimates:
    """From the first round. They are exact if it is the only one."""

    schema: Schema
    rows: int  # to train on
    label_means: tuple[float, ...] = ()
    label_deviations: tuple[float, ...] = ()


def measured(
    schema: Schema, rows: int, sample: EncodedRows, moments: np.ndarray, mean_weight: float
) -> Estimates:
    schema = with_scaling(schema, sample.numbers())
    if schema.weight:
        schema = replace(schema, weight=replace(schema.weight, mean=mean_weight))
    return Estimates(schema, rows, *_spreads(moments, sample))


def _spreads(
    moments: np.ndarray, sample: EncodedRows
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each label's mean and deviation."""
    means, squares = moments.T[1:] / moments.T[0]
    variances = squares - means**2
    deviations = np.sqrt(np.where(variances > 1e-14 * squares, variances, 0))  # or it is rounding
    if sample.layout.targets == 1:  # as the first release measured it, so that its runs resume
        deviations[0] = sample.labels().std(dtype=np.float64)
    return tuple(means.tolist()), tuple(own or 1.0 for own in deviations.tolist())


def is_sorted_by_any_label(moments: Sequence[np.ndarray]) -> bool:
    return not moments or any(map(_is_sorted_by_label, np.stack(moments, axis=1)))


def _is_sorted_by_label(moments: np.ndarray) -> bool:
    """Whether labels vary far less within most blocks than over them all.

    A rare class would then lie in a few fragments, and so in only some of the rounds.
    """
    rows, sums, squares = moments[moments[:, 0] > 0].T
    if not len(rows):
        return True
    within = squares / rows - (sums / rows) ** 2
    overall = squares.sum() / rows.sum() - (sums.sum() / rows.sum()) ** 2
    return bool(rows[within <= overall / 2].sum() > rows.sum() / 2)
