"""Each user's history. A run stores it as two files, whose rows ascend by id:

    users   ids, spellings, latest [users, 2] (the last event's moment), history (items' ids)
    items   ids, spellings, popularity (its events)

After --init, popularity has faded, and both have `idle`: the model's steps at the end of the last
run in which each had an event, or -1 for this run.

Row `i` of a jagged array `a` is `a[a_offsets[i] : a_offsets[i + 1]]`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from longtail.data.events.bags import are_in, chosen, followed_by, owners, spans
from longtail.data.events.vocabulary import Vocabulary
from longtail.data.schema.columns import Events
from longtail.data.schema.order import Moments
from longtail.data.schema.rows import Bags, Int64s

USERS, ITEMS = "users", "items"
ACTIVE = -1

Files = Mapping[str, Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class EventLog:
    users: Vocabulary
    items: Vocabulary
    histories: Bags  # by a user's place, the oldest event first
    latest: Moments  # by a user's place
    popularity: np.ndarray  # by an item's place
    moments: Moments | None = None  # of every event. A run does not keep them.
    idle_users: Int64s | None = None
    idle_items: Int64s | None = None

    @classmethod
    def restored(cls, files: Files, events: Events) -> "EventLog":
        """Raises `ValueError` or `KeyError` if the arrays do not fit each other."""
        users, items = files[USERS], files[ITEMS]
        log = cls(
            Vocabulary.restored(users, events.user_type),
            Vocabulary.restored(items, events.item_type),
            Bags(users["history"], users["history_offsets"]),
            users["latest"].view(np.complex128)[:, 0],
            items["popularity"],
            idle_users=users.get("idle"),
            idle_items=items.get("idle"),
        )
        offsets = log.histories.offsets
        sizes = len(offsets) - 1, len(log.latest), len(log.popularity), offsets[-1]
        is_ragged = any(
            len(own.get("idle", own["ids"])) != len(own["ids"]) for own in (users, items)
        )
        if is_ragged or sizes != (len(log.users), len(log.users), len(log.items), len(log)):
            raise ValueError("its arrays differ in length")
        return log

    def files(self) -> Files:
        users = {
            "history": self.histories.values,
            "history_offsets": self.histories.offsets,
            "latest": self.latest.view(np.float64).reshape(-1, 2),
        }
        items = {"popularity": self.popularity}
        for arrays, idle in ((users, self.idle_users), (items, self.idle_items)):
            arrays |= {} if idle is None else {"idle": idle}
        return {USERS: self.users.arrays() | users, ITEMS: self.items.arrays() | items}

    def __len__(self) -> int:
        return len(self.histories.values)

    def with_items(self, *others: Vocabulary) -> "EventLog":
        """Items that nobody has met yet."""
        if not others:
            return self
        items = Vocabulary.merged([self.items, *others])
        popularity = np.zeros(len(items), self.popularity.dtype)
        popularity[items.find(self.items.ids)] = self.popularity
        return replace(self, items=items, popularity=popularity, idle_items=None)

    def histories_of(self, users: Int64s, newer: "EventLog | None" = None) -> Bags:
        """By their ids. `newer` events follow, less those that only repeat what this log has."""
        places = self.users.find(users)
        known = spans(self.histories.values, *self.bounds(places))
        if newer is None:
            return known
        assert newer.moments is not None
        bounds = newer.bounds(newer.users.find(users))
        added, moments = spans(newer.histories.values, *bounds), spans(newer.moments, *bounds)
        is_repeat = moments.values <= self.latest[places][owners(added)]
        if is_repeat.any():
            early = chosen(added, is_repeat)
            theirs = chosen(known, (np.diff(early.offsets) > 0)[owners(known)])
            is_repeat[np.flatnonzero(is_repeat)] = are_in(early, theirs)
        return followed_by(known, chosen(added, ~is_repeat))

    def bounds(self, places: Int64s) -> tuple[Int64s, Int64s]:
        """Where these users' events start and stop. Place -1 has none."""
        offsets = self.histories.offsets
        starts = np.where(places < 0, 0, offsets[places])
        return starts, offsets[places + 1].astype(np.int64)
