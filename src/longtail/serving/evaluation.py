"""Measures a model on labelled rows: as a whole, within groups, and by each column's importance."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.data.formats.names import listing
from longtail.data.schema.encode import Encoded
from longtail.serving.evaluation_plot import LabelPanels, draw
from longtail.serving.groups import Groups
from longtail.serving.importance import importances
from longtail.serving.predictor import Predictor
from longtail.serving.sampling import RowSample
from longtail.tasks.choosing import known_targets, stored_task
from longtail.tasks.task import calibration_curve, weights_or_ones


@dataclass(frozen=True, kw_only=True)
class Questions:
    """What `longtail evaluate` is asked. The fields are as its flags."""

    by: str | None = None
    importance: bool = False
    plot: Path | None = None
    negative_rate: float | None = None
    seed: int = 0


class Evaluation:
    """Read the files with `targets` and `kept`, `add` each part, and then take the `result`."""

    def __init__(self, predictor: Predictor, asked: Questions, progress: Progress) -> None:
        self._predictor, self._asked, self._progress = predictor, asked, progress
        self._schema = schema = predictor.run.schema
        labels = [replace(label, negative_rate=asked.negative_rate) for label in schema.labels]
        self.targets = known_targets(labels, schema.weight)
        self._task = stored_task(labels, **predictor.run.task.stored())
        self._metrics, self._rng = self._task.metrics(), np.random.default_rng(asked.seed)
        self._groups = None if asked.by is None else Groups(asked.by, schema)
        self.kept = self._groups.kept if self._groups else []
        self._sample = RowSample(self._rng) if asked.importance or asked.plot else None
        self._found: set[str] = set()  # the labels that some file has
        self._origins: dict[bool, str] = {}  # a file with the weight, and one without it
        self.rows = 0
        if schema.labels[0].negative_rate and not asked.negative_rate:
            progress.note(
                "These files are taken as a full log. If they too kept only some of the "
                "negatives, give --negative-rate."
            )

    def add(self, part: Encoded) -> None:
        columns, weight = part.block.columns, self._schema.weight
        self._found.update(label.name for label in self._schema.labels if label.name in columns)
        self._origins[bool(weight and weight.name in columns)] = part.block.origin
        if weight and len(self._origins) > 1:
            raise InputError(
                f"{self._origins[True]} has the weight {weight.name!r}, and {self._origins[False]} "
                "does not. Give it to both, or evaluate them apart."
            )
        linked = self._predictor.outputs(part.rows)
        self._metrics.add(linked, part.rows.labels(), part.rows.weights())
        self.rows += len(part.rows)
        if self._groups:
            self._groups.add(part, linked)
        if self._sample:
            self._sample.add(part.rows)

    def result(self) -> dict[str, Any]:
        """One label's figures lie among the others. Those of several lie under `labels`."""
        result = self._weighing() | self._metrics.result()
        figures = list(result["labels"].values()) if "labels" in result else [result]
        panels = [LabelPanels(label.name) for label in self._schema.labels]
        if self._groups:
            count, measured = self._groups.measure(self._metrics.by_label)
            result |= {"by": self._groups.name, "groups": count}
            for own, panel, groups in zip(figures, panels, measured, strict=True):
                own |= groups.result()
                panel.groups = groups
        if self._sample and self._asked.importance:
            rows = self._sample.rows()
            result["importance_rows"], order = len(rows), self._rng.permutation(len(rows))
            found = importances(self._predictor, self._task, rows, order, self._progress)
            for own, panel, columns in zip(figures, panels, found, strict=True):
                own["importance"] = panel.importances = columns
        if absent := [own.label for own in panels if own.label not in self._found]:
            self._progress.note(f"Not in the files, and so not measured: {listing(absent)}")
            result["labels"] = {k: own for k, own in result["labels"].items() if k not in absent}
        if self._asked.plot:
            self._add_curves(panels)
            draw(self._asked.plot, [own for own in panels if own.label in self._found], result)
            self._progress.note(f"Wrote {self._asked.plot}")
        return result

    def _weighing(self) -> dict[str, Any]:
        rate, weight = self._asked.negative_rate, self._schema.weight
        said: dict[str, Any] = {"negative_rate": rate} if rate else {}
        if weight and True in self._origins:
            said["weighted_by"] = weight.name
        elif weight:
            self._progress.note(f"The files lack the weight {weight.name!r}, so rows count alike.")
        return said

    def _add_curves(self, panels: list[LabelPanels]) -> None:
        """From all the rows where the metrics keep a curve, and else from the sample."""
        assert self._sample is not None
        rows = self._sample.rows()
        weights, labels = weights_or_ones(rows.weights(), len(rows)), rows.label_columns()
        scores = self._predictor.scores(rows).reshape(len(rows), -1).T
        for at, (panel, metrics) in enumerate(zip(panels, self._metrics.by_label, strict=True)):
            panel.calibration = metrics.curve()
            if panel.calibration is None:
                order = scores[at].argsort()
                order = order[~np.isnan(labels[at, order]) & (weights[order] > 0)]
                totals = weights[order] * labels[at, order]
                panel.calibration = calibration_curve(scores[at, order], weights[order], totals)
