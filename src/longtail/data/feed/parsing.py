"""Parses the input, round by round, into a spool of training rows and one of validation rows."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.feed.holding_out import Cut, Split, last_rows
from longtail.data.feed.rounds import deal, fragment_size
from longtail.data.feed.spool import Chunk, Spool, SpoolWriter
from longtail.data.formats.files import find_files, no_rows
from longtail.data.formats.location import File
from longtail.data.formats.raw import BadRows, Fragment
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import READING_VERSION, Label, Role, Schema
from longtail.data.schema.encode import Encoded, Encoder
from longtail.data.schema.infer import Survey, survey
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.newer_files import CheckedFiles, check_newer_files
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.scaling import with_scaling
from longtail.data.schema.targets import TargetChooser, Targets, label_moments

_READ_FIRST = "The rows are sorted by label, or a class is very rare, so all are read first."
_ONE_SIDED = "Few rows lie on one side of --valid-after, so all are read first."


@dataclass(frozen=True, kw_only=True)
class Input:
    """What to read, and which rows of it to hold out."""

    files: Sequence[str]
    valid: Sequence[str]
    valid_fraction: float
    valid_last: bool
    reading: Reading
    choose_targets: TargetChooser
    roles: Mapping[str, Role]
    bins: int
    seed: int
    joins: Sequence[str] = ()
    order_by: str | None = None
    valid_after: str | None = None
    in_rounds: bool = True  # whether a large input is cut into them
    reading_version: int = READING_VERSION
    earlier: JoinedRows | None = None
    """A run's joined rows and schema, by which the files are read. Nothing is then measured."""
    earlier_targets: Targets | None = None


@dataclass(frozen=True)
class Round:
    """What a round added to the spools, and what is known so far."""

    train: list[Chunk]
    valid: list[Chunk]
    labels: tuple[Label, ...]
    bad_rows: BadRows
    is_last: bool


@dataclass(frozen=True)
class Estimates:
    """From the first round. They are exact if it is the only one."""

    schema: Schema
    rows: int  # to train on
    label_means: tuple[float, ...]
    label_deviations: tuple[float, ...]


class Parser:
    """What it writes depends on the input and the seed alone, and never on timing.

    Call `first_round`, and then `next_round` for each of the `rounds_left`, never two at once.
    """

    def __init__(self, given: Input, folder: Path, progress: Progress) -> None:
        self._given, self._folder, self._progress = given, folder, progress
        legacy = given.reading_version == 1
        self._files = find_files(given.files, legacy)
        self._valid_files = find_files(given.valid, legacy)
        found = (_checked if given.earlier else _surveyed)(self._files, given, folder, progress)
        assert found.targets is not None
        self._schema, self._targets = found.schema, found.targets
        self.joined, self._order = found.joined, found.order
        self._cut = None
        if self._order and given.valid_after is not None:
            self._cut = Cut(self._order, given.valid_after)
        self._encoder = Encoder(
            self._schema, given.reading, self._targets, joined=self.joined, order=self._order
        )
        self.layout, self._bad_rows = self._encoder.layout, self._encoder.bad_rows
        self._cancelled = threading.Event()

        generators = np.random.default_rng([given.seed, 0]).spawn(3)
        self._split_rng, self._shuffle_rng, dealing_rng = generators
        # Which rows are last is known only at the end.
        size = fragment_size(self._files) if given.in_rounds and not given.valid_last else None
        fragments = self._encoder.fragments(self._files, size)
        self._waiting = deal(fragments, dealing_rng) if size else [fragments]
        self._validation_encoder().fragments(
            self._valid_files
        )  # only to refuse now what would fail later
        self._size = sum(fragment.size for fragment in fragments)
        self._moments: list[np.ndarray] = []  # of each block's labels
        self._rows, self._weight = 0, 0.0  # of the training rows

    def first_round(self, train: Spool, valid: Spool) -> tuple[Round, Estimates]:
        self._train, self._valid = SpoolWriter(train, self._shuffle_rng), SpoolWriter(valid, None)
        self._parse(fragments := self._waiting.pop(0))
        share = sum(fragment.size for fragment in fragments) / self._size if self._waiting else 1
        is_one_sided = self._cut is not None and not self._cut.has_both_sides
        if self._waiting and (is_one_sided or _is_sorted_by_any_label(self._moments)):
            self._progress.note(_ONE_SIDED if is_one_sided else _READ_FIRST)
            self._parse([fragment for fragments in self._waiting for fragment in fragments])
            self._waiting, share = [], 1
        if self._cut:
            self._cut.check()
        if not self._rows:
            cause = next(iter(self._bad_rows.examples), "Lower --valid-fraction.")
            raise InputError(f"No row is left to train on. {cause}")
        moments = np.sum(self._moments, axis=0)
        if not self._given.earlier:  # A quiet day may have only one class.
            self._targets.check_training(moments)
        first = self._finish_round()
        self._progress = Progress()  # from here on, training reports its own
        if self._given.earlier:
            return first, Estimates(self._schema, round(self._rows / share), (), ())

        sample = next(train.windows(first.train, self._shuffle_rng))
        schema = with_scaling(replace(self._schema, labels=first.labels), sample.numbers())
        if schema.weight:
            schema = replace(schema, weight=replace(schema.weight, mean=self._weight / self._rows))
        return first, Estimates(schema, round(self._rows / share), *_spreads(moments, sample))

    def next_round(self) -> Round:
        self._moments.clear()
        try:
            self._parse(self._waiting.pop(0))
            return self._finish_round()
        except BaseException:
            self.cancel()  # the rounds after this one
            raise

    @property
    def rounds_left(self) -> int:
        return len(self._waiting)

    def cancel(self) -> None:
        """Any thread may call this."""
        self._cancelled.set()

    def _parse(self, fragments: Sequence[Fragment]) -> None:
        with closing(self._read(self._encoder, fragments, "Reading")) as source:
            for rows, held in self._split(source):
                self._valid.add(rows[held])
                self._train.add(rows := rows[~held])
                self._moments.append(label_moments(rows))
                self._rows += len(rows)
                if (weights := rows.weights()) is not None:
                    self._weight += float(weights.sum(dtype=np.float64))

    def _finish_round(self) -> Round:
        train, labels, is_last = self._train.take(), self._targets.labels, not self._waiting
        if is_last and self._valid_files:
            self._parse_validation_files()
        return Round(train, self._valid.take(), labels, deepcopy(self._bad_rows), is_last)

    def _validation_encoder(self) -> Encoder:
        targets = self._targets.renewed(learning=False)
        encoder = Encoder(self._schema, self._given.reading, targets, joined=self.joined)
        encoder.bad_rows = self._bad_rows
        return encoder

    def _parse_validation_files(self) -> None:
        encoder = self._validation_encoder()
        fragments, blocks = encoder.fragments(self._valid_files), 0
        with closing(self._read(encoder, fragments, "Reading the validation rows")) as source:
            for part in source:
                self._valid.add(part.rows)
                blocks += 1
        if not blocks:
            raise no_rows(self._valid_files)

    def _read(
        self, encoder: Encoder, fragments: Sequence[Fragment], task: str
    ) -> Generator[Encoded]:
        self._progress.start(task)
        rows = 0
        with closing(encoder.read(fragments)) as source:
            for encoded in source:
                if self._cancelled.is_set():
                    raise CancelledError
                rows += len(encoded.block)
                self._progress.update(encoded.block.share, rows)
                yield encoded

    def _split(self, source: Iterator[Encoded]) -> Split:
        fraction = 0 if self._valid_files else self._given.valid_fraction
        if self._cut:
            return self._cut.split(source)
        if self._given.valid_last:
            return last_rows(source, fraction, self._order, self.layout, self._folder)
        return ((own.rows, self._split_rng.random(len(own.rows)) < fraction) for own in source)


