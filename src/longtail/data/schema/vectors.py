"""Lists of numbers, such as text or image embeddings: telling them from ids, and reading them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.core.errors import InputError
from longtail.data.formats.arrays import is_list, plain, to_text
from longtail.data.formats.cells import BAD, FLOAT32_MAX, parse_number_lists, parse_numbers
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.schema.columns import Column
from longtail.data.schema.convert import cell_fault, text_of
from longtail.data.schema.lists import unwrapped

MAX_WIDTH = 4096

_MEASURED_CELLS = 1000
_NOT_NUMBERS = "is not a list of numbers. Write it in full, as in [0.84, 0.75]."


def to_vectors(block: RawRows, column: Column) -> tuple[NDArray[np.float32], list[Fault]]:
    """`[rows, width]`, with NaN for a missing vector or number."""
    name, width = column.name, column.width
    values, lengths, bad = _numbers(block, name, block.columns[name])
    fits = lengths == width
    vectors = np.full((len(block), width), np.nan, np.float32)
    values = values if fits.all() else values[np.repeat(fits, lengths)]
    vectors[fits] = np.where(np.abs(values) <= FLOAT32_MAX, values, np.nan).reshape(-1, width)

    def describe(row: int) -> str:
        return f"expected a vector of {width:,} numbers, but found {lengths[row]:,}."

    misfits = Fault(~fits & (lengths > 0), describe, name)
    return vectors, [cell_fault(block, name, bad, _NOT_NUMBERS), misfits]


def named_vector(block: RawRows, name: str) -> Column:
    """A column that the user calls a vector."""
    cells = plain(block.columns[name])
    _, lengths, bad = _numbers(block, name, cells)
    width = _usual(lengths[~bad]) or getattr(cells.type, "list_size", 0)
    if not 0 < width <= MAX_WIDTH:
        problem = "its first rows have no list of numbers, such as [0.84, 0.75]. Put some first."
        if width:
            problem = f"{width:,} numbers are more than the limit of {MAX_WIDTH:,}. Keep fewer."
        raise InputError(f"{block.origin}, column {name!r}: {problem}")
    return Column(name, "vector", width=width)


def infer_vector(block: RawRows, name: str, cells: pa.Array) -> tuple[Column, str | None] | None:
    """How to read a column of which these `cells` are lists of amounts; None if they are not."""
    cells = cells.drop_null()[:_MEASURED_CELLS]
    if is_list(cells.type) and to_text(cells.flatten()[:1]) is None:
        return None
    values, lengths, bad = _numbers(block, name, cells)
    values, width = values[np.isfinite(values)], _usual(lengths[~bad])
    if not width or 2 * len(values) < lengths.sum():
        return None
    is_even = np.mean(lengths[~bad & (lengths > 0)] == width) >= 0.75 and bad.mean() < 0.25
    if not (values != np.floor(values)).any():
        # Flags and quantized embeddings are whole, but no ids look like them.
        are_flags = values.min() == 0 and values.max() == 1
        if not (is_even and width > 2 and (are_flags or -128 <= values.min() < -1)):
            return None
    if not is_even:
        problem = "are not all whole lists of one length. Pad them, or name it in --lists if ids."
    elif width > MAX_WIDTH:
        problem = f"are longer than the limit of {MAX_WIDTH:,}. Shorten them."
    else:
        return Column(name, "vector", width=width), None
    return Column(name, "ignored"), f"is ignored, as its lists of numbers {problem}"


def _usual(lengths: NDArray[np.int64]) -> int:
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())


def _numbers(
    block: RawRows, name: str, cells: pa.Array
) -> tuple[NDArray[np.float64], NDArray[np.int64], Mask]:
    """All the cells' numbers, how many each has, and which have something else."""
    cells = plain(cells)
    if not is_list(cells.type):
        text = text_of(block, name, cells)
        if pc.any(pc.ends_with(text, ")")).as_py():
            text = unwrapped(text)
        return parse_number_lists(text)
    items, bad = plain(cells.flatten()), np.zeros(len(cells), np.bool_)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
    if pa.types.is_floating(items.type) or pa.types.is_integer(items.type):
        return items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), lengths, bad
    values, kinds = parse_numbers(text_of(block, name, items))
    bad[np.searchsorted(lengths.cumsum(), np.flatnonzero(kinds == BAD), "right")] = True
    return values, lengths, bad
