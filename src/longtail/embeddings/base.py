"""What `Embeddings` and `ShardedEmbeddings` have in common."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from longtail.core.bags import as_id_tensor, as_weight_tensor
from longtail.core.errors import IdError, InputError
from longtail.core.table import Table
from longtail.embeddings import declaration
from longtail.embeddings.engine import Engine
from longtail.embeddings.holdings import Holding
from longtail.embeddings.optimizer import EmbeddingOptimizer
from longtail.embeddings.output import OutputShape
from longtail.rules.rule import is_number


class TableModule(nn.Module, ABC):
    def __init__(
        self, tables: tuple[Table, ...], engine: Engine, output_dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.tables, self.output_dtype = tables, output_dtype
        self._engine, self._shape = engine, OutputShape(tables)
        self._indexes = {table.name: index for index, table in enumerate(tables)}
        self._marker = engine.pending.marker
        self._is_streamed = False
        self.optimizer = EmbeddingOptimizer(engine)

    @property
    def device(self) -> torch.device:
        return self._marker.device

    def check(self) -> None:
        """Waits for the GPU, and raises if it met a bad id, bad offsets or a bad gradient."""
        self._engine.check()

    def close(self) -> None:
        """Frees the tables, and leaves an SSD folder whole, to be opened again."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        return "\n".join(
            f"{table.name!r}: {'growing' if table.rows is None else table.rows} x {table.dim}"
            for table in self.tables
        )

    @abstractmethod
    def _holdings(self) -> list[Holding]:
        """The blocks that this process holds."""

    def _has_pending(self) -> bool:
        return bool(self._engine.pending.waiting())

    @contextlib.contextmanager
    def _streamed(self) -> Iterator[None]:
        """Inside this, the module has no part in state dicts: its rows travel by `_holdings`."""
        before, self._is_streamed = self._is_streamed, True
        try:
            yield
        finally:
            self._is_streamed = before

    def _index_of(self, name: str) -> int:
        if not isinstance(name, str) or name not in self._indexes:
            raise InputError(f"There is no table {name!r}; the tables are {list(self._indexes)}.")
        return self._indexes[name]

    def _table_named(self, name: str) -> Table:
        return self.tables[self._index_of(name)]

    def _checked_ids(self, name: str, ids: Any) -> Tensor:
        rows = self._table_named(name).rows
        self.check()
        checked = as_id_tensor(ids, f"The ids for table {name!r}")
        if checked.ndim != 1:
            raise InputError(f"The ids for table {name!r} are not a flat list; flatten them.")
        if rows is not None and len(strays := checked[(checked < 0) | (checked >= rows)]):
            raise IdError(
                f"Table {name!r} has no id {int(strays[0])}; give ids from 0 to {rows - 1}."
            )
        return checked

    def _checked_write(self, name: str, ids: Any, weight: Any) -> tuple[Tensor, Tensor]:
        checked = self._checked_ids(name, ids)
        shape = (len(checked), self._table_named(name).dim)
        weight = as_weight_tensor(weight, "The weights")
        if weight.shape != shape:
            raise InputError(
                f"The weights for table {name!r} have shape {tuple(weight.shape)}; give {shape}."
            )
        if len(torch.unique(checked)) < len(checked):
            raise InputError(f"An id occurs twice in a write to table {name!r}; give each once.")
        return checked, weight.detach()

    def _prune_holdings(self, name: str, min_uses: int | None, max_age: int | None) -> Tensor:
        """Prunes the blocks held here, and returns the ids that they lost."""
        table = self._table_named(name)
        if not table.track_usage or self._engine.rules[self._index_of(name)] is None:
            raise InputError(
                f"Table {name!r} does not know how its rows are used; build it with "
                "track_usage=True and a rule."
            )
        limits = [limit for limit in (min_uses, max_age) if limit is not None]
        if not limits or not all(is_number(limit) and limit >= 0 for limit in limits):
            raise InputError("Give prune min_uses, max_age or both, as counts of steps.")
        self.check()
        removed = [
            holding.prune(min_uses or 0, math.inf if max_age is None else max_age)
            for holding in self._holdings()
            if holding.table is table
        ]
        return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *removed])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `half` and the like. A device moves the rows; a dtype is the output's."""
        sample = fn(torch.zeros(1, dtype=self.output_dtype, device=self.device))
        if sample.is_cpu and sample.is_shared():  # type: ignore[no-untyped-call]
            raise InputError("Tables cannot be put in shared memory; give each process its own.")
        dtype = declaration.checked_output_dtype(sample.dtype)
        if (device := declaration.checked_device(sample.device)) != self.device:
            self._engine.move(device)
        self.output_dtype = dtype
        return self
