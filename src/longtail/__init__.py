"""Train recommendation models whose embedding tables outgrow memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longtail import optim, rules
    from longtail.checkpoint import load, save
    from longtail.conversion import convert, revert
    from longtail.core.errors import (
        CapacityError,
        IdError,
        InputError,
        LongtailError,
        NonFiniteGradientError,
        PeerError,
        StorageError,
    )
    from longtail.core.ids import Ids
    from longtail.core.storage import SSD, HostMemory
    from longtail.core.table import Table, Uniform
    from longtail.distributed.powersgd import PowerSGD
    from longtail.distributed.sharded import ShardedEmbeddings
    from longtail.embeddings import Embedded, Embeddings, clip_grad_norm_
    from longtail.planner import Constraint, Plan, Shard, Topology, Workload, plan

__version__ = "0.1.0"

__all__ = [
    "SSD",
    "CapacityError",
    "Constraint",
    "Embedded",
    "Embeddings",
    "HostMemory",
    "IdError",
    "Ids",
    "InputError",
    "LongtailError",
    "NonFiniteGradientError",
    "PeerError",
    "Plan",
    "PowerSGD",
    "Shard",
    "ShardedEmbeddings",
    "StorageError",
    "Table",
    "Topology",
    "Uniform",
    "Workload",
    "clip_grad_norm_",
    "convert",
    "load",
    "optim",
    "plan",
    "revert",
    "rules",
    "save",
]

# Names load on first use, so that `longtail --help` does not wait for torch.
_SUBPACKAGES = ("optim", "rules")
_HOMES = {
    "checkpoint": ("load", "save"),
    "conversion": ("convert", "revert"),
    "core.errors": (
        "CapacityError",
        "IdError",
        "InputError",
        "LongtailError",
        "NonFiniteGradientError",
        "PeerError",
        "StorageError",
    ),
    "core.ids": ("Ids",),
    "core.storage": ("SSD", "HostMemory"),
    "distributed.sharded": ("ShardedEmbeddings",),
    "distributed.powersgd": ("PowerSGD",),
    "planner": ("Constraint", "Plan", "Shard", "Topology", "Workload", "plan"),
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
