"""The run folder. Every later release must open what this one writes; see docs/command.md.

    run.json        the format's version, the schema, the model's design, which weights are current
    weights-N/      dense.safetensors, and a file for each feature: f0.safetensors, ...
    config.toml     the settings, for repeating the run
    metrics.jsonl   a line for each epoch
    curves.png      if asked for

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
import safetensors.numpy

from longtail.core.errors import InputError
from longtail.data.schema import Schema

FORMAT, VERSION = "longtail-run", 1
MANIFEST = "run.json"
EXTRAS = CONFIG, METRICS, PLOT = "config.toml", "metrics.jsonl", "curves.png"
DENSE = "dense"

Arrays = Mapping[str, np.ndarray]

_WEIGHTS = re.compile(r"weights-(\d+)")
_WEIGHT_FILE = re.compile(r"(dense|f\d+)\.safetensors|\.tmp\w+")
_DTYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8", "I8": "i1"}


@dataclass(frozen=True, kw_only=True)
class Design:
    """With the schema, all that it takes to build the model again."""

    name: str
    dim: int
    hidden: tuple[int, ...]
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
        design = Design(**stored["model"] | {"hidden": tuple(stored["model"]["hidden"])})
        schema = Schema.from_dict(stored["schema"])
        run = Run(schema=schema, design=design, dtype=stored["dtype"], training=stored["training"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(folder / MANIFEST, repr(error)) from error
    return run, folder / stored["weights"]


def is_run(path: Path) -> bool:
    return path.is_dir() and _manifest(path) is not None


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
                _DTYPES[header[key]["dtype"]],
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

    def commit(
        self,
        run: Run,
        weights: Iterable[tuple[str, Arrays]] | None,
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

    def _write_weights(self, weights: Iterable[tuple[str, Arrays]]) -> str:
        taken = (_WEIGHTS.fullmatch(path.name) for path in self.folder.iterdir())
        target = self.folder / f"weights-{max((int(m[1]) for m in taken if m), default=0) + 1}"
        target.mkdir()
        try:
            for name, arrays in weights:
                path = target / f"{name}.safetensors"
                contiguous = {key: np.ascontiguousarray(array) for key, array in arrays.items()}
                try:
                    safetensors.numpy.save_file(contiguous, path)
                except safetensors.SafetensorError as error:
                    raise OSError(f"Could not write {path}: {error}") from error
                path.chmod(target.stat().st_mode & 0o666)  # the library makes files private
                _sync(path)
            _sync(target)
        except BaseException:
            shutil.rmtree(target, ignore_errors=True)
            raise
        return target.name


def _is_weights(path: Path) -> bool:
    """Whether a folder holds our weights and nothing else."""
    if not (_WEIGHTS.fullmatch(path.name) and path.is_dir()):
        return False
    return all(_WEIGHT_FILE.fullmatch(file.name) for file in path.iterdir())


@contextmanager
def claim(folder: Path, overwrite: bool) -> Iterator[RunWriter]:
    """Takes `folder` for one writer. Files in it that are not a run's are left alone."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if is_run(folder):
            if not overwrite:
                raise InputError(
                    f"{folder} already holds a run. Give another --out, or add --overwrite."
                )
        elif clash := [name for name in (MANIFEST, *EXTRAS) if (folder / name).exists()]:
            raise InputError(f"{folder} has a {clash[0]} that is not a run's. Give another --out.")
        try:
            yield RunWriter(folder)
        finally:
            if created:
                with suppress(OSError):
                    folder.rmdir()  # only if nothing was saved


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
