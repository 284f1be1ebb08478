"""The rows of a run, as every rank sees them while each goes on parsing its share."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.collecting import Collector
from longtail.data.feed.copies import find_input
from longtail.data.feed.estimates import Estimates, is_sorted_by_any_label, measured
from longtail.data.feed.holding_out import Cut, LastRows
from longtail.data.feed.parsing import Opener, Parsed, Parser
from longtail.data.feed.rounds import Dealer, Place, deal
from longtail.data.feed.sharing import shared_folder
from longtail.data.feed.spool import Chunk, Spool, count_rows
from longtail.data.feed.surveying import Input, survey_input
from longtail.data.formats.files import no_rows
from longtail.data.formats.raw import BadRows
from longtail.data.schema.columns import Label
from longtail.data.schema.labels import LabelReader
from longtail.data.schema.rows import RecordLayout

_READ_FIRST = "The rows are sorted by label, or a class is very rare, so all are read first."
_ONE_SIDED = "Few rows lie on one side of --valid-after, so all are read first."


@dataclass(frozen=True)
class Round:
    """What a round added to the spool, and what is known so far."""

    train: list[Chunk]
    valid: list[Chunk]
    labels: tuple[Label, ...]
    bad_rows: BadRows
    is_last: bool


@contextmanager
def open_dataset(given: Input, folder: Path, progress: Progress, team: Team) -> Iterator["Dataset"]:
    """Returns once the first round is parsed. Collective.

    The spool lives in `folder`, since a system's temporary folder is often small or in RAM.
    """
    with ExitStack() as stack:
        yield Dataset(given, folder, progress, team, stack)


class Dataset:
    """`rounds` are those that have been asked for, so they are the same whatever the timing.

    Every rank hears of each lot that any has parsed, and sums them up in the lots' order.
    """

    def __init__(
        self, given: Input, folder: Path, progress: Progress, team: Team, stack: ExitStack
    ) -> None:
        self._given, self._progress, self._team, self._folder = given, progress, team, folder
        shared = stack.enter_context(shared_folder(folder, team))
        self._files = find_input(given.files, given.valid, given.is_legacy, progress, team)
        self._found, self.joined = survey_input(given, self._files, folder, shared, progress, team)
        self.in_rounds, self.in_lots = given.in_rounds, self._found.in_lots
        self._readers = self._files.readers if self.in_lots else [0]
        layout, is_shared = RecordLayout.of(self._found.schema), team.size > 1
        self.spool = Spool(shared if is_shared else folder, layout, is_shared)
        stack.enter_context(closing(self.spool))
        self._opener, self._stack = Opener(given, self._files, self._found, self.joined), stack

        self.rounds: list[Round] = []
        self._arrived: deque[Round] = deque()
        self._unfinished: Round | None = None  # the last, while the --valid files are parsed
        self._bad_rows = BadRows(given.reading.skip_bad_rows)
        self._label_readers = list(map(copy, self._found.targets.readers))
        train, self._valid_places = self._places()
        self.estimates = self._begin(train)

    @property
    def is_whole(self) -> bool:
        return self.rounds[-1].is_last

    @property
    def labels(self) -> tuple[Label, ...]:
        """They know more classes as more is read."""
        return self.rounds[-1].labels

    @property
    def train_chunks(self) -> list[Chunk]:
        return [chunk for each in self.rounds for chunk in each.train]

    @property
    def valid_chunks(self) -> list[Chunk]:
        return [chunk for each in self.rounds for chunk in each.valid]

    def await_round(self) -> None:
        """Adds the next round, unless that takes more than a moment. Collective."""
        for lots in self._collector.finished(waits=not self._arrived):
            self._absorb(lots)
        if self._arrived:
            self.rounds.append(arrived := self._arrived.popleft())
            for note in arrived.bad_rows.notes() if arrived.is_last else ():
                self._progress.note(note)

    def await_all(self) -> None:
        """Collective."""
        self._progress.start("Reading the other rows")
        while not self.is_whole:
            self.await_round()
            self._progress.update(*self._collector.done)

    def _places(self) -> tuple[list[Place], list[Place]]:
        """Opens every file, so a missing column is found before hours are spent on the others."""
        readers, rank, files = self._readers, self._team.rank, self._files
        count = len(files.train) + len(files.valid) if rank in readers else 0
        at = readers.index(rank) if count else 0
        own = slice(count * at // len(readers), count * (at + 1) // len(readers))
        train, valid = zip(*self._team.each(self._opener.places, own), strict=True)
        return [*chain(*train)], [*chain(*valid)]

    def _begin(self, places: list[Place]) -> Estimates:
        given, found, rounds = self._given, self._found, [places]
        if found.fragment_size and not given.valid_last:  # The last rows are known only at the end.
            rounds = deal(places, np.random.default_rng([given.seed, 0]).spawn(3)[2])
        lots = self._first_round(rounds[0])
        cut = Cut.merged([own.cut for own in lots if own.cut])
        is_one_sided = cut is not None and not cut.has_both_sides
        if rounds[1:] and (is_one_sided or is_sorted_by_any_label(_moments(lots))):
            self._progress.note(_ONE_SIDED if is_one_sided else _READ_FIRST)
            self._parser.close()
            lots = self._first_round((rounds := [[*chain(*rounds)]])[0])
            cut = Cut.merged([own.cut for own in lots if own.cut])
        if cut:
            cut.check()
        self._rounds_left = len(rounds)
        self._absorb(lots)
        if not (rows := count_rows([chunk for own in lots for chunk in own.train])):
            cause = next(iter(self._bad_rows.examples), "Lower --valid-fraction.")
            raise InputError(f"No row is left to train on. {cause}")
        moments = np.sum(_moments(lots), axis=0)
        if not given.earlier:  # A quiet day may have only one class.
            replace(found.targets, readers=self._label_readers).check_training(moments)
        if self._unfinished:
            self._absorb(self._collector.awaited("Reading the validation rows", self._progress))
        self.await_round()

        sizes = [sum(place.size for place in own) for own in rounds]
        expected = round(rows / (sizes[0] / sum(sizes))) if rounds[1:] else rows

        def estimate() -> Estimates:
            sample = next(self.spool.windows(self.train_chunks, self._parser.shuffle_rng))
            schema, weight = replace(found.schema, labels=self.labels), sum(p.weight for p in lots)
            return measured(schema, expected, sample, moments, weight / rows)

        estimates = (
            Estimates(found.schema, expected) if given.earlier else self._team.lead(estimate)
        )
        for later in rounds[1:]:
            self._collector.submit(self._parser.training_files, self._dealer.lots(later))
        return estimates

    def _first_round(self, places: Sequence[Place]) -> list[Parsed]:
        """From a fresh start."""
        given, found, team = self._given, self._found, self._team
        parser = Parser(given, found, self.joined, self._opener, self.spool, self._folder)
        self._parser = self._stack.enter_context(closing(parser))
        self._collector = collector = Collector(parser, team)
        self._dealer = Dealer(self._readers, found.fragment_size if self.in_lots else None)
        collector.submit(parser.training_files, lots := self._dealer.lots(places))
        parsed = collector.awaited("Reading", self._progress)
        if given.valid_last:
            lots = self._dealer.again(lots)
            waiting = {a.number: b.set_aside for a, b in zip(lots, parsed, strict=True)}
            sources = given.valid_fraction, found.order, self.spool, self._folder
            last = team.lead(LastRows.of, waiting, *sources)
            collector.submit(partial(parser.rows_set_aside, last), lots)
            parsed += collector.awaited("Holding out the last rows", Progress())
        return parsed

    def _absorb(self, lots: Sequence[Parsed]) -> None:
        """The lots of the next round, or those of the --valid files, which end the last."""
        train = [chunk for own in lots for chunk in own.train]
        valid = [chunk for own in lots for chunk in own.valid]
        for own in lots:
            self._bad_rows.add(own.bad_rows)
        bad_rows = deepcopy(self._bad_rows)
        if self._unfinished:
            if not _moments(lots):
                raise no_rows(self._files.valid or self._given.valid)
            _learn(list(map(copy, lots[0].readers)), lots)
            self._arrived.append(replace(self._unfinished, valid=valid, bad_rows=bad_rows))
            return
        _learn(self._label_readers, lots)
        self._rounds_left -= 1
        labels = tuple(reader.label for reader in self._label_readers)
        arrived = Round(train, valid, labels, bad_rows, not self._rounds_left)
        if arrived.is_last and self._given.valid:  # Only now are all the classes known.
            self._unfinished, job = arrived, self._parser.validation_files
            lots_to_come = self._dealer.lots(self._valid_places)
            self._collector.submit(partial(job, self._label_readers), lots_to_come)
        else:
            self._arrived.append(arrived)


def _moments(lots: Sequence[Parsed]) -> list[np.ndarray]:
    return [block for own in lots for block in own.moments]


def _learn(readers: Sequence[LabelReader], lots: Sequence[Parsed]) -> None:
    for own in lots:
        for reader, other in zip(readers, own.readers, strict=False):
            reader.learn_from(other)
