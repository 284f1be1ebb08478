"""The subcommands that take a model from training to where it is served."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from longtail.cli import flags
from longtail.cli.terminal import report, say
from longtail.core.disk import as_path


def export(
    run: flags.Run,
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder to write.")],
    dtype: Annotated[
        str | None,
        Option(metavar="NAME", help="Of the tables: float32 (the default), float16, int8 or int4."),
    ] = None,
    since: Annotated[
        str | None,
        Option(metavar="BASE", help="Write only what differs from this export, in its dtype."),
    ] = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Copy a run's weights for serving: in fewer bytes, or only those that have changed."""
    from longtail.runs.exporting import export
    from longtail.runs.run import open_run, unsaved_epoch_warning

    folder = as_path(run)
    if warning := unsaved_epoch_warning(folder, open_run(folder, with_objective=False)[0]):
        say(warning)
    report(export(run, out, dtype=dtype, overwrite=overwrite, since=since), json, has_metrics=False)


def apply(
    delta: Annotated[str, Argument(metavar="DELTA", help="The folder from `export --since`.")],
    export: Annotated[str, Argument(metavar="EXPORT", help="The export that it was made for.")],
    json: flags.Json = False,
) -> None:
    """Put a delta into an export, in one step."""
    from longtail.runs.applying import apply

    report(apply(delta, export), json, has_metrics=False)
