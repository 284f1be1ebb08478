"""What readers and writers ask of an Arrow array of any type."""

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
    try:
        return pc.cast(cells, options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))
    except pa.ArrowNotImplementedError:
        return None


def readable(text: pa.Array) -> list[str]:
    """A few cells as Python text, even if they began as raw bytes."""
    cells = text.drop_null().cast(pa.large_binary()).to_pylist()
    return [cell.decode(errors="backslashreplace") for cell in cells]


def flags(array: pa.Array) -> Mask:
    return np.asarray(array.fill_null(False).to_numpy(zero_copy_only=False), np.bool_)
