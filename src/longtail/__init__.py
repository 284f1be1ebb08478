"""Train recommendation models whose embedding tables outgrow memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail import optim, rules
    from longtail.core.errors import (
        CapacityError,
        IdError,
        InputError,
        LongtailError,
        NonFiniteGradientError,
    )
    from longtail.core.ids import Ids
    from longtail.core.table import Table, Uniform
    from longtail.embeddings import Embedded, Embeddings, clip_grad_norm_

__all__ = [
    "CapacityError",
    "Embedded",
    "Embeddings",
    "IdError",
    "Ids",
    "InputError",
    "LongtailError",
    "NonFiniteGradientError",
    "Table",
    "Uniform",
    "clip_grad_norm_",
    "optim",
    "rules",
]

# Names load on first use, so that `longtail --help` does not wait for torch.
_SUBPACKAGES = ("optim", "rules")
_HOMES = {
    "core.errors": (
        "CapacityError",
        "IdError",
        "InputError",
        "LongtailError",
        "NonFiniteGradientError",
    ),
    "core.ids": ("Ids",),
    "core.table": ("Table", "Uniform"),
    "embeddings": ("Embedded", "Embeddings", "clip_grad_norm_"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"longtail.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"longtail.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'longtail' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
