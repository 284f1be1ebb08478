"""One Arrow column of any type to text or numbers, with the rows that fail."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.formats.arrays import flags, plain, to_text
from longtail.data.formats.cells import (
    BAD,
    FLOAT32_MAX,
    parse_numbers,
)
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.formats.units import unit_of, without_unit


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
