"""Writes a run folder or an export.

New weights go to a new folder, and replacing run.json then commits them. So a run that is killed
at any moment holds a whole model or none.
"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from longtail.core.disk import contents, locked, replacing, sync
from longtail.core.errors import InputError
from longtail.core.settings import is_count
from longtail.runs.checksums import Section
from longtail.runs.run import (
    CHECKPOINT,
    DENSE,
    EXTRAS,
    FILE_NAME,
    FORMAT,
    MANIFEST,
    WEIGHTS,
    Run,
    has_checkpoint,
    is_run,
    open_run,
)
from longtail.runs.verifying import check_weights
from longtail.runs.weights import PATCH, LinkedFile, WeightFile, WrittenFile, damaged, weight_path

_WEIGHT_FILE = re.compile(rf"({FILE_NAME})\.safetensors|\.tmp\w+")
_CHECKPOINT_FILE = re.compile(r"checkpoint\.json|best|refit|generation-\d+-[0-9a-f]+")


class RunWriter:
    """Writes one run or export. Use it through `claim`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._weights: str | None = None
        self._checksums: Mapping[str, tuple[Section, ...]] = {}
        self._patches: Mapping[str, str | None] = {}
        self.constants: Sequence[WeightFile | LinkedFile] = ()
        """Files that go with any weights. They are written once, and from then on linked."""
        self._has_written = False

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    def keep_weights(self, latest: float) -> dict[str, Any]:
        """Takes the weights, of no epoch past `latest`, as committed. Returns their report."""
        if is_run(self.folder):
            run, weights = open_run(self.folder)
            if (
                is_count(epoch := run.training.get("best_epoch", 0))
                and epoch <= latest
                and run.dtype == "float32"
            ):
                self._weights = weights.name
                self._checksums, self._patches = run.checksums, run.patches
                return dict(run.training)
        raise InputError(
            f"{self.folder} no longer holds the model that goes with its checkpoint. Restore its "
            f"{MANIFEST} and weights, or start again with --overwrite."
        )

    def check_kept_weights(self) -> None:
        """Damaged ones no longer count as committed."""
        try:
            check_weights(*open_run(self.folder))
        except InputError:
            self._weights = None
            raise

    def commit(
        self,
        run: Run,
        weights: Iterable[WeightFile | LinkedFile | WrittenFile] | None,
        extras: Mapping[str, bytes],
        model_version: str | None = None,
        begun: str | None = None,
    ) -> None:
        """Replaces what the folder holds. With no `weights`, those of the last commit stay.

        Nothing changes unless the result has the `model_version`, if one is given. Files that are
        written already lie in the folder `begun`, from `begin_weights`.
        """
        name, checksums, patches = self._weights, self._checksums, self._patches
        if weights is not None:
            name = begun or self.begin_weights()
            checksums, patches = self._write_weights(weights, self.folder / name)
        if name is None:
            raise damaged(self.folder, "its checkpoint did not give its best epoch again")
        run = replace(run, checksums=checksums, patches=patches)
        if model_version and run.model_version != model_version:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            raise damaged(self.folder, f"its new weights would not be those of {model_version}")
        with replacing(self.folder / MANIFEST) as file:
            file.write(json.dumps(run.manifest(name), indent=2, allow_nan=False).encode() + b"\n")
        sync(self.folder)
        self._weights, self._checksums, self._patches = name, checksums, patches
        self._has_written |= weights is not None
        self.write_extras(extras)
        for old in self.folder.iterdir():
            if old.name != name and _is_weights(old):
                shutil.rmtree(old, ignore_errors=True)

    def write_extras(self, extras: Mapping[str, bytes]) -> None:
        for extra in EXTRAS:
            if extra in extras:
                with replacing(self.folder / extra) as file:
                    file.write(extras[extra])
            else:
                (self.folder / extra).unlink(missing_ok=True)

    def begin_weights(self) -> str:
        """Makes a folder for new weights, and returns its name."""
        taken = (WEIGHTS.fullmatch(path.name) for path in self.folder.iterdir())
        name = f"weights-{max((int(m[1]) for m in taken if m), default=0) + 1}"
        (self.folder / name).mkdir()
        return name

    def _write_weights(
        self, weights: Iterable[WeightFile | LinkedFile | WrittenFile], target: Path
    ) -> tuple[dict[str, tuple[Section, ...]], dict[str, str | None]]:
        with removed_on_failure(target):
            files = chain(weights, map(self._constant, self.constants))
            done = [own if isinstance(own, WrittenFile) else written(own, target) for own in files]
            sync(target)
        patches = [own for own in done if own.name.endswith(PATCH)]
        digests = {own.name.removesuffix(PATCH): own.merged_digest for own in patches}
        return {own.name: own.checksums for own in done}, digests

    def _constant(self, file: WeightFile | LinkedFile) -> WeightFile | LinkedFile:
        if not self._has_written:
            return file
        earlier = weight_path(self.folder / str(self._weights), file.name)
        return LinkedFile(file.name, earlier, self._checksums[file.name], file.merged_digest)


def written(file: WeightFile | LinkedFile, target: Path) -> WrittenFile:
    try:
        checksums = file.write(target)
        sync(weight_path(target, file.name))
    except OSError as error:
        if error.strerror and error.filename is None:
            error.filename = str(target)
        raise
    return WrittenFile(file.name, checksums, file.merged_digest)


@contextmanager
def removed_on_failure(target: Path) -> Iterator[None]:
    """Only for the process that commits: no other knows that it will not."""
    try:
        yield
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)
        raise


def _is_weights(path: Path) -> bool:
    """Whether a folder holds our weights and nothing else."""
    if not (WEIGHTS.fullmatch(path.name) and path.is_dir()):
        return False
    return all(_WEIGHT_FILE.fullmatch(file.name) for file in contents(path))


@contextmanager
def claim(folder: Path, overwrite: bool, resume: bool = False) -> Iterator[RunWriter]:
    """Takes `folder` for one writer. Files in it that are not a run's are left alone."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, "write") as is_held:
        if not is_held:
            raise InputError(f"Another longtail is writing {folder}. Give another --out.")
        _check_contents(folder, overwrite, resume)
        try:
            yield RunWriter(folder)
        finally:
            if created:
                with suppress(OSError):
                    folder.rmdir()  # only if nothing was saved


def _holds_run(folder: Path) -> bool:
    """Even one whose manifest is damaged or lost. Another program's run.json does not count."""
    with suppress(InputError):
        if is_run(folder):
            return True
    manifest = folder / MANIFEST
    if manifest.is_file() and f'"format": "{FORMAT}"'.encode() in manifest.read_bytes():
        return True
    has_model = any(
        _is_weights(own) and weight_path(own, DENSE).exists() for own in folder.iterdir()
    )
    return has_model and any((folder / name).exists() for name in (MANIFEST, *EXTRAS))


def _check_contents(folder: Path, overwrite: bool, resume: bool) -> None:
    checkpoint, holds_run = folder / CHECKPOINT, _holds_run(folder)
    clash = [name for name in (MANIFEST, *EXTRAS) if not holds_run and (folder / name).exists()]
    if checkpoint.exists() and not has_checkpoint(folder):
        names = [path.name for path in contents(checkpoint)] if checkpoint.is_dir() else [""]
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
