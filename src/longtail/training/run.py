"""The run folder. Every later release must open what this one writes; see docs/command.md.

    run.json        the format's version, the schema, the model's design, which weights are current
    weights-N/      dense.safetensors, and a file for each feature: f0.safetensors, ...
    config.toml     the settings, for repeating the run
    metrics.jsonl   a line for each epoch
    curves.png      if asked for
    checkpoint/     all that training needs in order to go on

New weights go to a new folder, and replacing run.json then commits them. So a run that is killed
at any moment holds a whole model or none.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors

from longtail.core.errors import InputError
from longtail.data.schema import Schema
from longtail.training.weights import DTYPES, WeightFile

FORMAT, VERSION = "longtail-run", 1
MANIFEST = "run.json"
EXTRAS = CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "curves.png"
DENSE, CHECKPOINT = "dense", "checkpoint"

_WEIGHTS = re.compile(r"weights-(\d+)")
_WEIGHT_FILE = re.compile(r"(dense|f\d+)\.safetensors|\.tmp\w+")
_CHECKPOINT_FILE = re.compile(r"checkpoint\.json|generation-\d+-[0-9a-f]+|\.DS_Store")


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
        if not _WEIGHTS.fullmatch(stored["weights"]):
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


class RunWriter:
    """Writes one run or export. Use it through `claim`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._weights: str | None = None

    def keep_weights(self, epochs: tuple[int, ...]) -> None:
        """Takes the folder's weights as the last commit's. They must be from one of `epochs`."""
        if is_run(self.folder):
            run, weights = open_run(self.folder)
            if run.training.get("best_epoch") in epochs and run.dtype == "float32":
                self._weights = weights.name
                return
        raise InputError(
            f"{self.folder} no longer holds the model that goes with its checkpoint. Restore its "
            f"{MANIFEST} and weights, or start again with --overwrite."
        )

    def commit(
        self,
        run: Run,
        weights: Iterable[WeightFile] | None,
        extras: Mapping[str, bytes],
    ) -> None:
        """Replaces what the folder holds. With no `weights`, those of the last commit stay."""
        name = self._weights if weights is None else self._write_weights(weights)
        stored = {
            "format": FORMAT,
            "version": VERSION,
            "weights": name,
            "dtype": run.dtype,
            "model": asdict(run.design),
            "training": run.training,
            "schema": run.schema.to_dict(),
        }
        with replacing(self.folder / MANIFEST) as file:
            file.write(json.dumps(stored, indent=2, allow_nan=False).encode() + b"\n")
        _sync(self.folder)
        self._weights = name
        for extra in EXTRAS:
            if extra in extras:
                with replacing(self.folder / extra) as file:
                    file.write(extras[extra])
            else:
                (self.folder / extra).unlink(missing_ok=True)
        for old in self.folder.iterdir():
            if old.name != name and _is_weights(old):
                shutil.rmtree(old, ignore_errors=True)

    def _write_weights(self, weights: Iterable[WeightFile]) -> str:
        taken = (_WEIGHTS.fullmatch(path.name) for path in self.folder.iterdir())
        target = self.folder / f"weights-{max((int(m[1]) for m in taken if m), default=0) + 1}"
        target.mkdir()
        try:
            for file in weights:
                _sync(file.write(target))
            _sync(target)
        except BaseException as error:
            shutil.rmtree(target, ignore_errors=True)
            if isinstance(error, OSError) and error.strerror and error.filename is None:
                error.filename = str(target)
            raise
        return target.name


def _is_weights(path: Path) -> bool:
    """Whether a folder holds our weights and nothing else."""
    if not (_WEIGHTS.fullmatch(path.name) and path.is_dir()):
        return False
    return all(_WEIGHT_FILE.fullmatch(file.name) for file in path.iterdir())


@contextmanager
def claim(folder: Path, overwrite: bool, resume: bool = False) -> Iterator[RunWriter]:
    """Takes `folder` for one writer. Files in it that are not a run's are left alone."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _check_contents(folder, overwrite, resume)
        try:
            yield RunWriter(folder)
        finally:
            if created:
                with suppress(OSError):
                    folder.rmdir()  # only if nothing was saved


def _check_contents(folder: Path, overwrite: bool, resume: bool) -> None:
    checkpoint, holds_run = folder / CHECKPOINT, is_run(folder)
    clash = [name for name in (MANIFEST, *EXTRAS) if not holds_run and (folder / name).exists()]
    if checkpoint.exists() and not has_checkpoint(folder):
        names = [path.name for path in checkpoint.iterdir()] if checkpoint.is_dir() else [""]
        clash += [] if all(map(_CHECKPOINT_FILE.fullmatch, names)) else [CHECKPOINT]
    if clash:
        raise InputError(f"{folder} has a {clash[0]} that is not a run's. Give another --out.")
    if has_checkpoint(folder):
        if not (overwrite or resume):
            raise InputError(
                f"{folder} already holds a run. Give another --out, or add --overwrite to replace "
                "it. `train --resume` goes on with it."
            )
    elif holds_run and not overwrite:
        held = "a run with no checkpoint to resume from" if resume else "a run"
        raise InputError(f"{folder} already holds {held}. Give another --out, or use --overwrite.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another longtail is writing {folder}. Give another --out.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes `path`'s place only once it is whole."""
    partial = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        _sync(partial)
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
