"""The joined rows that a run keeps: j0.safetensors, and so on, beside its weights."""

from pathlib import Path

from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.side_tables import SideTable
from longtail.runs.run import Run, join_file
from longtail.runs.weights import WeightFile, damaged, map_weights, weight_path


def side_row_files(joined: JoinedRows) -> list[WeightFile]:
    return [WeightFile.of(join_file(at), own.arrays) for at, (own,) in enumerate(joined.tables)]


def open_side_rows(run: Run, weights: Path) -> JoinedRows:
    tables = [SideTable(map_weights(weights, name)) for name in run.join_files]
    joined = JoinedRows(run.schema, [[table] for table in tables])
    for name, table, subset, links in zip(
        run.join_files, tables, joined.subsets, joined.links, strict=True
    ):
        if not table.fits(subset, len(links)):
            raise damaged(weight_path(weights, name), "it does not fit its join")
    return joined
