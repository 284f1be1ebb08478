"""Writes a table as the earlier run's file and the rows that have changed, where those are few.

Only rows that the new rows name are read, so the time does not follow the size of the table.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from longtail.core.layout import WEIGHT
from longtail.data.events.reading import on_disk
from longtail.models.design import NETWORKS
from longtail.runs.keyed_rows import NO_IDS
from longtail.runs.stored import LARGEST_PATCH, StoredFile
from longtail.runs.weights import LinkedFile, WeightFile
from longtail.training.setup import Setup
from longtail.training.training_set import Fit

Pieces = Iterator[tuple[np.ndarray, np.ndarray]]
"""Ascending ids, each with their weights. None is empty."""


def touched_ids(setup: Setup, fit: Fit) -> dict[str, np.ndarray]:
    """By table, where a patch will do. A user's network may look up ids that no batch shows."""
    if setup.origin is None or setup.config.model not in NETWORKS:
        return {}
    most = {name: LARGEST_PATCH * own.layers.length() for name, own in setup.origin.tables.items()}
    return fit.distinct_ids({name: own.features for name, own in setup.run.tables.items()}, most)


def with_forgotten(
    touched: Mapping[str, np.ndarray], forgotten: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {name: np.union1d(ids, forgotten.get(name, NO_IDS)) for name, ids in touched.items()}


def patched(
    file: StoredFile, suspects: np.ndarray, rows: Callable[[str], Pieces], folder: Path
) -> list[WeightFile | LinkedFile]:
    """`rows` gives an array's for those of the `suspects` that have any. The others have gone."""
    changed = {"ids": NO_IDS}
    for key, like in file.read(NO_IDS).items():
        if key == "ids":
            continue
        weights = on_disk(len(suspects) * like.shape[1], np.float32, folder)
        weights, found, end = weights.reshape(-1, like.shape[1]), [NO_IDS], 0
        for ids, own in rows(key):
            weights[end : end + len(ids)], end = own, end + len(ids)
            found.append(ids)
        changed[key] = weights[:end]
        if key == WEIGHT:
            changed["ids"] = np.concatenate(found)
    gone = np.setdiff1d(suspects, changed["ids"], assume_unique=True)
    return file.updated(changed, gone[file.layers.lengths(gone) > 0])
