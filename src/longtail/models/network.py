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
from longtail.models.base import Model
from longtail.models.design import NETWORKS, Design

_FIRST_VALUES = Uniform(-0.017, 0.017)  # a deviation of 0.01


class Lookups(Protocol):
    """The rows of a network's tables: live, spread over ranks, or mapped from a run."""

    def __call__(self, ids: Ids, *, only: Sequence[str] | None = None) -> Embedded: ...

    def lookup(self, table: str, ids: Any, *, padding_id: int | None = None) -> Tensor: ...


class Network(nn.Module):
    """Subclass it, and give `forward`. Its tables lie outside it, wherever the run puts them."""

    takes_bottom: ClassVar[bool] = False

    def __init__(self, schema: Schema, design: Design) -> None:
        super().__init__()
        self.schema, self.design = schema, design

    def forward(self, lookups: Lookups, batch: Batch) -> Tensor:
        """An output for each row, `[batch]`, which the task turns into a loss or a score."""
        raise NotImplementedError

    def tables(self) -> list[Table]:
        return [self.table(feature) for feature in self.schema.features]

    def table(self, feature: Feature, **settings: Any) -> Table:
        """A table for `feature`. `settings` replace any of `Table`'s arguments."""
        name = settings.setdefault("name", feature.name)
        usual: Any = {"dim": self.design.dim, "rows": feature.rows or self.design.buckets}
        return Table(
            **usual | {"features": {name: feature.pooling}, "init": _FIRST_VALUES} | settings
        )

    def companions(self) -> dict[str, tuple[str, str]]:
        """Tables that get the ids of another: that one's name, and their array's in its file."""
        return {}

    def prepare(self, batch: Batch) -> Batch:
        """Runs in another thread, before the batch moves to its device."""
        return batch


class PooledNetwork(Network):
    """A `Model` over every feature's pooled rows."""

    kind: ClassVar[type[Model]]

    def __init__(self, schema: Schema, design: Design, **settings: Any) -> None:
        super().__init__(schema, design)
        shape = len(schema.features), design.dim, schema.numbers_width, design.hidden
        model = self.kind(*shape, **settings)
        # The model's layers become the network's own, since runs hold them under those names.
        self._modules, self._run = model._modules, model.forward

    def forward(self, lookups: Lookups, batch: Batch) -> Tensor:
        return self._run(lookups(batch.ids).pooled, batch.numbers)


def damping(features: int) -> float:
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
