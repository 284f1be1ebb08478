"""What training and scoring run: a network that declares its tables, and looks rows up itself."""

import sys
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from longtail.core.errors import InputError
from longtail.core.ids import Ids
from longtail.core.settings import FLAGS, require
from longtail.core.table import Table, Uniform
from longtail.data.feed.batches import Batch
from longtail.data.schema.columns import Feature, Schema
from longtail.embeddings.output import Embedded
from longtail.models.design import NETWORKS, Design

_FIRST_VALUES = Uniform(-0.017, 0.017)  # a deviation of 0.01

ROWS_PER_LOSS = 1024
"""The summed loss is divided by this, and not by the batch's size. So a row pulls as hard in a
batch of any size, and a short last batch takes no giant step."""


class Lookups(Protocol):
    """The rows of a network's tables: live, spread over ranks, or mapped from a run."""

    def __call__(self, ids: Ids, *, only: Sequence[str] | None = None) -> Embedded: ...

    def lookup(self, table: str, ids: Any, *, padding_id: int | None = None) -> Tensor: ...


class Network(nn.Module):
    """Subclass it, and give `forward`. Its tables lie outside it, wherever the run puts them."""

    takes_bottom: ClassVar[bool] = False
    prior: ClassVar[float] = 6.0
    """The precision of the prior on each row, if there are two features. More make it stronger."""

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__()
        self.schema, self.design = schema, design

    def forward(self, lookups: Lookups, batch: Batch) -> Tensor:
        """`[batch]`, or `[batch, labels]` for several, which the task makes a loss or scores of."""
        raise NotImplementedError

    def tables(self) -> list[Table]:
        return [self.table(feature) for feature in self.schema.features if not feature.shares]

    def table(self, feature: Feature, **settings: Any) -> Table:
        """For `feature` and the sequences that share it. `settings` replace `Table`'s arguments."""
        served = [feature, *self.schema.sharers.get(feature.name, ())]
        usual: Any = {
            "name": feature.name,
            "dim": self.design.dim,
            "rows": feature.rows or self.design.buckets,
            "features": {own.name: own.pooling for own in served},
            "init": _FIRST_VALUES,
        }
        return Table(**usual | settings)

    def companions(self) -> dict[str, tuple[str, str]]:
        """Tables that get the ids of another: that one's name, and their array's in its file."""
        return {}

    def prepare(self, batch: Batch) -> Batch:
        """Runs in another thread, before the batch moves to its device."""
        return batch


def damping(features: float) -> float:
    """Every feature moves the same logit, so many of them must each take smaller steps."""
    return min(1, 6 / features)


def network_named(name: str) -> type[Network]:
    """Imports a user's module. So `name` must come from the user, and never from a file."""
    if name not in NETWORKS and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        kind = resolve_name(NETWORKS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"--model {name} cannot be imported: {error}. Give module:Class, for a module that is "
            "installed or in the current folder."
        ) from error
    is_network = isinstance(kind, type) and issubclass(kind, Network)
    require(is_network, FLAGS, "model", name, "a subclass of longtail.models.Network")
    return kind  # type: ignore[no-any-return]
