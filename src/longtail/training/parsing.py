"""Parses the input, round by round, into a spool of training rows and one of validation rows."""

import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from longtail.core.errors import InputError
from longtail.data import names
from longtail.data.block import BadRows, Part
from longtail.data.encode import Encoder
from longtail.data.files import find_files, no_rows
from longtail.data.infer import survey
from longtail.data.labels import LabelReader
from longtail.data.rounds import deal, part_size
from longtail.data.rows import Rows
from longtail.data.scaling import with_scaling
from longtail.data.schema import BINS, Label, Schema
from longtail.data.spool import Chunk, Spool, SpoolWriter, count_rows
from longtail.training.config import Config
from longtail.training.progress import Progress

VALID_FRACTION = 0.1
_READ_FIRST = "The rows are sorted by label, or a class is very rare, so all are read first."


@dataclass(frozen=True)
class Round:
    """What a round added to the spools, and what is known so far."""

    train: list[Chunk]
    valid: list[Chunk]
    label: Label
    bad_rows: BadRows
    is_last: bool


@dataclass(frozen=True)
class Estimates:
    """From the first round. They are exact if it is the only one."""

    schema: Schema
    rows: int  # to train on
    label_mean: float
    label_deviation: float


class Parser:
    """What it writes depends on the input and the seed alone, and never on timing.

    Call `first_round`, and then `next_round` for each of the `rounds_left`, never two at once.
    """

    def __init__(self, config: Config, progress: Progress, in_rounds: bool) -> None:
        self._config, self._progress = config, progress
        self._files, self._valid_files = find_files(config.files), find_files(config.valid)
        self._schema = _choose_schema(self._files, config, progress)
        assert self._schema.label is not None
        self._labels = LabelReader(self._schema.label, learning=True)
        self._encoder = Encoder(self._schema, config, self._labels)
        self.layout, self._bad_rows = self._encoder.layout, self._encoder.bad_rows
        self._cancelled = threading.Event()

        generators = np.random.default_rng([config.seed, 0]).spawn(3)
        self._split_rng, self._shuffle_rng, dealing_rng = generators
        # Which rows are last is known only at the end.
        size = part_size(self._files) if in_rounds and not config.valid_last else None
        parts = self._encoder.parts(self._files, size)
        self._waiting = deal(parts, dealing_rng) if size else [parts]
        self._encoder.parts(self._valid_files)  # only to refuse now what would fail later
        self._size = sum(part.size for part in parts)
        self._moments: list[np.ndarray] = []  # each block's labels: count, sum, sum of squares

    def first_round(self, train: Spool, valid: Spool, folder: Path) -> tuple[Round, Estimates]:
        self._train, self._valid = SpoolWriter(train, self._shuffle_rng), SpoolWriter(valid, None)
        self._folder, parts = folder, self._waiting.pop(0)
        self._parse(parts)
        share = sum(part.size for part in parts) / self._size if self._waiting else 1
        if self._waiting and _is_sorted_by_label(self._moments):
            self._progress.note(_READ_FIRST)
            self._parse([part for parts in self._waiting for part in parts])
            self._waiting, share = [], 1
        rows, total, _ = np.sum([np.zeros(3), *self._moments], axis=0)
        self._check_classes(int(rows), total)
        first = self._finish_round()
        self._progress = Progress()  # from here on, training reports its own

        sample = next(train.windows(first.train, self._shuffle_rng))
        schema = with_scaling(replace(self._schema, label=first.label), sample.numbers())
        deviation = float(sample.labels().std(dtype=np.float64)) or 1.0
        return first, Estimates(schema, round(rows / share), float(total / rows), deviation)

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

    def _parse(self, parts: Sequence[Part]) -> None:
        with closing(self._read(self._encoder, parts, "Reading")) as source:
            for rows, held in self._split(source):
                self._valid.add(rows[held])
                self._train.add(rows := rows[~held])
                labels = rows.labels().astype(np.float64)
                self._moments.append(np.array([len(labels), labels.sum(), (labels**2).sum()]))

    def _finish_round(self) -> Round:
        train, label, is_last = self._train.take(), self._labels.label, not self._waiting
        if is_last and self._valid_files:
            self._parse_validation_files(label)
        return Round(train, self._valid.take(), label, deepcopy(self._bad_rows), is_last)

    def _parse_validation_files(self, label: Label) -> None:
        encoder = Encoder(self._schema, self._config, LabelReader(label, learning=False))
        encoder.bad_rows, parts, blocks = self._bad_rows, encoder.parts(self._valid_files), 0
        with closing(self._read(encoder, parts, "Reading the validation rows")) as source:
            for rows in source:
                self._valid.add(rows)
                blocks += 1
        if not blocks:
            raise no_rows(self._valid_files)

    def _read(self, encoder: Encoder, parts: Sequence[Part], task: str) -> Generator[Rows]:
        self._progress.start(task)
        rows = 0
        with closing(encoder.read(parts)) as source:
            for encoded in source:
                if self._cancelled.is_set():
                    raise CancelledError
                rows += len(encoded.block)
                self._progress.update(encoded.block.share, rows)
                yield encoded.rows

    def _split(self, source: Iterator[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
        """The rows, and which of them are held out."""
        config = self._config
        fraction = VALID_FRACTION if config.valid_fraction is None else config.valid_fraction
        if not config.valid_last:
            fraction = 0 if self._valid_files else fraction
            yield from ((rows, self._split_rng.random(len(rows)) < fraction) for rows in source)
            return
        with closing(Spool(self._folder, self.layout)) as waiting:
            writer = SpoolWriter(waiting, None)
            for rows in source:
                writer.add(rows)
            chunks = writer.take()
            ahead_of_cut = count_rows(chunks) - round(count_rows(chunks) * fraction)
            for rows in waiting.windows(chunks):
                yield rows, np.arange(len(rows)) >= ahead_of_cut
                ahead_of_cut -= len(rows)

    def _check_classes(self, rows: int, positives: float) -> None:
        label, bad_rows = self._labels.label, self._bad_rows
        if not rows:
            cause = bad_rows.examples[0] if bad_rows.count else "Lower --valid-fraction."
            raise InputError(f"No row is left to train on. {cause}")
        if label.task == "binary" and positives in (0, rows):
            remedy = "Check --label, and give rows of both classes."
            if label.threshold is not None:
                remedy = f"Choose another --threshold than {label.threshold:g}."
            elif label.positive is not None and not positives:
                remedy = f"Give --positive one of {names.listing(label.negatives)}."
            kind = "positive" if positives else "negative"
            raise InputError(f"Every training label in {label.name!r} is {kind}. {remedy}")


def _is_sorted_by_label(moments: Sequence[np.ndarray]) -> bool:
    """Whether labels vary far less within most blocks than over them all.

    A rare class would then lie in a few parts, and so in only some of the rounds.
    """
    rows, sums, squares = np.reshape([block for block in moments if block[0]], (-1, 3)).T
    if not len(rows):
        return True
    within = squares / rows - (sums / rows) ** 2
    overall = squares.sum() / rows.sum() - (sums.sum() / rows.sum()) ** 2
    return bool(rows[within <= overall / 2].sum() > rows.sum() / 2)


def _choose_schema(files: Sequence[Path], config: Config, progress: Progress) -> Schema:
    found = survey(files, config, config.target, config.roles)
    schema = replace(found.schema, bins=BINS if config.bins is None else config.bins)
    assert schema.label is not None
    by_role: dict[str, list[str]] = {}
    for column in schema.columns:
        if column.name != schema.label.name:
            by_role.setdefault(column.role, []).append(column.name)
    for role, columns in by_role.items():
        progress.note(f"{role.capitalize()}: {names.listing(columns)}")
    for name, finding in found.findings.items():
        if finding.warning:
            progress.note(f"Warning: column {name!r} {finding.warning}")
    if not schema.inputs:
        remedy = found.bad_row or "Name some in --sparse or --dense."
        raise InputError(f"{files[0]} has no column to learn from. {remedy}")
    if not schema.features:
        raise InputError("With only numbers, a model needs their bins. Leave out --bins 0.")
    return schema
