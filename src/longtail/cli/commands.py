"""The subcommands. Each imports what it needs when it runs, so that `--help` is quick."""

import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from longtail import __version__
from longtail.cli import flags, lists, plan, serve, shipping
from longtail.cli.terminal import report, say, showing_progress
from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import flag_of
from longtail.data.formats.names import separated
from longtail.data.formats.reading import READING
from longtail.models.design import NETWORKS
from longtail.training.config import EVENTS, JOINS, LABEL, ROLES
from longtail.training.stopping import Interrupted

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = app.command(cls=flags.NoticingRepeats)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"longtail {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train recommendation models with very large embedding tables."""


@_command
def demo(
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the logs and the runs in this folder.")
    ] = None,
    rows: Annotated[
        int, Option(metavar="N", min=1000, max=10**8, help="The log's size.")
    ] = 300_000,
    seed: Annotated[int, Option(metavar="N", help="Of the log and the training.")] = 0,
    json: flags.Json = False,
) -> None:
    """Rank a synthetic click log, and recommend from synthetic events."""
    with showing_progress() as progress:
        from longtail.cli.demo import demo

        result = demo(out, rows, seed, progress)
    report(result, json)


@_command
@flags.taking()
def train(
    files: flags.OptionalFiles = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The folder to write.")] = None,
    overwrite: flags.Overwrite = False,
    resume: flags.Resume = False,
    config: flags.ConfigFile = None,
    json: flags.Json = False,
    **given: Any,
) -> None:
    """Train a model on files, and save its best epoch as a run."""
    settings = flags.config_of(config, resume, files=files, out=out, **given)
    earlier = _checkpoint_of(settings.out)
    try:
        with showing_progress() as progress:
            from longtail.training.devices import share_cores
            from longtail.training.driver import train
            from longtail.training.ranks.joining import is_leader

            share_cores()
            result = train(settings, overwrite=overwrite, resume=resume, progress=progress)
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT, False)
        command = shlex.join(["longtail", "train", "--resume", "--out", str(settings.out)])
        if settings.model not in NETWORKS:
            command += f" --model {shlex.quote(settings.model)}"
        if stop.saved:
            say(f"Interrupted, and saved. To go on: {command}")
        elif not overwrite:
            say("Interrupted. Add --resume to go on from the last checkpoint, if there is one.")
        elif _checkpoint_of(settings.out) == earlier:  # which is the old run's
            say("Interrupted before anything was saved. To go on, repeat the command.")
        else:
            say(f"Interrupted. To go on from the last checkpoint: {command}")
        raise typer.Exit(128 + stop.number) from None
    if is_leader():
        report(result, json)


def _checkpoint_of(out: str | None) -> bytes | None:
    """Its manifest, which every save changes."""
    with suppress(OSError):
        return (as_path(out) / "checkpoint" / "checkpoint.json").read_bytes() if out else None
    return None


@_command
@flags.taking(READING)
def predict(
    run: flags.Run,
    files: flags.Files,
    scores: Annotated[
        Path, Option("--out", metavar="FILE", help="The file to write: .csv, .tsv or .parquet.")
    ],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Input columns to write beside the score.")
    ] = None,
    join: flags.Newer = None,
    json: flags.Json = False,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    **given: Any,
) -> None:
    """Write a score for each input row, in order."""
    reading = flags.config_of(**given)
    with showing_progress() as progress:
        from longtail.serving.scoring import predict

        result = predict(
            run,
            files,
            scores,
            separated(keep or ()),
            reading,
            progress,
            model,
            join=join or (),
            device=device,
        )
    report(result, json)


@_command
@flags.taking(READING)
def evaluate(
    run: flags.Run,
    files: flags.Files,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also measure within its groups, such as users.")
    ] = None,
    importance: Annotated[
        bool, Option("--importance", metavar="", help="Rank the columns, by shuffling each.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the results: .png, .svg or .pdf.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="Of --importance.")] = 0,
    negative_rate: Annotated[
        float | None, Option(metavar="X", help="The share of negatives that these files kept.")
    ] = None,
    k: Annotated[
        str | None, Option(metavar="N,N", help="The lengths of the lists to judge. Default: 10.")
    ] = None,
    history: lists.History = None,
    items: lists.Items = None,
    keep_seen: lists.KeepSeen = None,
    approximate: lists.Approximate = False,
    join: flags.Newer = None,
    json: flags.Json = False,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    **given: Any,
) -> None:
    """Measure a model on labelled files, or its lists on later events."""
    from longtail.runs.run import open_run

    reading = flags.config_of(negative_rate=negative_rate, **given)
    recommends = open_run(as_path(run))[0].schema.events is not None
    for_labels = {"by": by, "importance": importance or None, "plot": plot}
    for_lists = {"k": k, "history": history, "items": items, "keep_seen": keep_seen}
    for_lists["approximate"] = approximate or None
    others = for_labels | {"negative_rate": negative_rate} if recommends else for_lists
    for name in (name for name, value in others.items() if value not in (None, [])):
        job = "with a label" if recommends else "that recommends"
        raise InputError(f"{flag_of(name)} is for a run {job}, and {run} is not. Leave it out.")
    if recommends:
        cutoffs = lists.cutoffs(k or "10")
        with lists.opened(
            run, given, model, join, approximate, device, history=history, items=items
        ) as lister:
            result = lister.evaluate(files, cutoffs, keep_seen)
        report(result, json)
        return
    with showing_progress() as progress:
        from longtail.serving.evaluation import Questions
        from longtail.serving.scoring import evaluate

        asked = Questions(
            by=by, importance=importance, plot=plot, negative_rate=negative_rate, seed=seed
        )
        result = evaluate(
            run, files, reading, progress, model, asked, join=join or (), device=device
        )
    report(result, json)


@_command
@flags.taking(LABEL, EVENTS, JOINS, ROLES, READING)
def inspect(
    files: Annotated[
        list[str],
        Argument(metavar="FILE... | RUN", help="Data files, or one run.", show_default=False),
    ],
    verify: Annotated[
        bool, Option("--verify", metavar="", help="Check all of a run's files for damage.")
    ] = False,
    config: flags.ConfigFile = None,
    json: flags.Json = False,
    **given: Any,
) -> None:
    """Show how files will be read, or what a run holds."""
    settings = flags.config_of(config, files=files, **given)
    if verify and len(files) > 1:
        raise InputError("--verify checks one run or export. Give only its folder.")
    with showing_progress():
        from longtail.cli.inspection import inspect
        from longtail.runs import verifying

        verdicts = verifying.verify(as_path(files[0])) if verify else {}
        result = inspect(settings) | verdicts
    report(result, json)


_command(shipping.export)
_command(shipping.apply)
_command(serve.serve)
for _own in (lists.recommend, lists.similar, lists.vectors, plan.plan):
    _command(_own)
