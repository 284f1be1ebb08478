"""Chooses one column's role from its name and its first rows."""

import re

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import is_time
from longtail.data.formats.cells import BAD, VALUE, contains, parse_numbers
from longtail.data.formats.raw import RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.units import unit_of, without_unit
from longtail.data.schema.columns import Column, Role
from longtail.data.schema.sample import Cells, Sample
from longtail.data.schema.times import AMBIGUOUS_FORMATS, likelier_format, to_seconds

INDEX_NAME = r"Unnamed: 0(\.\d+)?|__index_level_\d+__"  # as pandas writes one
_FEW_VALUES = 100  # about as many as have a bin each
_NEARLY_ALL = 0.95
# Ledgers write -3 as (3) or 3-.
FRACTION = r"^\(?\p{Sc}?-?\d(?:[\d,]*\.|[\d.]*,)\d+[a-zA-Z]{0,3}[-)]?$"
_SIGNED_WHOLE = r"^(\d+-?|\(\d+\))$"
MIXED_NUMBERS = (
    "looks like numbers mixed with text or in several units, so it is read as ids. Write it as "
    "plain numbers and name it in --dense, or name it in --sparse to keep it so."
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ID_WORDS = _words(
    "id ids uid iid key code zip zipcode postcode sku asin isbn hash userid itemid movieid"
)
_ENTITY_WORDS = _words("user item movie product customer session category")
_AMOUNT_WORDS = _words(
    "age count cnt n num per amount price cost total sum avg mean rate score duration length size "
    "weight quantity qty income salary views clicks days hours minutes seconds year years"
)
_TIME_WORDS = _words("time timestamp ts date datetime at created updated")


def settle_column(
    sample: Sample, name: str, cells: Cells, role: Role | None, reading: Reading
) -> tuple[Column, str | None]:
    """How to read a column, whose `role` the user may have given, and a warning if in doubt."""
    warning = None
    if role is None:
        role, warning = _choose(sample, name, cells, reading)
    elif role == "id" and _list_separator(cells):
        warning = "looks like lists, but each cell is one id. To split them, name it in --lists."
    has_unit = role == "number" and (parse_numbers(cells.some)[1] == BAD).any()
    column = Column(
        name,
        role,
        separator=(_list_separator(cells) or _likeliest(cells)) if role == "list" else None,
        date_format=_date_format(sample.block, name, cells, reading) if role == "time" else None,
        unit=unit_of(cells.some) if has_unit else None,
    )
    return column, warning


def unless_unique(column: Column, warning: str | None, cells: Cells) -> tuple[Column, str | None]:
    """An id that never comes again teaches nothing."""
    if column.role in ("id", "both") and cells.distinct == len(cells.text) >= 100:
        if column.role == "both" and (np.diff(cells.ids) <= 0).any():
            return Column(column.name, "number"), None
        if warning != MIXED_NUMBERS:
            flag = "--lists" if "--lists" in (warning or "") else "--sparse"
            warning = f"differs in every row, so it is ignored. To use it, name it in {flag}."
            return Column(column.name, "ignored"), warning
    return column, warning


def _choose(sample: Sample, name: str, cells: Cells, reading: Reading) -> tuple[Role, str | None]:
    kind = sample.block.columns[name].type
    if re.fullmatch(INDEX_NAME, name):
        return "ignored", None
    if is_time(kind):
        return "time", None
    if not len(cells.rows):
        if sample.whole:
            return "ignored", "is empty, so it is ignored."
        if pa.types.is_floating(kind):
            return "number", None
        warning = (
            "is empty in the first rows, and is read as ids. If it holds numbers, use --dense."
        )
        return "id", warning

    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    named_time, named_amount = bool(_TIME_WORDS & set(words)), bool(_AMOUNT_WORDS & set(words))
    last = words[-1] if words else ""
    named_id = last in _ID_WORDS or (last in _ENTITY_WORDS and not named_amount)
    decimal = sample.block.decimals.get(name) or "."
    numbers, kinds = parse_numbers(cells.some, decimal)
    if np.mean(kinds != BAD) > 0.5:  # or the others need not be tried
        numbers, kinds = parse_numbers(cells.present, decimal)
    numeric, has_text = bool(np.mean(kinds != BAD) >= _NEARLY_ALL), bool((kinds == BAD).any())
    numbers = numbers[kinds == VALUE]
    has_marks = cells.share(r"[^0-9A-Za-z]") > 0

    may_be_dates = (named_time or not numeric) and (has_marks or reading.date_format)
    if may_be_dates and _are_dates(cells, reading.date_format, numeric):
        return "time", None
    may_be_lists = has_text or ("ids" in words and decimal == ",")
    if may_be_lists and has_marks and _list_separator(cells):
        return "list", None
    if not numeric or not len(numbers):
        return ("id", None) if named_id else _choose_for_text(cells, decimal, has_marks)
    if (named_time or re.fullmatch(r"c\d+", name)) and not named_id and _are_epochs(numbers):
        return "time", None
    if (numbers != np.floor(numbers)).any():
        return "number", None
    if named_id or cells.share(r"^0\d") > 0.01 or np.abs(numbers).max() >= 1e15:
        return "id", None
    if named_amount:
        return "number", None
    # A sorted file shows few of its ids in the first rows, but in long runs.
    changes = np.count_nonzero(np.diff(cells.ids[cells.rows]))
    in_runs = not sample.whole and changes < 2 * cells.distinct
    return ("both" if cells.distinct > _FEW_VALUES or in_runs or has_text else "number"), None


def _choose_for_text(cells: Cells, decimal: str, has_marks: bool) -> tuple[Role, str | None]:
    if has_marks and cells.share(r"^\d\d?[-/]\d\d?[-/]\d\d") >= _NEARLY_ALL:
        return "id", "looks like dates, but is read as ids. Give its --date-format."
    if unit := unit_of(cells.some):
        kinds = parse_numbers(without_unit(cells.present, unit), decimal)[1]
        return ("id", MIXED_NUMBERS) if (kinds == BAD).any() else ("number", None)
    if has_marks and (cells.share(FRACTION) > 0.5 or cells.share(_SIGNED_WHOLE) >= _NEARLY_ALL):
        return "id", MIXED_NUMBERS
    return "id", None


def _are_epochs(numbers: np.ndarray) -> bool:
    """Whether, in some unit, all the numbers above 0 are times from 1989 to 2039."""
    dated = numbers[numbers > 0]
    units = 1000.0 ** np.arange(4)
    return bool(len(dated) and ((dated.min() > 6e8 * units) & (dated.max() < 2.2e9 * units)).any())


def _are_dates(cells: Cells, date_format: str | None, numeric: bool) -> bool:
    """Whether the cells are written dates. Numbers are, only by a format that the user gave."""
    if not date_format and (numeric or cells.share(r"^\d+[-/. ]\w+[-/. ]\d") < 0.5):
        return False
    block = RawRows("", {"": cells.some}, np.arange(len(cells.some)))
    formats = [date_format] if date_format else AMBIGUOUS_FORMATS
    return any(1 - to_seconds(block, "", form)[1].rows.mean() >= _NEARLY_ALL for form in formats)


def _list_separator(cells: Cells) -> str | None:
    """Bars and brackets mark lists of anything; other marks do so only between integers."""
    if cells.share(r"(?s)^\[.*\]$") > 0.5 or cells.share(r"\S\s?\|\s?\S") > 0.02:
        return "|"
    for separator in ",; ^":
        mark = f"[{separator}]" if separator != "^" else r"\^"
        integers = cells.share(rf"^\d+({mark} ?\d+)*$") >= _NEARLY_ALL
        if integers and cells.share(mark) > 0.02:
            return separator
    return None


def _likeliest(cells: Cells) -> str:
    """The separator of a column that the user calls a list."""
    return next((mark for mark in "|;,^ " if contains(cells.text, mark)), "|")


def _date_format(sample: RawRows, name: str, cells: Cells, reading: Reading) -> str | None:
    if reading.date_format or cells.share(r"^\d\d?/\d\d?/\d{4}") < 0.5:
        return reading.date_format
    if (found := likelier_format(sample, name)) is None:
        example = names.quoted(cells.present[0].as_py())
        raise InputError(
            f"{sample.origin}, column {name!r}: {example} may have the day or the month first. "
            "Give --date-format %d/%m/%Y or --date-format %m/%d/%Y."
        )
    return found
