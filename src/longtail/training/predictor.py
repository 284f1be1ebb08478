"""Scores rows with a saved run or export, reading table rows from disk as they are needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from longtail import models
from longtail.data.batches import Batch, Batcher
from longtail.data.encode import Encoder
from longtail.data.options import Reading, as_path
from longtail.data.rows import Rows
from longtail.data.schema import Feature, Schema
from longtail.data.tables import TableSource
from longtail.training.metrics import sigmoid
from longtail.training.run import DENSE, Design, damaged, map_weights, open_run

_BATCH_SIZE = 4096


def build_model(schema: Schema, design: Design) -> models.Model:
    shape = len(schema.features), design.dim, len(schema.numbers), design.hidden
    if design.bottom is not None:
        return models.DLRM(*shape, bottom=design.bottom)
    return models.BY_NAME[design.name](*shape)


class Predictor:
    """A trained model, on the CPU. It never writes to its folder, and threads may share it.

    scores = Predictor("runs/clicks").predict(frame)
    """

    def __init__(self, folder: str | Path) -> None:
        self.run, weights = open_run(as_path(folder))
        schema, design = self.run.schema, self.run.design
        dense = {name: torch.tensor(array) for name, array in map_weights(weights, DENSE).items()}
        try:
            with torch.random.fork_rng(devices=[]):
                self._model = build_model(schema, design).eval()
            self._model.load_state_dict(dense)
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(weights, "its dense weights do not fit its model") from error
        self._batcher = Batcher(schema, design.buckets)
        linear = self._model.has_linear_terms
        self._tables = [_StoredTable(weights, f, design, linear) for f in schema.features]

    def predict(self, table: Any) -> NDArray[np.float64]:
        """A score for each row of an Arrow table, a data frame or a dict of columns.

        A score is the probability of the positive class, or the predicted label of a regression.
        """
        parts = Encoder(self.run.schema, Reading()).read_source(TableSource(table))
        return np.concatenate([np.empty(0), *(self.scores(part.rows) for part in parts)])

    def scores(self, rows: Rows) -> NDArray[np.float64]:
        assert self.run.schema.label is not None
        outputs = self.outputs(rows)
        return sigmoid(outputs) if self.run.schema.label.task == "binary" else outputs

    @torch.no_grad()
    def outputs(self, rows: Rows) -> NDArray[np.float64]:
        """Logits or predicted labels, for encoded rows."""
        design = self.run.design
        outputs = [np.empty(0, np.float32)]
        for batch in self._batcher.batches([rows], _BATCH_SIZE):
            looked_up = list(self._look_up(batch))
            vectors = [pooled[:, : design.dim] for pooled in looked_up]
            linear = [pooled[:, design.dim :] for pooled in looked_up]
            outputs.append(self._model(torch.cat(vectors + linear, dim=1), batch.numbers).numpy())
        return design.unscaled(np.concatenate(outputs))

    def unknown_shares(self, rows: Rows) -> dict[str, float]:
        """For each column whose table grew, the share of these rows' ids that it has no row for."""
        (values, offsets, _), shares = rows.bags(), {}
        for index, table in enumerate(self._tables):
            ids = values[offsets[index * len(rows)] : offsets[(index + 1) * len(rows)]]
            if table.has_ids and len(ids):
                shares[table.feature.column.name] = 1 - len(table.find(ids)[0]) / len(ids)
        return shares

    def _look_up(self, batch: Batch) -> Iterator[torch.Tensor]:
        ids, size = batch.ids, len(batch)
        for index, table in enumerate(self._tables):
            offsets = ids.offsets[index * size : (index + 1) * size + 1]
            span = slice(int(offsets[0]), int(offsets[-1]))
            if not table.feature.is_jagged:
                yield table.read(ids.values[span].numpy())
                continue
            distinct, inverse = torch.unique(ids.values[span], return_inverse=True)
            weights = ids.weights if table.feature.part == "weighted" else None
            yield functional.embedding_bag(
                inverse,
                table.read(distinct.numpy()),
                offsets[:-1] - span.start,
                mode=table.feature.pooling,
                per_sample_weights=None if weights is None else weights[span],
            )


class _StoredTable:
    def __init__(self, weights: Path, feature: Feature, design: Design, linear: bool) -> None:
        self.feature = feature
        self._arrays = arrays = map_weights(weights, feature.name)
        fixed = feature.rows or design.buckets
        rows = fixed or len(arrays.get("ids", ()))
        expected: dict[str, tuple[int, ...]] = {"weight": (rows, design.dim)}
        if not fixed:
            expected["ids"] = (rows,)
        if linear:
            expected["linear"] = (rows, 1)
        if "weight" in arrays and arrays["weight"].dtype == np.int8:
            expected["scale"] = (rows, 1)
        if {name: array.shape for name, array in arrays.items()} != expected:
            raise damaged(weights / f"{feature.name}.safetensors", "it does not fit its model")
        self._dim, self._width = design.dim, design.dim + linear
        self.has_ids = not fixed

    def find(self, ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The places in `ids` of those that have a row, and their slots."""
        if not self.has_ids:
            return np.arange(len(ids)), ids
        stored = self._arrays["ids"]
        slots = np.searchsorted(stored, ids)
        known = np.flatnonzero(slots < len(stored))
        known = known[stored[slots[known]] == ids[known]]
        return known, slots[known]

    def read(self, ids: NDArray[np.int64]) -> torch.Tensor:
        """Each id's vector, then its linear term if any. An id that has no row gives zeros."""
        arrays, (known, slots) = self._arrays, self.find(ids)
        rows = np.zeros((len(ids), self._width), np.float32)
        weight = arrays["weight"][slots]
        rows[known, : self._dim] = weight * arrays["scale"][slots] if "scale" in arrays else weight
        if "linear" in arrays:
            rows[known, self._dim :] = arrays["linear"][slots]
        return torch.from_numpy(rows)
