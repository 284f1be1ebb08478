"""A plan: which block of which table lies where."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from longtail.core.errors import InputError
from longtail.core.pictures import require_plotting
from longtail.core.settings import checked, is_count, require, require_keys, require_known
from longtail.core.table import Table
from longtail.planner.coverage import check_coverage
from longtail.planner.inputs import read_topology, tier_of
from longtail.planner.plot import draw
from longtail.planner.report import describe
from longtail.planner.shards import PlannedTable, PlanRecords, Shard, Stats, imbalance

FORMAT = "longtail-plan"
# Raised whenever a key is added or changes its meaning. Every earlier version must still load.
VERSION = 2

# Written for people and other programs to read; `from_json` works them out again.
_DERIVED = ("step_ms", "imbalance", "rank_stats", "table_stats")


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(PlanRecords):
    """Where each table lies. A `Plan` that exists covers every row and column exactly once."""

    def __post_init__(self) -> None:
        vars(self).update(
            tables=tuple(self.tables), shards=tuple(self.shards), notes=tuple(self.notes)
        )
        names = [table.name for table in self.tables]
        distinct = 0 < len(names) == len(set(names))
        require(distinct, "Plan", "the list of tables", names, "one or more, with distinct names")
        require_known({shard.table for shard in self.shards}, dict.fromkeys(names), "Plan", "table")
        for table, shards in zip(self.tables, self._by_table().values(), strict=True):
            check_coverage(table, shards, self.topology)

    def check(self, tables: Iterable[Table], world_size: int) -> None:
        """Raises `InputError` unless the plan is for these tables and this number of ranks."""
        fault = None
        if world_size != self.world_size:
            fault = f"is for {self.world_size} ranks, but there are {world_size}"
        planned = {table.name: table for table in self.tables}
        by_table = self._by_table()
        for table in tables:
            known = planned.pop(table.name, None)
            fault = fault or _mismatch(table, known, by_table.get(table.name, []))
        if planned:
            fault = fault or f"has a table {next(iter(planned))!r}, which is not among those given"
        if fault:
            raise InputError(f"The plan {fault}. Make a new one with longtail.plan.")

    def to_json(self) -> str:
        """The plan and its statistics, with one table, shard or rank to a line."""
        ranks = self.rank_stats()
        times = [stats.total_ms for stats in ranks]
        topology = _as_record(self.topology)
        if is_first_version := topology["ssd_engine"] == "rocksdb":
            del topology["ssd_engine"]  # The first release can then read it too.
        content: dict[str, Any] = {
            "format": FORMAT,
            "version": 1 if is_first_version else VERSION,
            "topology": topology,
            "dense_bytes": self.dense_bytes,
            "notes": list(self.notes),
            "step_ms": max(times),
            "imbalance": imbalance(times),
            "tables": list(map(_as_record, self.tables)),
            "shards": list(map(_as_record, self.shards)),
            "table_stats": [
                {"table": name, **_with_totals(stats)} for name, stats in self.table_stats().items()
            ],
            "rank_stats": list(map(_with_totals, ranks)),
        }
        entries = (f'  "{key}": {_as_lines(value)}' for key, value in content.items())
        return "{\n" + ",\n".join(entries) + "\n}"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Reads what `to_json` wrote, in this release or any earlier one, and checks it."""
        content = _parse(text)
        require_keys(
            content,
            "Plan",
            needed=("format", "version", "topology", "tables", "shards"),
            optional=("dense_bytes", "notes", *_DERIVED),
        )
        topology = read_topology(content["topology"], "Plan: topology")
        kinds = {
            name: kind for name, kind in PlanRecords.__annotations__.items() if name in content
        }
        del kinds["topology"]
        rest: Any = {name: checked(own, content[name], "Plan", name) for name, own in kinds.items()}
        return cls(topology=topology, **rest)

    def plot(self, path: str | PathLike[str]) -> None:
        """Draws memory and time by rank to a PNG, SVG or PDF file. Needs matplotlib."""
        require_plotting(Path(path), "Drawing a plan")
        draw(self).savefig(path)

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        sizes = f"{len(self.tables)} tables in {len(self.shards)} shards on {self.world_size} ranks"
        return f"<Plan of {sizes}>"


def _mismatch(table: Table, known: PlannedTable | None, shards: list[Shard]) -> str | None:
    def shape(rows: int | None, dim: int) -> str:
        return f"growing, of dim {dim}" if rows is None else f"{rows:,} rows of dim {dim}"

    if known is None:
        return f"has no table {table.name!r}"
    planned, given = (
        shape(None if known.grows else known.rows, known.dim),
        shape(table.rows, table.dim),
    )
    if planned != given:
        return f"has table {table.name!r} as {planned}, but it is {given}"
    if table.storage is not None and (tiers := {s.tier for s in shards} - {tier_of(table.storage)}):
        kind = type(table.storage).__name__
        return f"keeps table {table.name!r} in the {min(tiers)} tier, but its storage is {kind}"
    return None


def _parse(text: str | bytes) -> dict[str, Any]:
    wanted = "the text that Plan.to_json wrote"
    require(isinstance(text, str | bytes), "Plan.from_json", "text", text, wanted)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"This plan is not JSON ({error}); give {wanted}.") from None
    if not (isinstance(content, dict) and content.get("format") == FORMAT):
        raise InputError(f"This JSON is not a longtail plan; give {wanted}.")
    version: Any = content.get("version")
    require(is_count(version), "Plan", "version", version, wanted)
    if version > VERSION:
        raise InputError(
            f"This plan has version {version}, and this release reads up to {VERSION}; "
            "upgrade longtail, or make the plan again."
        )
    return content


def _as_record(value: Any) -> dict[str, Any]:
    """A shallow `dataclasses.asdict`, which is too slow for the shards of a large cluster."""
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _with_totals(stats: Stats) -> dict[str, Any]:
    totals = {"total_device_bytes": stats.total_device_bytes, "total_ms": stats.total_ms}
    return _as_record(stats) | totals


def _as_lines(value: Any) -> str:
    if not (value and isinstance(value, list)):
        return json.dumps(value)
    return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
