"""What readers and writers ask of an Arrow array of any type."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.raw import Mask


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def plain(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def to_text(cells: pa.Array) -> pa.Array | None:
    """The cells as text, where their type has such a form. Raw bytes are taken as they are."""
    cells = plain(cells)
    if isinstance(cells, pa.LargeStringArray):
        return cells
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    if (zone := getattr(cells.type, "tz", None) or "").startswith(("+", "-")):
        # Older Arrows cannot print a time whose zone is an offset.
        zone, unit = zone.replace(":", "").ljust(5, "0"), cells.type.unit
        minutes = int(zone[0] + "1") * (60 * int(zone[1:3]) + int(zone[3:]))
        local = pc.add(cells.cast(pa.timestamp(unit)), pa.scalar(60 * minutes, pa.duration("s")))
        cells = pc.binary_join_element_wise(local.cast(pa.string()), zone, "")
    try:
        return pc.cast(cells, options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))
    except pa.ArrowNotImplementedError:
        return None


def array_of(values: Sequence[Any]) -> pa.Array:
    """JSON's values in one type. Where they have several, that is text, which loses nothing."""
    if len({type(value) for value in values if value is not None}) <= 1:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    lists = [value for value in values if isinstance(value, list)]
    if lists and all(isinstance(value, list | None) for value in values):
        items = array_of([item for value in lists for item in value])
        return pa.LargeListArray.from_arrays(np.cumsum([0, *(len(v or ()) for v in values)]), items)
    text = (
        value
        if isinstance(value, str | None)
        else json.dumps(value, ensure_ascii=False, default=int)
        for value in values
    )
    return pa.array(text, pa.large_string())


def concatenated(arrays: Sequence[pa.Array]) -> pa.Array:
    """One column from several blocks, between which its type may change, as it does in JSON."""
    arrays = list(map(plain, arrays))
    kinds = {cells.type for cells in arrays if cells.null_count < len(cells)} or {arrays[0].type}
    if len(kinds) > 1:
        return array_of([value for cells in arrays for value in cells.to_pylist()])
    (kind,) = kinds
    return pa.concat_arrays([a if a.type == kind else pa.nulls(len(a), kind) for a in arrays])


def readable(text: pa.Array) -> list[str]:
    """A few cells as Python text, even if they began as raw bytes."""
    cells = text.drop_null().cast(pa.large_binary()).to_pylist()
    return [cell.decode(errors="backslashreplace") for cell in cells]


def flags(array: pa.Array) -> Mask:
    return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False), np.bool_)
