"""Files that come later than a schema: whether they still fit it, and their joined rows."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.formats import names
from longtail.data.formats.files import no_rows
from longtail.data.formats.location import File, located
from longtail.data.formats.raw import BadRows, Fault, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.data.schema.columns import Join, Role, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.joined import JoinedRows, JoiningReader
from longtail.data.schema.order import Order
from longtail.data.schema.roles import INDEX_NAME
from longtail.data.schema.side_files import SideFiles, joins_served, with_newer_rows
from longtail.data.schema.side_tables import SideTable
from longtail.data.schema.targets import Targets

_START_OVER = "train from nothing, without --init"
_FEWEST_FAULTS = 2  # One is a bad row.


@dataclass(frozen=True)
class CheckedFiles:
    """What it takes to encode them, by the schema that `joined` has."""

    targets: Targets | None
    joined: JoinedRows  # with the newer rows merged in
    order: Order | None
    sides: Sequence[tuple[SideFiles, Join]]

    @property
    def schema(self) -> Schema:
        return self.joined.schema


def check_newer_files(
    paths: Sequence[File],
    reading: Reading,
    roles: Mapping[str, Role],
    targets: Targets | None,
    earlier: JoinedRows,
    *,
    joins: Sequence[str],
    order_by: str | None,
    folder: Path,
    progress: Progress,
) -> CheckedFiles:
    """Of `roles`, only the ignored columns matter: they may be new."""
    schema, keep = earlier.schema, [order_by] if order_by else []
    ignored = {names.key(name) for name, role in roles.items() if role == "ignored"}
    for path in paths:
        _check_names(path, reading, earlier, keep + (targets.names if targets else []), ignored)
    fragments = Encoder(schema, reading, targets, keep, joined=earlier).fragments(paths)
    blocks = (block for fragment in fragments for block in fragment.blocks() if len(block))
    if (block := next(blocks, None)) is None:
        raise no_rows(paths)
    _check_cells(block, reading, earlier, targets)
    order = None
    if order_by:
        formats = {own.name: own.date_format for own in schema.columns}
        known = schema.events.date_format if schema.events else formats.get(order_by)
        order = Order.of(block, order_by, reading.date_format or known)

    sides = [SideFiles.named(own, reading) for own in joins]
    served = [(side, join) for side in sides for join in _served(side, earlier, ignored)]
    layers = with_newer_rows(earlier, sides, progress, folder).tables
    tables = [[SideTable.merged(own, folder)] for own in layers]
    return CheckedFiles(targets, JoinedRows(schema, tables), order, served)


def _check_names(
    path: File, reading: Reading, joined: JoinedRows, needed: list[str], ignored: Collection[str]
) -> None:
    """Columns with no header go by position, and the encoder counts those."""
    schema, source = joined.schema, open_source(path, reading, joined.plan(()).columns + needed)
    if not (schema.has_header and source.has_header and source.names):
        return
    held = set(map(names.key, source.names))
    needed = JoiningReader(joined, reading).columns(source.names) + needed
    missing = [name for name in dict.fromkeys(needed) if names.key(name) not in held]
    known = [*(own.name for own in schema.columns), *needed, *located(path).incidental]
    # To recommend, any other column of the log is ignored in any case.
    new = [] if schema.events else _strangers(source.names, known, ignored)
    _refuse_changes(source.origin, missing, new)


def _served(side: SideFiles, joined: JoinedRows, ignored: Collection[str]) -> list[Join]:
    if not joined.schema.joins:
        return []  # `with_newer_rows` says why
    joins = list(joins_served(side, joined).values())
    known = [name for join in joins for name in (join.key, join.side_key, *join.side_columns)]
    source = side.first_source()
    _refuse_changes(source.origin, [], _strangers(source.names, known, ignored))
    return joins


def _strangers(present: Sequence[str], known: Sequence[str], ignored: Collection[str]) -> list[str]:
    keys = {*map(names.key, known), *ignored}
    return [n for n in present if names.key(n) not in keys and not re.fullmatch(INDEX_NAME, n)]


def _refuse_changes(origin: str, missing: Sequence[str], new: Sequence[str]) -> None:
    changes, remedies = [], []
    if missing:
        changes.append(f"lacks {names.listing(missing)}")
        remedies.append("add what it lacks")
    if new:
        changes.append(f"has {names.listing(new)}, which the run does not know")
        remedies.append("name what is new in --ignore")
    if changes:
        raise InputError(
            f"The columns have changed: {origin} {', and '.join(changes)}. To go on from the run, "
            f"{' and '.join(remedies)}. Or {_START_OVER}."
        )


def _check_cells(
    block: RawRows, reading: Reading, joined: JoinedRows, targets: Targets | None
) -> None:
    """--skip-bad-rows would else drop most of the rows, and train on the rest."""
    faults = JoiningReader(joined, reading).read(block, BadRows(skip=True))[1]
    faults += targets.renewed(learning=False).read(block)[1] if targets else []
    broken: dict[str, Fault] = {}
    for fault in faults:
        count = np.count_nonzero(fault.rows)
        if fault.column and count >= _FEWEST_FAULTS and 2 * count > len(block):
            broken.setdefault(fault.column, fault)
    if broken:
        first = next(iter(broken.values()))
        raise InputError(
            f"The columns have changed: most cells of {names.listing(list(broken))} can no longer "
            f"be read as the run reads them. Write them as they were, or {_START_OVER}. "
            f"The first: {block.describe(first, int(first.rows.argmax()))}"
        )
