"""Recognizes the row of totals that a spreadsheet or a report puts under its table."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.cells import BAD, VALUE, parse_numbers
from longtail.data.formats.records import Records
from longtail.data.formats.units import unit_of, without_unit

_HEADING = re.compile(
    r"\W*((grand|overall) )?(totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計)( ?\(.*\))?\W*",
    re.IGNORECASE,
)


def ends_in_totals(earlier: Records | None, records: Records) -> bool:
    """Whether a file's last record is one, given the lot of records before these.

    A word such as Total may also be a category, so it counts only if no row above has it, and if
    it stands under numbers, or beside their sum.
    """
    last = records.row(len(records) - 1)
    place = next(index for index, cell in enumerate(last) if cell)
    if not _HEADING.fullmatch(last[place]):
        return False
    lots = [records[:-1]] if earlier is None else [earlier, records[:-1]]

    def above(column: int) -> pa.Array:
        return pa.concat_arrays([lot.take(lot.first[lot.widths > column] + column) for lot in lots])

    headings = above(place)
    if len(headings) < 2 or pc.any(pc.equal(headings, last[place])).as_py():
        return False
    kinds = parse_numbers(headings)[1]
    if (kinds != BAD).all() and (kinds == VALUE).any():
        return True
    return any(_is_sum(last[at], above(at)) for at in range(place + 1, len(last)) if last[at])


def _is_sum(cell: str, above: pa.Array) -> bool:
    """The rows in view may be only the file's last, so their sum need only be reached."""
    cells = pa.concat_arrays([above, pa.array([cell], above.type)])
    cells = without_unit(cells, unit_of(cells))
    for mark in ".,":
        numbers, kinds = parse_numbers(cells, mark)
        others, total = np.nan_to_num(numbers[:-1]), numbers[-1]
        if (kinds == BAD).any():
            continue
        if total > others.max(initial=0) > 0:
            return bool(total >= 0.99 * others.sum())
        # With refunds among them, a sum need not be the largest, and so must match.
        if others.min(initial=0) < 0 and total not in others and np.isclose(total, others.sum()):
            return True
    return False
