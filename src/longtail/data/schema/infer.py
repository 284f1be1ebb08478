"""Chooses a schema from the first rows, and notes what a user should know about each column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import is_list, readable, to_text
from longtail.data.formats.cells import MISSING_ID, parse_numbers
from longtail.data.formats.libsvm import LibsvmSource
from longtail.data.formats.location import File
from longtail.data.formats.reading import Reading
from longtail.data.formats.units import without_unit
from longtail.data.schema.columns import Column, Role, Schema
from longtail.data.schema.labels import LabelReader, TwoClasses
from longtail.data.schema.roles import settle_column
from longtail.data.schema.sample import Cells, Sample, take_sample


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


def survey(
    paths: Sequence[File], reading: Reading, roles: Mapping[str, Role], labels: LabelReader | None
) -> Survey:
    """Looks at the first file that has rows. `roles` are the user's, and override inference."""
    sample = take_sample(paths, reading)
    source, label, targets = sample.source, None, None
    given = {names.find(name, source.names, source.origin): role for name, role in roles.items()}
    if labels:
        name = names.find(labels.label.name, source.names, source.origin)
        if given.setdefault(name, "ignored") != "ignored":
            raise InputError(f"{name!r} is the label, so it cannot be an input too.")
        label = labels.settled(replace(labels.label, name=name), sample.block)
        if isinstance(labels, TwoClasses):
            targets = type(labels)(label, learning=True).classes(sample.block)
    if isinstance(source, LibsvmSource):
        given |= {name: "weighted" for name in source.names[1:] if given.get(name) != "ignored"}
    elif _is_criteo(sample):
        given |= {name: "number" for name in source.names[1:14] if name not in given}

    studied = {
        name: _study(sample, name, given.get(name), reading, targets) for name in source.names
    }
    columns = tuple(column for column, _ in studied.values())
    return Survey(
        Schema(columns, (label,) if label else (), source.has_header),
        {name: finding for name, (_, finding) in studied.items()},
        source.origin,
        source.description,
        len(sample.block),
        next(iter(sample.left_out.examples), None),
        next(iter(sample.left_out.totals), None),
    )


def _is_criteo(sample: Sample) -> bool:
    source, columns = sample.source, sample.block.columns
    if source.has_header or len(source.names) != 40:
        return False
    ids = pa.concat_arrays([columns[name][:200] for name in source.names[14:]])
    return bool(pc.all(pc.match_substring_regex(ids, "^([0-9a-f]{8})?$")).as_py())


def _study(
    sample: Sample, name: str, role: Role | None, reading: Reading, targets: np.ndarray | None
) -> tuple[Column, Finding]:
    stored = sample.block.columns[name]
    if is_list(stored.type) and (role := role or _role_of_lists(stored.flatten())):
        return Column(name, "list" if role == "id" else role), Finding()
    if (text := to_text(stored)) is None:
        warning = None if role else f"is ignored, as values of type {stored.type} cannot be used."
        return Column(name, role or "ignored"), Finding(warning=warning)
    cells = Cells(text)
    column, warning = settle_column(sample, name, cells, role, reading)
    decimal = sample.block.decimals.get(name) or "."
    if targets is not None and _gives_away(column, cells, decimal, targets):
        warning = "gives the label away. Unless it is known beforehand, --ignore it."
    example = readable(text[cells.rows[0] :][:1])[0][:40] if len(cells.rows) else None
    return column, Finding(cells.distinct, 1 - len(cells.rows) / len(text), example, warning)


def _role_of_lists(items: pa.Array) -> Role | None:
    """Fractions are no ids, and nor is what has no text."""
    if pa.types.is_floating(items.type):
        values = items.to_numpy(zero_copy_only=False)
        return "list" if np.array_equal(values, np.floor(values), equal_nan=True) else None
    return None if to_text(items[:1]) is None else "list"


def _gives_away(column: Column, cells: Cells, decimal: str, targets: np.ndarray) -> bool:
    """Whether one column alone separates the classes."""
    positive, negative = np.flatnonzero(targets == 1), np.flatnonzero(targets == 0)
    if min(len(positive), len(negative)) < 20 or column.role == "ignored":
        return False
    ranked = [cells.ids == MISSING_ID]
    if column.role in ("number", "both"):
        numbers = parse_numbers(without_unit(cells.text, column.unit), decimal)[0]
        ranked.append(np.fmax(numbers, -np.inf))
    for values in ranked:
        ones, zeros = values[positive], values[negative]
        if ones.min() > zeros.max() or ones.max() < zeros.min():
            return True
    if cells.distinct >= len(cells.ids) / 20:
        return False
    return not pc.any(pc.is_in(cells.ids[positive], pa.array(cells.ids[negative]))).as_py()
