"""What every store does. One store serves all of a module's tables of its kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from longtail.core.layout import RowLayout
from longtail.kernels.catalog import Catalog
from longtail.kernels.interface import KernelBatch, Kernels
from longtail.stores.slab import Rows


@dataclass(frozen=True)
class CacheStats:
    """A table's use of its cache since the module was built."""

    capacity: int
    """The rows that the cache holds, for this table and any with which it shares them."""
    lookups: int
    """Distinct rows that forward passes asked for."""
    misses: int
    """Rows that a forward pass, a prefetch or a step had to fetch."""
    bytes_read: int
    bytes_written: int

    @property
    def hit_rate(self) -> float:
        return max(0.0, 1 - self.misses / self.lookups) if self.lookups else 0.0


@dataclass(frozen=True)
class TableStats:
    rows: int
    """All the rows of a fixed table, or the learnt rows of a growing one."""
    bytes: int
    """The memory that its rows and their index take, or its share of a cache."""
    cache: CacheStats | None = None


@dataclass(slots=True)
class Lookup:
    """A batch, and what the stores need in order to check its slots again."""

    batch: KernelBatch
    host: KernelBatch
    """The same on the host, where ids are looked up. On a CPU it is `batch` itself."""
    epochs: dict["Store", int] = field(default_factory=dict)
    """Slots are hints, which hold while a store's epoch stays as it was."""
    found: dict[object, Any] = field(default_factory=dict)
    """What each cache found, which spares it another probe while those rows stay."""


class Store(ABC):
    resolves_on_host = True
    """Whether `find` reads `Lookup.host` and writes its slots, instead of the device's."""
    is_half_loaded = False
    """Its rows are from two different states, so they must not outlive it as if they were whole."""

    def __init__(self, catalog: Catalog, kernels: Kernels, tables: Sequence[int]) -> None:
        self.catalog, self.kernels, self.tables = catalog, kernels, tuple(tables)

    @abstractmethod
    def find(self, lookup: Lookup, ids: Tensor) -> None:
        """Fills in the slots of this store's features. An id with no row gets `ABSENT`."""

    def refresh(self, lookup: Lookup) -> bool:
        """Finds the slots again if rows have moved since. Returns whether they had."""
        return False

    def admit(self, lookups: Sequence[Lookup], keep: bool) -> Iterable[list[Tensor]]:
        """Gives a slot to every id that trains and is not `UNADMITTED`, in `Lookup.host`.

        With `keep` the new rows are created. Without it the slots only tell ids apart. If the
        rows cannot all be held at once they stay `ABSENT`, and the result yields further passes:
        host slots for each lookup, which hold until the next pass is asked for.
        """
        return ()

    def prefetch(self, host: KernelBatch) -> None:
        """Starts loading a later batch's rows. It may overwrite the batch's slots."""
        return None

    def remove(self, table: int, ids: Tensor) -> None:
        """Forgets learnt rows. `ids` is distinct contiguous int64, on the host."""
        raise NotImplementedError

    def add_fields(self, table: int, layout: RowLayout) -> None:
        """As `Slab.add_fields`. Rows behind a cache are records, whose size is set."""
        raise NotImplementedError

    @abstractmethod
    def read(self, table: int, ids: Tensor) -> dict[str, Tensor]:
        """Copies rows out. An absent row gives its first value, and is not created."""

    @abstractmethod
    def write(self, table: int, ids: Tensor, rows: Rows) -> None:
        """Sets the rows of distinct `ids`. A field that `rows` lacks becomes zero."""

    @abstractmethod
    def scan(self, table: int, rows_at_once: int) -> Iterator[tuple[Tensor, Rows]]:
        """Yields the ids and the rows that are stored. They may alias the table."""

    @abstractmethod
    def reset(self, table: int) -> None:
        """Takes every row back to its first value, under the catalog's present origin."""

    @abstractmethod
    def stats(self, table: int) -> TableStats: ...

    def close(self) -> None:
        return None
