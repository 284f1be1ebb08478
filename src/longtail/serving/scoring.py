"""A saved model over files: a file of scores, or metrics."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.core.pictures import require_plotting
from longtail.core.progress import Progress
from longtail.data.formats.files import find_files, no_rows
from longtail.data.formats.location import File
from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoded, Encoder
from longtail.data.schema.side_files import SideFiles, with_newer_rows
from longtail.serving.evaluation import Evaluation, Questions
from longtail.serving.opening import opened, writing
from longtail.serving.predictor import ROWS_TO_JUDGE, Predictor

SCORE = "score"


def evaluate(
    run: Path,
    patterns: Sequence[str],
    reading: Reading,
    progress: Progress,
    model: str | None = None,
    asked: Questions | None = None,
    *,
    join: Sequence[str] = (),
    device: str = "cpu",
) -> dict[str, Any]:
    asked = asked or Questions()
    if asked.plot:
        require_plotting(asked.plot, "--plot")
        if asked.plot.is_dir():
            raise InputError(f"{asked.plot} is a folder. Give --plot a file.")
        asked.plot.parent.mkdir(parents=True, exist_ok=True)
    predictor = opened(run, model, progress, device)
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
    device: str = "cpu",
) -> dict[str, Any]:
    """Writes a row for each row of the input, in order. A skipped row has an empty score."""
    predictor, files = opened(run, model, progress, device), find_files(patterns)
    sides = _sides(join, reading)
    labels = predictor.run.require_labels()
    names = [f"{SCORE}_{label.name}" for label in labels] if labels[1:] else [SCORE]
    if taken := [name for name in names if name in keep]:
        raise InputError(f"--keep cannot carry a column named {taken[0]!r}. Rename that column.")
    joined = with_newer_rows(predictor.joined, sides, progress)
    encoder, rows = Encoder(predictor.run.schema, reading, keep=keep, joined=joined), 0
    with (
        writing(out, run, files, sides) as write,
        _parts(predictor, encoder, files, "Predicting", progress) as parts,
    ):
        for part in parts:
            scores = np.zeros((len(names), len(part.block)))
            scores[:, part.good] = predictor.scores(part.rows).T
            kept = {name: part.block.columns[name] for name in keep}
            scored = (pa.array(own, mask=~part.good) for own in scores)
            write(pa.table(kept | dict(zip(names, scored, strict=True))))
            rows += len(part.block)
    return {"out": str(out), "rows": rows, **encoder.bad_rows.report()}


def _sides(given: Sequence[str], reading: Reading) -> list[SideFiles]:
    return [SideFiles.named(own, reading) for own in given]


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
