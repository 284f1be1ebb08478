"""The files that `--join` names: finding them, and encoding their rows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.urls import scheme_of
from longtail.data.formats import names
from longtail.data.formats.arrays import readable
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import find_files, no_rows
from longtail.data.formats.libsvm import LibsvmSource
from longtail.data.formats.location import DataFile
from longtail.data.formats.memory import TableSource
from longtail.data.formats.raw import BadRows, RawRows, Source
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.data.schema.columns import Join, Schema
from longtail.data.schema.convert import text_of
from longtail.data.schema.ids import IdReader
from longtail.data.schema.joined import JoinedRows, key_ids, links_of
from longtail.data.schema.rows import Int64s
from longtail.data.schema.side_tables import RepeatedKey, SideTable, take_bags
from longtail.data.schema.values import Subset, ValueReader, Values


@dataclass(frozen=True)
class SideFiles:
    """What one `FILE[:KEY]` names, or a table in memory."""

    path: str
    files: Sequence[DataFile | TableSource]
    reading: Reading
    left: str | None = None  # the key, as the log has it
    right: str | None = None

    @classmethod
    def named(cls, given: str, reading: Reading) -> "SideFiles":
        """A colon begins KEY only if the text before it names some file."""
        errors = {}
        for path, key in _readings(given):
            try:
                files = find_files([path])
            except InputError as error:
                errors[key] = error
                continue
            left, mark, right = key.partition("=")
            if mark and not (left and right):
                raise InputError(f"--join {given} needs a column on each side of its '='.")
            return cls(path, files, reading, left or None, right or left or None)
        raise next(
            (own for key, own in errors.items() if re.fullmatch(r"[^/\\]+", key)), errors[""]
        )

    @classmethod
    def of(cls, given: Any) -> "SideFiles":
        """From `FILE[:KEY]`, or from a table."""
        if isinstance(given, str | PathLike):
            return cls.named(fspath(given), Reading())
        return cls(TableSource.origin, [TableSource(given)], Reading())

    @property
    def name(self) -> str:
        """Short, and with nothing of this machine's folders."""
        path = self.path.partition("?")[0] if scheme_of(self.path) else self.path
        return next((own for own in Path(path).parts[::-1] if "*" not in own), path)

    def sources(self, known: Sequence[str] = ()) -> Iterator[Source]:
        """Those that are not empty."""
        for file in self.files:
            source = (
                file if isinstance(file, TableSource) else open_source(file, self.reading, known)
            )
            if isinstance(source, LibsvmSource):
                raise InputError(f"{file} is libsvm, which has no key to join on. Save it as CSV.")
            if source.names:
                yield source

    def first_source(self, known: Sequence[str] = ()) -> Source:
        if (source := next(self.sources(known), None)) is None:
            raise no_rows([self.path])
        return source

    def blocks(self, join: Join, columns: Sequence[str]) -> Iterator[RawRows]:
        """Its key and these columns, under the schema's names."""
        stored = dict(zip(join.columns, join.side_columns, strict=True))
        wanted = {join.key: join.side_key} | {name: stored[name] for name in columns}
        for at, source in enumerate(self.sources(list(wanted.values()))):
            found = names.find_each(wanted.values(), source.names, source.origin)
            for fragment in source.fragments(dict(zip(wanted, found, strict=True))):
                for block in fragment.blocks():
                    yield replace(block, share=(at + block.share) / len(self.files))


def _readings(given: str) -> list[tuple[str, str]]:
    """Each way to cut it into a path and a key, the likeliest first."""
    cuts = [(given[: at.start()], given[at.end() :]) for at in re.finditer(":", given)][::-1]
    if not scheme_of(given):
        return [(given, ""), *((path, key) for path, key in cuts if path and key)]
    # With a key in its settings, or without its port, a URL would name another host.
    path, key = cuts[0]
    if "/" in key or re.match(r"\d+($|[&?])", key):
        return [(given, "")]
    return [(path, key)] if "?" in path else [(path, key), (given, "")]


def encode_joins(
    sides: Sequence[SideFiles], schema: Schema, folder: Path | None, progress: Progress
) -> tuple[JoinedRows, list[str]]:
    """And what the user should be told of their bad rows."""
    tables, notes = [], []
    for side, join in zip(sides, schema.joins, strict=True):
        bad_rows = BadRows(side.reading.skip_bad_rows)
        tables.append([_encoded(side, join, schema, bad_rows, folder, progress)])
        notes += bad_rows.notes()
    return JoinedRows(schema, tables), notes


