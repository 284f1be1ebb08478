"""The run folder. Every later release must open what this one writes; see docs/command.md.

run.json        the format's version, the schema, the model's design, which weights are current
weights-N/      dense.safetensors, and a file for each feature: f0.safetensors, ...
config.toml     the settings, for repeating the run
metrics.jsonl   a line for each epoch
curves.png      if asked for
checkpoint/     all that training needs in order to go on
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from longtail.core.errors import InputError
from longtail.data.schema import Schema
from longtail.training.weights import DTYPES

FORMAT, VERSION = "longtail-run", 1
MANIFEST = "run.json"
EXTRAS = CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "curves.png"
DENSE, CHECKPOINT = "dense", "checkpoint"

WEIGHTS = re.compile(r"weights-(\d+)")


@dataclass(frozen=True, kw_only=True)
class Design:
    """With the schema, all that it takes to build the model again."""

    name: str
    dim: int
    hidden: tuple[int, ...]
    bottom: tuple[int, ...] | None = None  # DLRM's, between the numbers and `dim`
    buckets: int | None
    # The model's output times `scale`, plus `offset`, is the logit or the predicted label.
    offset: float
    scale: float

    def unscaled(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64) * self.scale + self.offset


@dataclass(frozen=True, kw_only=True)
class Run:
    schema: Schema
    design: Design
    dtype: str = "float32"  # of the tables' weights
    training: Mapping[str, Any] = field(default_factory=dict)  # a report, for people only


def open_run(folder: Path) -> tuple[Run, Path]:
    """A run or an export, and the folder of its weights. Nothing is written."""
    stored = _manifest(folder)
    if stored is None:
        raise InputError(
            f"{folder} is not a run: it has no {MANIFEST} of longtail's. "
            "Give the folder that `longtail train --out` or `longtail export --out` wrote."
        )
    try:
        if stored["version"] > VERSION:
            raise InputError(
                f"{folder} is in run format {stored['version']}, and this longtail reads up to "
                f"{VERSION}. Upgrade longtail."
            )
        if not WEIGHTS.fullmatch(stored["weights"]):
            raise ValueError("its weights lie elsewhere")
        widths = {k: tuple(v) for k, v in stored["model"].items() if isinstance(v, list)}
        design = Design(**stored["model"] | widths)
        schema = Schema.from_dict(stored["schema"])
        run = Run(schema=schema, design=design, dtype=stored["dtype"], training=stored["training"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder / MANIFEST, repr(error)) from error
    return run, folder / stored["weights"]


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


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). Copy the run again, or train it again.")


def map_weights(weights: Path, name: str) -> dict[str, np.ndarray]:
    """One file's arrays, mapped read-only: a table may be larger than RAM."""
    path = weights / f"{name}.safetensors"
    try:
        # The library checks the header against the file, but would copy each array.
        with safetensors.safe_open(path, "numpy") as file:
            keys = file.keys()
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int(data[:8].view("<u8")[0])
        header = json.loads(data[8:start].tobytes())
        return {
            key: np.ndarray(
                header[key]["shape"],
                DTYPES[header[key]["dtype"]],
                data,
                start + header[key]["data_offsets"][0],
            )
            for key in keys
        }
    except (safetensors.SafetensorError, FileNotFoundError, KeyError) as error:
        raise damaged(path, str(error)) from error


def weight_bytes(weights: Path) -> int:
    return sum(path.stat().st_size for path in weights.glob("*.safetensors"))
