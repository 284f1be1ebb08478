"""Lines of `label id:weight ...` (libsvm) or `label field:id:weight ...` (libffm).

The label is column c0. libsvm's terms are column c1, and those of libffm's field k are column
c(k + 1). Each such column holds lists of `id:weight`.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import flags
from longtail.data.formats.location import DataFile
from longtail.data.formats.names import quoted
from longtail.data.formats.ranges import TextRange, text_ranges
from longtail.data.formats.raw import Fault, Fragment, RawRows
from longtail.data.formats.reading import MAX_COLUMNS, Reading
from longtail.data.formats.records import Records

_TERM = r"[^\s:,;]+:[-+.\deE]+"
_LINE = re.compile(rf"(?:[-+.\d]+\s+)?(?:qid:\S+\s+)?(?:(\d+:)?{_TERM}(?:\s+|$))+")
_CHUNKS_SEARCHED = 16  # for libffm's fields


def kind_of(head: bytes) -> str | None:
    """`libsvm` or `libffm`, if the text is one of them."""
    lines = (line.partition("#")[0].strip() for line in head.decode(errors="ignore").splitlines())
    with_terms = [line for line in lines if line and not re.fullmatch(r"[-+.\d]+", line)][:20]
    matches = [match for line in with_terms if (match := _LINE.fullmatch(line))]
    if 2 * len(matches) <= len(with_terms):
        return None
    return "libffm" if matches[0][1] else "libsvm"


@dataclass(frozen=True)
class _Terms:
    labels: pa.Array
    terms: pa.Array  # as `id:weight`
    rows: np.ndarray  # of each term
    columns: np.ndarray  # of each term, or 0 where it is malformed


class LibsvmSource:
    has_header = True  # in that a column's name does not depend on the others

    def __init__(self, file: DataFile, reading: Reading, known: Sequence[str], kind: str) -> None:
        self.origin, self.description = str(file), kind
        self._file, self._encoding = file, reading.encoding
        found = {0} | {int(name[1:]) for name in known if re.fullmatch(r"c\d{1,4}", name)}
        if kind == "libsvm":
            found = {0, 1}
        else:
            (whole,) = text_ranges(file, reading.encoding, " ", None)
            for records, _ in itertools.islice(self._records(whole), _CHUNKS_SEARCHED):
                found.update(np.unique(self._terms(records).columns).tolist())
        self._columns = sorted(found)
        self.names = tuple(f"c{column}" for column in self._columns)

    def _records(self, text_range: TextRange) -> Iterator[tuple[Records, float]]:
        for records, share in text_range.records(tabs_as_spaces=True):
            records = records[~flags(pc.starts_with(records.take(records.first), "#"))]
            if len(records):
                yield records, share

    def _terms(self, records: Records) -> _Terms:
        rows = np.repeat(np.arange(len(records)), records.filled)
        starts = records.filled.cumsum() - records.filled
        words = records.take(np.arange(len(rows)) + (records.first - starts)[rows])
        labelled = ~flags(pc.match_substring(words.take(starts), ":"))
        comments = flags(pc.starts_with(words, "#")).cumsum()
        is_term = (comments == comments[starts][rows]) & ~flags(pc.starts_with(words, "qid:"))
        is_term[starts[labelled]] = False
        labels = words.take(pa.array(starts, mask=~labelled))
        terms, rows = words.filter(is_term), rows[is_term]
        if self.description == "libsvm":
            return _Terms(labels, terms, rows, flags(pc.match_substring_regex(terms, f"^{_TERM}$")))
        parts = pc.extract_regex(terms, rf"^(?P<field>\d{{1,5}}):(?P<term>{_TERM})$")
        fields = pc.struct_field(parts, "field").cast(pa.int64()).fill_null(-1).to_numpy()
        columns = np.where(fields < MAX_COLUMNS - 1, fields + 1, 0)
        return _Terms(labels, pc.struct_field(parts, "term"), rows, columns)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        cut = text_ranges(self._file, self._encoding, " ", size)
        return [Fragment(each.size, partial(self._blocks, columns, each)) for each in cut]

    def _blocks(self, columns: Mapping[str, str], text_range: TextRange) -> Iterator[RawRows]:
        for records, share in self._records(text_range):
            found = self._terms(records)
            cells = {}
            for name, own in columns.items():
                mine = found.columns == int(own[1:])
                offsets = np.searchsorted(found.rows[mine], np.arange(len(records) + 1))
                lists = pa.LargeListArray.from_arrays(offsets, found.terms.filter(mine))
                cells[name] = found.labels if own == "c0" else lists
            stray = ~np.isin(found.columns, self._columns[1:])
            fault = self._fault(records, np.bincount(found.rows[stray], minlength=len(records)) > 0)
            before = text_range.lines_before
            yield RawRows(self.origin, cells, records.lines, "line", share, [fault], {}, before)

    def _fault(self, records: Records, rows: np.ndarray) -> Fault:
        form = "id:weight"
        if self.description == "libffm":
            form = "field:id:weight, in a field that the first lines have"
        return Fault(
            rows, lambda row: f"in {quoted(' '.join(records.row(row)))}, a term is not {form}."
        )