def _spreads(
    moments: np.ndarray, sample: EncodedRows
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each label's mean and deviation."""
    means, squares = moments.T[1:] / moments.T[0]
    variances = squares - means**2
    deviations = np.sqrt(np.where(variances > 1e-14 * squares, variances, 0))  # or it is rounding
    if sample.layout.targets == 1:  # as the first release measured it, so that its runs resume
        deviations[0] = sample.labels().std(dtype=np.float64)
    return tuple(means.tolist()), tuple(own or 1.0 for own in deviations.tolist())


def _is_sorted_by_any_label(moments: Sequence[np.ndarray]) -> bool:
    return not moments or any(map(_is_sorted_by_label, np.stack(moments, axis=1)))


def _is_sorted_by_label(moments: np.ndarray) -> bool:
    """Whether labels vary far less within most blocks than over them all.

    A rare class would then lie in a few fragments, and so in only some of the rounds.
    """
    rows, sums, squares = moments[moments[:, 0] > 0].T
    if not len(rows):
        return True
    within = squares / rows - (sums / rows) ** 2
    overall = squares.sum() / rows.sum() - (sums.sum() / rows.sum()) ** 2
    return bool(rows[within <= overall / 2].sum() > rows.sum() / 2)


def _checked(files: Sequence[File], given: Input, folder: Path, progress: Progress) -> CheckedFiles:
    assert given.earlier is not None
    return check_newer_files(
        files,
        given.reading,
        given.roles,
        given.earlier_targets,
        given.earlier,
        joins=given.joins,
        order_by=given.order_by,
        folder=folder,
        progress=progress,
    )


def _surveyed(files: Sequence[File], given: Input, folder: Path, progress: Progress) -> Survey:
    found = survey(
        files,
        given.reading,
        given.roles,
        given.choose_targets,
        bins=given.bins,
        reading_version=given.reading_version,
        joins=given.joins,
        order_by=given.order_by,
        folder=folder,
        progress=progress,
    )
    schema = found.schema
    if schema.labels[0].negative_rate and given.valid:
        progress.note("The --valid files are taken to have kept the same share of negatives.")
    if schema.labels[1:]:
        progress.note(f"Labels: {', '.join(map(_described, schema.labels))}")
    found.announce(progress)
    return found


def _described(label: Label) -> str:
    if label.threshold is not None:
        return f"{label.name!r} ({label.task}, positive from {label.threshold:g})"
    positive = "" if label.positive is None else f", positive if {label.positive!r}"
    return f"{label.name!r} ({label.task}{positive})"
