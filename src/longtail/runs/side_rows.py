"""The joined rows that a run keeps: j0.safetensors, and so on, beside its weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.side_tables import SideTable
from longtail.runs.keyed_rows import take
from longtail.runs.layers import Layer
from longtail.runs.run import Run, join_file
from longtail.runs.side_layout import joined_values, keyed_side_rows, side_file
from longtail.runs.weights import WeightFile, damaged, map_weights, weight_path


def side_row_files(joined: JoinedRows) -> list[WeightFile]:
    return [_by_key(join_file(at), own.arrays) for at, (own,) in enumerate(joined.tables)]


def _by_key(name: str, arrays: Mapping[str, np.ndarray]) -> WeightFile:
    values, keys, rows = joined_values(arrays), arrays["keys"], arrays["rows"]
    layer = Layer.of(keyed_side_rows(arrays))
    parts = (slice(at, at + layer.rows_at_once) for at in range(0, len(keys), layer.rows_at_once))
    pieces = (take(values, rows[part]) | {"ids": keys[part]} for part in parts)
    return side_file(name, arrays, layer.shapes(), pieces)


def open_side_rows(run: Run, weights: Path) -> JoinedRows:
    tables = [SideTable(map_weights(weights, name)) for name in run.join_files]
    joined = JoinedRows(run.schema, [[table] for table in tables])
    for name, table, subset, links in zip(
        run.join_files, tables, joined.subsets, joined.links, strict=True
    ):
        if not table.fits(subset, len(links)):
            raise damaged(weight_path(weights, name), "it does not fit its join")
    return joined
