"""A picture of an evaluation, with a row of panels for each label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.disk import replacing
from longtail.core.pictures import as_text, new_figure
from longtail.serving.groups import GroupFigures
from longtail.serving.importance import Importances
from longtail.tasks import metric_titles

_MOST_BARS = 20


@dataclass
class LabelPanels:
    label: str
    calibration: np.ndarray | None = None
    groups: GroupFigures | None = None
    importances: Importances | None = None


def draw(path: Path, labels: Sequence[LabelPanels], result: Mapping[str, Any]) -> None:
    across = 1 + ("by" in result) + ("importance_rows" in result)
    figure = new_figure(5 * across, 4.4 * len(labels))
    for row, own in zip(figure.subfigures(len(labels), squeeze=False).flat, labels, strict=True):
        row.suptitle(as_text(own.label), fontweight="bold")
        panels = row.subplots(1, across, squeeze=False)[0]
        _draw_calibration(panels[0], own.calibration)
        if own.groups:
            _draw_groups(panels[1], own.groups, result["by"])
        if own.importances:
            _draw_importances(panels[-1], own.importances)
    with replacing(path.resolve()) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_calibration(axes: Any, curve: np.ndarray | None) -> None:
    axes.set(xlabel="mean score", ylabel="mean label", title="Calibration, by tenths of the rows")
    if curve is None:
        return _say_undefined(axes)
    axes.axline((curve[0, 0], curve[0, 0]), slope=1, color="gray", linestyle=":", label="perfect")
    axes.plot(*curve, marker="o")
    axes.legend()


def _draw_groups(axes: Any, groups: GroupFigures, column: str) -> None:
    title = f"By {as_text(column)}: {len(groups.values):,} groups counted"
    axes.set(xlabel=metric_titles()[groups.name], ylabel="share of their rows", title=title)
    if groups.mean is None:
        return _say_undefined(axes)
    bounds = -1 if groups.values.min() < 0 else 0, 1
    shares = groups.weights / groups.weights.sum()
    axes.hist(groups.values.clip(-1, 1), bins=20, range=bounds, weights=shares)
    axes.axvline(groups.mean, color="black", linestyle="--", label=f"mean {groups.mean:.4f}")
    axes.legend()


def _draw_importances(axes: Any, importances: Importances) -> None:
    shown = importances[:_MOST_BARS]
    cut = f": the first {len(shown)} of {len(importances):,}" if importances[_MOST_BARS:] else ""
    axes.set_title(f"Importance{cut}")
    keys = [key for key, value in shown[0].items() if key != "column" and value is not None]
    if not keys:
        return _say_undefined(axes)
    axes.barh(range(len(shown)), [own[keys[0]] for own in shown])
    axes.set_yticks(range(len(shown)), [as_text(own["column"]) for own in shown], fontsize="small")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel(f"{metric_titles()[keys[0]]} when shuffled")
    axes.locator_params(axis="x", nbins=5)
    axes.invert_yaxis()


def _say_undefined(axes: Any) -> None:
    axes.text(0.5, 0.5, "undefined on these rows", horizontalalignment="center")
