"""Puts a delta into an export. No file is changed: the new weights link the old ones' files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from longtail.core.disk import as_path, locked
from longtail.core.errors import InputError
from longtail.runs.deltas import rebuilt
from longtail.runs.layers import Layer
from longtail.runs.run import EXTRAS, MANIFEST, Run, has_checkpoint, open_run, open_run_or_delta
from longtail.runs.stored import StoredFile
from longtail.runs.verifying import check_weights
from longtail.runs.weights import (
    PATCH,
    LinkedFile,
    WeightFile,
    damaged,
    map_weights,
    weight_bytes,
    weight_path,
)
from longtail.runs.writer import RunWriter


def apply(delta: str | Path, export: str | Path) -> dict[str, Any]:
    """Brings `export` up to the model that `export(..., since=export)` wrote `delta` from.

    The folder holds the old model or the new at every moment, and an open `Predictor` keeps the
    old. Raises `InputError`, with nothing changed, if the delta is damaged or for another base.
    """
    source, target = as_path(delta), as_path(export)
    new, given = open_run_or_delta(source, with_objective=False)
    if new.delta is None:
        raise InputError(
            f"{source} is a whole model, not a delta. `longtail export RUN --since EXPORT` writes "
            "one, and `apply` takes it first and the export second."
        )
    if not all(new.digests.values()):
        raise damaged(source / MANIFEST, "it lacks checksums")
    with locked(target, "write") as is_held:
        if not is_held:
            raise InputError(f"Another longtail is writing {target}. Apply the delta after it.")
        old, weights = open_run(target, with_objective=False)
        if has_checkpoint(target) or any((target / name).exists() for name in EXTRAS):
            raise InputError(
                f"{target} is a run, which stays as training left it. Apply deltas to an export "
                "of it, from `longtail export`."
            )
        olds = {name: StoredFile(old, weights, name) for name in old.files}
        held = old.version_with({name: own.digest for name, own in olds.items()})
        if held != new.delta.model_version:
            raise InputError(
                f"{source} is already applied: {target} holds its model, {held}."
                if held == new.model_version
                else f"{source} was made for another base: model {new.delta.model_version}, and "
                f"{target} holds {held}. Apply any earlier deltas first, or export again --since "
                "this folder."
            )
        check_weights(new, given)
        files = _files(new, given, olds)
        RunWriter(target).commit(replace(new, delta=None), files, {}, new.model_version)
        size = weight_bytes(open_run(target, with_objective=False)[1])
    versions = {"model_version": new.model_version, "base_version": held}
    return {"export": str(export), "dtype": new.dtype, "bytes": size} | versions


def _files(
    delta: Run, given: Path, olds: dict[str, StoredFile]
) -> Iterator[WeightFile | LinkedFile]:
    """The delta's own files are copied, since the next delta may be written over them."""
    assert delta.delta is not None
    for name, digest in delta.digests.items():
        if name in delta.delta.kept:
            yield from (replace(own, merged_digest=digest) for own in olds[name].linked())
        elif name in delta.patches:
            yield from _patched(olds[name], given, digest)
        else:
            yield WeightFile.of(name, map_weights(given, name))


def _patched(old: StoredFile, given: Path, digest: str | None) -> list[WeightFile | LinkedFile]:
    arrays = map_weights(given, old.name + PATCH)
    if old.is_table and (patch := Layer.of(arrays, old.layers)).is_patch():
        return old.updated(patch.arrays, patch.removed, digest)
    if not old.is_table and (file := rebuilt(old, arrays)):
        old.check()
        return [file]
    raise damaged(weight_path(given, old.name + PATCH), "it does not fit its base")
