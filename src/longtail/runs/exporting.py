"""Copies a run's weights for serving: in fewer bytes if asked, or only those that have changed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import FLAGS, require
from longtail.models.design import NETWORKS
from longtail.runs.deltas import DeltaMaker, require_kinship
from longtail.runs.quantizing import DTYPES
from longtail.runs.run import DeltaBase, Run, open_run, open_run_or_delta
from longtail.runs.stored import StoredFile
from longtail.runs.verifying import check_weights
from longtail.runs.weights import weight_bytes
from longtail.runs.writer import claim


def export(
    run: str | Path,
    out: str | Path,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    since: str | Path | None = None,
) -> dict[str, Any]:
    """Writes a folder that `Predictor` opens as it does a run.

    Args:
        dtype: Of the vectors: float32, float16, int8 or int4. By default float32, or the base's.
        since: An export or a run. Only what differs from it is written, as a delta for `apply`.
    """
    is_known = dtype is None or (isinstance(dtype, str) and dtype in DTYPES)
    require(is_known, FLAGS, "dtype", dtype, f"one of {', '.join(DTYPES)}")
    source, target = as_path(run), as_path(out)
    stored, weights = _open(source, target, "run")
    base, olds = None, {}
    if since is not None:
        base, base_weights = _open(as_path(since), target, "base")
        olds = {name: StoredFile(base, base_weights, name) for name in base.files}
        require_kinship(stored, base, source, as_path(since))
        if dtype not in (None, base.dtype):
            raise InputError(
                f"{since} is in {base.dtype}, and so must a delta for it be. Leave out --dtype, "
                f"or give --since the {dtype} export that the delta is for."
            )
    dtype = base.dtype if base else dtype or "float32"
    news = [StoredFile(stored, weights, name) for name in stored.files]
    dims = {own.name: own.dim for own in news if own.is_table}
    exported, counts = replace(stored, dtype=dtype, dims=dims), {}
    with claim(target, overwrite) as writer:
        check_weights(stored, weights)  # or the copy's checksums would vouch for damage
        if base is None:
            writer.commit(exported, (own.whole(dtype) for own in news), {})
        else:
            check_weights(base, base_weights)
            version = base.version_with({name: own.digest for name, own in olds.items()})
            maker = DeltaMaker(dtype, target)
            files = (file for own in news for file in maker.files(olds.get(own.name), own))
            # `kept` is filled as the files are written, and run.json comes after them.
            writer.commit(replace(exported, delta=DeltaBase(version, maker.kept)), files, {})
            counts = {"changed_rows": maker.changed_rows, "removed_rows": maker.removed_rows}
        written, folder = open_run_or_delta(target, with_objective=False)
    since_base = {"base_version": version, **counts} if base else {}
    sizes = {"out": str(out), "dtype": dtype, "bytes": weight_bytes(folder)}
    return sizes | {"model_version": written.model_version} | since_base


def _open(folder: Path, target: Path, role: str) -> tuple[Run, Path]:
    run, weights = open_run(folder, with_objective=False)
    if target.exists() and target.samefile(folder):
        raise InputError(f"Exporting into {folder} would replace the {role}. Give another --out.")
    if not run.checksums and run.design.name in NETWORKS:
        from longtail.runs.mapped import open_network  # which imports torch

        open_network(*open_run(folder))  # refuses weights that do not fit
    return run, weights
