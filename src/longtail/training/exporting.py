"""Copies a run's weights for serving, in fewer bytes if asked."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.options import as_path
from longtail.training.predictor import Predictor
from longtail.training.run import DENSE, Arrays, claim, map_weights, open_run, weight_bytes

DTYPES = ("float32", "float16", "int8")

_ROWS_AT_ONCE = 1 << 16


def export(
    run: str | Path, out: str | Path, *, dtype: str = "float32", overwrite: bool = False
) -> dict[str, Any]:
    """Writes a folder that `Predictor` opens as it does a run. `dtype` is that of the vectors."""
    if dtype not in DTYPES:
        raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    source, target = as_path(run), as_path(out)
    Predictor(source)  # refuses a damaged run
    stored, weights = open_run(source)
    if target.exists() and target.samefile(source):
        raise InputError(f"Exporting into {source} would replace the run. Give another --out.")

    def files() -> Iterator[tuple[str, Arrays]]:
        yield DENSE, map_weights(weights, DENSE)
        for feature in stored.schema.features:
            yield feature.name, _converted(map_weights(weights, feature.name), dtype)

    with claim(target, overwrite) as writer:
        writer.commit(replace(stored, dtype=dtype), files(), {})
    return {"out": str(out), "dtype": dtype, "bytes": weight_bytes(open_run(target)[1])}


def _converted(arrays: dict[str, np.ndarray], dtype: str) -> Arrays:
    stored = arrays["weight"]
    if stored.dtype == dtype:
        return arrays
    factors = arrays.pop("scale", None)
    weight = arrays["weight"] = np.empty(stored.shape, dtype)
    if dtype == "int8":
        arrays["scale"] = np.empty((len(stored), 1), np.float32)
    for start in range(0, len(stored), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = stored[part].astype(np.float32) * (1 if factors is None else factors[part])
        if dtype == "int8":
            scale = arrays["scale"][part] = np.abs(rows).max(axis=1, keepdims=True) / 127
            rows = np.rint(rows / np.where(scale > 0, scale, 1)).clip(-127, 127)
        elif np.abs(rows).max() > np.finfo(dtype).max:
            raise InputError(f"The weights are too large for {dtype}. Use int8 or float32.")
        weight[part] = rows
    return arrays
