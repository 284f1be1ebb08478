"""A join's file as keyed rows, and back. `data/schema/side_tables.py` describes its arrays.

A run stores the rows in the order of their keys, so the order of the joined file changes no byte.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from longtail.runs.keyed_rows import OFFSETS, KeyedRows, cut
from longtail.runs.layers import as_arrays
from longtail.runs.weights import Shapes, WeightFile

_RENAMED = {"keys": "ids", "ids": "singles"}


def _keyed_name(key: str) -> str:
    is_offsets = key.startswith("offsets")
    return key.replace("offsets", "items") + OFFSETS if is_offsets else _RENAMED.get(key, key)


def joined_values(arrays: Mapping[str, np.ndarray]) -> KeyedRows:
    """With no ids, and from row 0, which is that of a key with no match."""
    return {_keyed_name(key): own for key, own in arrays.items() if key not in ("keys", "rows")}


def keyed_side_rows(arrays: Mapping[str, np.ndarray]) -> KeyedRows:
    """Of a stored file, but for row 0."""
    values = joined_values(arrays)
    rest = {key: own if key + OFFSETS in values else own[1:] for key, own in values.items()}
    return rest | {"ids": arrays["keys"]}


def side_file(
    name: str, like: Mapping[str, np.ndarray], shapes: Shapes, pieces: Iterable[KeyedRows]
) -> WeightFile:
    """Keyed rows of these `shapes`, after the row 0 of a file `like` theirs."""
    first, count = cut(joined_values(like), 0, 1), shapes["ids"][1][0]
    names = {_keyed_name(key): key for key in sorted(like)}
    whole = shapes | {"rows": (np.dtype(np.int64), (count,))}
    for key, array in first.items():
        dtype, (length, *rest) = shapes[key]
        whole[key] = dtype, (length + len(array) - key.endswith(OFFSETS), *rest)

    def numbered() -> Iterator[KeyedRows]:
        yield first | dict.fromkeys(("ids", "rows"), np.empty(0, np.int64))
        start = 1
        for piece in pieces:
            yield piece | {"rows": np.arange(start, start := start + len(piece["ids"]))}

    arrays = ((names[key], rows) for key, rows in as_arrays(numbered(), whole))
    return WeightFile(name, {stored: whole[key] for key, stored in names.items()}, arrays)
