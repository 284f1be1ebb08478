"""How much worse a model does when one column's values are shuffled among the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from longtail.core.progress import Progress
from longtail.data.schema.columns import Schema
from longtail.data.schema.rows import Bags, EncodedRows, Int64s
from longtail.serving.predictor import Predictor
from longtail.tasks.task import Task

Importances = list[dict[str, Any]]


def importances(
    predictor: Predictor, task: Task, rows: EncodedRows, order: Int64s, progress: Progress
) -> list[Importances]:
    """For each label, the columns from the most important down. `order` is the shuffle."""

    def measured(inputs: EncodedRows) -> list[dict[str, Any]]:
        metrics = task.metrics()
        metrics.add(predictor.outputs(inputs), rows.labels(), rows.weights())
        results = ((own.chief, own.result()) for own in metrics.by_label)
        return [{name: result[name] for name in chief} for chief, result in results]

    progress.start("Shuffling each column")
    schema, unshuffled = predictor.run.schema, measured(rows)
    found: list[Importances] = [[] for _ in unshuffled]
    for done, (name, shuffled) in enumerate(shuffled_columns(schema, rows, order), 1):
        for own, before, after in zip(found, unshuffled, measured(shuffled), strict=True):
            own.append({"column": name, **_harm(before, after)})
        progress.update(done / len(schema.inputs), done * len(rows))
    return [sorted(own, key=lambda entry: [-(x or 0) for x in _figures(entry)]) for own in found]


def _figures(entry: dict[str, Any]) -> list[Any]:
    return [value for key, value in entry.items() if key != "column"]


def _harm(before: dict[str, Any], after: dict[str, Any]) -> dict[str, float | None]:
    """The fall of each figure, but the rise of the last, which is the loss."""
    *gains, loss = before
    pairs = {f"{name}_fall": (before[name], after[name]) for name in gains}
    pairs[f"{loss}_rise"] = after[loss], before[loss]
    return {key: None if None in pair else pair[0] - pair[1] for key, pair in pairs.items()}


def shuffled_columns(
    schema: Schema, rows: EncodedRows, order: Int64s
) -> Iterator[tuple[str, EncodedRows]]:
    """Each input, and the rows with all that comes of that column in `order`. They lose targets."""
    layout, (singles, numbers, lists) = rows.layout, rows.unpack()
    of_features = np.array([feature.column.name for feature in schema.features], object)
    of_numbers = [column.name for column in schema.numbers]
    of_numbers += [column.name for column in schema.vectors for _ in range(column.width)]
    no_targets = np.full((layout.targets, len(rows)), np.nan, np.float32)
    for name in (column.name for column in schema.inputs):
        own_singles, own_numbers = singles.copy(), numbers.copy()
        for values, names in (
            (own_singles, of_features[layout.singles]),
            (own_numbers, of_numbers),
        ):
            chosen = np.flatnonzero([own == name for own in names])
            values[chosen] = values[chosen][:, order]
        pairs = zip(of_features[layout.jagged], lists, strict=True)
        own_lists = [_reordered(bags, order) if own == name else bags for own, bags in pairs]
        yield name, EncodedRows.pack(layout, own_singles, own_numbers, own_lists, no_targets)


def _reordered(bags: Bags, order: Int64s) -> Bags:
    lengths = np.diff(bags.offsets)[order]
    offsets = np.append(0, lengths.cumsum())
    items = np.arange(offsets[-1]) + np.repeat(bags.offsets[order] - offsets[:-1], lengths)
    return Bags(bags.values[items], offsets, None if bags.weights is None else bags.weights[items])
