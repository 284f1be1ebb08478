"""A log that is read and split for training, as every rank sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.events import bags, holding_out
from longtail.data.events.bounding import LogBounds
from longtail.data.events.log import USERS, EventLog, Files
from longtail.data.events.merging import merged
from longtail.data.events.reading import listed_keys, read_events
from longtail.data.events.towers import TowerEncoder
from longtail.data.formats.files import find_files
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Role, Schema
from longtail.data.schema.infer import survey
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.newer_files import CheckedFiles, check_newer_files
from longtail.data.schema.order import Order
from longtail.data.schema.rows import Bags, Int64s
from longtail.data.schema.scaling import with_scaling
from longtail.data.schema.side_files import SideFiles
from longtail.data.schema.side_tables import SideTable

_SCALING_SAMPLE, _ITEMS_TO_JUDGE = 1 << 16, 20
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
    admit_after: int | None = None
    forget_after: int | None = None
    max_rows: int | None = None


@dataclass(frozen=True)
class EarlierLog:
    """What a run kept of its input, and how far it got."""

    log: EventLog
    joined: JoinedRows
    steps: int
    batch_size: int


@dataclass(frozen=True)
class SplitLog:
    log: EventLog
    joined: JoinedRows
    firsts: Int64s  # Each user's events before this are history, and never targets.
    kept: Int64s  # and those from this on are held out
    judged: Int64s  # the ids of the users who validate
    wanted: Bags  # and of their items
    stored: EventLog  # what the run keeps: `log`, less any users and events that bounds cut

    @classmethod
    def restored(cls, files: Files, schema: Schema) -> "SplitLog":
        assert schema.events is not None
        tables = [[SideTable(files[f"j{at}"])] for at in range(len(schema.joins))]
        own, log = files["split"], EventLog.restored(files, schema.events)
        wanted = Bags(own["wanted"], own["wanted_offsets"])
        marks = own["firsts"], own["kept"], own["judged"]
        stored = {**files, USERS: files.get("stored", files[USERS])}
        return cls(
            log,
            JoinedRows(schema, tables),
            *marks,
            wanted,
            EventLog.restored(stored, schema.events),
        )

    def files(self) -> Files:
        own = {name: getattr(self, name) for name in ("firsts", "kept", "judged")}
        own |= {"wanted": self.wanted.values, "wanted_offsets": self.wanted.offsets}
        joins = {f"j{at}": table.arrays for at, (table,) in enumerate(self.joined.tables)}
        stored = {} if self.stored is self.log else {"stored": self.stored.files()[USERS]}
        return {**self.log.files(), **joins, "split": own, **stored}

    @property
    def schema(self) -> Schema:
        return self.joined.schema

    def repeated_share(self) -> float:
        """Of some users' events, those whose item the user had met before."""
        places = holding_out.sampled(self.log, np.arange(len(self.log.users)), 0)
        starts, stops = self.log.bounds(places)
        some = bags.spans(self.log.histories.values, np.maximum(starts, stops - 256), stops)
        return 1 - len(bags.distinct(some).values) / len(some.values)


def read_split(
    given: EventInput, folder: Path, progress: Progress, earlier: EarlierLog | None = None
) -> tuple[SplitLog, BadRows]:
    """With an `earlier` log, the files' events follow its own, and only they are targets."""
    files, valid_files = find_files(given.files), find_files(given.valid)
    found = _surveyed(files, given, earlier, folder, progress)
    schema, order = found.schema, found.order
    assert schema.events is not None
    log, bad_rows = read_events(files, schema, given.reading, order, folder, progress)
    sides = [(side, join) for side, join in found.sides if join.key == schema.events.item]
    log = log.with_items(*(listed := [own for pair in sides for own in listed_keys(*pair)]))
    _count_matches(log, found.joined, bad_rows)

    kept = _kept(log, order, given, folder)
    firsts, step = np.zeros_like(kept), 0
    if earlier:
        step = earlier.steps + -(-len(log) // earlier.batch_size)
        log, firsts, kept = _after(earlier, log, kept, folder, progress)
    limits = {name: getattr(given, name) for name in ("admit_after", "forget_after", "max_rows")}
    bounds = LogBounds(**limits, step=step, seed=given.seed)
    if any(limits.values()):
        before = earlier.log if earlier else None
        log, (firsts, kept) = bounds.cut_items(log, [firsts, kept], before, listed, folder)

    if valid_files:
        later, others = read_events(valid_files, schema, given.reading, None, folder, progress)
        bad_rows.count, bad_rows.examples = (
            bad_rows.count + others.count,
            bad_rows.examples + others.examples,
        )
        judged, wanted = _judged_on(later, log, given.seed)
    else:
        judged, wanted = _held_out(log, kept, given.seed)
    for note in bad_rows.notes():
        progress.note(note)

    if not earlier:
        events = replace(schema.events, user_type=log.users.type, item_type=log.items.type)
        schema = _scaled(replace(schema, events=events), log, found.joined, given.seed)
    joined, stored = JoinedRows(schema, found.joined.tables), bounds.cut_users(log, folder)
    return SplitLog(log, joined, firsts, kept, judged, wanted, stored), bad_rows


def _surveyed(
    files: Sequence[File],
    given: EventInput,
    earlier: EarlierLog | None,
    folder: Path,
    progress: Progress,
) -> CheckedFiles:
    inputs = files, given.reading, given.roles, None
    both: Any = {"joins": given.join, "order_by": given.order_by, "folder": folder}
    if earlier:
        return check_newer_files(*inputs, earlier.joined, **both, progress=progress)
    parties = given.user, given.item
    found = survey(*inputs, bins=given.bins, parties=parties, **both, progress=progress)
    found.announce(progress)
    sides = [SideFiles.named(side, given.reading) for side in given.join]
    pairs = list(zip(sides, found.schema.joins, strict=True))
    return CheckedFiles(None, found.joined, found.order, pairs)


def _kept(log: EventLog, order: Order | None, given: EventInput, folder: Path) -> Int64s:
    if order and given.valid_after is not None:
        return holding_out.kept_until(log, order, given.valid_after)
    if order and given.valid_last:
        share = _UNORDERED_SHARE if given.valid_fraction is None else given.valid_fraction
        return holding_out.kept_but_latest(log, order, share, folder)
    fraction = 0 if given.valid else given.valid_fraction
    fraction = _UNORDERED_SHARE if fraction is None and not order else fraction
    return holding_out.kept_by_user(log, fraction, given.seed)


def _after(
    earlier: EarlierLog, newer: EventLog, kept: Int64s, folder: Path, progress: Progress
) -> tuple[EventLog, Int64s, Int64s]:
    """Both logs as one, with its `firsts` and `kept`. Each user loses as many events as before."""
    if len(newer.items) >= _ITEMS_TO_JUDGE and (earlier.log.items.find(newer.items.ids) < 0).all():
        progress.note(
            "Warning: the run knows none of these items. Unless they are all new, spell them as "
            "its files did."
        )
    both = merged(earlier.log, earlier.steps, newer, folder)
    if both.repeats == len(newer):
        progress.note("Warning: the run has all of these events already. It goes over them again.")
    elif both.repeats:
        progress.note(f"Left out {both.repeats:,} events that the run has already.")
    ends = np.diff(both.log.histories.offsets)
    ends[both.log.users.find(newer.users.ids)] -= np.diff(newer.histories.offsets) - kept
    return both.log, both.firsts, np.maximum(ends, both.firsts)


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
