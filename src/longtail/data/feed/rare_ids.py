"""Hides rare ids from a network while it trains.

From the second epoch on, the row of an id that occurs once or twice holds those rows' own labels,
and a network learns to read them off it. Hidden, such an id stays near zero, like one never seen.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from longtail.core.ids import Ids
from longtail.data.feed.batches import Batch, span_of

_LEAST_SHARE = 0.002  # of a feature's ids; fewer teach the network nothing, and cost time to hide


class RareIds:
    """Those of `features` that occur fewer than `least` times in `batches`."""

    def __init__(self, batches: Iterable[Batch], features: Sequence[str], least: int) -> None:
        found: dict[str, list[np.ndarray]] = {name: [] for name in features}
        for ids in (batch.ids for batch in batches):
            for name, own in found.items():
                own.append(ids.values.numpy()[span_of(ids, name)].copy())
        self._rare = {}
        for name in features:
            distinct, counts = np.unique(np.concatenate(found.pop(name)), return_counts=True)
            if counts[counts < least].sum() > _LEAST_SHARE * counts.sum():
                self._rare[name] = distinct[counts < least]

    def hidden(self, batch: Batch) -> Batch:
        """By a weight of zero, so that no shape changes."""
        if not self._rare:
            return batch
        ids, values = batch.ids, batch.ids.values.numpy()
        weights = np.ones(len(values), "f4") if ids.weights is None else ids.weights.numpy().copy()
        for name, rare in self._rare.items():
            own = values[span := span_of(ids, name)]
            weights[span] *= rare[np.searchsorted(rare, own).clip(max=len(rare) - 1)] != own
        return replace(
            batch, ids=Ids(ids.features, ids.values, ids.offsets, torch.from_numpy(weights))
        )
