"""Encoded rows, each one record of 64-bit words, so that moving a row is one copy.

A record's head holds its single ids, and then in 32 bits each: its size in words, whether it is
wide, its labels, its weight if rows have one, its numbers, and the length of each of its lists. The
lists follow, in 32 bits an id unless one needs more and makes the record wide. A weighted feature
has a second list, after all the lists of ids, with its weights' bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail.data.compiling import inlined, kernel
from longtail.data.intrinsics import prefetch
from longtail.data.schema.columns import FeatureKind, Schema

Int64s = NDArray[np.int64]
Float32s = NDArray[np.float32]

_SIZE, _WIDE, _LABELS = range(3)  # places among the 32-bit fields
_TILE = 32  # records that are turned into columns, or back, while they are in cache


class Bags(NamedTuple):
    """Bag `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: NDArray[np.signedinteger[Any]]
    offsets: NDArray[np.signedinteger[Any]]
    weights: Float32s | None = None


@dataclass(frozen=True)
class RecordLayout:
    kinds: tuple[FeatureKind, ...]  # of each feature
    numbers: int
    labels: int = 1
    has_weight: bool = False

    @classmethod
    def of(cls, schema: Schema) -> "RecordLayout":
        kinds = tuple(feature.kind for feature in schema.features)
        return cls(kinds, schema.numbers_width, len(schema.labels) or 1, bool(schema.weight))

    @property
    def targets(self) -> int:
        return self.labels + self.has_weight

    @property
    def first_number(self) -> int:
        return _LABELS + self.targets

    def _features(self, *kinds: FeatureKind) -> Int64s:
        return np.array([at for at, kind in enumerate(self.kinds) if kind in kinds], np.int64)

    @cached_property
    def singles(self) -> Int64s:
        """The features that have one id a row. Bins are not stored, but made from the numbers."""
        return self._features("id", "hour", "weekday", "missing")

    @cached_property
    def jagged(self) -> Int64s:
        return self._features("list", "sequence", "weighted")

    @cached_property
    def weighted(self) -> Int64s:
        return self._features("weighted")

    @property
    def lists(self) -> int:
        return len(self.jagged) + len(self.weighted)

    @property
    def head(self) -> int:
        return len(self.singles) + (self.first_number + self.numbers + self.lists + 1) // 2


@dataclass(frozen=True)
class EncodedRows:
    """The records that lie at `starts`. Choosing or reordering some copies no record."""

    layout: RecordLayout
    words: Int64s
    starts: Int64s

    @classmethod
    def pack(
        cls,
        layout: RecordLayout,
        singles: Int64s,
        numbers: Float32s,
        lists: Sequence[Bags],
        targets: Float32s,
    ) -> "EncodedRows":
        """`singles`, `numbers` and `targets` are `[columns, rows]`."""
        count, ids = targets.shape[-1], len(layout.singles)
        items = [bags.values for bags in lists]
        lengths = [bags.offsets[1:] - bags.offsets[:-1] for bags in lists]
        for index, bags in enumerate(lists):
            if bags.weights is not None:
                items.append(bags.weights.view(np.int32))
                lengths.append(lengths[index])
        fields = np.zeros((2 * (layout.head - ids), count), np.int32)
        first_list = layout.first_number + layout.numbers
        fields[_LABELS : layout.first_number] = targets.view(np.int32)
        fields[layout.first_number : first_list] = numbers.view(np.int32)
        fields[_SIZE] = layout.head
        if lists:
            own = fields[first_list : first_list + len(items)]
            np.stack(lengths, out=own, casting="unsafe")
            cursors, joined = np.cumsum([0, *map(len, items[:-1])]), np.concatenate(items)
            if joined.dtype != np.int32:
                _mark_wide(joined, own, fields[_WIDE])
            totals = own.sum(axis=0, dtype=np.int32)
            fields[_SIZE] += np.where(fields[_WIDE], totals, (totals + 1) // 2)
        ends = np.zeros(count + 1, np.int64)
        np.cumsum(fields[_SIZE], out=ends[1:])
        words, starts = np.empty(ends[-1], np.int64), ends[:-1]
        if lists:
            words[ends[1:] - 1] = 0  # half of it may stay unused
            places = (starts + layout.head) * (2 - fields[_WIDE])
            _write_lists(joined, cursors, own, fields[_WIDE], places, words, words.view(np.int32))
        _write_heads(singles, fields, starts, words, words.view(np.int32))
        return cls(layout, words, starts)

    @classmethod
    def laid_out(cls, layout: RecordLayout, words: Int64s) -> "EncodedRows":
        """The records that fill `words`, one after another."""
        starts = np.arange(0, len(words), layout.head)
        if layout.lists:
            starts = starts[: _walk(words.view(np.int32), 2 * len(layout.singles), starts)]
        return cls(layout, words, starts)

    @classmethod
    def joined(cls, parts: Sequence["EncodedRows"]) -> "EncodedRows":
        ends = np.concatenate([[0], *(part.sizes() for part in parts)]).cumsum()
        words, written = np.empty(ends[-1], np.int64), 0
        for part in parts:
            written += len(part.compact(words[written:]))
        return cls(parts[0].layout, words, ends[:-1])

    def unpack(self) -> tuple[Int64s, Float32s, list[Bags]]:
        """The singles, numbers and lists that `pack` takes."""
        (values, offsets, weights), count, lists = self.bags(), len(self), []
        for feature in self.layout.jagged:
            own = offsets[feature * count : (feature + 1) * count + 1]
            items, is_weighted = slice(own[0], own[-1]), feature in self.layout.weighted
            factors = weights[items] if is_weighted and weights is not None else None
            lists.append(Bags(values[items], own - own[0], factors))
        singles = self.words[np.arange(len(self.layout.singles))[:, None] + self.starts]
        return singles, self.numbers(), lists

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: Any) -> "EncodedRows":
        return EncodedRows(self.layout, self.words, np.ascontiguousarray(self.starts[which]))

    def compact(self, out: Int64s | None = None) -> Int64s:
        """The records, one after another, at the start of `out` if it is given."""
        if out is None:
            out = np.empty(self.sizes().sum(), np.int64)
        place = 2 * len(self.layout.singles) + _SIZE
        return out[: _copy_records(self.words, self.words.view(np.int32), place, self.starts, out)]

    def sizes(self) -> NDArray[np.int32]:
        """In words."""
        if not self.layout.lists:
            return np.full(len(self), self.layout.head, np.int32)
        return np.asarray(self._fields(_SIZE, 1)[0])

    def labels(self) -> Float32s:
        """`[rows]` for one label, and `[rows, labels]` for several."""
        columns = self.label_columns()
        return np.ascontiguousarray(columns[0] if len(columns) == 1 else columns.T)

    def label_columns(self) -> Float32s:
        """`[labels, rows]`, with NaN for a missing one."""
        return self._fields(_LABELS, self.layout.labels).view(np.float32)

    def weights(self) -> Float32s | None:
        """The rows' own, as they were written."""
        if not self.layout.has_weight:
            return None
        return np.asarray(self._fields(_LABELS + self.layout.labels, 1)[0].view(np.float32))

    def numbers(self) -> Float32s:
        """`[numbers, rows]`, with NaN for a missing one."""
        return self._fields(self.layout.first_number, self.layout.numbers).view(np.float32)

    def lengths(self) -> NDArray[np.int32]:
        """`[jagged features, rows]`."""
        return self._fields(self.layout.first_number + self.layout.numbers, len(self.layout.jagged))

    def bags(self) -> Bags:
        """Every feature's ids, feature after feature. Those of bins are left to be filled in."""
        layout, count = self.layout, len(self)
        features = len(layout.kinds)
        # Weights are read as if they were further features.
        targets = np.concatenate([layout.jagged, features + np.arange(len(layout.weighted))])
        if layout.lists:
            lengths = np.ones((features + len(layout.weighted), count), np.int64)
            lengths[targets] = self._fields(layout.first_number + layout.numbers, layout.lists)
            offsets = np.zeros(lengths.size + 1, np.int64)
            np.cumsum(lengths, out=offsets[1:])
        else:
            offsets = _one_each(features * count)
        values = np.empty(offsets[-1], np.int64)
        _read_singles(self.words, self.starts, layout.singles, offsets, values)
        if layout.lists:
            wide, places = self._fields(_WIDE, 1)[0], self.starts + layout.head
            halves = self.words.view(np.int32)
            _read_lists(self.words, halves, places, wide, targets, offsets, values)
        if not len(layout.weighted):
            return Bags(values, offsets)
        offsets = offsets[: features * count + 1]
        weights, bits = np.ones(offsets[-1], np.float32), values[offsets[-1] :].astype(np.int32)
        for feature in layout.weighted:
            own = weights[offsets[feature * count] : offsets[(feature + 1) * count]]
            own[:], bits = bits[: len(own)].view(np.float32), bits[len(own) :]
        return Bags(values[: len(weights)], offsets, weights)

    def _fields(self, first: int, count: int) -> NDArray[np.int32]:
        out = np.empty((count, len(self)), np.int32)
        if count:
            place = 2 * len(self.layout.singles) + first
            _read_fields(self.words.view(np.int32), self.starts, place, out)
        return out


@lru_cache(maxsize=2)
def _one_each(bags: int) -> Int64s:
    """Batches share their offsets, which nothing writes to."""
    return np.arange(bags + 1)


@inlined
def _copy(source: Any, start: int, target: Any, place: int, count: int) -> None:
    for k in range(count):
        target[np.uint64(place + k)] = source[np.uint64(start + k)]


@kernel
def _write_heads(singles: Any, fields: Any, starts: Any, words: Any, halves: Any) -> None:
    for tile in range(0, len(starts), _TILE):
        own = starts[tile : tile + _TILE]
        for column in range(len(singles)):
            ids = singles[column, tile:]
            for row in range(len(own)):
                words[np.uint64(own[row] + column)] = ids[row]
        for column in range(len(fields)):
            values, place = fields[column, tile:], 2 * len(singles) + column
            for row in range(len(own)):
                halves[np.uint64(2 * own[row] + place)] = values[row]


@kernel
def _mark_wide(items: Any, lengths: Any, wide: Any) -> None:
    cursor = 0
    for counts in lengths:
        for row in range(len(counts)):
            beyond = 0
            for k in range(counts[row]):
                beyond |= (items[np.uint64(cursor + k)] + 2**31) >> 32
            wide[row] |= beyond != 0
            cursor += counts[row]


@kernel
def _write_lists(
    items: Any, cursors: Any, lengths: Any, wide: Any, places: Any, words: Any, halves: Any
) -> None:
    for tile in range(0, len(places), _TILE):
        own = places[tile : tile + _TILE]
        for column in range(len(cursors)):
            cursor, counts = cursors[column], lengths[column, tile:]
            for row in range(len(own)):
                if wide[tile + row]:
                    _copy(items, cursor, words, own[row], counts[row])
                else:
                    _copy(items, cursor, halves, own[row], counts[row])
                cursor += counts[row]
                own[row] += counts[row]
            cursors[column] = cursor


@kernel
def _walk(halves: Any, place: int, starts: Any) -> int:
    count = at = 0
    while 2 * at < len(halves):
        starts[count] = at
        count, at = count + 1, at + halves[2 * at + place + _SIZE]
    return count


@kernel
def _copy_records(words: Any, halves: Any, place: int, starts: Any, out: Any) -> int:
    written = 0
    for row in range(len(starts)):
        size = halves[2 * starts[row] + place]
        upcoming = starts[min(row + 8, len(starts) - 1)]
        for line in range(0, min(size + 7, 64), 8):
            prefetch(words, upcoming + line)
        _copy(words, starts[row], out, written, size)
        written += size
    return written


@kernel
def _read_fields(halves: Any, starts: Any, place: int, out: Any) -> None:
    for tile in range(0, len(starts), _TILE):
        own = starts[tile : tile + _TILE]
        for upcoming in starts[tile + _TILE : tile + 2 * _TILE]:
            prefetch(halves, 2 * upcoming + place)
            prefetch(halves, 2 * upcoming + place + len(out) - 1)
        for column in range(len(out)):
            values = out[column, tile:]
            for row in range(len(own)):
                values[row] = halves[np.uint64(2 * own[row] + place + column)]


@kernel
def _read_singles(words: Any, starts: Any, singles: Any, offsets: Any, values: Any) -> None:
    count = len(starts)
    for tile in range(0, count, _TILE):
        own = starts[tile : tile + _TILE]
        for upcoming in starts[tile + _TILE : tile + 2 * _TILE]:
            for line in range(0, len(singles), 8):
                prefetch(words, upcoming + line)
        for column in range(len(singles)):
            ids = values[offsets[singles[column] * count] + tile :]
            for row in range(len(own)):
                ids[row] = words[np.uint64(own[row] + column)]


@kernel
def _read_lists(
    words: Any, halves: Any, places: Any, wide: Any, lists: Any, offsets: Any, values: Any
) -> None:
    count = len(places)
    for row in range(count):
        at, upcoming = places[row] * (2 - wide[row]), 2 * places[min(row + 2, count - 1)]
        for feature in lists:
            bag = np.uint64(feature * count + row)
            size = offsets[bag + np.uint64(1)] - offsets[bag]
            span = size << wide[row]  # a later record is likely to be much like this one
            for line in range(0, span, 16):
                prefetch(halves, upcoming + line)
            if wide[row]:
                _copy(words, at, values, offsets[bag], size)
            else:
                _copy(halves, at, values, offsets[bag], size)
            at, upcoming = at + size, upcoming + span
