"""A saved model over files: a file of scores, or metrics."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.disk import opened_to_write, replacing
from longtail.core.errors import InputError
from longtail.core.pictures import require_plotting
from longtail.core.progress import Progress
from longtail.data.formats.files import find_files, no_rows
from longtail.data.formats.location import DataFile, File
from longtail.data.formats.reading import Reading
from longtail.data.formats.writing import table_writer
from longtail.data.schema.encode import Encoded, Encoder
from longtail.data.schema.side_files import SideFiles, with_newer_rows
from longtail.runs.run import EXTRAS, MANIFEST, unsaved_epoch_warning
from longtail.serving.evaluation import Evaluation, Questions
from longtail.serving.predictor import ROWS_TO_JUDGE, Predictor

SCORE = "score"

_BYTES_CHECKED = 1 << 30  # about a second's reading


def evaluate(
    run: Path,
    patterns: Sequence[str],
    reading: Reading,
    progress: Progress,
    model: str | None = None,
    asked: Questions | None = None,
    *,
    join: Sequence[str] = (),
) -> dict[str, Any]:
    asked = asked or Questions()
    if asked.plot:
        require_plotting(asked.plot, "--plot")
        if asked.plot.is_dir():
            raise InputError(f"{asked.plot} is a folder. Give --plot a file.")
        asked.plot.parent.mkdir(parents=True, exist_ok=True)
    predictor = _opened(run, model, progress)
    evaluation = Evaluation(predictor, asked, progress)
    joined = with_newer_rows(predictor.joined, _sides(join, reading), progress)
    encoder = Encoder(joined.schema, reading, evaluation.targets, evaluation.kept, joined=joined)
    with _parts(predictor, encoder, find_files(patterns), "Evaluating", progress) as parts:
        for part in parts:
            evaluation.add(part)
    return {"rows": evaluation.rows, **encoder.bad_rows.report(), **evaluation.result()}


def predict(
    run: Path,
    patterns: Sequence[str],
    out: Path,
    keep: Sequence[str],
    reading: Reading,
    progress: Progress,
    model: str | None = None,
    *,
    join: Sequence[str] = (),
) -> dict[str, Any]:
    """Writes a row for each row of the input, in order. A skipped row has an empty score."""
    predictor, files = _opened(run, model, progress), find_files(patterns)
    sides = _sides(join, reading)
    read = [*files, *(file for side in sides for file in side.files if isinstance(file, DataFile))]
    local = [Path(file.path) for file in read if file.filesystem is None]
    _check_out(out, [*local, *(run / name for name in (MANIFEST, *EXTRAS))])
    labels = predictor.run.schema.labels
    names = [f"{SCORE}_{label.name}" for label in labels] if labels[1:] else [SCORE]
    if taken := [name for name in names if name in keep]:
        raise InputError(f"--keep cannot carry a column named {taken[0]!r}. Rename that column.")
    joined = with_newer_rows(predictor.joined, sides, progress)
    encoder, rows = Encoder(predictor.run.schema, reading, keep=keep, joined=joined), 0
    with ExitStack() as stack:
        # A device or a pipe cannot be replaced, and a link is written through.
        direct = out.exists() and not out.is_file()
        file = stack.enter_context(opened_to_write(out) if direct else replacing(out.resolve()))
        write = stack.enter_context(table_writer(file, out.name))
        for part in stack.enter_context(_parts(predictor, encoder, files, "Predicting", progress)):
            scores = np.zeros((len(names), len(part.block)))
            scores[:, part.good] = predictor.scores(part.rows).T
            kept = {name: part.block.columns[name] for name in keep}
            scored = (pa.array(own, mask=~part.good) for own in scores)
            write(pa.table(kept | dict(zip(names, scored, strict=True))))
            rows += len(part.block)
    return {"out": str(out), "rows": rows, **encoder.bad_rows.report()}


def _sides(given: Sequence[str], reading: Reading) -> list[SideFiles]:
    return [SideFiles.named(own, reading) for own in given]


def _check_out(out: Path, inputs: Sequence[Path]) -> None:
    if out.is_dir():
        raise InputError(f"{out} is a folder. Give --out a file, such as {out / 'scores.csv'}.")
    if out.suffix == ".safetensors" or (
        out.exists() and any(path.exists() and out.samefile(path) for path in inputs)
    ):
        raise InputError(f"Writing {out} would destroy an input or a model. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _opened(run: Path, model: str | None, progress: Progress) -> Predictor:
    predictor = Predictor(run, model)
    if unchecked := predictor.check_tables(_BYTES_CHECKED):
        progress.note(
            f"Too large to check for damage here: {unchecked:,} of the tables. "
            "`longtail inspect --verify` checks them all."
        )
    if warning := unsaved_epoch_warning(run, predictor.run):
        progress.note(warning)
    return predictor


@contextmanager
def _parts(
    predictor: Predictor, encoder: Encoder, files: Sequence[File], task: str, progress: Progress
) -> Iterator[Iterator[Encoded]]:
    def reported(source: Iterator[Encoded]) -> Iterator[Encoded]:
        rows = 0
        for part in source:
            for doubt in predictor.doubts(part.rows) if rows < ROWS_TO_JUDGE else ():
                progress.note(f"Warning: {doubt}")
            yield part
            rows += len(part.block)
            progress.update(part.block.share, rows)
        if not rows:
            raise no_rows(files)
        if encoder.bad_rows.count == rows:
            raise InputError(f"Every row is bad. The first: {encoder.bad_rows.examples[0]}")

    parts = encoder.fragments(files)
    progress.start(task)
    with closing(encoder.read(parts)) as source:
        yield reported(source)
    for note in encoder.bad_rows.notes():
        progress.note(note)
