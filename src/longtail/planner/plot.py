"""A picture of a plan's memory and time by rank."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from longtail.planner.inputs import GB, MB
from longtail.planner.report import counted
from longtail.planner.shards import PlanRecords

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BARS = 64
# From Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = {
    "rows": "#0072B2",
    "caches": "#009E73",
    "buffers": "#E69F00",
    "dense model": "#BBBBBB",
    "lookup": "#0072B2",
    "update": "#56B4E9",
    "exchange": "#E69F00",
    "SSD misses": "#D55E00",
    "in host memory": "#CC79A7",
    "on SSD": "#D55E00",
}


def draw(plan: PlanRecords) -> "Figure":
    # Not through pyplot, which would pick a backend for the user's process and keep the figure.
    from matplotlib.figure import Figure

    topology, ranks = plan.topology, plan.rank_stats()
    lower = [
        (title, name, np.reshape(used, (topology.hosts, -1)).sum(axis=1).tolist(), budget)
        for title, name, used, budget in (
            ("Host memory", "in host memory", [s.host_bytes for s in ranks], topology.host_memory),
            ("SSD", "on SSD", [s.ssd_bytes for s in ranks], topology.ssd_capacity),
        )
        if any(used)
    ]
    figure = Figure(figsize=(10, 6.4 + 1.9 * len(lower)), dpi=120, layout="constrained")
    panels = figure.subplots(2 + len(lower), 1, height_ratios=[3, 3] + [1.5] * len(lower))
    figure.suptitle(
        f"{counted(len(plan.tables), 'table')} on {counted(topology.hosts, 'host')} of "
        f"{counted(topology.devices_per_host, f'{topology.device} rank')}",
        fontweight="bold",
    )
    memory = {
        "rows": [s.device_bytes - s.cache_bytes for s in ranks],
        "caches": [s.cache_bytes for s in ranks],
        "buffers": [s.buffer_bytes for s in ranks],
        "dense model": [s.dense_bytes for s in ranks],
    }
    _sizes(panels[0], "Device memory", "rank", memory, topology.rank_memory)
    time = {
        "lookup": [s.lookup_ms for s in ranks],
        "update": [s.update_ms for s in ranks],
        "exchange": [s.exchange_ms for s in ranks],
        "SSD misses": [s.ssd_ms for s in ranks],
    }
    slowest = max(s.total_ms for s in ranks)
    title = f"Estimated time in the tables: {slowest:,.2f} ms a step"
    if len(ranks) > 1:
        title += f", imbalance {plan.imbalance:.2f}"
    _stack(panels[1], title, "rank", "ms", time, None)
    for panel, (title, name, used, budget) in zip(panels[2:], lower, strict=True):
        _sizes(panel, title, "host", {name: used}, budget)
    return figure


def _sizes(
    axes: "Axes", title: str, across: str, parts: Mapping[str, Sequence[int]], budget: int | None
) -> None:
    largest = max(budget or 0, *map(max, parts.values()))
    unit, scale = ("GB", GB) if largest >= GB else ("MB", MB)
    scaled = {name: [size / scale for size in sizes] for name, sizes in parts.items()}
    _stack(axes, title, across, unit, scaled, budget / scale if budget else None)


def _stack(
    axes: "Axes",
    title: str,
    across: str,
    unit: str,
    parts: Mapping[str, Sequence[float]],
    budget: float | None,
) -> None:
    count = len(next(iter(parts.values())))
    bottom = np.zeros(count)
    for name, values in parts.items():
        if not any(values):
            continue
        top, colour = bottom + values, _COLOURS[name]
        if count <= _MOST_BARS:
            axes.bar(range(count), values, 0.8, bottom, label=name, color=colour)
        else:  # Bars this thin would blur into stripes.
            edges = np.arange(count + 1) - 0.5
            axes.stairs(top, edges, baseline=bottom, fill=True, label=name, color=colour)
        bottom = top
    if budget is not None:
        axes.axhline(budget, color="black", linestyle="--", linewidth=1, label="budget")
    margin = max(0.6, (5 - count) / 2)
    axes.set_xlim(-margin, count - 1 + margin)
    axes.set_ylim(0, 1.08 * max(budget or 0, bottom.max()) or 1)
    axes.set_xticks(range(0, count, 1 << max(0, (count - 1).bit_length() - 4)))
    axes.set(xlabel=across, ylabel=unit)
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
