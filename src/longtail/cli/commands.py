"""The subcommands. Each imports what it needs when it runs, so that `--help` is quick."""

import csv
import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from longtail import __version__
from longtail.cli import flags, plan
from longtail.cli.terminal import report, say, showing_progress
from longtail.training.config import Config
from longtail.training.stopping import Interrupted

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


def _names(values: Sequence[str]) -> list[str]:
    """Splits at commas. A name that holds one goes in double quotes, as in CSV."""
    rows = csv.reader((value.replace("\n", " ") for value in values), skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]


def _config(arguments: Mapping[str, Any]) -> Config:
    """The config that a command's arguments give, over that of its `--config`."""
    settings = {field.name: arguments.get(field.name) for field in fields(Config)}
    given: dict[str, Any] = {k: v for k, v in settings.items() if v not in (None, [], ())}
    for name in given.keys() & {"sparse", "dense", "lists", "times", "ignore"}:
        given[name] = _names(given[name])
    for name in given.keys() & {"hidden", "bottom"}:
        given[name] = [int(w) if w.isdecimal() else w for w in _names([given[name]])]
    path = arguments.get("config")
    if arguments.get("resume") and "out" in given and not (path or "files" in given):
        from longtail.training.resuming import saved_config

        return saved_config(given["out"], **given)
    return Config.load(path, **given) if path else Config(**given)


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the log and the run in this folder.")
    ] = None,
    rows: Annotated[
        int, Option(metavar="N", min=1000, max=10**8, help="The log's size.")
    ] = 300_000,
    seed: Annotated[int, Option(metavar="N", help="Of the log and the training.")] = 0,
    json: flags.Json = False,
) -> None:
    """Train on a synthetic click log, and show the AUC reached beside the best possible."""
    with showing_progress() as progress:
        from longtail.training.demo import demo

        result = demo(out, rows, seed, progress)
    report(result, json)


@app.command()
def train(
    files: flags.OptionalFiles = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The folder to write.")] = None,
    overwrite: flags.Overwrite = False,
    resume: flags.Resume = False,
    config: flags.ConfigFile = None,
    json: flags.Json = False,
    plot: flags.Plot = None,
    tensorboard: flags.TensorBoard = None,
    label: flags.Label = None,
    threshold: flags.Threshold = None,
    positive: flags.Positive = None,
    task: flags.Task = None,
    sparse: flags.Sparse = None,
    dense: flags.Dense = None,
    lists: flags.Lists = None,
    times: flags.Times = None,
    ignore: flags.Ignore = None,
    valid: flags.Valid = None,
    valid_fraction: flags.ValidFraction = None,
    valid_last: flags.ValidLast = None,
    patience: flags.Patience = None,
    model: flags.Model = None,
    dim: flags.Dim = None,
    hidden: flags.Hidden = None,
    bottom: flags.Bottom = None,
    bins: flags.Bins = None,
    buckets: flags.Buckets = None,
    epochs: flags.Epochs = None,
    batch_size: flags.BatchSize = None,
    rule: flags.Rule = None,
    lr: flags.Lr = None,
    weight_decay: flags.WeightDecay = None,
    state_dtype: flags.StateDtype = None,
    dense_optimizer: flags.DenseOptimizer = None,
    dense_lr: flags.DenseLr = None,
    seed: flags.Seed = None,
    device: flags.Device = None,
    cuda_graph: flags.CudaGraph = None,
    checkpoint_every: flags.CheckpointEvery = None,
    memory: flags.Memory = None,
    ssd: flags.Ssd = None,
    ssd_engine: flags.SsdEngine = None,
    nproc: flags.Nproc = None,
    compress: flags.Compress = None,
    separator: flags.Separator = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_format: flags.DateFormat = None,
    skip_bad_rows: flags.SkipBadRows = None,
) -> None:
    """Train a model on files, and save its best epoch as a run."""
    settings = _config(locals())
    try:
        with showing_progress() as progress:
            from longtail.training.devices import share_cores
            from longtail.training.loop import train
            from longtail.training.team import is_leader

            share_cores()
            result = train(settings, overwrite=overwrite, resume=resume, progress=progress)
    except KeyboardInterrupt as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(signal.SIGINT, False)
        if stop.saved:
            command = shlex.join(["longtail", "train", "--resume", "--out", str(settings.out)])
            say(f"Interrupted, and saved. To go on: {command}")
        else:
            say("Interrupted. Add --resume to go on from the last checkpoint, if there is one.")
        raise typer.Exit(128 + stop.number) from None
    if is_leader():
        report(result, json)


@app.command()
def predict(
    run: flags.Run,
    files: flags.Files,
    scores: Annotated[
        Path, Option("--out", metavar="FILE", help="The file to write: .csv, .tsv or .parquet.")
    ],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMNS", help="Input columns to write beside the score.")
    ] = None,
    json: flags.Json = False,
    separator: flags.Separator = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_format: flags.DateFormat = None,
    skip_bad_rows: flags.SkipBadRows = None,
) -> None:
    """Write a score for each input row, in order."""
    reading = _config(locals())
    with showing_progress() as progress:
        from longtail.training.scoring import predict

        result = predict(run, files, scores, _names(keep or ()), reading, progress)
    report(result, json)


@app.command()
def evaluate(
    run: flags.Run,
    files: flags.Files,
    json: flags.Json = False,
    separator: flags.Separator = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_format: flags.DateFormat = None,
    skip_bad_rows: flags.SkipBadRows = None,
) -> None:
    """Measure a model on labelled files."""
    reading = _config(locals())
    with showing_progress() as progress:
        from longtail.training.scoring import evaluate

        result = evaluate(run, files, reading, progress)
    report(result, json)


@app.command()
def inspect(
    files: Annotated[
        list[str],
        Argument(metavar="FILE... | RUN", help="Data files, or one run.", show_default=False),
    ],
    config: flags.ConfigFile = None,
    json: flags.Json = False,
    label: flags.Label = None,
    threshold: flags.Threshold = None,
    positive: flags.Positive = None,
    task: flags.Task = None,
    sparse: flags.Sparse = None,
    dense: flags.Dense = None,
    lists: flags.Lists = None,
    times: flags.Times = None,
    ignore: flags.Ignore = None,
    separator: flags.Separator = None,
    header: flags.Header = None,
    encoding: flags.Encoding = None,
    decimal: flags.Decimal = None,
    date_format: flags.DateFormat = None,
) -> None:
    """Show how files will be read, or what a run holds."""
    settings = _config(locals())
    with showing_progress():
        from longtail.training.inspection import inspect

        result = inspect(settings)
    report(result, json)


@app.command()
def export(
    run: flags.Run,
    out: Annotated[Path, Option(metavar="FOLDER", help="The folder to write.")],
    dtype: Annotated[
        str, Option(metavar="NAME", help="Of the tables: float32, float16 or int8.")
    ] = "float32",
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Copy a run's weights for serving, in fewer bytes if asked."""
    from longtail.training.exporting import export

    report(export(run, out, dtype=dtype, overwrite=overwrite), json)


app.command()(plan.plan)
