"""What rank 0 settles from the input's first rows, before any rank parses its share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed.copies import InputFiles
from longtail.data.feed.rounds import fragment_size
from longtail.data.feed.sharing import share_arrays
from longtail.data.formats.location import File
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import READING_VERSION, Label, Role, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.infer import Survey, survey
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.newer_files import CheckedFiles, check_newer_files
from longtail.data.schema.order import Order
from longtail.data.schema.side_tables import SideTable
from longtail.data.schema.targets import TargetChooser, Targets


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
    in_lots: bool = True  # and whether those are cut into lots, which any rank can parse
    reading_version: int = READING_VERSION
    earlier: JoinedRows | None = None
    """A run's joined rows and schema, by which the files are read. Nothing is then measured."""
    earlier_targets: Targets | None = None

    @property
    def is_legacy(self) -> bool:
        return self.reading_version == 1


@dataclass(frozen=True)
class Surveyed:
    schema: Schema
    targets: Targets
    order: Order | None
    fragment_size: int | None  # if the files are cut
    in_lots: bool
    keys: tuple[Sequence[str], Sequence[str]]  # that JSON has shown: to train, and to validate


def survey_input(
    given: Input, files: InputFiles, folder: Path, shared: Path, progress: Progress, team: Team
) -> tuple[Surveyed, JoinedRows]:
    """Only rank 0 reads the joined files. The others map their rows, if they parse. Collective."""
    joined = given.earlier

    def settle() -> Surveyed:
        nonlocal joined
        found = (_checked if given.earlier else _surveyed)(files.train, given, folder, progress)
        joined, schema, targets = found.joined, found.schema, found.targets
        assert targets is not None
        encoder = Encoder(schema, given.reading, targets, joined=joined)
        any(encoder.fragments([own]) for own in files.valid)  # The first one's keys count for all.
        is_cut = given.in_rounds and (given.in_lots or not given.valid_last)
        size = fragment_size(files.train) if is_cut else None
        if in_lots := bool(size and given.in_lots):
            # Every lot starts from the classes of the first rows, such as which of 0 and -1 it is.
            firsts = (own for file in files.train for own in encoder.fragments([file], size))
            for block in (block for own in firsts for block in own.blocks() if len(block)):
                targets.read(block)
                break
        train, valid = (list(own[0].keys) if own else [] for own in (files.train, files.valid))
        return Surveyed(schema, targets, found.order, size, in_lots, (train, valid))

    found = team.lead(settle)
    if not (found.in_lots and given.joins):
        return found, joined or JoinedRows(found.schema, [])
    tables = joined.tables if joined and not team.rank else []
    arrays = share_arrays({f"j{at}": own.arrays for at, (own,) in enumerate(tables)}, shared, team)
    if team.rank or joined is None:
        joined = JoinedRows(found.schema, [[SideTable(own)] for own in arrays.values()])
    return found, joined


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
