"""A log that is read and split for training, as every rank sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.events import bags, holding_out
from longtail.data.events.log import EventLog, Files
from longtail.data.events.reading import listed_keys, read_events
from longtail.data.events.towers import TowerEncoder
from longtail.data.formats.files import find_files
from longtail.data.formats.raw import BadRows
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Role, Schema
from longtail.data.schema.infer import survey
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.scaling import with_scaling
from longtail.data.schema.side_files import SideFiles
from longtail.data.schema.side_tables import SideTable

_SCALING_SAMPLE = 1 << 16
_UNORDERED_SHARE = 0.1  # One event of a user's would be too few to tell epochs apart.


@dataclass(frozen=True, kw_only=True)
class EventInput:
    """What to read, and which events to hold out. The fields are as the flags."""

    files: Sequence[str]
    user: str
    item: str
    order_by: str | None
    join: Sequence[str]
    reading: Reading
    roles: Mapping[str, Role]
    bins: int
    valid: Sequence[str]
    valid_fraction: float | None
    valid_last: bool
    valid_after: str | None
    seed: int


@dataclass(frozen=True)
class SplitLog:
    log: EventLog
    joined: JoinedRows
    firsts: Int64s  # Each user's events before this are history, and never targets.
    kept: Int64s  # and those from this on are held out
    judged: Int64s  # the ids of the users who validate
    wanted: Bags  # and of their items

    @classmethod
    def restored(cls, files: Files, schema: Schema) -> "SplitLog":
        assert schema.events is not None
        tables = [[SideTable(files[f"j{at}"])] for at in range(len(schema.joins))]
        own, log = files["split"], EventLog.restored(files, schema.events)
        wanted = Bags(own["wanted"], own["wanted_offsets"])
        return cls(
            log, JoinedRows(schema, tables), own["firsts"], own["kept"], own["judged"], wanted
        )

    def files(self) -> Files:
        own = {name: getattr(self, name) for name in ("firsts", "kept", "judged")}
        own |= {"wanted": self.wanted.values, "wanted_offsets": self.wanted.offsets}
        joins = {f"j{at}": table.arrays for at, (table,) in enumerate(self.joined.tables)}
        return {**self.log.files(), **joins, "split": own}

    @property
    def schema(self) -> Schema:
        return self.joined.schema

    def repeated_share(self) -> float:
        """Of some users' events, those whose item the user had met before."""
        places = holding_out.sampled(self.log, np.arange(len(self.log.users)), 0)
        starts, stops = self.log.bounds(places)
        some = bags.spans(self.log.histories.values, np.maximum(starts, stops - 256), stops)
        return 1 - len(bags.distinct(some).values) / len(some.values)


def read_split(given: EventInput, folder: Path, progress: Progress) -> tuple[SplitLog, BadRows]:
    files, valid_files = find_files(given.files), find_files(given.valid)
    found = survey(
        files,
        given.reading,
        given.roles,
        None,
        bins=given.bins,
        joins=given.join,
        order_by=given.order_by,
        parties=(given.user, given.item),
        folder=folder,
        progress=progress,
    )
    found.announce(progress)
    schema, order = found.schema, found.order
    assert schema.events is not None
    log, bad_rows = read_events(files, schema, given.reading, order, folder, progress)
    for side, join in zip(given.join, schema.joins, strict=True):
        if join.key == schema.events.item:
            log = log.with_items(*listed_keys(SideFiles.named(side, given.reading), join))

    if order and given.valid_after is not None:
        kept = holding_out.kept_until(log, order, given.valid_after)
    elif order and given.valid_last:
        share = _UNORDERED_SHARE if given.valid_fraction is None else given.valid_fraction
        kept = holding_out.kept_but_latest(log, order, share, folder)
    else:
        fraction = 0 if valid_files else given.valid_fraction
        fraction = _UNORDERED_SHARE if fraction is None and not order else fraction
        kept = holding_out.kept_by_user(log, fraction, given.seed)
    if valid_files:
        later, others = read_events(valid_files, schema, given.reading, None, folder, progress)
        bad_rows.count, bad_rows.examples = (
            bad_rows.count + others.count,
            bad_rows.examples + others.examples,
        )
        judged, wanted = _judged_on(later, log, given.seed)
    else:
        judged, wanted = _held_out(log, kept, given.seed)
    _count_matches(log, found.joined, bad_rows)
    for note in bad_rows.notes():
        progress.note(note)

    events = replace(schema.events, user_type=log.users.type, item_type=log.items.type)
    schema = _scaled(replace(schema, events=events), log, found.joined, given.seed)
    joined = JoinedRows(schema, found.joined.tables)
    return SplitLog(log, joined, np.zeros_like(kept), kept, judged, wanted), bad_rows


def _held_out(log: EventLog, kept: Int64s, seed: int) -> tuple[Int64s, Bags]:
    """A user with nothing else could only be given popular items, which judges no model."""
    has_both = (kept > 0) & (kept < np.diff(log.histories.offsets))
    places = holding_out.sampled(log, np.flatnonzero(has_both), seed)
    starts, stops = log.bounds(places)
    return log.users.ids[places], bags.spans(log.histories.values, starts + kept[places], stops)


def _judged_on(later: EventLog, log: EventLog, seed: int) -> tuple[Int64s, Bags]:
    if not len(known := np.flatnonzero(log.users.find(later.users.ids) >= 0)):
        raise InputError(
            "No user of the --valid files has an event to train on. Give later events of the same "
            "users, spelt alike."
        )
    users = later.users.ids[holding_out.sampled(later, known, seed)]
    return users, later.histories_of(users)


def _count_matches(log: EventLog, joined: JoinedRows, bad_rows: BadRows) -> None:
    events = joined.schema.events
    assert events is not None
    counts = {
        events.user: (log.users.ids, np.diff(log.histories.offsets)),
        events.item: (log.items.ids, log.popularity),
    }
    for join, (table,) in zip(joined.schema.joins, joined.tables, strict=True):
        if join.key in counts:
            ids, rows = counts[join.key]
            bad_rows.joined[join.name] = len(log)
            bad_rows.unmatched[join.name] = int(rows[table.find(ids) == 0].sum())


def _scaled(schema: Schema, log: EventLog, joined: JoinedRows, seed: int) -> Schema:
    """Each tower's numbers are measured on a sample of its users, or of its items."""
    assert schema.events is not None
    rng, columns = np.random.default_rng(seed), {own.name: own for own in schema.columns}
    for key, ids in ((schema.events.user, log.users.ids), (schema.events.item, log.items.ids)):
        encoder = TowerEncoder(joined, key)
        sample = encoder.rows(rng.choice(ids, min(len(ids), _SCALING_SAMPLE), replace=False))
        columns |= {own.name: own for own in with_scaling(encoder.schema, sample.numbers()).columns}
    return replace(schema, columns=tuple(columns.values()))
