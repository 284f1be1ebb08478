"""What `Embeddings` and `ShardedEmbeddings` have in common."""

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from longtail.core.bags import as_id_tensor, as_weight_tensor, per_value
from longtail.core.errors import IdError, InputError
from longtail.core.ids import Ids, checked_padding_id, with_padding_aside
from longtail.core.table import Pooling, Table
from longtail.embeddings import declaration
from longtail.embeddings.engine import Engine
from longtail.embeddings.optimizer import EmbeddingOptimizer
from longtail.embeddings.output import Embedded
from longtail.embeddings.pruning import Limits
from longtail.embeddings.selection import DIRECT, Selection, select_features, select_table
from longtail.embeddings.shards import ROWS_AT_ONCE, LocalShard
from longtail.rules.rule import LAG, Rule, settings_of

_SELECTIONS_REMEMBERED = 1024


class TableModule(nn.Module, ABC):
    def __init__(
        self,
        tables: tuple[Table, ...],
        rule: Rule | None,
        engine: Engine,
        output_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.tables, self.output_dtype = tables, output_dtype
        self._engine = engine
        self._start([declaration.declared_rule(table, rule) for table in tables])
        self.optimizer = EmbeddingOptimizer(engine, self._declared_rules)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if vars(self).pop("_shape", None):  # A pickle from before calls chose their features.
            self._start(list(self._engine.rules))

    def _start(self, declared_rules: list[Rule | None]) -> None:
        tables, engine = self.tables, self._engine
        self._features = [feature for table in tables for feature in table.features]
        self._declared_rules = declared_rules
        self._trainable = tuple(rule is not None for rule in engine.rules)
        self._selections: dict[object, Selection] = {}
        self._indexes = {table.name: index for index, table in enumerate(tables)}
        self._marker = engine.pending.marker
        self._switches: dict[int, nn.Parameter] = {}
        self.is_streamed = self._is_behind_model = False

    @property
    def device(self) -> torch.device:
        return self._marker.device

    def lookup(self, table: str, ids: Any, *, padding_id: int | None = None) -> Tensor:
        """As `nn.Embedding`: ids of any shape give `[..., dim]`. It needs no declared feature.

        Ids equal to `padding_id` give zeros, and reach no row.
        """
        return self.rows_of(table, ids, padding_id, self.output_dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def learnt_ids(self, table: str) -> Iterator[Tensor]:
        """The ids that have rows, ascending, in pieces on the host. A fixed table has all."""
        own = self._table_named(table)
        self.check()
        if (rows := own.rows) is None:
            return self._learnt_ids(own)
        starts = range(0, rows, ROWS_AT_ONCE)
        return (torch.arange(at, min(at + ROWS_AT_ONCE, rows), device="cpu") for at in starts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def set_trainable(self, table: str, flag: bool) -> None:
        """Freezes or thaws a table, for later lookups. Its state and step count wait meanwhile."""
        index = self._index_of(table)
        if not isinstance(flag, bool):
            raise InputError(f"set_trainable got {flag!r}; give True or False.")
        if flag and self._engine.rules[index] is None:
            self._give_rule(index)
        if index in self._switches:
            self._switches[index].requires_grad_(flag)
        if flag and not self._marker.requires_grad:
            # The whole module was frozen, and the other tables stay so.
            self._trainable = (False,) * len(self.tables)
            self._marker.requires_grad_(True)
        self._trainable = (*self._trainable[:index], flag, *self._trainable[index + 1 :])

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside this, each row of a table whose rule has an `average_power` is that average.

        It holds a copy of those rows in memory meanwhile. Do not step or save inside it.
        """
        groups = {group["name"]: group for group in self.optimizer.param_groups}
        with contextlib.ExitStack() as stack:
            for shard in self.local_shards():
                if LAG in shard.layout.fields and shard.step:
                    stack.enter_context(shard.averaged(groups[shard.table.name]["average_power"]))
            yield

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for switch in self._switches.values():
            switch.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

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

    # For longtail's other packages. The manual leaves these out, and they may change.

    @abstractmethod
    def local_shards(self) -> list[LocalShard]:
        """The blocks that this process holds."""

    @abstractmethod
    def live_weights(self, index: int) -> Tensor:
        """For a state dict."""

    def new_switch(self, index: int, flag: bool, dtype: torch.dtype | None = None) -> nn.Parameter:
        """An empty parameter in place of a torch module's weight. The table follows its flag."""
        self._switches[index] = nn.Parameter(torch.empty(0, dtype=dtype, device=self.device), flag)
        return self._switches[index]

    def rows_of(self, table: str, ids: Any, padding_id: int | None, dtype: torch.dtype) -> Tensor:
        if not (isinstance(ids, Tensor) and ids.dtype in (torch.int64, torch.int32)):
            ids = as_id_tensor(ids, f"The ids for table {table!r}")
        if ids.is_nested:
            return per_value(lambda values: self.rows_of(table, values, padding_id, dtype), ids)
        padding_id = checked_padding_id(padding_id)
        rows = self._flat_rows(self._index_of(table), ids.reshape(-1), padding_id, dtype)
        return rows if ids.ndim == 1 else rows.view(*ids.shape, rows.shape[1])

    def pool_bags(
        self, index: int, pooling: Pooling, bags: Ids, padding_id: int | None, dtype: torch.dtype
    ) -> Tensor:
        """`bags` has the one feature `DIRECT`."""
        bags = bags if padding_id is None else with_padding_aside(bags, padding_id)
        return self._look_up(self._select_table(index, pooling), bags, dtype).pooled

    def has_pending(self) -> bool:
        return bool(self._engine.pending.waiting())

    @contextlib.contextmanager
    def streamed(self) -> Iterator[None]:
        """Inside this, the module has no part in state dicts: its rows travel by `local_shards`."""
        before = self.is_streamed, self.optimizer._holds_state
        self.is_streamed, self.optimizer._holds_state = True, False
        try:
            yield
        finally:
            self.is_streamed, self.optimizer._holds_state = before

    def stand_behind_model(self, watches_marker: bool) -> None:
        """From here on a converted model's state dict has the weights."""
        self._is_behind_model = self.optimizer._holds_state = True
        self._engine.pending.watches_marker = watches_marker

    @abstractmethod
    def _look_up(self, selection: Selection, ids: Ids, dtype: torch.dtype) -> Embedded: ...

    @abstractmethod
    def _learnt_ids(self, table: Table) -> Iterator[Tensor]:
        """Of a growing table."""

    def _trains(self, index: int) -> bool:
        if (switch := self._switches.get(index)) is None:
            return self._trainable[index]
        is_ready = self._marker.requires_grad and self._engine.rules[index] is not None
        if switch.requires_grad and not is_ready:
            if not torch.is_grad_enabled():
                return False
            self.set_trainable(self.tables[index].name, True)
        return switch.requires_grad

    def _give_rule(self, index: int) -> None:
        if (rule := self._declared_rules[index]) is None:
            raise InputError(
                f"Table {self.tables[index].name!r} has no rule to learn by; build the module "
                "with one, such as longtail.rules.SGD(lr=0.1)."
            )
        self._engine.give_rule(index, rule)
        group = self.optimizer.param_groups[index]
        group.update({key: group[key] for key in settings_of(rule)})  # As schedulers left them.

    @property
    def _is_learning(self) -> bool:
        """Whether ids that a growing table lacks are about to get their first values."""
        return self.training and self._marker.requires_grad

    def _select(self, only: Sequence[str] | None) -> Selection:
        if not (only is None or (isinstance(only, Collection) and not isinstance(only, str))):
            raise InputError(f"only is {only!r}; give a list of features' names.")
        names = None if only is None else tuple(only)
        trains = self._trainable
        if self._switches:
            trains = tuple(self._trains(index) for index in range(len(trains)))
        return self._remembered(
            (names, trains),
            lambda: select_features(self.tables, trains, self._features, names),
        )

    def _select_table(self, index: int, pooling: Pooling) -> Selection:
        choice = index, pooling, self._trains(index)
        return self._remembered(choice, lambda: select_table(self.tables, *choice))

    def _remembered(self, key: object, select: Callable[[], Selection]) -> Selection:
        if torch.compiler.is_compiling():
            return select()
        if (selection := self._selections.get(key)) is None:
            if len(self._selections) >= _SELECTIONS_REMEMBERED:
                self._selections.clear()
            selection = self._selections[key] = select()
        if not selection.trains and self._marker.requires_grad and not any(self._engine.rules):
            warnings.warn(
                "These tables were built frozen, and requires_grad does not thaw them. Give them "
                "a rule, and call set_trainable(table, True).",
                stacklevel=1,
            )
        return selection

    def _flat_rows(
        self, index: int, ids: Tensor, padding_id: int | None, dtype: torch.dtype
    ) -> Tensor:
        """Each id is a bag, which padding leaves empty. No shape then depends on the data."""
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device)
        return self.pool_bags(index, "sum", Ids([DIRECT], ids, offsets), padding_id, dtype)

    def _has_state_under(self, prefix: str) -> bool:
        """A converted model has the weights under its own keys, and the optimizer the rest."""
        return not (self.is_streamed or (self._is_behind_model and prefix))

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

    def _shards_to_prune(self, name: str, limits: Limits) -> list[LocalShard]:
        table = self._table_named(name)
        if not table.track_usage or self._engine.rules[self._index_of(name)] is None:
            raise InputError(
                f"Table {name!r} does not know how its rows are used; build it with "
                "track_usage=True and a rule."
            )
        limits.check()
        self.check()
        return [shard for shard in self.local_shards() if shard.table is table]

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
