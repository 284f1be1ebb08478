"""`Embeddings`: many tables as one `nn.Module`."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from longtail.core import counts
from longtail.core.errors import InputError
from longtail.core.ids import Ids, as_ids
from longtail.core.table import Pooling, Table
from longtail.embeddings import adoption, declaration, pruning, state
from longtail.embeddings.autograd import look_up, traced_look_up
from longtail.embeddings.base import TableModule
from longtail.embeddings.engine import LocalEngine
from longtail.embeddings.output import Embedded
from longtail.embeddings.selection import Selection
from longtail.embeddings.shards import LocalShard
from longtail.rules.rule import Rule
from longtail.stores.store import TableStats


class Embeddings(TableModule):
    """Looks ids up in `tables`. The tables learn by `rule`, in `optimizer.step()`.

    Args:
        rule: The rule of each table that has none of its own. `None` freezes those tables.
        seed: With a table's name and an id, it decides that row's first value.
        output_dtype: float32, bfloat16 or float16. Sums are made in float32.
    """

    _engine: LocalEngine

    def __init__(
        self,
        tables: Iterable[Table],
        rule: Rule | None,
        *,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        checked = declaration.checked_tables(tables)
        output_dtype = declaration.checked_output_dtype(output_dtype)
        rules = declaration.rules_of(checked, rule)
        seed, device = declaration.checked_seed(seed), declaration.checked_device(device)
        super().__init__(checked, rule, LocalEngine(checked, rules, seed, device), output_dtype)

    @classmethod
    def from_modules(
        cls,
        modules: Mapping[str, nn.Module] | nn.ModuleDict,
        rule: Rule | None,
        *,
        features: Mapping[str, Mapping[str, Pooling]] | None = None,
        **options: Any,
    ) -> Self:
        """Builds a fixed table from each `nn.Embedding` or `nn.EmbeddingBag`, with its weights.

        Each serves one feature of its own name, a sequence for an `nn.Embedding`, unless
        `features` has an entry for it. Modules that share a weight become one table, which has the
        first one's name and answers to all. `options` go to the constructor.
        """
        features = features or {}
        if strays := [name for name in features if name not in modules]:
            raise InputError(f"There are features for {strays}, but no modules; check the names.")
        checked = {name: adoption.checked_module(name, own) for name, own in modules.items()}
        ties: dict[object, list[str]] = {}
        for name, module in checked.items():
            ties.setdefault(adoption.tie_of(module.weight), []).append(name)
        weights = {first: checked[first].weight for first, *_ in ties.values()}
        served = {
            name: features.get(name, {name: adoption.pooling_of(module)})
            for name, module in checked.items()
        }
        # A table for each module first, so that a bad or repeated feature is named.
        declaration.checked_tables(Table(name, 1, features=own) for name, own in served.items())
        tables = [
            adoption.table_like(
                name,
                weight,
                features={key: how for own in names for key, how in served[own].items()},
                trainable=weight.requires_grad,
            )
            for (name, weight), names in zip(weights.items(), ties.values(), strict=True)
        ]
        padding = {
            feature: module.padding_idx
            for name, module in checked.items()
            for feature in served[name]
            if module.padding_idx is not None
        }
        if padding:
            warnings.warn(
                "These modules have a padding_idx, but a table has no padding row. Build their "
                f"batches with Ids.from_dict(..., padding_id={padding}).",
                stacklevel=2,
            )
        embeddings = cls(tables, rule, **{"device": adoption.device_for(weights), **options})
        for index, names in enumerate(ties.values()):
            embeddings._adopt(index, names, weights[names[0]])
        return embeddings

    def forward(self, ids: Ids, *, only: Sequence[str] | None = None) -> Embedded:
        """`ids` may also be TorchRec's `KeyedJaggedTensor`. With `only`, it needs no others."""
        return self._look_up(self._select(only), as_ids(ids), self.output_dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, ids: Ids, *, only: Sequence[str] | None = None) -> None:
        """Starts loading a later batch's rows into the caches. It is only a hint."""
        self._engine.operator.prefetch(self._select(only), as_ids(ids))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def read_rows(self, table: str, ids: Any) -> dict[str, Tensor]:
        """Copies out `"weight"` and each state field, in their stored dtypes.

        An absent row gives its first value, and is not created.
        """
        return counts.readable(self._shard_of(table).read(self._checked_ids(table, ids)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def write_rows(self, table: str, ids: Any, weight: Any) -> None:
        """Sets the weights of distinct `ids`, and zeroes their state."""
        self._shard_of(table).write_weights(*self._checked_write(table, ids, weight))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prune(
        self,
        table: str,
        *,
        min_uses: int | None = None,
        max_age: int | None = None,
        max_rows: int | None = None,
    ) -> Tensor:
        """Forgets rows that fewer than `min_uses` steps changed, or none of the last `max_age`.

        Of the others it keeps at most `max_rows`: the most used, then the latest, then the lowest
        ids. The table needs `track_usage`. Returns the ids that were removed, in order.
        """
        limits = pruning.Limits(min_uses, max_age, max_rows)
        return pruning.prune(self._shards_to_prune(table, limits), limits, lambda work: [work()])

    def stats(self) -> dict[str, TableStats]:
        return {shard.table.name: shard.stats() for shard in self.local_shards()}

    def _adopt(self, index: int, names: Sequence[str], weight: Tensor) -> None:
        self._indexes.update(dict.fromkeys(names, index))
        if not weight.is_meta:
            adoption.in_pieces(weight, functools.partial(self.write_rows, names[0]))
        if not weight.requires_grad:
            self.register_parameter(f"switch_{index}", self.new_switch(index, False))

    def _look_up(self, selection: Selection, ids: Ids, dtype: torch.dtype) -> Embedded:
        if DistributedDataParallel._active_ddp_module is not None:
            self._refuse_to_drift()
        run = traced_look_up if torch.compiler.is_compiling() else look_up
        return run(self._engine, selection, ids, dtype, self._is_learning)

    def _refuse_to_drift(self) -> None:
        wrapper: Any = DistributedDataParallel._active_ddp_module
        if self._marker.requires_grad and wrapper.process_group.size() > 1:
            raise InputError(
                "Inside DistributedDataParallel, each rank's Embeddings would learn from its own "
                "batches alone and drift from the others. Use longtail.ShardedEmbeddings."
            )

    def _learnt_ids(self, table: Table) -> Iterator[Tensor]:
        def count() -> int:
            return self._shard_of(table.name).stats().rows

        rows = count()
        for ids in self._shard_of(table.name).learnt_ids():
            yield ids
            if count() != rows:
                raise InputError(
                    f"Table {table.name!r} gained or lost rows while its ids were being listed; "
                    "take list(learnt_ids(...)) first."
                )

    def local_shards(self) -> list[LocalShard]:
        operator = self._engine.operator
        return [LocalShard(operator, index, table) for index, table in enumerate(self.tables)]

    def _shard_of(self, name: str) -> LocalShard:
        index = self._index_of(name)
        return LocalShard(self._engine.operator, index, self.tables[index])

    def live_weights(self, index: int) -> Tensor:
        return state.live_weights(self._engine.operator, index)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._has_state_under(prefix):
            destination.update(state.export(self._engine.operator, prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if not self._has_state_under(prefix):
            return
        operator = self._engine.operator
        expected = {
            key: None
            for index in range(len(self.tables))
            for key in state.keys_of(operator, index, prefix).values()
        }
        missing_keys += [key for key in expected if key not in state_dict]
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in expected]
        state.restore(operator, state_dict, prefix)
