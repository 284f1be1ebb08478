"""Blocks to encoded rows, by a schema."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from longtail.core.errors import InputError
from longtail.data.ahead import ahead
from longtail.data.formats import names
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows, Fault, Fragment, Mask, RawRows, Source
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.data.schema.columns import Schema
from longtail.data.schema.joined import JoinedRows, JoiningReader
from longtail.data.schema.labels import LabelReader
from longtail.data.schema.order import Moments, Order
from longtail.data.schema.rows import EncodedRows, RecordLayout
from longtail.data.schema.targets import Targets

_NO_PARTY = "it has no id, and an event needs both its user and its item."


@dataclass(frozen=True)
class Encoded:
    rows: EncodedRows  # the good rows only
    good: Mask  # which of the block's rows those are
    block: RawRows
    moments: Moments | None = None  # of the good rows, if they have an order


class Encoder:
    """Reads sources by a schema; with `targets` those too, and `keep` columns as they are.

    A schema with joins needs their rows, as `joined`.
    """

    def __init__(
        self,
        schema: Schema,
        reading: Reading,
        targets: Targets | None = None,
        keep: Sequence[str] = (),
        *,
        joined: JoinedRows | None = None,
        order: Order | None = None,
    ) -> None:
        self.bad_rows, self.layout = BadRows(reading.skip_bad_rows), RecordLayout.of(schema)
        self._schema, self._reading, self._targets = schema, reading, targets
        self._joined, self._order = joined or JoinedRows(schema, ()), order
        self._reader = JoiningReader(self._joined, reading)
        self._wanted = list(keep) + ([order.name] if order else [])  # beside the inputs
        self._wanted += targets.names if targets else []
        self._optional = set(targets.optional_names if targets else ()).difference(keep)
        features, events = schema.features, schema.events
        self._parties = {  # of an event, with their places among the single ids
            name: at
            for at, name in enumerate(features[own].column.name for own in self.layout.singles)
            if events and name in (events.user, events.item)
        }

    @property
    def label_readers(self) -> Sequence[LabelReader]:
        return self._targets.readers if self._targets else ()

    def fragments(self, paths: Sequence[File], size: int | None = None) -> list[Fragment]:
        """Opens every file, so a missing column is found before hours are spent on the others."""
        sources = (source for source in map(self._open, paths) if source.names)
        return [
            fragment
            for source in sources
            for fragment in source.fragments(self.match(source), size)
        ]

    def read(self, fragments: Sequence[Fragment]) -> Generator[Encoded]:
        """Splitting and converting each run in a thread, ahead of the caller."""

        def encoded() -> Iterator[Encoded]:
            with closing(ahead(_blocks(fragments), 2)) as blocks:
                yield from self.encode_all(blocks)

        return ahead(encoded(), 8)  # enough to go on while the caller writes a chunk

    def read_source(self, source: Source) -> Iterator[Encoded]:
        """In the caller's thread."""
        return self.encode_all(_blocks(source.fragments(self.match(source))))

    def encode_all(self, blocks: Iterable[RawRows]) -> Iterator[Encoded]:
        return (self.encode(piece) for block in blocks for piece in self._reader.pieces(block))

    def encode(self, block: RawRows) -> Encoded:
        (singles, numbers, lists), faults, matches = self._reader.read(block, self.bad_rows)
        faults = [*block.faults, *faults]
        for name, at in self._parties.items():
            faults.append(Fault(singles[at] == MISSING_ID, lambda _: _NO_PARTY, name))
        if self.layout.kinds == ("missing",):
            singles = np.isnan(numbers[None, len(self._schema.numbers)]).astype(np.int64)
        targets = np.full((self.layout.targets, len(block)), np.nan, np.float32)
        if self._targets:
            targets, target_faults = self._targets.read(block)
            faults += target_faults
        moments, order_faults = self._order.read(block) if self._order else (None, [])
        good = self.bad_rows.settle(block, faults + order_faults)
        for name, matched in matches.items():
            self.bad_rows.count_matches(name, matched[good])
        rows = EncodedRows.pack(self.layout, singles, numbers, lists, targets)
        moments = None if moments is None else moments[good]
        return Encoded(rows if good.all() else rows[good], good, block, moments)

    def _open(self, path: File) -> Source:
        known = self._joined.plan(()).columns if self._schema.has_header else []
        return open_source(path, self._reading, known)

    def match(self, source: Source) -> dict[str, str]:
        """The source's name for each column that is wanted."""
        schema = self._schema
        trained = [own.name for own in schema.columns if own.name not in self._joined.names]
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
        for name in self._joined.names.intersection(self._wanted):
            if names.key(name) not in map(names.key, present):
                raise InputError(
                    f"{name!r} comes from a join, and the run keeps it only in its own encoding. "
                    f"Name a column of {origin}."
                )
        needed = self._reader.columns(present) + self._wanted
        wanted = [name for name in needed if name not in absent]
        return dict(zip(wanted, names.find_each(wanted, present, origin), strict=True))


def _blocks(fragments: Sequence[Fragment]) -> Iterator[RawRows]:
    """Each block with the share of all the fragments that has been read."""
    done, total = 0, max(sum(fragment.size for fragment in fragments), 1)
    for fragment in fragments:
        for block in fragment.blocks():
            yield replace(block, share=(done + block.share * fragment.size) / total)
        done += fragment.size
