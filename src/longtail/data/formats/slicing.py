"""Some of a block's rows, as a block."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from longtail.data.formats.raw import Fault, RawRows
from longtail.data.formats.records import NO_CELL, TextColumns


def sliced(block: RawRows, start: int, stop: int) -> RawRows:
    part = slice(start, stop)

    def within(fault: Fault) -> Fault:
        return Fault(fault.rows[part], lambda row: fault.describe(start + row), fault.column)

    columns: Mapping[str, pa.Array] = block.columns
    if isinstance(columns, TextColumns):
        columns = TextColumns(columns.records[part], columns.places, columns.first[part] == NO_CELL)
    else:
        columns = {name: cells[part] for name, cells in columns.items()}
    return replace(
        block,
        columns=columns,
        places=block.places[part],
        faults=list(map(within, block.faults)),
        totals=block.totals if stop >= len(block) else None,
    )
