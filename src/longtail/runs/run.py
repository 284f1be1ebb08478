"""The run folder. Every later release must open what this one writes; see docs/command.md.

run.json        the format's version, the schema, the model's design, which weights are current
weights-N/      dense.safetensors, and the tables' files that run.json names: f0.safetensors, ...
config.toml     the settings, for repeating the run
metrics.jsonl   a line for each epoch
curves.png      if asked for
checkpoint/     all that training needs in order to go on
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from longtail.core.errors import InputError
from longtail.core.settings import Within, is_count, stored_as
from longtail.data.schema.columns import Schema
from longtail.models.design import NETWORKS, Design
from longtail.runs.weights import damaged
from longtail.tasks import task_named
from longtail.tasks.task import Task

FORMAT, VERSION = "longtail-run", 2
MANIFEST = "run.json"
EXTRAS = CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "curves.png"
DENSE, CHECKPOINT = "dense", "checkpoint"

WEIGHTS = re.compile(r"weights-(\d+)")


@dataclass(frozen=True)
class TableFile:
    file: Annotated[str, Within("a name such as f0", re.compile(r"f\d+").fullmatch)]
    """Its name is ours, so users' text never names a file."""
    features: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Run:
    schema: Schema
    design: Design
    task: Task
    tables: Mapping[str, TableFile] = field(default_factory=dict)
    dtype: str = "float32"  # of the tables' weights
    training: Mapping[str, Any] = field(default_factory=dict)  # a report, for people only

    def manifest(self, weights: str) -> dict[str, Any]:
        """It is marked with the first version that could open it."""
        schema = asdict(self.schema)
        (schema["label"],) = schema.pop("labels")
        return {
            "format": FORMAT,
            "version": 1 if self.design.name in NETWORKS else 2,
            "weights": weights,
            "dtype": self.dtype,
            "model": asdict(self.design) | asdict(self.task),
            "tables": {name: asdict(table) for name, table in self.tables.items()},
            "training": self.training,
            "schema": schema,
        }

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Run":
        entries, model = {"by_position": True} | stored["schema"], dict(stored["model"])
        entries["labels"] = [entries.pop("label")]
        schema: Schema = stored_as(Schema, entries)
        if not all(column.scaling for column in schema.numbers):
            raise ValueError("a number has no scaling")
        task = task_named(schema.labels[0].task)(
            float(model.pop("offset")), float(model.pop("scale"))
        )
        # The first release named each file as its feature.
        named = {own.name: TableFile(own.name, (own.name,)) for own in schema.features}
        return cls(
            schema=schema,
            design=stored_as(Design, model),
            task=task,
            tables=stored_as(dict[str, TableFile], stored.get("tables", named)),
            dtype=stored["dtype"],
            training=stored["training"],
        )


def open_run(folder: Path) -> tuple[Run, Path]:
    """A run or an export, and the folder of its weights. Nothing is written."""
    stored = _manifest(folder)
    if stored is None:
        raise InputError(
            f"{folder} is not a run: it has no {MANIFEST} of longtail's. "
            "Give the folder that `longtail train --out` or `longtail export --out` wrote."
        )
    if is_count(stored.get("version"), VERSION + 1):
        raise InputError(
            f"{folder} is in run format {stored['version']}, and this longtail reads up to "
            f"{VERSION}. Upgrade longtail."
        )
    try:
        if not WEIGHTS.fullmatch(stored["weights"]):
            raise ValueError("its weights lie elsewhere")
        return Run.of(stored), folder / stored["weights"]
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder / MANIFEST, repr(error)) from error


def is_run(path: Path) -> bool:
    return path.is_dir() and _manifest(path) is not None


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT / "checkpoint.json").is_file()


def _manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / MANIFEST).is_file():
        return None
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except ValueError as error:
        raise damaged(folder / MANIFEST, str(error)) from error
    return stored if isinstance(stored, dict) and stored.get("format") == FORMAT else None
