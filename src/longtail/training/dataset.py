"""Reads the input once, into a spool of training rows and one of validation rows."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data import names
from longtail.data.block import BadRows
from longtail.data.encode import LABEL, Encoder
from longtail.data.files import find_files
from longtail.data.infer import survey
from longtail.data.labels import LabelReader
from longtail.data.scaling import with_scaling
from longtail.data.schema import Label, Schema
from longtail.data.spool import Spool
from longtail.training.config import Config
from longtail.training.progress import Progress
from longtail.training.team import Team

VALID_FRACTION = 0.1
_SPOOLS = {"train": ".train-rows", "valid": ".valid-rows"}


@dataclass(frozen=True)
class Dataset:
    schema: Schema
    train: Spool
    valid: Spool
    label_mean: float
    label_deviation: float
    bad_rows: int


@contextmanager
def shared_dataset(
    config: Config, folder: Path, progress: Progress, team: Team
) -> Iterator[Dataset]:
    """Rank 0 reads the input, and the others open its spools."""
    with ExitStack() as stack:
        read: list[Dataset] = []

        def describe() -> dict[str, Any]:
            read.append(stack.enter_context(read_dataset(config, folder, progress, team.size > 1)))
            named = _SPOOLS if team.size > 1 else ()
            return vars(read[0]) | {name: getattr(read[0], name).outline() for name in named}

        parts = team.lead(describe)
        if not read:
            with suppress(FileNotFoundError):
                for name in _SPOOLS:
                    parts[name] = stack.enter_context(closing(Spool.reading(folder, **parts[name])))
                read.append(Dataset(**parts))
        if not all(found := team.gather(bool(read))):
            raise InputError(
                f"{folder} is not the same folder on ranks 0 and {found.index(False)}. Give --out "
                "a folder on a file system that all the hosts share."
            )
        yield read[0]


@contextmanager
def read_dataset(
    config: Config, folder: Path, progress: Progress, shared: bool = False
) -> Iterator[Dataset]:
    """The spools live in `folder`, since a system's temporary folder is often small or in RAM."""
    files, valid_files = find_files(config.files), find_files(config.valid)
    schema = _choose_schema(files, config, progress)
    assert schema.label is not None
    labels = LabelReader(schema.label, learning=True)
    encoder = Encoder(schema, config, labels)
    encoder.check([*files, *valid_files])
    split_rng, shuffle_rng = np.random.default_rng([config.seed, 0]).spawn(2)
    fraction = VALID_FRACTION if config.valid_fraction is None else config.valid_fraction

    with ExitStack() as stack:
        for name in _SPOOLS.values():
            (folder / name).unlink(missing_ok=True)  # left by ranks that were killed
        named = _SPOOLS if shared else {}
        train = stack.enter_context(closing(Spool(folder, shuffle_rng, name=named.get("train"))))
        valid = stack.enter_context(closing(Spool(folder, None, name=named.get("valid"))))
        parts = stack.enter_context(closing(_read(encoder, files, "Reading", progress)))
        if valid_files:
            split = ((rows, np.zeros(len(rows), np.bool_)) for rows in parts)
        elif config.valid_last:
            split = _mark_last(parts, fraction, folder)  # type: ignore[assignment]
        else:
            split = ((rows, split_rng.random(len(rows)) < fraction) for rows in parts)
        total = 0.0
        for rows, held in split:
            valid.add(rows.filter(held))
            train.add(rows := rows.filter(~held))
            total += rows[LABEL].to_numpy().sum(dtype=np.float64)
        train.finish()
        _check_classes(labels.label, train.rows, total, encoder.bad_rows)
        schema = replace(schema, label=labels.label)

        if valid_files:
            known = Encoder(schema, config, LabelReader(labels.label, learning=False))
            known.bad_rows = encoder.bad_rows
            for rows in _read(known, valid_files, "Reading the validation rows", progress):
                valid.add(rows)
        valid.finish()
        note_bad_rows(encoder.bad_rows, progress)
        sample = next(train.windows(shuffle_rng))
        schema = with_scaling(schema, sample)
        deviation = float(sample[LABEL].to_numpy().std(dtype=np.float64))
        del sample
        mean = float(total / train.rows)
        yield Dataset(schema, train, valid, mean, deviation or 1.0, encoder.bad_rows.count)


def note_bad_rows(bad_rows: BadRows, progress: Progress) -> None:
    if bad_rows.count:
        progress.note(f"Bad rows skipped: {bad_rows.count:,}. The first:")
        for example in bad_rows.examples:
            progress.note(f"  {example}")


def _choose_schema(files: Sequence[Path], config: Config, progress: Progress) -> Schema:
    found = survey(files, config, config.target, config.roles)
    schema = found.schema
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
    return schema


def _read(
    encoder: Encoder, files: Sequence[Path], task: str, progress: Progress
) -> Generator[pa.RecordBatch]:
    progress.start(task)
    rows = 0
    with closing(encoder.read_files(files)) as parts:
        for part in parts:
            rows += len(part.block)
            progress.update(part.block.share, rows)
            yield part.rows


def _mark_last(
    parts: Iterator[pa.RecordBatch], fraction: float, folder: Path
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Which rows are last is known only at the end, so they all wait on disk."""
    with closing(Spool(folder, None)) as waiting:
        for rows in parts:
            waiting.add(rows)
        waiting.finish()
        ahead_of_cut = waiting.rows - round(waiting.rows * fraction)
        for rows in waiting.windows():
            yield rows, np.arange(len(rows)) >= ahead_of_cut
            ahead_of_cut -= len(rows)


def _check_classes(label: Label, rows: int, positives: float, bad_rows: BadRows) -> None:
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
