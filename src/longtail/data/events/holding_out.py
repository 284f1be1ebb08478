"""Chooses how many of each user's events are trained on. The others, the latest, validate."""

from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.data.events import bags
from longtail.data.events.log import EventLog
from longtail.data.events.reading import on_disk
from longtail.data.feed.hashing import scrambled
from longtail.data.feed.holding_out import last_kept
from longtail.data.schema.order import Order
from longtail.data.schema.rows import Int64s

MOST_JUDGED = 1 << 15
"""Users. Each is set against every item after each epoch, and so many tell the epochs apart."""


def sampled(log: EventLog, places: Int64s, seed: int) -> Int64s:
    """As many of these users as are judged, ascending."""
    draws = scrambled(scrambled(log.users.ids[places]).view(np.int64) ^ np.int64(seed))
    return np.sort(places[draws.argsort()[:MOST_JUDGED]])


def kept_by_user(log: EventLog, fraction: float | None, seed: int) -> Int64s:
    """The users who are judged lose that share of their events, or else the last one."""
    kept = np.diff(log.histories.offsets).astype(np.int64)
    if fraction != 0:
        judged = sampled(log, np.flatnonzero(kept > 1), seed)
        lost = np.rint(kept[judged] * (fraction or 0)).astype(np.int64)
        kept[judged] -= lost.clip(1, kept[judged] - 1)
    return kept


def kept_until(log: EventLog, order: Order, given: str) -> Int64s:
    assert log.moments is not None
    kept = _up_to(log, order.cut(given))
    if kept.sum() in (0, len(log)):
        first, last = order.shown(complex(log.moments.min())), order.shown(log.latest.max())
        raise InputError(
            f"--valid-after {given} leaves no event to {'validate' if kept.any() else 'train'} on: "
            f"column {order.name!r} runs from {first} to {last}. Give a value between them."
        )
    return kept


def kept_but_latest(log: EventLog, order: Order, fraction: float, folder: Path) -> Int64s:
    """That share of all the events is held out."""
    if not 0 < (count := len(log) - round(len(log) * fraction)) < len(log):
        return kept_by_user(log, 0, 0)
    copy = on_disk(len(log), np.complex128, folder)
    copy[:] = log.moments
    return _up_to(log, last_kept(copy, count, order))


def _up_to(log: EventLog, last: complex) -> Int64s:
    assert log.moments is not None
    offsets, kept = log.histories.offsets, np.empty(len(log.users), np.int64)
    for group in bags.groups(offsets):
        starts = offsets[group]
        are_early = log.moments[starts[0] : offsets[group.stop]] <= last
        kept[group] = np.add.reduceat(are_early, starts - starts[0], dtype=np.int64)
    return kept
