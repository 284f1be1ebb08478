"""Blocks to encoded rows, by a schema."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from longtail.core.errors import InputError
from longtail.data.ahead import ahead
from longtail.data.formats import names
from longtail.data.formats.arrays import flags
from longtail.data.formats.cells import parse_id_columns, parse_ids, parse_number_columns
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows, Fault, Fragment, Mask, RawRows
from longtail.data.formats.reading import Reading
from longtail.data.formats.records import TextColumns
from longtail.data.formats.sources import Source, open_source
from longtail.data.schema.columns import Column, Schema
from longtail.data.schema.convert import cell_fault, text_of, to_floats
from longtail.data.schema.ids import IdReader
from longtail.data.schema.rows import EncodedRows, Float32s, Int64s, RecordLayout
from longtail.data.schema.targets import Targets
from longtail.data.schema.times import hours_and_weekdays, likelier_format, to_seconds
from longtail.data.schema.vectors import to_vectors


@dataclass(frozen=True)
class Encoded:
    rows: EncodedRows  # the good rows only
    good: Mask  # which of the block's rows those are
    block: RawRows


class Encoder:
    """Reads sources by a schema; with `targets` those too, and `keep` columns as they are."""

    def __init__(
        self,
        schema: Schema,
        reading: Reading,
        targets: Targets | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        self.bad_rows, self.layout = BadRows(reading.skip_bad_rows), RecordLayout.of(schema)
        self._schema, self._reading, self._targets = schema, reading, targets
        self._inputs, self._numbers, features = schema.inputs, schema.numbers, schema.features
        self._singles = [features[index] for index in self.layout.singles]
        self._wanted = [column.name for column in self._inputs] + list(keep)
        self._wanted += targets.names if targets else []
        self._optional = set(targets.optional_names if targets else ()).difference(keep)
        self._ids = IdReader(schema.is_legacy)
        self._date_formats: dict[tuple[str, str], str] = {}  # that files have shown, by column

    def fragments(self, paths: Sequence[File], size: int | None = None) -> list[Fragment]:
        """Opens every file, so a missing column is found before hours are spent on the others."""
        sources = (source for source in map(self._open, paths) if source.names)
        return [
            fragment
            for source in sources
            for fragment in source.fragments(self._match(source), size)
        ]

    def read(self, fragments: Sequence[Fragment]) -> Generator[Encoded]:
        """Splitting and converting each run in a thread, ahead of the caller."""

        def encoded() -> Iterator[Encoded]:
            with closing(ahead(_blocks(fragments), 2)) as blocks:
                yield from map(self.encode, blocks)

        return ahead(encoded(), 8)  # enough to go on while the caller writes a chunk

    def read_source(self, source: Source) -> Iterator[Encoded]:
        """In the caller's thread."""
        return map(self.encode, _blocks(source.fragments(self._match(source))))

    def encode(self, block: RawRows) -> Encoded:
        singles = np.empty((len(self._singles), len(block)), np.int64)
        numbers = np.empty((self.layout.numbers, len(block)), np.float32)
        found = self._read_numbers(block, numbers) | self._read_singles(block, singles)
        faults, lists, at = list(block.faults), [], len(self._numbers)
        for column in self._inputs:
            if column.role in ("list", "weighted"):
                bags, found[column.name] = self._ids.lists(block, column, self.bad_rows.rounded)
                lists.append(bags)
            elif column.role == "vector":
                vectors, vector_faults = to_vectors(block, column)
                numbers[at : at + column.width], at = vectors.T, at + column.width
                faults += vector_faults
            if column.name in found:
                faults.append(_but_placeholders(block, column, found[column.name]))
        if self.layout.kinds == ("missing",):
            singles[0] = np.isnan(numbers[len(self._numbers)])
        for ids, feature in zip(singles, self._singles, strict=True):
            if heading := feature.column.heading:
                rows = ids == parse_ids(pa.array([heading]))[0]
                problem = (
                    "is not a number. Take a row of units out, or name the column in --sparse."
                )
                faults.append(cell_fault(block, feature.column.name, rows, problem))
        targets = np.full((self.layout.targets, len(block)), np.nan, np.float32)
        if self._targets:
            targets, target_faults = self._targets.read(block)
            faults += target_faults
        good = self.bad_rows.settle(block, faults)
        rows = EncodedRows.pack(self.layout, singles, numbers, lists, targets)
        return Encoded(rows if good.all() else rows[good], good, block)

    def _read_numbers(self, block: RawRows, numbers: Float32s) -> dict[str, Fault]:
        left = {column.name for column in self._numbers}
        if isinstance(block.columns, TextColumns):
            marks = {c.name: block.decimals.get(c.name, ".") for c in self._numbers}
            left = {name for name, mark in marks.items() if mark is None}
            usable = [mark or "." for mark in marks.values()]
            left.update(parse_number_columns(block.columns, list(marks), usable, numbers))
        faults = {}
        for index, column in enumerate(self._numbers):
            if column.name in left:
                numbers[index], fault = to_floats(block, column.name, column.unit)
                if column.role == "number":  # where both are read, a cell need only be an id
                    faults[column.name] = fault
        return faults

    def _read_singles(self, block: RawRows, singles: Int64s) -> dict[str, Fault]:
        left = [feature.column.name for feature in self._singles]
        if isinstance(block.columns, TextColumns):
            left = parse_id_columns(block.columns, left, singles)
        faults, wanted = {}, set(left)
        for index, feature in enumerate(self._singles):
            name = feature.column.name
            if feature.kind == "hour":
                seconds, faults[name] = self._read_times(block, feature.column)
                singles[index : index + 2] = hours_and_weekdays(seconds)
            elif feature.kind == "id" and name in wanted:
                singles[index], faults[name] = self._ids.singles(
                    block, feature.column, self.bad_rows.rounded
                )
        return faults

    def _read_times(self, block: RawRows, column: Column) -> tuple[np.ndarray, Fault]:
        name, key = column.name, (block.origin, column.name)
        known = self._reading.date_format or column.date_format or self._date_formats.get(key)
        seconds, fault = to_seconds(block, name, known)
        # The first release skipped these rows, and its unfinished runs must get the same ones.
        if known or not fault.rows.any() or (self._schema.is_legacy and self.bad_rows.skip):
            return seconds, fault
        if found := likelier_format(block, name):
            self._date_formats[key] = found
        return to_seconds(block, name, found)

    def _open(self, path: File) -> Source:
        known = [column.name for column in self._inputs] if self._schema.has_header else []
        return open_source(path, self._reading, known)

    def _match(self, source: Source) -> dict[str, str]:
        """The source's name for each column that is wanted."""
        schema = self._schema
        trained = [column.name for column in schema.columns]
        counted = tuple(map(str, range(len(source.names))))  # as pandas names unnamed columns
        if schema.has_header or (source.has_header and source.names != counted):
            return self._found(source.names, source.origin)
        # Columns go by position, so those that are not needed may only be left out together.
        spare = self._optional if self._targets else schema.target_roles.keys()
        if len(source.names) == len(trained) - len(spare):
            trained = [name for name in trained if name not in spare]
        if len(source.names) != len(trained):
            raise InputError(
                f"{source.origin} has {len(source.names)} columns, but the training file has "
                f"{len(trained)}. With no header, the columns must be the same and in order."
            )
        own = dict(zip(trained, source.names, strict=True))
        return {name: own[match] for name, match in self._found(trained, source.origin).items()}

    def _found(self, present: Sequence[str], origin: str) -> dict[str, str]:
        """The one of `present` that each wanted name means. Some label must be among them."""
        absent = self._optional.difference(present)
        if absent:
            strangers = set(present).difference(column.name for column in self._schema.columns)
            keys, labels = set(map(names.key, strangers)), [own.name for own in self._schema.labels]
            absent = {name for name in absent if names.key(name) not in keys}
            if absent.issuperset(labels):
                raise InputError(f"{origin} has none of the labels: {names.listing(labels)}.")
        wanted = [name for name in self._wanted if name not in absent]
        return dict(zip(wanted, names.find_each(wanted, present, origin), strict=True))


def _but_placeholders(block: RawRows, column: Column, fault: Fault) -> Fault:
    if not (column.placeholders and fault.rows.any()):
        return fault
    text = pc.ascii_trim_whitespace(text_of(block, column.name))
    known = flags(pc.is_in(text, pa.array(column.placeholders, text.type)))
    return replace(fault, rows=fault.rows & ~known)


def _blocks(fragments: Sequence[Fragment]) -> Iterator[RawRows]:
    """Each block with the share of all the fragments that has been read."""
    done, total = 0, max(sum(fragment.size for fragment in fragments), 1)
    for fragment in fragments:
        for block in fragment.blocks():
            yield replace(block, share=(done + block.share * fragment.size) / total)
        done += fragment.size
