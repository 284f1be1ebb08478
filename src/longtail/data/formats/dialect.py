"""Works out a text file's separator and header from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.cells import MISSING_WORDS
from longtail.data.formats.reading import MAX_COLUMNS, Reading
from longtail.data.formats.records import Records
from longtail.data.formats.split import split

# On a tie the earlier wins: commas and bars also occur inside cells.
_SEPARATORS = ("\t", "\x01", "::", ";", ",", "|", " ")
_SNIFFED_RECORDS = 200
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: tuple[str, ...]
    has_header: bool
    first_line: int  # lines before it are the header and what stands above that
    row_numbers: bool = False  # whether rows start with one, which the header does not name


def sniff(text: bytes, final: bool, reading: Reading, known: Sequence[str], origin: str) -> Dialect:
    """The dialect of a file that starts with `text`. `known` are names that its header may hold."""
    declared = re.match(rb'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', text)
    separator = reading.separator or (declared[1].decode("latin-1") if declared else None)
    start = max(reading.header or 1, 2 if declared else 1)

    def head(candidate: str) -> Records:
        records = split(text, candidate, line=1, final=final)[0]
        return records[records.lines >= start][:_SNIFFED_RECORDS]

    separator = separator or max(_SEPARATORS, key=lambda mark: _evenness(head(mark), mark))
    records = head(separator)
    if not len(records):
        return Dialect(separator, (), False, start)
    if records.widths.max() > MAX_COLUMNS:
        raise InputError(
            f"{origin}, line {records.lines[records.widths.argmax()]}: more than the limit of "
            f"{MAX_COLUMNS:,} columns. Put many ids in one column, as a list."
        )
    rows = [records.row(index) for index in range(len(records))]
    if reading.header is None:
        header, data = _find_header(rows, _usual(records.widths), known)
    else:
        header, data = (0, 1) if reading.header else (None, 0)
    if header is None:
        width = _usual(records.widths[data:])
        return Dialect(separator, names.numbered(width), False, int(records.lines[data]))

    found, line, body = rows[header], int(records.lines[header]), records[header + 1 :]
    # Empty names at the end are columns only if something stands under them.
    found = found[: max(records.filled[header], body.filled.max(initial=0))]
    if len(body) and _usual(body.filled) == len(found) + 1 and _are_numbered(rows[header + 1 :]):
        return Dialect(separator, names.distinct(found), True, line + 1, row_numbers=True)
    if len(body) and _usual(body.filled) > len(found):
        raise InputError(
            f"{origin}, line {line}: the header has {len(found)} names, but the rows have "
            f"{_usual(body.filled)} fields. Name every column; an index column often lacks a name."
        )
    return Dialect(separator, names.distinct(found), True, line + 1)


def _are_numbered(rows: list[list[str]]) -> bool:
    """Whether the first cells count upwards. If not, any column may be the one without a name."""
    numbers = [int(row[0]) for row in rows if re.fullmatch(r"\d{1,18}", row[0])]
    return len(numbers) > max(1, 0.9 * len(rows)) and numbers == sorted(set(numbers))


def _usual(widths: np.ndarray) -> int:
    """The commonest width. Later records win a tie, as titles come first."""
    return int(Counter(widths[::-1].tolist()).most_common(1)[0][0])


def _evenness(records: Records, separator: str) -> float:
    """How well a separator cuts the records into a table."""
    if not len(records) or (width := _usual(records.widths)) == 1:
        return 0.0
    even = float(np.mean(records.widths == width))
    if separator == " ":  # most text has spaces, so they count only when nothing else does
        return 0.5 if even > 0.9 else 0.0
    return even + 0.02 * bool(records.widths[0] == width)


def _find_header(rows: list[list[str]], width: int, known: Sequence[str]) -> tuple[int | None, int]:
    """The header's index, if there is one, and else the index of the first row of data."""
    wanted = {names.key(name) for name in known}
    hits = [len(wanted & {names.key(cell) for cell in row}) for row in rows[:30]]
    if 2 * max(hits) > len(wanted) > 1 and not any(name.isdigit() for name in wanted):
        return hits.index(max(hits)), 0
    counting = [str(index) for index in range(width)]
    if width > 2 and rows[0] in (counting, ["", *counting[:-1]]):  # as pandas writes them
        return 0, 0

    body = [row for row in rows[len(rows) // 2 :] if len(row) == width] or rows[-1:]
    columns = list(zip(*body, strict=True))
    numeric = [index for index, cells in enumerate(columns[:width]) if _balance(cells) > 0]

    def is_data(index: int) -> bool:
        row = rows[index]
        if len(row) != width:
            return bool(_NUMBER.fullmatch(row[0]))
        if numeric:
            return _balance([row[column] for column in numeric]) > 0
        # With no numbers to go by, a row is data if one of its cells comes again below.
        below = [other for other in rows[index + 1 :] if len(other) == width]
        return any(a and a == b for other in below for a, b in zip(row, other, strict=True))

    data = next((index for index in range(len(rows)) if is_data(index)), len(rows))
    sizes = [sum(map(bool, row)) if len(row) >= width - 1 else 0 for row in rows[:data]]
    if sizes and 2 * max(sizes) >= width:
        header = sizes.index(max(sizes))
        telling = [cell for at, cell in enumerate(rows[header]) if at in numeric or not numeric]
        if any(_balance([cell]) < 0 for cell in telling) or len(rows[header]) != width:
            return header, 0
    # Only titles and comments may be passed over: any other row is data, or a bad row.
    titles = 0
    while titles < min(data, len(rows) - 1) and (
        rows[titles][0].startswith("#") or (width > 2 and _is_title(rows[titles], width))
    ):
        titles += 1
    return None, titles


def _is_title(row: list[str], width: int) -> bool:
    return len(row) < width and not any(row[1:])


def _balance(cells: Sequence[str]) -> int:
    """Numbers less words."""
    present = [cell for cell in cells if cell.lower() not in MISSING_WORDS]
    return sum(1 if _NUMBER.fullmatch(cell) else -1 for cell in present)
