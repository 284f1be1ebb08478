"""One Arrow column of any type to numbers, ids or lists of ids, with the rows that fail."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.formats.arrays import flags, is_list, plain, to_text
from longtail.data.formats.cells import (
    BAD,
    FLOAT32_MAX,
    MISSING_ID,
    composed,
    parse_ids,
    parse_numbers,
)
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.formats.reading import MAX_IDS_IN_CELL
from longtail.data.formats.units import unit_of, without_unit
from longtail.data.schema.rows import Bags

_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BRACKETED = r"(?s)^\s*\[.*\]\s*$"
_ROUNDED_ID = "went through a float, which drops digits of an id. Save the column as text."


def text_of(block: RawRows, name: str, cells: pa.Array | None = None) -> pa.Array:
    cells = block.columns[name] if cells is None else cells
    text = to_text(cells)
    if text is None:
        raise InputError(
            f"{block.origin}, column {name!r}: values of type {cells.type} do not suit its role. "
            "Give it another role, or --ignore it."
        )
    return text


def no_fault(block: RawRows) -> Fault:
    return Fault(np.zeros(len(block), np.bool_), str)


def cell_fault(block: RawRows, name: str, rows: Mask, problem: str) -> Fault:
    return Fault(rows, lambda row: f"{quoted(block.columns[name][row].as_py())} {problem}", name)


def to_numbers(
    block: RawRows, name: str, unit: str | None, remedy: str
) -> tuple[NDArray[np.float64], Fault]:
    """NaN stands for a missing or infinite value."""
    cells = plain(block.columns[name])
    if pa.types.is_integer(cells.type) or cells.type == pa.float64():
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        values = np.where(np.isfinite(values), values, np.nan)
        return values, no_fault(block)
    # A float32 goes by its shortest text, so that 0.1 is 0.1 against a threshold.
    text, decimal = without_unit(text_of(block, name), unit), block.decimals.get(name, ".")
    values, kinds = parse_numbers(text, decimal or ".")
    if decimal is None:
        unsure = flags(pc.match_substring(text, ",")) & (kinds != BAD)
        if unsure.any():
            problem = "has a decimal comma or a comma between thousands. Name the --decimal mark."
            fault = cell_fault(block, name, unsure, problem)
            raise InputError(block.describe(fault, int(unsure.argmax())))

    def describe(row: int) -> str:
        cell, found = quoted(block.columns[name][row].as_py()), unit_of(text[row : row + 1])
        if unit:
            return f"{cell} is not a number in {quoted(unit)}. Write the column in that unit."
        if found:
            return f"{cell} has a unit, and the first training rows had none. Leave out the unit."
        return f"{cell} is not a number. {remedy}"

    return values, Fault(kinds == BAD, describe, name)


def to_floats(block: RawRows, name: str, unit: str | None) -> tuple[NDArray[np.float32], Fault]:
    """Numbers as a model takes them."""
    cells = plain(block.columns[name])
    if cells.type == pa.float32():
        narrow = cells.to_numpy(zero_copy_only=False)
        return np.where(np.isinf(narrow), np.float32("nan"), narrow), no_fault(block)
    remedy = "If the column holds ids, train with it in --sparse."
    values, fault = to_numbers(block, name, unit, remedy)
    return values.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32), fault


def to_ids(block: RawRows, name: str) -> tuple[NDArray[np.int64], Fault]:
    """Integers are their own ids, and text is hashed. Missing values share `MISSING_ID`."""
    ids, rounded = _ids(block, name, block.columns[name])
    return ids, cell_fault(block, name, rounded, _ROUNDED_ID)


def _ids(block: RawRows, name: str, cells: pa.Array) -> tuple[NDArray[np.int64], Mask]:
    cells = plain(cells)
    if pa.types.is_integer(cells.type) and cells.type != pa.uint64():
        if cells.null_count:
            cells = cells.cast(pa.int64()).fill_null(MISSING_ID)
        ids = cells.to_numpy().astype(np.int64, copy=False)
        return ids, np.zeros(len(ids), np.bool_)
    text = text_of(block, name, cells)
    ids, kinds = parse_ids(composed(text) if cells.type in _STRINGS else text)
    if not pa.types.is_floating(cells.type):
        return ids, kinds == BAD
    values = cells.to_numpy(zero_copy_only=False)
    exact = np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    whole = exact & (values == np.floor(values))
    ids[whole] = values[whole]
    return ids, ~exact & np.isfinite(values)


def to_lists(block: RawRows, name: str, separator: str, weighted: bool) -> tuple[Bags, Fault]:
    """Lists of ids, without the missing ones, from lists or from text.

    `weighted` items are `id:weight`.
    """
    cells = plain(block.columns[name])
    if not is_list(cells.type):
        cells = split_lists(text_of(block, name), separator)
    items, offsets, weights = cells.flatten(), _offsets(cells), None
    lengths = offsets[1:] - offsets[:-1]
    if weighted:
        parts = pc.extract_regex(text_of(block, name, items), "^(?P<id>.*?)(?::(?P<weight>.*))?$")
        ids, bad = _ids(block, name, pc.struct_field(parts, "id"))
        given = parse_numbers(pc.struct_field(parts, "weight"))[0]
        present = (ids != MISSING_ID) & (given != 0)
        bad |= present & np.isnan(given)
        # A weight of 1 stays 1, and a large one cannot blow up a step.
        weights = np.copysign(np.log2(1 + np.abs(given)), given).astype(np.float32)[present]
    elif items.type == pa.int32() and not items.null_count:  # widened as they are packed
        ids, bad, present = items.to_numpy(), np.zeros(0, np.bool_), np.ones(0, np.bool_)
    else:
        ids, bad = _ids(block, name, items)
        present = ids != MISSING_ID
    bags = Bags(ids, offsets, weights)
    if not present.all():
        bags = Bags(ids[present], np.searchsorted(np.flatnonzero(present), offsets), weights)
    faulty = lengths > MAX_IDS_IN_CELL
    if bad.any():
        faulty[np.searchsorted(offsets, np.flatnonzero(bad), "right") - 1] = True

    def describe(row: int) -> str:
        if lengths[row] > MAX_IDS_IN_CELL:
            return f"more than the limit of {MAX_IDS_IN_CELL:,} ids. Keep the latest ones."
        item = quoted(items[int(offsets[row] + bad[offsets[row] :].argmax())].as_py())
        return f"{item} {'is not id:weight.' if weighted else _ROUNDED_ID}"

    return bags, Fault(faulty, describe, name)


def _offsets(lists: pa.Array) -> NDArray[np.signedinteger[Any]]:
    """Into the flattened lists."""
    if lists.null_count or pa.types.is_fixed_size_list(lists.type):
        return np.cumsum(np.append(0, pc.list_value_length(lists).fill_null(0).to_numpy()))
    offsets = lists.offsets.to_numpy()
    return np.asarray(offsets - offsets[0])


def split_lists(text: pa.Array, separator: str) -> pa.Array:
    """Splits `a|b`, and lists as JSON, Python and numpy print them."""
    bracketed = pc.match_substring_regex(text, _BRACKETED)
    if pc.any(bracketed).as_py():
        inner = pc.replace_substring_regex(text, r"""^\s*\[\s*['"]?|['"]?\s*\]\s*$""", "")
        spaced = pc.match_substring_regex(inner, r"^[\d\s.-]+$")
        inner = pc.if_else(
            spaced,
            pc.replace_substring_regex(inner, r"\.?\s+|\.$", "\x1f"),
            pc.replace_substring_regex(inner, r"""['"]?\s*,\s*['"]?|['"]\s+['"]""", "\x1f"),
        )
        text = pc.if_else(bracketed, inner, pc.replace_substring(text, separator, "\x1f"))
        separator = "\x1f"
    return pc.split_pattern(text, separator)
