"""The version and the checks of PowerSGD's state dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.distributed.powersgd.low_rank import Matrix

VERSION = 1
STATS = ("steps", "bytes_before", "bytes_after", "total_bytes_before", "total_bytes_after")


def check_saved(saved: Mapping[str, Any], matrices: Mapping[str, Matrix]) -> None:
    if not (
        isinstance(saved, Mapping)
        and {"version", "generator"} <= saved.keys()
        and all(isinstance(saved.get(part), Mapping) for part in ("stats", "factors", "errors"))
        and all(isinstance(saved["stats"].get(name), int) for name in STATS)
    ):
        raise InputError("This is not a PowerSGD state dict. Pass what state_dict() returned.")
    if saved["version"] != VERSION:
        raise InputError(
            f"This PowerSGD state dict has version {saved['version']!r}, and this longtail reads "
            f"version {VERSION}. Load it with the longtail that saved it."
        )
    remedy = "Use the model, matrix_rank and min_compression that it was saved with."
    for part in ("factors", "errors"):
        if unmatched := saved[part].keys() ^ matrices.keys():
            name = min(unmatched)
            problem = "lacks" if name in matrices else "has the unexpected matrix"
            raise InputError(f"The PowerSGD state dict {problem} {name!r}. {remedy}")
    for name, matrix in matrices.items():
        factor, errors = saved["factors"][name], saved["errors"][name]
        if not (
            isinstance(factor, Tensor)
            and isinstance(errors, Tensor)
            and factor.shape == matrix.factor.shape
            and errors.shape[1:] == matrix.error.shape
            and len(errors) > 0
        ):
            rows, columns = matrix.error.shape
            raise InputError(
                f"The PowerSGD state dict does not fit {name!r}, which is {rows} × {columns} at "
                f"matrix_rank={len(matrix.factor)}. {remedy}"
            )


def saved_generator(saved: Mapping[str, Any]) -> torch.Generator:
    generator = torch.Generator("cpu")
    try:
        generator.set_state(saved["generator"].cpu())
    except (AttributeError, RuntimeError, TypeError) as error:
        raise InputError(
            "The generator in this PowerSGD state dict is damaged. Load another checkpoint."
        ) from error

    return generator
