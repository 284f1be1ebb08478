"""What inference has learnt since the first release, whose runs still go by `roles` alone."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import flags, readable, to_text
from longtail.data.formats.cells import BAD, VALUE, parse_numbers
from longtail.data.formats.names import listing, quoted
from longtail.data.formats.raw import RawRows
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Column, Role
from longtail.data.schema.lists import WRAPPED, find_separator, split_lists, unwrapped
from longtail.data.schema.roles import FRACTION, MIXED_NUMBERS, settle_column, unless_unique
from longtail.data.schema.sample import Cells, Sample
from longtail.data.schema.times import to_seconds
from longtail.data.schema.vectors import infer_vector

Choice = tuple[Column, str | None]

_BOUND = re.compile(r"[<>~≤≥]=? ?[-\d.,]+|[\d.,]+ ?(\+|- ?[\d.,]+)")  # as in 5+, <0.5 and 10-20
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d")
_MOST_STRAYS, _MOST_PLACEHOLDERS = 3, 100
_MAY_BE_LISTS = "may hold lists, but each cell is one id. To split them, name it in --lists."


def is_binary(stored: pa.Array) -> bool:
    """Whether these are bytes and no text, so that trimming or parsing them would merge ids."""
    stored = stored.storage if isinstance(stored, pa.ExtensionArray) else stored
    if "binary" not in str(stored.type) or (text := to_text(stored)) is None:
        return False
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:
        return True
    return bool(pc.any(pc.match_substring_regex(text, r"[\x00-\x08\x0e-\x1f]")).as_py())


def refined_column(
    sample: Sample, name: str, cells: Cells, role: Role | None, reading: Reading
) -> Choice:
    """As `settle_column`."""
    block, decimal = sample.block, sample.block.decimals.get(name) or "."
    if not len(cells.rows):
        return settle_column(sample, name, cells, role, reading)
    is_text = parse_numbers(cells.some, decimal)[1] == BAD
    has_marks = is_text.any() and cells.share(r"[^0-9A-Za-z]") > 0
    may_be_vector = role is None and has_marks and is_text.mean() > 0.5
    may_be_vector = may_be_vector and cells.share(r"\d[\s,;|\]]") > 0.5 > cells.share(FRACTION)
    if may_be_vector and (found := infer_vector(block, name, cells.some)):
        return found
    heading = None if role else _heading(cells, decimal)
    cells = Cells(cells.text[1:]) if heading else cells
    column, warning = settle_column(sample, name, cells, role, reading)
    if has_marks and column.role in ("id", "list") and warning != MIXED_NUMBERS:
        column, warning = _as_list(column, warning, cells, is_given=role is not None)
    if role is not None:
        return column, warning
    column, warning = unless_unique(column, warning, cells)
    if column.role in ("number", "time") and not column.unit:
        column, warning = _unbroken(block, column, cells, reading) or (column, warning)
    return replace(column, heading=heading if column.role == "both" else None), warning


def _heading(cells: Cells, decimal: str) -> str | None:
    """The first cell, if it alone is no number."""
    if len(cells.rows) < 10 or parse_numbers(cells.text[:1], decimal)[1][0] != BAD:
        return None
    first = readable(cells.text[:1])[0].strip()
    others = (parse_numbers(own, decimal)[1] for own in (cells.text[1:10], cells.text[1:]))
    return None if _BOUND.fullmatch(first) or any((own == BAD).any() for own in others) else first


def _as_list(column: Column, warning: str | None, cells: Cells, is_given: bool) -> Choice:
    # The commas and quotes in square brackets are understood without help.
    is_plain = cells.share(r"""(?s)^\[(.*['",].*|[\d\s.-]*)\]$""") > 0.5
    is_wrapped = not is_plain and cells.share(WRAPPED) > 0.5
    is_nested = cells.share(r"""^\W*\{['"].*['"]:|^\[\s*[\[({]""") > 0.5
    found = None
    if not (is_plain or is_nested or warning) and (column.role == "id" or is_given or is_wrapped):
        text = cells.present[:20_000]
        found = find_separator(unwrapped(text) if is_wrapped else text, is_wrapped)
    separator, is_sure = found or (None, False)
    if column.role == "id" and (is_given or not is_sure):
        is_doubted = is_sure if is_given else found is not None
        return column, _MAY_BE_LISTS if is_doubted else warning
    if found and (is_sure or not cells.share(re.escape(column.separator or "|"))):
        column = Column(column.name, "list", separator)
    column = replace(column, is_wrapped=is_wrapped and (is_given or found is not None))
    items = split_lists(cells.some[:100], column.separator or "|", column.is_wrapped).flatten()
    strange = items.filter(flags(pc.match_substring_regex(items, r"(^|:)\s*-?\d*\.\d*[1-9]\d*$")))
    if not is_given and (is_nested or len(strange)):
        example = quoted(readable(strange if len(strange) else items)[0])
        warning = f"holds items such as {example}, which are read as ids. If they are, use --lists."
    return column, warning


def _unbroken(block: RawRows, column: Column, cells: Cells, reading: Reading) -> Choice | None:
    """Another way to read numbers or times, if the sample would break the usual one.

    A few cells that are each like no other are damage, and stay bad rows.
    """
    name, is_whole = column.name, False
    if column.role == "time":
        if not pa.types.is_large_string(kind := block.columns[name].type) and kind != pa.string():
            return None
        bad = to_seconds(RawRows("", {name: cells.text}, cells.ids), name, column.date_format)[
            1
        ].rows
    else:
        values, kinds = parse_numbers(cells.text, block.decimals.get(name) or ".")
        bad, values = kinds == BAD, values[kinds == VALUE]
        is_whole = bool((values == np.floor(values)).all())
        # A float32 would merge such codes.
        if is_whole and cells.distinct <= 100 and np.abs(values).max(initial=0) > 2**24:
            return replace(column, role="both"), None
    words = readable(pc.unique(pc.ascii_trim_whitespace(cells.text.filter(bad)))[:1000])
    words = [word for word in words if not _DATE.match(word)]
    are_strays = bad.sum() == len(words) <= _MOST_STRAYS
    are_strays |= reading.skip_bad_rows and bad.mean() < 0.01
    if not words or (are_strays and not any(map(_BOUND.fullmatch, words))):
        return None
    found = f"has text in {bad.sum():,} of its first rows, such as {listing(words, 3)}"
    if is_whole or len(words) > _MOST_PLACEHOLDERS:
        role: Role = "both" if column.role == "number" else "id"
        return Column(name, role), f"{found}, so its cells are read as ids too."
    return replace(column, placeholders=tuple(words)), f"{found}, which is read as missing."
