"""Scores rows with a saved run or export, reading table rows from disk as they are needed."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longtail.core.disk import as_path
from longtail.data.feed.batches import Batcher
from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoder
from longtail.data.schema.rows import EncodedRows
from longtail.runs.mapped import open_network
from longtail.runs.run import open_run

_MOST_ROWS, _MOST_WORDS = 4096, 1 << 19  # in a batch, since each id's row is copied


class Predictor:
    """A trained model, on the CPU. It never writes to its folder, and threads may share it.

    scores = Predictor("runs/clicks").predict(frame)

    Args:
        model: `module:Class`, if the run was trained with a network of the user's own.
    """

    def __init__(self, folder: str | Path, model: str | None = None) -> None:
        self.run, weights = open_run(as_path(folder))
        self._network, self._tables = open_network(self.run, weights, model)
        self._batcher = Batcher(self.run.schema, self.run.design.buckets)

    def predict(self, table: Any) -> NDArray[np.float64]:
        """A score for each row of an Arrow table, a data frame or a dict of columns.

        A score is the probability of the positive class, or the predicted label of a regression.
        """
        parts = Encoder(self.run.schema, Reading()).read_source(TableSource(table))
        return np.concatenate([np.empty(0), *(self.scores(part.rows) for part in parts)])

    def scores(self, rows: EncodedRows) -> NDArray[np.float64]:
        return self.run.task.scores(self.outputs(rows))

    @torch.no_grad()
    def outputs(self, rows: EncodedRows) -> NDArray[np.float64]:
        """As the task links them."""
        size = min(_MOST_ROWS, _MOST_WORDS * len(rows) // max(len(rows.words), 1) + 1)
        batches = map(self._network.prepare, self._batcher.batches([rows], size))
        outputs = [self._network(self._tables, batch).numpy() for batch in batches]
        return self.run.task.linked(np.concatenate([np.empty(0, np.float32), *outputs]))

    def unknown_shares(self, rows: EncodedRows) -> dict[str, float]:
        """For each column, the share of these rows' ids that its table has no row for."""
        values, offsets, _ = rows.bags()
        shares: dict[str, float] = {}
        tables = {own: name for name, table in self.run.tables.items() for own in table.features}
        for index, feature in enumerate(self.run.schema.features):
            ids = values[offsets[index * len(rows)] : offsets[(index + 1) * len(rows)]]
            if len(ids) and feature.name in tables:
                share = self._tables.unknown_share(tables[feature.name], ids)
                shares[feature.column.name] = max(share, shares.get(feature.column.name, 0))
        return shares
