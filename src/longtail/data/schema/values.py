"""A block's input columns to ids and numbers, with the rows that fail."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.data.formats.arrays import flags
from longtail.data.formats.cells import parse_id_columns, parse_ids, parse_number_columns
from longtail.data.formats.raw import BadRows, Fault, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.records import TextColumns
from longtail.data.schema.columns import Column, Feature, Schema
from longtail.data.schema.convert import cell_fault, text_of, to_floats
from longtail.data.schema.ids import IdReader
from longtail.data.schema.rows import Bags, Float32s, Int64s, RecordLayout
from longtail.data.schema.sequences import last_ids
from longtail.data.schema.times import hours_and_weekdays, likelier_format, to_seconds
from longtail.data.schema.vectors import to_vectors


class Values(NamedTuple):
    singles: Int64s  # [features that have one id, rows]
    numbers: Float32s  # [numbers and then the vectors' numbers, rows]
    lists: list[Bags]


@dataclass(frozen=True)
class Subset:
    """Some of a schema's inputs, and where their values lie among those of all."""

    inputs: list[Column]
    singles: list[Feature]
    numbers: list[Column]
    single_places: Int64s
    number_places: Int64s
    list_places: list[int]

    @classmethod
    def of(cls, schema: Schema, names: Container[str] | None = None) -> "Subset":
        inputs = [own for own in schema.inputs if names is None or own.name in names]
        chosen, layout, features = (
            {own.name for own in inputs},
            RecordLayout.of(schema),
            schema.features,
        )
        singles = [features[at] for at in layout.singles if features[at].kind != "missing"]
        has_numbers = [own.name in chosen for own in schema.numbers + schema.vectors]
        widths = np.array(
            [1] * len(schema.numbers) + [own.width for own in schema.vectors], np.int64
        )
        return cls(
            inputs,
            [own for own in singles if own.column.name in chosen],
            [own for own in schema.numbers if own.name in chosen],
            np.flatnonzero([own.column.name in chosen for own in singles]),
            np.flatnonzero(np.repeat(has_numbers, widths)),
            [at for at, own in enumerate(layout.jagged) if features[own].column.name in chosen],
        )


class ValueReader:
    def __init__(self, schema: Schema, reading: Reading) -> None:
        self._is_legacy, self._reading = schema.is_legacy, reading
        self._ids = IdReader(schema.is_legacy)
        self._date_formats: dict[tuple[str, str], str] = {}  # that files have shown, by column

    def read(self, block: RawRows, subset: Subset, bad_rows: BadRows) -> tuple[Values, list[Fault]]:
        singles = np.empty((len(subset.singles), len(block)), np.int64)
        numbers = np.empty((len(subset.number_places), len(block)), np.float32)
        found = _read_numbers(block, subset, numbers)
        found |= self._read_singles(block, subset, singles, bad_rows)
        faults, lists, at = [], [], len(subset.numbers)
        for column in subset.inputs:
            if column.role in ("list", "sequence", "weighted"):
                bags, found[column.name] = self._ids.lists(block, column, bad_rows.rounded)
                lists.append(last_ids(bags) if column.role == "sequence" else bags)
            elif column.role == "vector":
                vectors, vector_faults = to_vectors(block, column)
                numbers[at : at + column.width], at = vectors.T, at + column.width
                faults += vector_faults
            if column.name in found:
                faults.append(_but_placeholders(block, column, found[column.name]))
        for ids, feature in zip(singles, subset.singles, strict=True):
            if heading := feature.column.heading:
                rows = ids == parse_ids(pa.array([heading]))[0]
                problem = (
                    "is not a number. Take a row of units out, or name the column in --sparse."
                )
                faults.append(cell_fault(block, feature.column.name, rows, problem))
        return Values(singles, numbers, lists), faults

    def _read_singles(
        self, block: RawRows, subset: Subset, singles: Int64s, bad_rows: BadRows
    ) -> dict[str, Fault]:
        left = [feature.column.name for feature in subset.singles]
        if isinstance(block.columns, TextColumns):
            left = parse_id_columns(block.columns, left, singles)
        faults, wanted = {}, set(left)
        for index, feature in enumerate(subset.singles):
            name = feature.column.name
            if feature.kind == "hour":
                seconds, faults[name] = self._read_times(block, feature.column, bad_rows.skip)
                singles[index : index + 2] = hours_and_weekdays(seconds)
            elif feature.kind == "id" and name in wanted:
                singles[index], faults[name] = self._ids.singles(
                    block, feature.column, bad_rows.rounded
                )
        return faults

    def _read_times(self, block: RawRows, column: Column, skips: bool) -> tuple[np.ndarray, Fault]:
        name, key = column.name, (block.origin, column.name)
        known = self._reading.date_format or column.date_format or self._date_formats.get(key)
        seconds, fault = to_seconds(block, name, known)
        # The first release skipped these rows, and its unfinished runs must get the same ones.
        if known or not fault.rows.any() or (self._is_legacy and skips):
            return seconds, fault
        first = block.first_block() if block.first_block else None
        if found := (likelier_format(first, name) if first else None) or likelier_format(
            block, name
        ):
            self._date_formats[key] = found
        return to_seconds(block, name, found)


def _read_numbers(block: RawRows, subset: Subset, numbers: Float32s) -> dict[str, Fault]:
    left = {column.name for column in subset.numbers}
    if isinstance(block.columns, TextColumns):
        marks = {c.name: block.decimals.get(c.name, ".") for c in subset.numbers}
        left = {name for name, mark in marks.items() if mark is None}
        usable = [mark or "." for mark in marks.values()]
        left.update(parse_number_columns(block.columns, list(marks), usable, numbers))
    faults = {}
    for index, column in enumerate(subset.numbers):
        if column.name in left:
            numbers[index], fault = to_floats(block, column.name, column.unit)
            if column.role == "number":  # where both are read, a cell need only be an id
                faults[column.name] = fault
    return faults


def _but_placeholders(block: RawRows, column: Column, fault: Fault) -> Fault:
    if not (column.placeholders and fault.rows.any()):
        return fault
    text = pc.ascii_trim_whitespace(text_of(block, column.name))
    known = flags(pc.is_in(text, pa.array(column.placeholders, text.type)))
    return replace(fault, rows=fault.rows & ~known)
