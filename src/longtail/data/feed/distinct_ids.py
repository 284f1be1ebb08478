"""The ids that some batches give each table, as long as they are few."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from longtail.data.feed.batches import Batch, span_of


def distinct_ids(
    batches: Iterable[Batch], features: Mapping[str, Sequence[str]], most: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """Ascending, by the table whose `features` they are of. A table past its `most` is left out."""
    found = {table: [np.empty(0, np.int64)] for table in features}
    for ids in (batch.ids for batch in batches):
        for table, parts in list(found.items()):
            parts += [ids.values.numpy()[span_of(ids, name)].copy() for name in features[table]]
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts[:] = [np.unique(np.concatenate(parts))]
                if len(parts[0]) > most[table]:
                    del found[table]
        if not found:
            break
    whole = {table: np.unique(np.concatenate(parts)) for table, parts in found.items()}
    return {table: own for table, own in whole.items() if len(own) <= most[table]}
