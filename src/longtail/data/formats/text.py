"""Delimited text files, as blocks."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from longtail.data.formats.cells import BAD, contains, parse_numbers
from longtail.data.formats.dialect import sniff
from longtail.data.formats.location import DataFile
from longtail.data.formats.quotes import swallowed_rows
from longtail.data.formats.ranges import TextRange, text_ranges
from longtail.data.formats.raw import Fault, Fragment, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.records import Records, TextColumns
from longtail.data.formats.totals import ends_in_totals
from longtail.data.formats.units import unit_of, without_unit

Marks = dict[str, str | None]


class TextSource:
    def __init__(
        self, file: DataFile, reading: Reading, known: Sequence[str], head: bytes, final: bool
    ) -> None:
        self.origin, self._file, self._reading = str(file), file, reading
        self._dialect = dialect = sniff(head, final, reading, known, self.origin)
        self._width = len(dialect.names) + dialect.row_numbers
        self._head_size = len(head)
        self.names, self.has_header = dialect.names, dialect.has_header
        header = f"header on line {dialect.first_line - 1}" if self.has_header else "no header"
        self.description = f"text separated by {dialect.separator!r}, {header}"

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        index = {name: at for at, name in enumerate(self.names, self._dialect.row_numbers)}
        places = {name: index[own] for name, own in columns.items()}
        size = size and max(size, self._head_size)  # so that the header lies in the first
        cut = text_ranges(self._file, self._reading.encoding, self._dialect.separator, size)
        marks: Marks = {}
        if len(cut) > 1:  # The file's first rows settle the marks for all, as they do in order.
            with closing(self._blocks(places, marks, cut[0])) as blocks:
                marks = next((dict(block.decimals) for block in blocks), marks)
        return [Fragment(each.size, partial(self._blocks, places, marks, each)) for each in cut]

    def _blocks(
        self, places: Mapping[str, int], marks: Marks, text_range: TextRange
    ) -> Generator[RawRows]:
        for records, share, totals in self._records(text_range):
            ragged = self._ragged(records)
            faults = [ragged]
            if not self._file.is_legacy:
                swallowed = swallowed_rows(records, self._dialect.separator, self._width)
                faults = [swallowed, _with_nul(records), ragged]
            # A ragged row's cells could belong to any column, so they are all left empty.
            cells = TextColumns(records, places, ragged.rows)
            if not marks and (self._reading.decimal or records.has_commas):
                marks = _decimal_marks(cells, self._reading.decimal)
            yield RawRows(
                *(self.origin, cells, records.lines, "line", share, faults, marks),
                places_before=text_range.lines_before,
                totals=totals,
            )

    def _records(self, text_range: TextRange) -> Iterator[tuple[Records, float, int | None]]:
        """The rows of data, each lot with its share and the line of a totals row after it."""
        first_line = self._dialect.first_line if text_range.is_first else 1
        lots = (
            (records[records.lines >= first_line], share) for records, share in text_range.records()
        )
        earlier = None
        for lot, following in pairwise(chain((lot for lot in lots if len(lot[0])), [None])):
            assert lot is not None
            records, share = lot
            if following is None and text_range.is_last() and ends_in_totals(earlier, records):
                yield records[:-1], share, int(records.lines[-1])
            else:
                yield records, share, None
            earlier = records

    def _ragged(self, records: Records) -> Fault:
        width = self._width
        # Past the last column there may be empty cells, if every row has them.
        usual = max(width, int(np.median(records.widths)) if len(records) else 0)
        return Fault(
            (records.widths < width) | (records.filled > width) | (records.widths > usual),
            lambda row: (
                f"expected {width} fields separated by {self._dialect.separator!r}, but found "
                f"{records.widths[row]}. Mend the row, or name the --separator."
            ),
        )


def _with_nul(records: Records) -> Fault:
    rows = np.zeros(len(records), np.bool_)
    if records.has_nuls:
        nuls = np.flatnonzero(records.text == 0)
        starts = records.bounds[records.first, 0]
        ends = records.bounds[records.first + records.widths - 1, 1]
        rows = np.searchsorted(nuls, starts) < np.searchsorted(nuls, ends)
    return Fault(rows, lambda _: "it holds a NUL byte, as damaged text does. Mend the row.")


def _decimal_marks(columns: Mapping[str, pa.Array], given: str | None) -> Marks:
    """Each column's decimal mark: the one that reads more of its cells, or else its neighbours'."""
    if given:
        return dict.fromkeys(columns, given)
    commas = {name for name, cells in columns.items() if contains(cells, ",")}
    if not commas:
        return {}
    marks: Marks = {}
    votes = set()
    for name, cells in columns.items():
        cells = without_unit(cells, unit_of(cells))
        point, comma = (np.mean(parse_numbers(cells, mark)[1] == BAD) for mark in ".,")
        if point != comma:
            marks[name] = mark = "." if point < comma else ","
            if min(point, comma) < 0.01:
                votes.add(mark)
    for name in columns.keys() - marks.keys():
        marks[name] = next(iter(votes)) if len(votes) == 1 else None if name in commas else "."
    return marks
