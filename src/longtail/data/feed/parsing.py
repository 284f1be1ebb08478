"""Parses one rank's lots of the input into the spool, in the background."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from longtail.core.errors import Account, account_of
from longtail.data.ahead import ahead
from longtail.data.feed.copies import InputFiles
from longtail.data.feed.holding_out import Cut, LastRows, SetAside, Split
from longtail.data.feed.rounds import Lot, Place
from longtail.data.feed.spool import Chunk, Spool, SpoolWriter
from longtail.data.feed.surveying import Input, Surveyed
from longtail.data.formats.raw import BadRows, Fragment, RawRows
from longtail.data.schema.encode import Encoded, Encoder
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.labels import LabelReader
from longtail.data.schema.targets import label_moments

T = TypeVar("T")

_SECONDS_WAITED = 0.2


@dataclass
class Parsed:
    """What a lot gave."""

    train: list[Chunk] = field(default_factory=list)
    valid: list[Chunk] = field(default_factory=list)
    moments: list[np.ndarray] = field(default_factory=list)  # of each block's training labels
    weight: float = 0.0  # of the training rows
    bad_rows: BadRows = field(default_factory=BadRows)
    readers: Sequence[LabelReader] = ()  # with the classes that they met
    cut: Cut | None = None
    set_aside: SetAside | None = None


class News(NamedTuple):
    parsed: dict[int, Parsed]  # by lot, since the last news
    reached: int  # the rank has no lot left before this one
    failure: Account | None  # in that lot
    bytes: float  # so far
    rows: int


Job = Callable[[Sequence[Lot]], Generator[Parsed]]


class Opener:
    """Opens a file when this rank first needs it. Those to validate on are numbered last."""

    def __init__(
        self, given: Input, files: InputFiles, found: Surveyed, joined: JoinedRows
    ) -> None:
        self._files, self._found, self._opened = files, found, dict[int, list[Fragment]]()
        self._encoders = [
            Encoder(found.schema, given.reading, found.targets, joined=joined, order=order)
            for order in (found.order, None)
        ]
        self._first_block = lru_cache(1)(lambda at: next(self._opened[at][0].blocks(), None))

    def places(self, share: slice) -> tuple[list[Place], list[Place]]:
        """The fragments of some of the files: those to train on, and those to validate on."""
        train, valid = len(self._files.train), len(self._files.valid)
        found: tuple[list[Place], list[Place]] = [], []
        for at in range(train + valid)[share]:
            sizes = (fragment.size for fragment in self._fragments(at))
            found[at >= train].extend(Place(at, *own) for own in enumerate(sizes))
        return found

    def _fragments(self, at: int) -> list[Fragment]:
        if at not in self._opened:
            train, found = self._files.train, self._found
            is_valid = at >= len(train)
            file = self._files.valid[at - len(train)] if is_valid else train[at]
            # What a file is taken to hold must not depend on which others this rank has opened.
            file = replace(file, keys=dict.fromkeys(found.keys[is_valid]))
            size = None if is_valid and not found.in_lots else found.fragment_size
            self._opened[at] = self._encoders[is_valid].fragments([file], size)
        return self._opened[at]

    def blocks(self, lot: Lot) -> Iterator[RawRows]:
        """Each with its own size in the file as its `share`."""
        for file, index, size in lot.fragments:
            before, has_others = 0.0, index and self._found.in_lots
            first = partial(self._first_block, file) if has_others else None
            for block in self._fragments(file)[index].blocks():
                yield replace(block, share=(block.share - before) * size, first_block=first)
                before = block.share


class Parser:
    """What a lot gives depends on the input and the seed, and never on timing or on the rank.

    An input that is not `in_lots` has one for each round, and each goes on where the last ended.
    """

    def __init__(
        self,
        given: Input,
        surveyed: Surveyed,
        joined: JoinedRows,
        opener: Opener,
        spool: Spool,
        folder: Path,
    ) -> None:
        self._given, self._surveyed, self._joined = given, surveyed, joined
        self._opener, self._spool, self._folder = opener, spool, folder
        self._split_rng, self.shuffle_rng = np.random.default_rng([given.seed, 0]).spawn(2)
        self._writers = SpoolWriter(spool, self.shuffle_rng), SpoolWriter(spool, None)
        self._encoder: Encoder | None = None
        self._waiting: Spool | None = None
        # Finding a bad row's line is slow, so a lot keeps the examples of this rank's last one.
        self._told = BadRows(given.reading.skip_bad_rows)

        self._worker, self._changed = (
            ThreadPoolExecutor(1, "longtail-parser"),
            threading.Condition(),
        )
        self._parsed: dict[int, Parsed] = {}
        self._reached, self._rows, self._bytes, self._is_cancelled = 0, 0, 0.0, False
        self.failure: Exception | None = None

    def submit(self, job: Job, lots: Sequence[Lot], end: int) -> None:
        """This rank's lots of a round, whose last lot of all comes before `end`."""
        self._worker.submit(self._run, job, lots, end)

    def news(self, awaited: float) -> News:
        """Waits a moment at most, for this rank to reach that lot."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.failure or self._reached >= awaited, _SECONDS_WAITED
            )
            parsed, self._parsed = self._parsed, {}
            failure = account_of(self.failure) if self.failure else None
            return News(parsed, self._reached, failure, self._bytes, self._rows)

    def close(self) -> None:
        self._is_cancelled = True
        self._worker.shutdown(cancel_futures=True)
        if self._waiting:
            self._waiting.close()

    def _run(self, job: Job, lots: Sequence[Lot], end: int) -> None:
        if self.failure:
            return
        parsed, failure = {}, None
        try:
            with closing(job(lots)) as results:
                for lot in lots:
                    self._reached = lot.number
                    parsed[lot.number] = next(results)
            self._spool.publish()
        except Exception as error:
            failure, end = error, self._reached
        with self._changed:
            self._parsed, self._reached, self.failure = self._parsed | parsed, end, failure
            self._changed.notify()

    def training_files(self, lots: Sequence[Lot]) -> Generator[Parsed]:
        given, order = self._given, self._surveyed.order

        def write(lot: Lot, source: Iterator[Encoded], parsed: Parsed) -> None:
            (rng, writers), fraction = (
                self._state_for(lot),
                given.valid_fraction * (not given.valid),
            )
            if given.valid_last:
                self._waiting = self._waiting or Spool(self._folder, self._spool.layout)
                parsed.set_aside = SetAside.of(source, self._waiting, self._spool)
            elif order and given.valid_after is not None:
                parsed.cut = Cut(order, given.valid_after)
                _write(parsed.cut.split(source), writers, parsed)
            else:
                drawn = ((own.rows, rng.random(len(own.rows)) < fraction) for own in source)
                _write(drawn, writers, parsed)

        return self._parse(lots, self._training_encoder, write)

    def rows_set_aside(self, last: LastRows, lots: Sequence[Lot]) -> Generator[Parsed]:
        for lot in lots:
            assert self._waiting is not None
            split = last.split(lot.number, self._waiting, self._spool)
            _write(self._watched(split), self._state_for(lot)[1], parsed := Parsed())
            yield parsed

    def validation_files(
        self, readers: list[LabelReader], lots: Sequence[Lot]
    ) -> Generator[Parsed]:
        def new_encoder() -> Encoder:
            targets = replace(self._surveyed.targets, readers=readers).renewed(learning=False)
            return Encoder(self._surveyed.schema, self._given.reading, targets, joined=self._joined)

        def write(lot: Lot, source: Iterator[Encoded], parsed: Parsed) -> None:
            held = ((own.rows, np.ones(len(own.rows), np.bool_)) for own in source)
            _write(held, self._state_for(lot)[1], parsed)

        return self._parse(lots, new_encoder, write)

    def _training_encoder(self) -> Encoder:
        found = self._surveyed
        if self._encoder is None or found.in_lots:
            targets = replace(found.targets, readers=list(map(copy, found.targets.readers)))
            self._encoder = Encoder(
                found.schema, self._given.reading, targets, joined=self._joined, order=found.order
            )
        return self._encoder

    def _state_for(self, lot: Lot) -> tuple[np.random.Generator, tuple[SpoolWriter, SpoolWriter]]:
        if not self._surveyed.in_lots:
            return self._split_rng, self._writers
        split, shuffle = np.random.default_rng([self._given.seed, 0, 1 + lot.number]).spawn(2)
        return split, (SpoolWriter(self._spool, shuffle), SpoolWriter(self._spool, None))

    def _parse(
        self,
        lots: Sequence[Lot],
        new_encoder: Callable[[], Encoder],
        write: Callable[[Lot, Iterator[Encoded], Parsed], None],
    ) -> Generator[Parsed]:
        """Splitting and converting each run in a thread, ahead of the writing and across lots."""
        results = [Parsed() for _ in lots]

        def split() -> Iterator[RawRows | None]:
            for lot in lots:
                yield from self._opener.blocks(lot)
                yield None

        def encoded() -> Iterator[Encoded | None]:
            with closing(ahead(split(), 2)) as blocks:
                for parsed in results:
                    encoder = new_encoder()
                    encoder.bad_rows = self._told.uncounted()
                    for block in _until_none(blocks):
                        yield from encoder.encode_all([block])
                        self._bytes, self._rows = self._bytes + block.share, self._rows + len(block)
                    parsed.bad_rows = self._told = encoder.bad_rows
                    parsed.readers = list(map(copy, encoder.label_readers))
                    yield None

        with closing(ahead(encoded(), 8)) as parts:  # enough to go on while a chunk is written
            for lot, parsed in zip(lots, results, strict=True):
                write(lot, self._watched(_until_none(parts)), parsed)
                yield parsed

    def _watched(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if self._is_cancelled:
                raise CancelledError
            yield item


def _until_none(items: Iterator[T | None]) -> Iterator[T]:
    while (item := next(items)) is not None:
        yield item


def _write(split: Split, writers: tuple[SpoolWriter, SpoolWriter], parsed: Parsed) -> None:
    train, valid = writers
    for rows, held in split:
        valid.add(rows[held])
        train.add(rows := rows[~held])
        parsed.moments.append(label_moments(rows))
        if (weights := rows.weights()) is not None:
            parsed.weight += float(weights.sum(dtype=np.float64))
    parsed.train, parsed.valid = train.take(), valid.take()
