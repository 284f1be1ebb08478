"""Copies a run's weights for serving, in fewer bytes if asked."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import FLAGS, require
from longtail.models.design import NETWORKS
from longtail.runs.mapped import open_network
from longtail.runs.run import DENSE, open_run
from longtail.runs.verifying import check_weights
from longtail.runs.weights import WeightFile, map_weights, weight_bytes
from longtail.runs.writer import claim

DTYPES = ("float32", "float16", "int8")

_VALUES_AT_ONCE = 1 << 20


def export(
    run: str | Path, out: str | Path, *, dtype: str = "float32", overwrite: bool = False
) -> dict[str, Any]:
    """Writes a folder that `Predictor` opens as it does a run. `dtype` is that of the vectors."""
    require(dtype in DTYPES, FLAGS, "dtype", dtype, f"one of {', '.join(DTYPES)}")
    source, target = as_path(run), as_path(out)
    stored, weights = open_run(source)
    if stored.design.name in NETWORKS:
        open_network(stored, weights)  # refuses weights that do not fit
    if target.exists() and target.samefile(source):
        raise InputError(f"Exporting into {source} would replace the run. Give another --out.")

    def files() -> Iterator[WeightFile]:
        for name in (DENSE, *stored.data_files):
            yield WeightFile.of(name, map_weights(weights, name))
        for table in stored.tables.values():
            yield _converted(table.file, map_weights(weights, table.file), dtype)

    with claim(target, overwrite) as writer:
        check_weights(stored, weights)  # or the copy's checksums would vouch for damage
        writer.commit(replace(stored, dtype=dtype), files(), {})
    return {"out": str(out), "dtype": dtype, "bytes": weight_bytes(open_run(target)[1])}


def _converted(name: str, arrays: dict[str, np.ndarray], dtype: str) -> WeightFile:
    if arrays["weight"].dtype == dtype:
        return WeightFile.of(name, arrays)
    stored, factors = arrays.pop("weight"), arrays.pop("scale", None)
    shapes = WeightFile.of(name, arrays).shapes | {"weight": (np.dtype(dtype), stored.shape)}
    if dtype == "int8":
        shapes["scale"] = np.dtype(np.float32), (len(stored), 1)

    def pieces() -> Iterator[tuple[str, np.ndarray]]:
        yield from arrays.items()
        starts = range(0, len(stored), _VALUES_AT_ONCE // stored.shape[1])
        for start in starts:
            part = slice(start, start + starts.step)
            rows = stored[part].astype(np.float32) * (1 if factors is None else factors[part])
            if dtype == "int8":
                scale = np.abs(rows).max(axis=1, keepdims=True) / 127
                yield "scale", scale
                rows = np.rint(rows / np.where(scale > 0, scale, 1)).clip(-127, 127)
            elif np.abs(rows).max() > np.finfo(dtype).max:
                raise InputError(f"The weights are too large for {dtype}. Use int8 or float32.")
            yield "weight", rows.astype(dtype)

    return WeightFile(name, shapes, pieces())
