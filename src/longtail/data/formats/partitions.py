"""Adds the columns that a file does not hold, since they have one value in all its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa

from longtail.data.formats.raw import Fragment, RawRows, Source


class PartitionSource:
    has_header = True

    def __init__(self, source: Source, constants: Mapping[str, pa.Scalar]) -> None:
        self._source, self._constants = source, constants
        self.origin, self.description = source.origin, source.description
        self.names = (*source.names, *constants)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        stored = {name: own for name, own in columns.items() if own not in self._constants}
        counted = stored or {"": self._source.names[0]}  # some column must tell the rows
        return [
            Fragment(fragment.size, partial(self._blocks, columns, fragment))
            for fragment in self._source.fragments(counted, size)
        ]

    def _blocks(self, columns: Mapping[str, str], fragment: Fragment) -> Iterator[RawRows]:
        for block in fragment.blocks():
            cells = {
                name: pa.repeat(self._constants[own], len(block))
                if own in self._constants
                else block.columns[name]
                for name, own in columns.items()
            }
            yield replace(block, columns=cells)
