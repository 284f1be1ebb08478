"""Finds two stray quotes that make one cell of all the rows between them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.cells import BAD, VALUE, parse_numbers
from longtail.data.formats.raw import Fault
from longtail.data.formats.records import Records

_NEARLY_ALL = 0.9
_LINES_WITHOUT_NUMBERS = 10  # fewer could have a row's width by chance


def swallowed_rows(records: Records, separator: str, width: int) -> Fault:
    """A cell may have line breaks. It is suspect only if its lines would be rows of this table."""
    bad, counts = np.zeros(len(records), np.bool_), {}
    if records.has_quotes and width > 1:
        tall = np.flatnonzero(np.diff(records.lines, append=-1) != 1)
        widths = records.widths[tall]
        owners = np.repeat(tall, widths)
        within = np.arange(len(owners)) - np.repeat(widths.cumsum() - widths, widths)
        cells = records.take(records.first[owners] + within)
        breaks = pc.count_substring_regex(cells, r"[\r\n]+").to_numpy()
        marks = pc.count_substring(cells, separator).to_numpy()
        off = np.abs(marks - breaks * (width - 1)) - np.abs(records.widths[owners] - width)
        for row in np.unique(owners[(breaks > 0) & (off <= breaks * width * (1 - _NEARLY_ALL))]):
            lines = re.split(r"[\r\n]+", separator.join(records.row(row)))
            bad[row], counts[row] = _are_rows(lines, separator, width), len(lines)
    return Fault(
        bad,
        lambda row: (
            f"a quote opens here, and joins {counts[row]:,} lines that look like rows into one. "
            'If it is part of the text, put its cell in quotes and write it as "".'
        ),
    )


def _are_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether they have a row's width, and numbers where the first has."""
    rows = [cells for line in lines if len(cells := line.split(separator)) == width]
    if len(rows) < _NEARLY_ALL * len(lines):
        return False
    kinds = parse_numbers(pa.array(rows).flatten())[1].reshape(-1, width)
    numeric = (kinds[0] == VALUE) & ((kinds[1:] == VALUE).any(axis=0))
    fitting = (kinds[:, numeric] != BAD).mean(axis=0) >= _NEARLY_ALL
    return len(rows) >= _LINES_WITHOUT_NUMBERS or bool(fitting.any() and fitting.all())