def _encoded(
    side: SideFiles,
    join: Join,
    schema: Schema,
    bad_rows: BadRows,
    folder: Path | None,
    progress: Progress,
) -> SideTable:
    """Only what the schema needs of them, in temporary files in `folder`."""
    subset, links = Subset.of(schema, set(join.columns)), links_of(schema, join)
    columns = [own.name for own in subset.inputs] + [later.key for later in links]
    reader, ids = ValueReader(schema, side.reading), IdReader(is_legacy=False)

    def encoded(block: RawRows) -> tuple[Int64s, Values, Int64s]:
        values, faults = reader.read(block, subset, bad_rows)
        keys, key_faults = zip(*(key_ids(block, own, ids) for own in (join, *links)), strict=True)
        good = bad_rows.settle(block, [*block.faults, *key_faults, *faults])
        rows, stacked = np.flatnonzero(good & (keys[0] != MISSING_ID)), np.stack(keys)
        if len(rows) < len(block):
            lists = [take_bags(bags, rows) for bags in values.lists]
            values = Values(values.singles[:, rows], values.numbers[:, rows], lists)
            stacked = stacked[:, rows]
        return stacked[0], values, stacked[1:]

    def parts() -> Iterator[tuple[Int64s, Values, Int64s]]:
        empty = dict.fromkeys(columns, pa.array([""], pa.large_string()))
        yield encoded(
            RawRows("", empty | {join.key: pa.array(["2000-01-01"])}, np.ones(1, np.int64))
        )
        progress.start(f"Reading {side.name}")
        rows = 0
        for block in side.blocks(join, columns):
            yield encoded(block)
            progress.update(block.share, rows := rows + len(block))

    try:
        return SideTable.written(parts(), folder)
    except RepeatedKey as repeated:
        raise _repeated(side, join, repeated) from None


def _repeated(side: SideFiles, join: Join, repeated: RepeatedKey) -> InputError:
    """Only its id was kept, so the keys are read again."""
    places = (
        (readable(text_of(block, join.key)[row : row + 1])[0], block.locate(block.places[row]))
        for block in side.blocks(join, ())
        for row in np.flatnonzero(key_ids(block, join, IdReader(False))[0] == repeated.key)
    )
    (key, first), (_, second) = islice(places, 2)
    more = f" In all, {repeated.rows:,} rows repeat a key." if repeated.rows > 1 else ""
    return InputError(
        f"{second}, column {join.side_key!r}: the key {names.quoted(key)} is repeated from {first}."
        f"{more} A joined file must have one row for each key. Keep one, or join on another column."
    )


def with_newer_rows(
    joined: JoinedRows, sides: Sequence[SideFiles], progress: Progress, folder: Path | None = None
) -> JoinedRows:
    """Each serves every join whose columns it has. They lie in temporary files in `folder`."""
    schema, tables = joined.schema, [list(own) for own in joined.tables]
    if sides and not schema.joins:
        raise InputError("The run was trained with no --join, so it has no rows to replace.")
    for side in sides:
        bad_rows = BadRows(side.reading.skip_bad_rows)
        for at, join in joins_served(side, joined).items():
            tables[at].append(_encoded(side, join, schema, bad_rows, folder, progress))
        for note in bad_rows.notes():
            progress.note(note)
    return JoinedRows(schema, tables) if sides else joined


def joins_served(side: SideFiles, joined: JoinedRows) -> Mapping[int, Join]:
    """By their places, and with the key's name in this file."""
    served, lacks = {}, {}
    for at, join in enumerate(joined.schema.joins):
        keys = [join.side_key, join.key]
        if side.left and names.key(side.left) not in map(names.key, keys):
            continue
        used = {own.name for own in joined.subsets[at].inputs} | {j.key for j in joined.links[at]}
        needed = [
            own for name, own in zip(join.columns, join.side_columns, strict=True) if name in used
        ]
        held = set(map(names.key, side.first_source([join.side_key, *needed]).names))
        keys = [side.right] if side.right and side.right != side.left else keys
        key = next((own for own in keys if names.key(own) in held), keys[0])
        if absent := [own for own in (key, *needed) if names.key(own) not in held]:
            lacks[join.name] = absent
        else:
            served[at] = replace(join, side_key=key)
    if served:
        return served
    if not lacks:
        known = names.listing([join.name for join in joined.schema.joins])
        raise InputError(f"The run has no join on {names.quoted(side.left)}. It has {known}.")
    name = min(lacks, key=lambda own: (not own.startswith(f"{side.name}:"), len(lacks[own])))
    raise InputError(
        f"{side.path} cannot bring newer rows to the join {name!r}: it lacks "
        f"{names.listing(lacks[name])}. Give it every column that the run uses."
    )
