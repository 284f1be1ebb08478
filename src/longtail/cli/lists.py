"""The subcommands over a run that recommends."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from longtail.cli import flags
from longtail.cli.terminal import report, showing_progress
from longtail.core.disk import as_path
from longtail.core.settings import FLAGS, require
from longtail.data.formats.names import separated
from longtail.data.formats.reading import READING

if TYPE_CHECKING:
    from longtail.serving.listing import Lister

Out = Annotated[Path, Option(metavar="FILE", help="The file to write: .csv, .tsv or .parquet.")]
Length = Annotated[int, Option(metavar="N", min=1, max=10**9, help="The length of each list.")]
Users = Annotated[list[str] | None, Option(metavar="FILE", help="Only these users, in this order.")]
Items = Annotated[list[str] | None, Option(metavar="FILE", help="Only these items.")]
History = Annotated[
    list[str] | None, Option(metavar="FILE", help="Newer events, and those of new users.")
]
Approximate = Annotated[
    bool, Option("--approximate", metavar="", help="Search an index, for a large catalogue.")
]
KeepSeen = Annotated[
    bool | None,
    Option(help="List items that the user has met too. Default: as trained.", show_default=False),
]


@flags.taking(READING)
def recommend(
    run: flags.Run,
    out: Out,
    k: Length = 10,
    users: Users = None,
    items: Items = None,
    history: History = None,
    keep_seen: KeepSeen = None,
    approximate: Approximate = False,
    join: flags.Newer = None,
    json: flags.Json = False,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    **given: Any,
) -> None:
    """Write each user's best items."""
    with opened(
        run, given, model, join, approximate, device, users=users, items=items, history=history
    ) as lister:
        result = lister.recommend(out, k, keep_seen)
    report(result, json)


@flags.taking(READING)
def similar(
    run: flags.Run,
    out: Out,
    k: Length = 10,
    items: Annotated[
        list[str] | None, Option(metavar="FILE", help="Make lists only for these items.")
    ] = None,
    approximate: Approximate = False,
    join: flags.Newer = None,
    json: flags.Json = False,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    **given: Any,
) -> None:
    """Write each item's nearest others."""
    with opened(run, given, model, join, approximate, device, items=items) as lister:
        result = lister.similar(out, k)
    report(result, json)


@flags.taking(READING)
def vectors(
    run: flags.Run,
    side: Annotated[str, Argument(metavar="user|item", help="Whose.", show_default=False)],
    out: Out,
    users: Users = None,
    items: Items = None,
    history: History = None,
    join: flags.Newer = None,
    json: flags.Json = False,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    **given: Any,
) -> None:
    """Write the users' or the items' vectors, whose dot products are the scores."""
    with opened(
        run, given, model, join, device=device, users=users, items=items, history=history
    ) as lister:
        result = lister.vectors(out, side)
    report(result, json)


def cutoffs(given: str) -> list[int]:
    parts = separated([given])
    fits = parts and all(own.isdecimal() and len(own) < 10 and int(own) for own in parts)
    require(fits, FLAGS, "k", given, "lengths such as 10,20")
    return list(map(int, parts))


@contextmanager
def opened(
    run: Path,
    reading: Mapping[str, Any],
    model: str | None,
    join: Sequence[str] | None,
    approximate: bool = False,
    device: str = "cpu",
    **files: Sequence[str] | None,
) -> Iterator["Lister"]:
    settings = flags.config_of(**reading)
    with showing_progress() as progress:
        from longtail.serving.listing import Inputs, Lister

        named = {name: own or () for name, own in files.items()}
        given = Inputs(
            reading=settings,
            model=model,
            device=device,
            join=join or (),
            approximate=approximate,
            **named,
        )
        yield Lister(as_path(run), given, progress)
