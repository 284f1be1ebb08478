"""A run's log, brought up to date with newer events. They pass through memory in groups."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.data.events import bags
from longtail.data.events.batches import popularity
from longtail.data.events.log import ACTIVE, EventLog
from longtail.data.events.reading import on_disk
from longtail.data.events.vocabulary import Vocabulary
from longtail.data.schema.rows import Bags, Int64s

_MOST_FADING = 20  # so that an item which was met keeps some popularity


@dataclass(frozen=True)
class MergedLog:
    log: EventLog
    firsts: Int64s  # of each user's new events
    repeats: int  # of the newer events, those that the run had


def merged(earlier: EventLog, step: int, newer: EventLog, folder: Path) -> MergedLog:
    """`earlier` is that of a model which has taken so many steps."""
    users, items = (
        Vocabulary.merged([earlier.users, newer.users]),
        Vocabulary.merged([earlier.items, newer.items]),
    )
    firsts, given = (
        _spread(np.diff(own.histories.offsets), own.users, users) for own in (earlier, newer)
    )
    history, end = on_disk(len(earlier) + len(newer), np.int64, folder), 0
    lengths = np.empty(len(users), np.int64)
    for group in bags.groups(bags.offsets_of(firsts + given)):
        values, offsets, _ = earlier.histories_of(users.ids[group], newer)
        history[end : end + len(values)], lengths[group] = values, np.diff(offsets)
        end += len(values)

    latest = (_spread(own.latest, own.users, users, -np.inf) for own in (earlier, newer))
    # Each new event takes the place of an old one, so the counts are of about as many events as
    # the first run had, and a small update changes them little.
    fading = (end - len(earlier)) / max(earlier.popularity.sum(), 1)
    faded = earlier.popularity * math.exp(-min(fading, _MOST_FADING))
    log = EventLog(
        users,
        items,
        Bags(history[:end], bags.offsets_of(lengths)),
        np.maximum(*latest),
        _spread(faded, earlier.items, items),
        idle_users=_idle(earlier.idle_users, earlier.users, step, newer.users, users),
        idle_items=_idle(earlier.idle_items, earlier.items, step, newer.items, items),
    )
    log.popularity[:] += popularity(log, firsts, lengths)
    repeats = len(earlier) + len(newer) - end
    if repeats == len(newer):  # With nothing new, the user can only mean to go over these again.
        firsts = (lengths - given).clip(0)
    return MergedLog(log, firsts, repeats)


def _spread(values: np.ndarray, own: Vocabulary, whole: Vocabulary, rest: float = 0) -> np.ndarray:
    """From the places of `own` to those of `whole`."""
    spread = np.full(len(whole), rest, values.dtype)
    spread[whole.find(own.ids)] = values
    return spread


def _idle(
    since: Int64s | None, earlier: Vocabulary, step: int, newer: Vocabulary, whole: Vocabulary
) -> Int64s:
    since = np.full(len(earlier), ACTIVE) if since is None else since
    since = _spread(np.where(since == ACTIVE, step, since), earlier, whole)
    since[whole.find(newer.ids)] = ACTIVE
    return since
