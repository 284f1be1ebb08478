"""Train recommendation models whose embedding tables outgrow memory."""

import sys
from typing import TYPE_CHECKING

from longtail.core.lazy import on_first_use
from longtail.core.moved import MovedModules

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

sys.meta_path.append(MovedModules())

if not TYPE_CHECKING:
    __getattr__ = on_first_use(
        __name__,
        *(".core.errors", ".core.storage", ".core.ids", ".core.table", ".rules", ".embeddings"),
        *(".optim", ".planner", ".checkpoint", ".distributed.sharded", ".distributed.powersgd"),
        ".conversion",
    )


def __dir__() -> list[str]:
    return __all__
