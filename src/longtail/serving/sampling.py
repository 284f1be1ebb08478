"""A bounded sample of encoded rows, drawn evenly from any number of them."""

import numpy as np

from longtail.data.schema.rows import EncodedRows

MOST_ROWS, _MOST_WORDS = 50_000, 4 << 20


class RowSample:
    """Each row draws a key, and the lowest are kept. So it matters not how the rows were cut."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._bound = rng, 1.0  # the lowest key that has been dropped
        self._parts: list[EncodedRows] = []
        self._keys: list[np.ndarray] = []
        self._fill = 0.0  # what has been added since the last drop, as a share of the limits

    def add(self, rows: EncodedRows) -> None:
        keys = self._rng.random(len(rows))
        self._parts.append(kept := EncodedRows.joined([rows[keys < self._bound]]))
        self._keys.append(keys[keys < self._bound])
        self._fill += max(len(kept) / MOST_ROWS, len(kept.words) / _MOST_WORDS)
        if self._fill > 1:
            self.rows()

    def rows(self) -> EncodedRows:
        """In a random order."""
        rows, keys = EncodedRows.joined(self._parts), np.concatenate(self._keys)
        order = keys.argsort()
        count = min(MOST_ROWS, int(rows.sizes()[order].cumsum().searchsorted(_MOST_WORDS)) + 1)
        if count < len(order):
            self._bound = keys[order[count]]
        self._parts, self._keys = [EncodedRows.joined([rows[order[:count]]])], [keys[order[:count]]]
        self._fill = 0
        return self._parts[0]
