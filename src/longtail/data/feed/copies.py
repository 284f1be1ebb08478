"""Finds the input on every rank, and refuses copies of it that differ."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain
from pathlib import Path

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team, own_host
from longtail.core.urls import scheme_of
from longtail.data.formats.files import find_files
from longtail.data.formats.location import DataFile

_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class InputFiles:
    train: Sequence[DataFile] = ()
    valid: Sequence[DataFile] = ()
    readers: Sequence[int] = (0,)
    """The ranks that have them. On the others there are none."""


@dataclass(frozen=True)
class _Found:
    train: Sequence[DataFile] = ()
    valid: Sequence[DataFile] = ()
    identities: Sequence[object] = ()
    cause: str | None = None  # of there being none


def find_input(
    train: Sequence[str], valid: Sequence[str], legacy: bool, progress: Progress, team: Team
) -> InputFiles:
    """Rank 0 must have the files. Collective."""

    if team.size == 1:
        return InputFiles(find_files(train, legacy), find_files(valid, legacy))
    # One rank looks for all of its host's: a log that is being written differs at every look.
    # But a remote file system's credentials do not always survive being sent.
    has_urls = any(map(scheme_of, [*train, *valid]))
    views = team.gather(team.rank if has_urls else (own_host(), train, valid))
    first = views.index(views[team.rank])

    def find() -> _Found | None:
        if team.rank != first:
            return None
        try:
            files = find_files(train, legacy), find_files(valid, legacy)
        except InputError as error:
            if not team.rank:
                raise
            return _Found(cause=str(error))
        return _Found(*files, identities=list(map(_identity, chain(*files))))

    found = team.run(find)
    found = team.exchange([found if view == views[first] else None for view in views])[first]
    assert found is not None
    causes = team.gather(found.cause)
    if lacking := [rank for rank, cause in enumerate(causes) if cause]:
        progress.note(
            f"Warning: {len(lacking)} of {team.size} ranks cannot find the input, so the others "
            f"read it for them. On rank {lacking[0]}: {causes[lacking[0]]}"
        )
    _compare(found, progress, team)
    readers = [rank for rank, cause in enumerate(causes) if not cause]
    return InputFiles(found.train, found.valid, readers)


def _compare(found: _Found, progress: Progress, team: Team) -> None:
    """Ranks that see the very same files, as those of a host do, share the work."""
    files, identities, to_train = [*found.train, *found.valid], found.identities, len(found.train)
    shapes = [(at < to_train, file.size, _constants(file)) for at, file in enumerate(files)]
    digests = team.gather(files and sha256(repr([identities, shapes]).encode()).digest())
    distinct = dict.fromkeys(filter(None, digests))
    hosts = [[rank for rank, own in enumerate(digests) if own == digest] for digest in distinct]
    if len(hosts) == 1:
        return
    mates = next((ranks for ranks in hosts if team.rank in ranks), ())
    listing = [file.origin for file in files], shapes, identities
    listings = team.gather(listing if team.rank in mates[:1] else ([], [], []))

    def refusal(rank: int, at: int) -> InputError:
        first, other = (listings[own][0] for own in (0, rank))
        cause = f"has {len(other):,} files, and rank 0 has {len(first):,}"
        if len(first) == len(other):
            cause = f"has {other[at]}, which differs from rank 0's {first[at]}"
        return InputError(
            f"The hosts have different copies of the input: rank {rank} {cause}. Copy the files "
            "again, or give every host the same ones."
        )

    for rank, *_ in hosts[1:]:
        if (theirs := listings[rank][1]) != (first := listings[0][1]):
            pairs = enumerate(zip(first, theirs, strict=False))
            raise refusal(rank, next((at for at, (a, b) in pairs if a != b), 0))
    pieces = [
        (at, start)
        for at, (_, size, _) in enumerate(listings[0][1])
        if len({listings[ranks[0]][2][at] for ranks in hosts}) > 1
        for start in range(0, size, _PIECE_BYTES)
    ]

    def sum_up() -> dict[tuple[int, int], int]:
        progress.start("Comparing the hosts' copies of the input")
        own, sums = pieces[mates.index(team.rank) :: len(mates)] if mates else [], {}
        for at, start in own:
            with files[at].open() as stream:
                stream.seek(start)
                sums[at, start] = zlib.crc32(stream.read(_PIECE_BYTES))
            progress.update(len(sums) / len(own), 0)
        return sums

    by_rank = team.each(sum_up)
    expected, *others = ({k: v for r in ranks for k, v in by_rank[r].items()} for ranks in hosts)
    for (rank, *_), sums in zip(hosts[1:], others, strict=True):
        if differing := [piece for piece in pieces if sums[piece] != expected[piece]]:
            raise refusal(rank, differing[0][0])


def _identity(file: DataFile) -> object:
    """Equal where hosts see one file. No copy can be given another's time of change."""
    if file.filesystem:
        return file.origin
    status = Path(file.path).stat()
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _constants(file: DataFile) -> list[tuple[str, str]]:
    return [(name, str(own)) for name, own in file.constants.items() if name not in file.incidental]
