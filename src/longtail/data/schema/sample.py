"""The first rows of the input, from which roles are chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import concatenated
from longtail.data.formats.cells import MISSING, MISSING_ID, parse_ids
from longtail.data.formats.files import no_rows
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows, RawRows, Source
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source

_ROWS, SAMPLE_BYTES = 100_000, 32 << 20
_MATCHED_CELLS = 1000


@dataclass(frozen=True)
class Sample:
    source: Source
    blocks: Sequence[RawRows]  # as they were read
    block: RawRows  # all of those, as one
    whole: bool  # whether there are no other rows
    left_out: BadRows  # rows with too few or too many fields, and totals


def take_sample(paths: Sequence[File], reading: Reading) -> Sample:
    """From the first file that has rows."""
    for path in paths:
        source = open_source(path, reading)
        fragments = source.fragments({name: name for name in source.names}) if source.names else []
        blocks: list[RawRows] = []
        size, whole, left_out = 0, len(paths) == 1, BadRows(skip=True)
        for block in (block for fragment in fragments for block in fragment.blocks()):
            blocks.append(block)
            left_out.settle(block, block.faults)
            size += sum(cells.nbytes for cells in block.columns.values())
            if sum(map(len, blocks)) > _ROWS or size > SAMPLE_BYTES:
                whole = False
                break
        if blocks:
            columns = {
                name: concatenated([block.columns[name] for block in blocks])[:_ROWS]
                for name in source.names
            }
            places = np.concatenate([block.places for block in blocks])[:_ROWS]
            joined = replace(blocks[-1], columns=columns, places=places, faults=())
            return Sample(source, blocks, joined, whole, left_out)
    raise no_rows(paths)


class Cells:
    """One column of a sample, as text."""

    def __init__(self, text: pa.Array, ids: np.ndarray | None = None) -> None:
        self.text = text
        self.ids: np.ndarray
        self.ids, kinds = parse_ids(text) if ids is None else (ids, MISSING * (ids == MISSING_ID))
        self.rows = np.flatnonzero(kinds != MISSING)
        """Those that have a value. All that follows is about these."""

    @cached_property
    def present(self) -> pa.Array:
        return self.text if len(self.rows) == len(self.text) else self.text.take(self.rows)

    @cached_property
    def some(self) -> pa.Array:
        if len(self.rows) <= _MATCHED_CELLS:
            return self.present
        chosen = np.random.default_rng(0).integers(len(self.rows), size=_MATCHED_CELLS)
        return self.text.take(self.rows[chosen])

    @cached_property
    def distinct(self) -> int:
        return int(np.count_nonzero(np.diff(np.sort(self.ids[self.rows])))) + bool(len(self.rows))

    def share(self, pattern: str) -> float:
        """About how many match."""
        return float(pc.mean(pc.match_substring_regex(self.some, pattern)).as_py() or 0)
