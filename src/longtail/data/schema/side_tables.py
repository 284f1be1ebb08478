"""A joined file's rows, encoded, in arrays that are mapped from disk and looked up by key.

    keys                 [keys]             the keys' ids, in ascending order
    rows                 [keys]             each key's row in the other arrays
    ids                  [rows, singles]    ids, hours and weekdays
    numbers              [rows, numbers]    numbers, and then vectors
    links                [rows, links]      ids of the columns that later joins have as keys
    items0, offsets0     [ids], [rows + 1]  the first column of lists, and so on

Row 0 is that of a key with no match, and has only missing values. Runs store these arrays.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.values import Subset, Values

_KEYS_AT_ONCE, _BYTES_AT_ONCE = 1 << 20, 16 << 20


class RepeatedKey(Exception):
    def __init__(self, key: int, rows: int) -> None:
        self.key, self.rows = key, rows  # those that repeat an earlier one's key


@dataclass(frozen=True)
class SideTable:
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def written(
        cls, parts: Iterable[tuple[Int64s, Values, Int64s]], folder: Path | None
    ) -> "SideTable":
        """From keys, their values and their links. The first part is row 0 alone.

        The arrays lie in temporary files in `folder`, which last as long as they do.
        """
        with ExitStack() as stack:
            files: dict[str, IO[bytes]] = {}
            lasts: dict[str, np.ndarray] = {}

            def append(name: str, array: np.ndarray) -> None:
                if name not in files:
                    files[name] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                files[name].write(array.tobytes())
                lasts[name] = array

            count = 0
            for keys, values, links in parts:
                own = keys if count else keys[:0]
                for name in ("keys", "rows", "unsorted"):  # to have their room, and no sparse file
                    append(name, own)
                append("ids", values.singles.T)
                append("numbers", values.numbers.T)
                append("links", links.T)
                for at, (items, offsets, _) in enumerate(values.lists):
                    before = files[f"items{at}"].tell() // 8 if count else 0
                    append(f"items{at}", items.astype(np.int64))
                    append(f"offsets{at}", before + offsets[bool(count) :].astype(np.int64))
                count += len(keys)
            arrays = {name: _mapped(file, lasts[name], count) for name, file in files.items()}
        _sort_keys(arrays.pop("unsorted"), arrays["keys"], arrays["rows"])
        return cls(arrays)

    @classmethod
    def merged(cls, tables: Sequence["SideTable"], folder: Path | None) -> "SideTable":
        """Each key's row from the last table that has one."""
        if len(tables) == 1:
            return tables[0]

        def parts() -> Iterator[tuple[Int64s, Values, Int64s]]:
            yield (none := np.zeros(1, np.int64)), *tables[0].take(none)
            for at, table in enumerate(tables):
                step = min(_KEYS_AT_ONCE, _BYTES_AT_ONCE // (table.row_bytes + 1) + 1)
                for start in range(0, len(table), step):
                    keys, rows = (
                        table.arrays[own][start : start + step] for own in ("keys", "rows")
                    )
                    for newer in tables[at + 1 :]:
                        stays = newer.find(keys) == 0
                        keys, rows = keys[stays], rows[stays]
                    yield keys, *table.take(rows)

        return cls.written(parts(), folder)

    def __len__(self) -> int:
        return len(self.arrays["keys"])

    def fits(self, subset: Subset, links: int) -> bool:
        """Whether these are the arrays of such columns."""
        keys, wide = self.arrays.get("keys", np.empty(0)).size, "int64"
        shapes = {
            "keys": (wide, (keys,)),
            "rows": (wide, (keys,)),
            "ids": (wide, (keys + 1, len(subset.singles))),
            "numbers": ("float32", (keys + 1, len(subset.number_places))),
            "links": (wide, (keys + 1, links)),
        }
        for at in range(len(subset.list_places)):
            shapes[f"offsets{at}"] = wide, (keys + 2,)
            shapes[f"items{at}"] = wide, (self.arrays.get(f"items{at}", np.empty(0)).size,)
        return shapes == {name: (own.dtype.name, own.shape) for name, own in self.arrays.items()}

    @property
    def row_bytes(self) -> int:
        """On average."""
        return sum(array.nbytes for array in self.arrays.values()) // (len(self) + 1)

    def find(self, keys: Int64s) -> Int64s:
        """Each key's row, or 0."""
        stored, rows = self.arrays["keys"], np.zeros(len(keys), np.int64)
        if len(stored):
            order = keys.argsort()  # Neighbours' searches then share most of their reads.
            places = stored.searchsorted(keys := keys[order]).clip(max=len(stored) - 1)
            rows[order] = np.where(stored[places] == keys, self.arrays["rows"][places], 0)
        return rows

    def take(self, rows: Int64s) -> tuple[Values, Int64s]:
        """Their values, and their links as `[links, rows]`."""
        arrays, lists = self.arrays, list[Bags]()
        while (items := arrays.get(f"items{len(lists)}")) is not None:
            lists.append(take_bags(Bags(items, arrays[f"offsets{len(lists)}"]), rows))
        ids, numbers, links = (arrays[own].take(rows, 0).T for own in ("ids", "numbers", "links"))
        return Values(ids, numbers, lists), links


def take_bags(bags: Bags, rows: Int64s) -> Bags:
    starts, offsets = bags.offsets[rows], np.zeros(len(rows) + 1, np.int64)
    lengths = bags.offsets[rows + 1] - starts
    np.cumsum(lengths, out=offsets[1:])
    places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return Bags(bags.values[places], offsets)


def _mapped(file: IO[bytes], last: np.ndarray, rows: int) -> np.ndarray:
    """`last` is the end of what the file holds."""
    file.flush()
    shape = (rows, last.shape[1]) if last.ndim == 2 else (file.tell() // last.itemsize,)
    if not file.tell():  # which cannot be mapped
        return np.empty(shape, last.dtype)
    return np.asarray(np.memmap(file, last.dtype, "r+", shape=shape))


def _sort_keys(unsorted: Int64s, keys: Int64s, rows: Int64s) -> None:
    """In place, and otherwise in pieces, so that the system may keep any of them on disk."""
    keys.sort()
    repeats = 0
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        own = keys[start : start + _KEYS_AT_ONCE + 1]
        if len(repeated := own[1:][own[1:] == own[:-1]]):
            example, repeats = int(repeated[0]), repeats + len(repeated)
    if repeats:
        raise RepeatedKey(example, repeats)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        own = unsorted[start : start + _KEYS_AT_ONCE]
        order = own.argsort()
        rows[keys.searchsorted(own[order])] = 1 + start + order
