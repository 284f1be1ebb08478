"""Chooses the users and items that a bounded run keeps.

It goes by their events and not by their rows' usage, since every item that is drawn as a negative
is used at nearly every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.data.events import bags
from longtail.data.events.log import ACTIVE, EventLog
from longtail.data.events.reading import on_disk
from longtail.data.events.vocabulary import Vocabulary
from longtail.data.feed.hashing import scrambled
from longtail.data.formats.raw import Mask
from longtail.data.schema.rows import Bags, Int64s

LONGEST_HISTORY = 2048  # the most that any network reads


@dataclass(frozen=True, kw_only=True)
class LogBounds:
    admit_after: int | None
    forget_after: int | None
    max_rows: int | None
    step: int  # that ages are counted up to
    seed: int

    def cut_items(
        self,
        log: EventLog,
        marks: Sequence[Int64s],
        earlier: EventLog | None,
        listed: Sequence[Vocabulary],
        folder: Path,
    ) -> tuple[EventLog, list[Int64s]]:
        """From the catalogue and the histories. `marks` are places in each history, and follow.

        An item that was in the catalogue, or is `listed` in a joined file, stays there while it
        waits to be admitted.
        """
        is_refused, stays = self._refused(log, earlier), np.zeros(len(log.items), bool)
        for own in [*listed, *([earlier.items] if earlier else [])]:
            stays[log.items.find(own.ids)] = True
        popularity = np.where(is_refused, 0, log.popularity)
        stays = (stays | ~is_refused) & self._are_fresh(log.idle_items, len(log.items))
        stays = self._best(stays, popularity, _recency(log.idle_items, len(log.items)))
        if (learns := stays & ~is_refused).all():
            return log, list(marks)
        cut, marks = _chosen(log, lambda _, own: learns[log.items.find(own.values)], marks, folder)
        if not len(cut):
            raise InputError("No item was admitted, so no event is left. Lower --admit-after.")
        idle = None if log.idle_items is None else log.idle_items[stays]
        items = log.items.chosen(stays)
        return replace(cut, items=items, popularity=popularity[stays], idle_items=idle), marks

    def cut_users(self, log: EventLog, folder: Path) -> EventLog:
        """And the oldest events of a long history."""
        if not (self.forget_after or self.max_rows):
            return log
        lengths, stays = (
            np.diff(log.histories.offsets),
            self._are_fresh(log.idle_users, len(log.users)),
        )
        stays = self._best(stays, _recency(log.idle_users, len(log.users)), lengths)
        if stays.all() and lengths.max() <= LONGEST_HISTORY:
            return log

        def choose(group: slice, own: Bags) -> Mask:
            owners = bags.owners(own)
            is_late = own.offsets[1:][owners] - np.arange(len(owners)) <= LONGEST_HISTORY
            return np.asarray(stays[group][owners] & is_late)

        return _chosen(log, choose, [], folder)[0]

    def _refused(self, log: EventLog, earlier: EventLog | None) -> Mask:
        """Each event of an item that has no row gives it one chance."""
        waits = log.popularity > 0
        if earlier:
            waits[log.items.find(earlier.items.ids[earlier.popularity > 0])] = False
        key = np.random.default_rng([self.seed, self.step]).integers(1 << 62)
        draws = scrambled(scrambled(log.items.ids).view(np.int64) ^ key) / 2**64
        return np.asarray(waits & (draws < (1 - 1 / (self.admit_after or 1)) ** log.popularity))

    def _are_fresh(self, idle: Int64s | None, count: int) -> Mask:
        if idle is None or self.forget_after is None:
            return np.ones(count, bool)
        return np.asarray((idle == ACTIVE) | (self.step - idle < self.forget_after))

    def _best(self, stays: Mask, first: np.ndarray, second: np.ndarray) -> Mask:
        """At most `max_rows` of those that stay: by the greatest merits, then the lowest ids."""
        if self.max_rows is not None and stays.sum() > self.max_rows:
            stays[np.lexsort((-second, -first, ~stays))[self.max_rows :]] = False
        return stays


def _recency(idle: Int64s | None, count: int) -> Int64s:
    return np.zeros(count, np.int64) if idle is None else np.where(idle == ACTIVE, 1 << 62, idle)


def _chosen(
    log: EventLog, choose: Callable[[slice, Bags], Mask], marks: Sequence[Int64s], folder: Path
) -> tuple[EventLog, list[Int64s]]:
    """With only some events, and only the users who have any."""
    values, offsets, _ = log.histories
    history, end = on_disk(len(log), np.int64, folder), 0
    counts = np.stack([np.diff(offsets), *marks])
    for group in bags.groups(offsets):
        ends = offsets[group.start : group.stop + 1]
        own = Bags(values[ends[0] : ends[-1]], ends - ends[0])
        before, starts = bags.offsets_of(mask := choose(group, own)), own.offsets[:-1]
        counts[:, group] = before[starts + counts[:, group]] - before[starts]
        history[end : end + before[-1]] = own.values[mask]
        end += before[-1]
    stays = counts[0] > 0
    lengths, *moved = counts[:, stays].copy(order="C")
    cut = replace(
        log,
        users=log.users.chosen(stays),
        histories=Bags(history[:end], bags.offsets_of(lengths)),
        latest=log.latest[stays],
        moments=None,
        idle_users=None if log.idle_users is None else log.idle_users[stays],
    )
    return cut, moved
