"""Ranking within groups of rows, such as each user's. It holds every row's group and scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.feed.hashing import bucket
from longtail.data.formats.arrays import plain, to_text
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.names import key
from longtail.data.schema.columns import Column, Schema
from longtail.data.schema.encode import Encoded
from longtail.data.schema.ids import IdReader
from longtail.data.schema.refining import is_binary
from longtail.data.schema.rows import EncodedRows
from longtail.tasks.task import Floats, Metrics, weights_or_ones

_TURNS = 16  # so that sorting needs memory for only a part of the rows


@dataclass(frozen=True)
class GroupFigures:
    """Of one label, in the groups where its figure is defined."""

    name: str
    values: Floats
    weights: Floats
    rows: int

    @property
    def mean(self) -> float | None:
        return float(np.average(self.values, weights=self.weights)) if self.rows else None

    def result(self) -> dict[str, Any]:
        return {self.name: self.mean, "groups_counted": len(self.values), "rows_counted": self.rows}


class Groups:
    """Values match as ids do. A row with none is in no group. The files must give `kept`."""

    def __init__(self, name: str, schema: Schema) -> None:
        self.name, self._schema, self._reader = name, schema, IdReader(is_legacy=False)
        joined = {own for join in schema.joins for own in join.columns}
        named = [own for own in schema.columns if key(own.name) == key(name)]
        named = [own for own in named if own.name == name] or named
        self._joined = named[0] if len(named) == 1 and named[0].name in joined else None
        if self._joined and self._joined.role not in ("id", "both", "number"):
            raise InputError(
                f"{name!r} is a joined column, and the run keeps no single id or number of it. "
                "Give --by another column."
            )
        self.kept = [] if self._joined else [name]
        self._column: Column | None = None
        self._ids: list[np.ndarray] = []
        self._values: list[np.ndarray] = []  # [linked values, labels and the weight, rows]

    def _encoded_ids(self, rows: EncodedRows, column: Column) -> np.ndarray:
        """A run keeps a joined column only as its model reads it."""
        if column.role == "number":
            numbers = rows.numbers()[self._schema.numbers.index(column)] + np.float32(0)
            return np.where(np.isnan(numbers), MISSING_ID, numbers.view(np.int32).astype(np.int64))
        singles = [self._schema.features[at].column for at in rows.layout.singles]
        return np.asarray(rows.words[rows.starts + singles.index(column)])

    def _read_ids(self, part: Encoded) -> np.ndarray:
        block, cells = part.block, plain(part.block.columns[self.name])
        if to_text(cells[:1]) is None:
            raise InputError(
                f"{block.origin}, column {self.name!r}: values of type {cells.type} make no "
                "groups. Give --by a column with one id or category in each row."
            )
        self._column = self._column or Column(self.name, "id", is_binary=is_binary(cells))
        ids, fault = self._reader.singles(block, self._column, Counter())
        if (merged := fault.rows & part.good).any():
            raise InputError(block.describe(fault, int(merged.argmax())))
        return ids[part.good]

    def add(self, part: Encoded, linked: Floats) -> None:
        ids = self._encoded_ids(part.rows, self._joined) if self._joined else self._read_ids(part)
        weights = part.rows.weights()
        columns = [linked.T, part.rows.label_columns(), *([] if weights is None else [weights])]
        self._ids.append(ids[ids != MISSING_ID])
        self._values.append(np.vstack(columns, dtype=np.float32)[:, ids != MISSING_ID])

    def measure(self, by_label: Sequence[Metrics]) -> tuple[int, list[GroupFigures]]:
        """How many groups there are, and each label's figures. It lets go of the rows."""
        ids, self._ids = np.concatenate(self._ids), []
        values, self._values = np.concatenate(self._values, axis=1), []
        turns, count, groups = bucket(ids, _TURNS).astype(np.uint8), len(by_label), 0
        found: list[list[np.ndarray]] = [[] for _ in by_label]
        for turn in range(_TURNS):
            distinct, codes = np.unique(ids[turns == turn], return_inverse=True)
            own, groups = values[:, turns == turn], groups + len(distinct)
            weights = weights_or_ones(own[-1] if len(own) > 2 * count else None, len(codes))
            for at, metrics in enumerate(by_label):
                rows = ~np.isnan(own[count + at]) & (weights > 0)
                places = np.unique(codes[rows], return_inverse=True)[1]
                given = places, own[at, rows], own[count + at, rows], weights[rows]
                each = np.stack([*metrics.within_groups(*given), np.bincount(places)])
                found[at].append(each[:, ~np.isnan(each[0])])
        joined = (np.concatenate(own, axis=1) for own in found)
        return groups, [
            GroupFigures(metrics.group_figure, own[0], own[1], int(own[2].sum()))
            for metrics, own in zip(by_label, joined, strict=True)
        ]
