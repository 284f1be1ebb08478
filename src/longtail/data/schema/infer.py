"""Chooses a schema from the first rows, and notes what a user should know about each column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.formats import names
from longtail.data.formats.arrays import is_list, plain, readable, to_text
from longtail.data.formats.cells import hash_bytes
from longtail.data.formats.libsvm import LibsvmSource
from longtail.data.formats.location import File
from longtail.data.formats.raw import are_nearly_all, unmatched_note
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import BINS, READING_VERSION, Column, Role, Schema
from longtail.data.schema.doubts import Doubts, rehearse
from longtail.data.schema.events import event_roles, find_events
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.joined_sample import Matches, check_log_columns, joined_sample
from longtail.data.schema.order import Order
from longtail.data.schema.refining import is_binary, refined_column
from longtail.data.schema.roles import settle_column, unless_unique
from longtail.data.schema.sample import Cells, Sample, take_sample
from longtail.data.schema.sequences import ROLES_WITH_IDS, as_sequences, find_sequences
from longtail.data.schema.side_files import SideFiles, encode_joins
from longtail.data.schema.targets import TargetChooser, Targets
from longtail.data.schema.vectors import infer_vector, named_vector


@dataclass(frozen=True)
class Finding:
    """What the first rows show of one column."""

    distinct: int | None = None
    missing: float | None = None
    example: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Survey:
    schema: Schema
    findings: Mapping[str, Finding]
    origin: str  # of the rows
    description: str
    rows: int  # that were looked at
    bad_row: str | None  # the first of them that has too few or too many fields
    totals_row: str | None  # where one was left out
    doubts: Doubts
    targets: Targets | None
    joined: JoinedRows
    matches: Mapping[str, Matches]  # by join
    order: Order | None

    @property
    def warnings(self) -> list[str]:
        found = self.findings.items()
        warnings = [f"Warning: column {name!r} {own.warning}" for name, own in found if own.warning]
        counts = ((join, own.unmatched, own.rows) for join, own in self.matches.items())
        return [unmatched_note(*own) for own in counts if are_nearly_all(*own[1:])] + warnings

    def announce(self, progress: Progress) -> None:
        """Says how the columns are read, and raises what would stop training."""
        schema, by_role = self.schema, dict[str, list[str]]()
        for column in schema.columns:
            if column.name not in schema.target_roles:
                by_role.setdefault(schema.event_roles.get(column.name, column.role), []).append(
                    column.name
                )
        for role, columns in by_role.items():
            progress.note(f"{role.capitalize()}: {names.listing(columns)}")
        for warning in self.warnings + self.doubts.notes:
            progress.note(warning)
        if self.doubts.problems:
            raise InputError(self.doubts.problems[0])


def survey(
    paths: Sequence[File],
    reading: Reading,
    roles: Mapping[str, Role],
    choose_targets: TargetChooser | None,
    *,
    bins: int = BINS,
    reading_version: int = READING_VERSION,
    joins: Sequence[str] = (),
    order_by: str | None = None,
    parties: tuple[str, str] | None = None,
    folder: Path | None = None,
    progress: Progress | None = None,
) -> Survey:
    """Looks at the first file that has rows. `roles` are the user's, and override inference.

    It also encodes all the rows of the files that it `joins`, into temporary files in `folder`.
    With `parties`, the columns of users and of items, the files are a log of events.
    """
    sample, sides = take_sample(paths, reading), [SideFiles.named(own, reading) for own in joins]
    sample, made, matches = joined_sample(sample, sides)
    present = list(sample.block.columns)
    source, schema = sample.source, Schema((), (), sample.source.has_header, bins, reading_version)
    schema = replace(schema, joins=made)
    shares = find_sequences(roles, present, source.origin)
    roles = {name: role for name, role in roles.items() if role != "sequence"}
    if twice := shares.keys() & names.find_each(roles, present, source.origin):
        raise InputError(f"Column {min(twice)!r} is in --sequences too. Give it one role.")
    roles |= dict.fromkeys(shares, "list")
    given: dict[str, Role] = dict(
        zip(names.find_each(roles, present, source.origin), roles.values(), strict=True)
    )
    if targets := choose_targets(sample.block, present) if choose_targets else None:
        schema = replace(schema, labels=targets.labels, weight=targets.weight)
    for name, kind in schema.target_roles.items():
        if given.setdefault(name, "ignored") != "ignored":
            raise InputError(f"{name!r} is the {kind}, so it cannot be an input too.")
    order_by = order_by and names.find(order_by, present, source.origin)
    check_log_columns(schema, order_by)
    if parties:
        schema = replace(schema, events=find_events(schema, present, parties, order_by, sample))
        given |= event_roles(schema, present, given)
    if isinstance(source, LibsvmSource):
        given |= {name: "weighted" for name in source.names[1:] if given.get(name) != "ignored"}
    elif _is_criteo(sample):
        given |= {name: "number" for name in source.names[1:14] if name not in given}

    studied = {
        name: _study(sample, name, given.get(name), reading, schema.is_legacy) for name in present
    }
    order = None
    if order_by:
        column, finding = studied[order_by]
        order = Order.of(sample.block, order_by, reading.date_format or column.date_format)
        if schema.events:
            schema = replace(schema, events=replace(schema.events, date_format=order.date_format))
        # Later rows have none of its values, but they have the same hours and weekdays.
        if schema.events or (order_by not in given and column.role != "time"):
            studied[order_by] = Column(order_by, "ignored"), replace(finding, warning=None)
    for name in filter(None, shares.values()):
        if name not in given and studied[name][0].role not in ROLES_WITH_IDS:
            studied[name] = _study(sample, name, "id", reading, schema.is_legacy)
    schema = replace(schema, columns=as_sequences([own for own, _ in studied.values()], shares))
    findings = {name: finding for name, (_, finding) in studied.items()}
    doubts, joined = rehearse(
        sample,
        schema,
        reading,
        targets and targets.renewed(learning=True),
        order,
        partial(encode_joins, sides, schema, folder, progress or Progress()),
    )
    for name, doubt in [*_second_keys(schema, findings, matches, given), *doubts.leaks.items()]:
        warning = " It also ".join(filter(None, [findings[name].warning, doubt]))
        findings[name] = replace(findings[name], warning=warning)
    return Survey(
        schema,
        findings,
        source.origin,
        source.description,
        len(sample.block),
        next(iter(sample.left_out.examples), None),
        next(iter(sample.left_out.totals), None),
        doubts,
        targets,
        joined,
        matches,
        order,
    )


def _second_keys(
    schema: Schema,
    findings: Mapping[str, Finding],
    matches: Mapping[str, Matches],
    given: Mapping[str, Role],
) -> Iterator[tuple[str, str]]:
    """A joined title is an input, as in a file that was joined beforehand, but a useless one."""
    roles = {column.name: column.role for column in schema.columns}
    for join in schema.joins:
        keys = matches[join.name].keys
        for name in join.columns if keys >= 100 and roles[join.key] in ("id", "both") else ():
            is_id = roles[name] == "id" and name not in given
            if is_id and (findings[name].distinct or 0) >= 0.99 * keys:
                yield name, f"says no more than {join.key!r} does. To save a table, --ignore it."


def _is_criteo(sample: Sample) -> bool:
    source, columns = sample.source, sample.block.columns
    if source.has_header or len(source.names) != 40:
        return False
    ids = pa.concat_arrays([columns[name][:200] for name in source.names[14:]])
    return bool(pc.all(pc.match_substring_regex(ids, "^([0-9a-f]{8})?$")).as_py())


def _study(
    sample: Sample, name: str, role: Role | None, reading: Reading, is_legacy: bool
) -> tuple[Column, Finding]:
    stored, warning = sample.block.columns[name], None
    if role == "vector":
        return named_vector(sample.block, name), Finding()
    if is_list(stored.type):
        if not (role or is_legacy) and (found := infer_vector(sample.block, name, stored)):
            return found[0], Finding(warning=found[1])
        if role := role or _role_of_lists(stored.flatten()):
            are_bytes = not is_legacy and is_binary(plain(stored.flatten()))
            return Column(name, "list" if role == "id" else role, is_binary=are_bytes), Finding()
    if (text := to_text(stored)) is None:
        warning = None if role else f"is ignored, as values of type {stored.type} cannot be used."
        return Column(name, role or "ignored"), Finding(warning=warning)
    if is_legacy:
        column, warning = settle_column(sample, name, cells := Cells(text), role, reading)
    elif role in (None, "id") and is_binary(stored):
        column, cells = Column(name, "id", is_binary=True), Cells(text, hash_bytes(text))
    else:
        column, warning = refined_column(sample, name, cells := Cells(text), role, reading)
    if role is None and (is_legacy or column.is_binary):
        column, warning = unless_unique(column, warning, cells)
    example = readable(text[cells.rows[0] :][:1])[0][:40] if len(cells.rows) else None
    return column, Finding(cells.distinct, 1 - len(cells.rows) / len(text), example, warning)


def _role_of_lists(items: pa.Array) -> Role | None:
    """Fractions are no ids, and nor is what has no text."""
    if pa.types.is_floating(items.type):
        values = items.to_numpy(zero_copy_only=False)
        return "list" if np.array_equal(values, np.floor(values), equal_nan=True) else None
    return None if to_text(items[:1]) is None else "list"
