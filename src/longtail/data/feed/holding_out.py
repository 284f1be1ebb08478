"""Chooses the rows that are held out: the last, the latest, or those after a value."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.data.feed.spool import Spool, SpoolWriter, count_rows
from longtail.data.formats.raw import Mask
from longtail.data.schema.encode import Encoded
from longtail.data.schema.order import Moments, Order
from longtail.data.schema.rows import EncodedRows, RecordLayout

Split = Iterator[tuple[EncodedRows, Mask]]
"""The rows, and which of them are held out."""

_MOMENTS_AT_ONCE = 1 << 20


class Cut:
    """Holds out the rows after a value, as they come."""

    def __init__(self, order: Order, given: str) -> None:
        self._order, self._given, self._last = order, given, order.cut(given)
        self._kept = self._held = 0
        self._ends: Moments = np.empty(0, np.complex128)

    @property
    def has_both_sides(self) -> bool:
        return bool(self._kept and self._held)

    def split(self, source: Iterable[Encoded]) -> Split:
        for part in source:
            assert part.moments is not None
            held, seen = part.moments > self._last, np.concatenate([self._ends, part.moments])
            self._kept, self._held = self._kept + (~held).sum(), self._held + held.sum()
            self._ends = np.array([seen.min(), seen.max()]) if len(seen) else seen
            yield part.rows, held

    def check(self) -> None:
        if len(self._ends) and not self.has_both_sides:
            first, last = map(self._order.shown, self._ends.tolist())
            raise InputError(
                f"--valid-after {self._given} leaves no row to "
                f"{'validate' if self._kept else 'train'} on: column {self._order.name!r} runs "
                f"from {first} to {last}. Give a value between them."
            )


def last_rows(
    source: Iterable[Encoded],
    fraction: float,
    order: Order | None,
    layout: RecordLayout,
    folder: Path,
) -> Split:
    """By `order`, or else as they come. They wait on disk, since only the end shows which."""
    with closing(Spool(folder, layout)) as waiting, tempfile.TemporaryFile(dir=folder) as file:
        writer = SpoolWriter(waiting, None)
        with tempfile.TemporaryFile(dir=folder) as copy:
            for part in source:
                writer.add(part.rows)
                if part.moments is not None:
                    file.write(part.moments.tobytes())
                    copy.write(part.moments.tobytes())
            chunks = writer.take()
            count = count_rows(chunks)
            kept, last = count - round(count * fraction), None
            if order and 0 < kept < count:
                copy.flush()
                last = last_kept(np.memmap(copy, np.complex128, "r+"), kept, order)
        file.seek(0)
        for rows in waiting.windows(chunks):
            if last is None:
                yield rows, np.arange(len(rows)) >= kept
            else:
                yield rows, np.frombuffer(file.read(16 * len(rows)), np.complex128) > last
            kept -= len(rows)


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
