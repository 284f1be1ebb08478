"""Chooses the rows that are held out: the last, the latest, or those after a value."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.data.feed.spool import Chunk, Spool, SpoolWriter, count_rows
from longtail.data.formats.raw import Mask
from longtail.data.schema.encode import Encoded
from longtail.data.schema.order import Moments, Order
from longtail.data.schema.rows import EncodedRows

Split = Iterator[tuple[EncodedRows, Mask]]
"""The rows, and which of them are held out."""

_MOMENTS_AT_ONCE = 1 << 20


class Cut:
    """Holds out the rows after a value, as they come."""

    def __init__(self, order: Order, given: str) -> None:
        self._order, self._given, self._last = order, given, order.cut(given)
        self._kept = self._held = 0
        self._ends: Moments = np.empty(0, np.complex128)

    @staticmethod
    def merged(cuts: Sequence["Cut"]) -> "Cut | None":
        """One that has seen what they all have."""
        if not cuts:
            return None
        whole = Cut(cuts[0]._order, cuts[0]._given)
        for own in cuts:
            whole._note(own._kept, own._held, own._ends)
        return whole

    @property
    def has_both_sides(self) -> bool:
        return bool(self._kept and self._held)

    def split(self, source: Iterable[Encoded]) -> Split:
        for part in source:
            assert part.moments is not None
            held = part.moments > self._last
            self._note((~held).sum(), held.sum(), part.moments)
            yield part.rows, held

    def _note(self, kept: int, held: int, moments: Moments) -> None:
        self._kept, self._held = self._kept + kept, self._held + held
        seen = np.concatenate([self._ends, moments])
        self._ends = np.array([seen.min(), seen.max()]) if len(seen) else seen

    def check(self) -> None:
        if len(self._ends) and not self.has_both_sides:
            first, last = map(self._order.shown, self._ends.tolist())
            raise InputError(
                f"--valid-after {self._given} leaves no row to "
                f"{'validate' if self._kept else 'train'} on: column {self._order.name!r} runs "
                f"from {first} to {last}. Give a value between them."
            )


@dataclass(frozen=True)
class SetAside:
    """A lot's rows, which wait in its rank's own spool, since only the end shows which are last."""

    chunks: list[Chunk]
    moments: tuple[str, int] | None  # where they begin in the spool that all can read

    @classmethod
    def of(cls, source: Iterable[Encoded], waiting: Spool, shared: Spool) -> "SetAside":
        writer, first = SpoolWriter(waiting, None), None
        for part in source:
            writer.add(part.rows)
            if part.moments is not None and len(part.moments):
                place = shared.append(part.moments.view(np.int64))
                first = first or place
        return cls(writer.take(), first)

    def read_moments(self, shared: Spool, start: int, count: int) -> Moments:
        assert self.moments is not None
        file, first = self.moments
        return shared.read([(file, first + 2 * start, 2 * count)]).view(np.complex128)


@dataclass(frozen=True)
class LastRows:
    """Holds out the rows after the `last` moment, or else those after each lot's `kept` ones."""

    lots: Mapping[int, SetAside]
    kept: Mapping[int, int]
    last: complex | None

    @classmethod
    def of(
        cls,
        lots: Mapping[int, SetAside],
        fraction: float,
        order: Order | None,
        shared: Spool,
        folder: Path,
    ) -> "LastRows":
        counts = [count_rows(own.chunks) for own in lots.values()]
        kept, last = sum(counts) - round(sum(counts) * fraction), None
        if order and 0 < kept < sum(counts):
            with tempfile.TemporaryFile(dir=folder) as file:
                for own, count in zip(lots.values(), counts, strict=True):
                    for start in range(0, count, _MOMENTS_AT_ONCE):
                        size = min(_MOMENTS_AT_ONCE, count - start)
                        file.write(own.read_moments(shared, start, size).tobytes())
                file.flush()
                last = last_kept(np.memmap(file, np.complex128, "r+"), kept, order)
        starts = zip(lots, accumulate(counts, initial=0), strict=False)
        return cls(lots, {number: kept - start for number, start in starts}, last)

    def split(self, lot: int, waiting: Spool, shared: Spool) -> Split:
        own, done = self.lots[lot], 0
        for rows in waiting.windows(own.chunks):
            if self.last is None:
                yield rows, done + np.arange(len(rows)) >= self.kept[lot]
            else:
                yield rows, own.read_moments(shared, done, len(rows)) > self.last
            done += len(rows)


def last_kept(moments: Moments, kept: int, order: Order) -> complex:
    """Rows that tie stay together, on whichever side leaves nearer to `kept` rows.

    It reorders `moments` in place, so that they may stay on disk.
    """
    moments.partition(kept - 1)
    tie, before = moments[kept - 1], 0
    through, earlier = 0, np.complex128(-np.inf)
    for start in range(0, len(moments), _MOMENTS_AT_ONCE):
        own = moments[start : start + _MOMENTS_AT_ONCE]
        lower = own[own < tie]
        before, through = before + len(lower), through + int((own <= tie).sum())
        earlier = lower.max(initial=earlier)
    if not before and through == len(moments):
        raise InputError(
            f"Column {order.name!r} is {order.shown(complex(tie))} in every row, so none is the "
            "latest. Give --order-by another column."
        )
    keeps_tie = not before or (through < len(moments) and through - kept <= kept - before)
    return complex(tie if keeps_tie else earlier)
