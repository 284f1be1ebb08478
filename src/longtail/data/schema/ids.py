"""One Arrow column of any type to ids or lists of ids, with the rows that fail."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from longtail.data.formats.arrays import is_list, plain
from longtail.data.formats.cells import (
    BAD,
    MISSING_ID,
    ROUNDED_WITH_COMMA,
    composed,
    hash_bytes,
    parse_ids,
    parse_numbers,
)
from longtail.data.formats.names import quoted
from longtail.data.formats.raw import Fault, Mask, RawRows
from longtail.data.formats.reading import MAX_IDS_IN_CELL
from longtail.data.schema.columns import Column
from longtail.data.schema.convert import cell_fault, text_of
from longtail.data.schema.lists import split_lists
from longtail.data.schema.rows import Bags

_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_ROUNDED_ID = "went through a float, which drops digits of an id. Save the column as text."
_FRACTION = "is no id. If the column holds numbers, name it in --vectors, or else save it as text."
_FEW = 0.25  # of a column's ids


class IdReader:
    """Integers are their own ids, and text is hashed. Missing values share `MISSING_ID`."""

    def __init__(self, is_legacy: bool) -> None:
        self._is_legacy = is_legacy
        self._rounded: Counter[str] = Counter()
        self._whole: Counter[str] = Counter()  # in the same blocks as those

    def singles(
        self, block: RawRows, column: Column, excused: Counter[str]
    ) -> tuple[NDArray[np.int64], Fault]:
        """`excused` counts, by column, the few rounded ids that are read as missing."""
        ids, rounded = self._ids(block, column, block.columns[column.name], excused)
        return ids, cell_fault(block, column.name, rounded, _ROUNDED_ID)

    def lists(self, block: RawRows, column: Column, excused: Counter[str]) -> tuple[Bags, Fault]:
        """Without the missing ids, from lists or from text. Weighted items are `id:weight`."""
        name, cells, problem = column.name, plain(block.columns[column.name]), _ROUNDED_ID
        if not is_list(cells.type):
            cells = split_lists(text_of(block, name), column.separator or "|", column.is_wrapped)
        items, offsets, weights = cells.flatten(), _offsets(cells), None
        lengths = offsets[1:] - offsets[:-1]
        if column.role == "weighted":
            pattern, problem = "^(?P<id>.*?)(?::(?P<weight>.*))?$", "is not id:weight."
            parts = pc.extract_regex(text_of(block, name, items), pattern)
            ids, bad = self._ids(block, column, pc.struct_field(parts, "id"), excused)
            given = parse_numbers(pc.struct_field(parts, "weight"))[0]
            present = (ids != MISSING_ID) & (given != 0)
            bad |= present & np.isnan(given)
            # A weight of 1 stays 1, and a large one cannot blow up a step.
            weights = np.copysign(np.log2(1 + np.abs(given)), given).astype(np.float32)[present]
        elif items.type == pa.int32() and not items.null_count:  # widened as they are packed
            ids, bad, present = items.to_numpy(), np.zeros(0, np.bool_), np.ones(0, np.bool_)
        else:
            ids, bad = self._ids(block, column, items, excused)
            present = ids != MISSING_ID
            if pa.types.is_floating(items.type) and not (self._is_legacy or bad.any()):
                values = items.to_numpy(zero_copy_only=False)
                bad, problem = values > np.floor(values), _FRACTION
        bags = Bags(ids, offsets, weights)
        if not present.all():
            bags = Bags(ids[present], np.searchsorted(np.flatnonzero(present), offsets), weights)
        faulty = lengths > MAX_IDS_IN_CELL
        if bad.any():
            faulty[np.searchsorted(offsets, np.flatnonzero(bad), "right") - 1] = True

        def describe(row: int) -> str:
            if lengths[row] > MAX_IDS_IN_CELL:
                return f"more than the limit of {MAX_IDS_IN_CELL:,} ids. Keep the latest ones."
            item = items[int(offsets[row] + bad[offsets[row] :].argmax())]
            return f"{quoted(item.as_py())} {problem}"

        return bags, Fault(faulty, describe, name)

    def _ids(
        self, block: RawRows, column: Column, cells: pa.Array, excused: Counter[str]
    ) -> tuple[NDArray[np.int64], Mask]:
        name, cells = column.name, plain(cells)
        if pa.types.is_integer(cells.type) and cells.type != pa.uint64():
            if cells.null_count:
                cells = cells.cast(pa.int64()).fill_null(MISSING_ID)
            ids = cells.to_numpy().astype(np.int64, copy=False)
            return ids, np.zeros(len(ids), np.bool_)
        text = text_of(block, name, cells)
        if column.is_binary:
            return hash_bytes(text), np.zeros(len(text), np.bool_)
        ids, kinds = parse_ids(composed(text) if cells.type in _STRINGS else text)
        if pa.types.is_floating(cells.type):
            values = cells.to_numpy(zero_copy_only=False)
            exact = np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1)
            whole = exact & (values == np.floor(values))
            ids[whole] = values[whole]
            return ids, ~exact & np.isfinite(values)
        if self._is_legacy:
            return ids, kinds == BAD
        rounded = (kinds == BAD) | (kinds == ROUNDED_WITH_COMMA)
        if count := int(rounded.sum()):
            ids[rounded] = MISSING_ID
            self._rounded[name] += count
            self._whole[name] += int((ids != MISSING_ID).sum())
            if self._rounded[name] < _FEW * (self._rounded[name] + self._whole[name]):
                excused[name] += count
                rounded[:] = False
        return ids, rounded


def _offsets(lists: pa.Array) -> NDArray[np.signedinteger[Any]]:
    """Into the flattened lists."""
    if lists.null_count or pa.types.is_fixed_size_list(lists.type):
        return np.cumsum(np.append(0, pc.list_value_length(lists).fill_null(0).to_numpy()))
    offsets = lists.offsets.to_numpy()
    return np.asarray(offsets - offsets[0])
