"""Reads the sample as training will, to find what would stop it or mislead it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from longtail.core.errors import InputError
from longtail.data.formats.raw import BadRows
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.labels import TwoClasses
from longtail.data.schema.leaks import find_leaks
from longtail.data.schema.order import Order
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.sample import Sample
from longtail.data.schema.targets import Targets, label_moments

_LISTED_ROWS = 100


@dataclass
class Doubts:
    bad_rows: BadRows
    problems: list[str] = field(default_factory=list)  # any of these stops training
    leaks: dict[str, str] = field(default_factory=dict)  # a warning, by column
    notes: list[str] = field(default_factory=list)  # on the rows of joined files


def rehearse(
    sample: Sample,
    schema: Schema,
    reading: Reading,
    targets: Targets | None,
    order: Order | None,
    encode_joins: Callable[[], tuple[JoinedRows, list[str]]],
) -> tuple[Doubts, JoinedRows]:
    doubts = Doubts(BadRows(skip=True, most_examples=_LISTED_ROWS))
    if not schema.inputs:
        remedy = next(iter(sample.left_out.examples), "Name some in --sparse or --dense.")
        doubts.problems.append(f"{sample.source.origin} has no column to learn from. {remedy}")
    elif not schema.features:
        doubts.problems.append("With only numbers, a model needs their bins. Leave out --bins 0.")
    joined, parts = JoinedRows(schema, ()), []
    try:
        joined, doubts.notes = encode_joins()
        encoder = Encoder(schema, reading, targets, joined=joined, order=order)
        encoder.bad_rows = doubts.bad_rows
        parts = [part.rows for part in encoder.encode_all(sample.blocks)]
    except InputError as error:
        doubts.problems.append(str(error))
    if not reading.skip_bad_rows:
        remedy = "To leave out such rows, use --skip-bad-rows."
        doubts.problems += [f"{example} {remedy}" for example in doubts.bad_rows.examples]
    if targets and any(parts):
        rows = EncodedRows.joined(parts)
        have_classes = [isinstance(reader, TwoClasses) for reader in targets.readers]
        doubts.leaks = find_leaks(schema, rows, have_classes)
        try:
            if sample.whole:
                targets.check_training(label_moments(rows))
        except InputError as error:
            doubts.problems.append(str(error))
    return doubts, joined
