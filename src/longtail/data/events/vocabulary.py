"""Ids, with their spellings in the files, so that results come back as the user wrote them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import plain, to_text
from longtail.data.formats.raw import Mask, RawRows
from longtail.data.formats.records import TextColumns
from longtail.data.schema.columns import IdType
from longtail.data.schema.rows import Int64s

_BYTES = pa.large_binary()
_NOTHING = pa.scalar(b"", _BYTES)


@dataclass(frozen=True)
class Vocabulary:
    ids: Int64s  # ascending. An id's index here is its *place*.
    spellings: pa.LargeBinaryArray  # empty where that is the id in decimal
    type: IdType

    @classmethod
    def of(cls, ids: Int64s, block: RawRows, column: str, rows: Int64s) -> "Vocabulary":
        """`ids` are those of the `rows` of a column."""
        cells, (ids, firsts) = plain(block.columns[column]), np.unique(ids, return_index=True)
        text = to_text(cells)
        assert text is not None
        spellings = text.cast(_BYTES).take(rows[firsts])
        spellings = pc.if_else(pc.equal(spellings, _decimal(ids)), _NOTHING, spellings)
        is_text = isinstance(block.columns, TextColumns)
        return cls(ids, spellings, "any" if is_text else _type_of(cells.type))

    @classmethod
    def merged(cls, parts: Sequence["Vocabulary"]) -> "Vocabulary":
        """The first spelling of an id wins, and so does the first type."""
        ids, firsts = np.unique(np.concatenate([own.ids for own in parts]), return_index=True)
        spellings = pa.concat_arrays([own.spellings for own in parts]).take(firsts)
        return cls(ids, spellings, parts[0].type)

    @classmethod
    def restored(cls, arrays: Mapping[str, np.ndarray], type: IdType) -> "Vocabulary":
        ids, parts = arrays["ids"], [arrays["spellings_offsets"], arrays["spellings"]]
        spellings = pa.Array.from_buffers(_BYTES, len(ids), [None, *map(pa.py_buffer, parts)])
        spellings.validate(full=True)  # Arrow would follow damaged offsets anywhere.
        return cls(ids, spellings, type)

    def arrays(self) -> dict[str, np.ndarray]:
        _, ends, text = self.spellings.buffers()
        offsets = np.frombuffer(ends, np.int64, len(self) + 1)
        spellings = np.frombuffer(text or b"", np.uint8, offsets[-1])
        return {"ids": self.ids, "spellings": spellings, "spellings_offsets": offsets}

    def __len__(self) -> int:
        return len(self.ids)

    def find(self, ids: Int64s) -> Int64s:
        """Each id's place, or -1."""
        places = self.ids.searchsorted(ids)
        return np.where(self.ids.take(places, mode="clip") == ids, places, -1)

    def chosen(self, mask: Mask) -> "Vocabulary":
        return Vocabulary(self.ids[mask], self.spellings.take(np.flatnonzero(mask)), self.type)

    def spelt(self, places: Int64s) -> pa.Array:
        ids = self.ids[places]
        if self._are_integers:
            return pa.array(ids, self._arrow_type)
        own = self.spellings.take(places)
        text = pc.if_else(pc.equal(own, _NOTHING), _decimal(ids), own)
        if self._arrow_type == pa.uuid():
            return text.cast(pa.binary(16)).cast(self._arrow_type)
        return text.cast(self._arrow_type)

    @cached_property
    def _are_integers(self) -> bool:
        return self.type not in ("string", "binary", "uuid") and not self._lengths.any()

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.asarray(pc.binary_length(self.spellings))

    @cached_property
    def _arrow_type(self) -> pa.DataType:
        """That of the first file, unless ids from another do not fit it."""
        if self._are_integers:
            limits = np.iinfo("int64" if self.type == "any" else self.type)
            fits = limits.min <= int(self.ids[0]) and int(self.ids[-1]) <= limits.max
            return pa.from_numpy_dtype(limits.dtype) if fits else pa.int64()
        if self.type == "uuid" and (self._lengths == 16).all():
            return pa.uuid()
        if self.type in ("binary", "uuid"):
            return pa.binary()
        if self.type == "uint64" and self._casts_to(pa.uint64()):
            return pa.uint64()
        return pa.string() if self._casts_to(pa.large_string()) else pa.binary()

    def _casts_to(self, kind: pa.DataType) -> bool:
        try:
            self.spellings.filter(self._lengths > 0).cast(kind)
        except pa.ArrowInvalid:
            return False
        return True


class GrowingVocabulary:
    """Merges its parts whenever they have doubled, so the work stays in step with the ids."""

    def __init__(self) -> None:
        self._parts: list[Vocabulary] = []

    def add(self, part: Vocabulary) -> None:
        self._parts.append(part)
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]):
            self._parts = [self.whole()]

    def whole(self) -> Vocabulary:
        return Vocabulary.merged(self._parts)


def _decimal(ids: Int64s) -> pa.Array:
    return pa.array(ids).cast(pa.large_string()).cast(_BYTES)


def _type_of(kind: pa.DataType) -> IdType:
    if pa.types.is_integer(kind):
        return str(kind)  # type: ignore[return-value]
    if kind == pa.uuid():
        return "uuid"
    return "binary" if "binary" in str(kind) else "string" if "string" in str(kind) else "any"
