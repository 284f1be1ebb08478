"""Copies a run's weights for serving, in fewer bytes if asked."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.options import as_path
from longtail.training.predictor import Predictor
from longtail.training.run import DENSE, map_weights, open_run, weight_bytes
from longtail.training.run_writer import claim
from longtail.training.weights import WeightFile

DTYPES = ("float32", "float16", "int8")

_VALUES_AT_ONCE = 1 << 20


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

    def files() -> Iterator[WeightFile]:
        yield WeightFile.of(DENSE, map_weights(weights, DENSE))
        for feature in stored.schema.features:
            yield _converted(feature.name, map_weights(weights, feature.name), dtype)

    with claim(target, overwrite) as writer:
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
