"""`Embeddings`: many tables as one `nn.Module`."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from longtail.core.bags import as_id_tensor, as_weight_tensor
from longtail.core.errors import IdError, InputError
from longtail.core.ids import Ids, as_ids
from longtail.core.layout import WEIGHT
from longtail.core.table import Pooling, Table
from longtail.embeddings import declaration, state
from longtail.embeddings.adoption import table_like
from longtail.embeddings.autograd import compiled_pool, look_up
from longtail.embeddings.engine import Engine
from longtail.embeddings.optimizer import EmbeddingOptimizer
from longtail.embeddings.output import Embedded, OutputShape
from longtail.embeddings.router import positions_of
from longtail.rules.rule import Rule
from longtail.stores.store import TableStats


class Embeddings(nn.Module):
    """Looks ids up in `tables`. The tables learn by `rule`, in `optimizer.step()`.

    Args:
        rule: The rule of each table that has none of its own. `None` freezes those tables.
        seed: With a table's name and an id, it decides that row's first value.
        output_dtype: float32, bfloat16 or float16. Sums are made in float32.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        rule: Rule | None,
        *,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        output_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not isinstance(seed, Integral):
            raise InputError(f"The seed is {seed!r}; give an integer.")
        self.tables = declaration.checked_tables(tables)
        self.output_dtype = declaration.checked_output_dtype(output_dtype)
        rules = declaration.rules_of(self.tables, rule)
        self._engine = Engine(self.tables, rules, int(seed), declaration.checked_device(device))
        self._shape = OutputShape(self.tables)
        self._marker = self._engine.pending.marker
        self.optimizer = EmbeddingOptimizer(self._engine)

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
        `features` has an entry for it. `options` go to the constructor.
        """
        features = features or {}
        if strays := [name for name in features if name not in modules]:
            raise InputError(f"There are features for {strays}, but no modules; check the names.")
        tables = [table_like(name, module, features.get(name)) for name, module in modules.items()]
        weights = {name: module.get_parameter(WEIGHT) for name, module in modules.items()}
        if weights:
            options.setdefault("device", next(iter(weights.values())).device)
        embeddings = cls(tables, rule, **options)
        for name, weight in weights.items():
            embeddings.write_rows(name, torch.arange(len(weight)), weight)
        return embeddings

    @property
    def device(self) -> torch.device:
        return self._marker.device

    def forward(self, ids: Ids) -> Embedded:
        """`ids` may also be TorchRec's `KeyedJaggedTensor`."""
        ids = as_ids(ids)
        if torch.compiler.is_compiling():
            return self._traced_forward(ids)
        outputs, lengths = look_up(self._engine, ids, self.output_dtype, self.training)
        return Embedded(self._shape, *outputs, lengths)

    def prefetch(self, ids: Ids) -> None:
        """Hints that `ids` will be looked up soon. Tables in memory have nothing to load."""
        positions_of(self._shape.features, as_ids(ids).features)

    def read_rows(self, table: str, ids: Any) -> dict[str, Tensor]:
        """Copies out `"weight"` and each state field, in their stored dtypes.

        An absent row gives its first value, and is not created.
        """
        index, checked = self._rows_of(table, ids)
        return self._engine.operator.store_of[index].read(index, checked)

    def write_rows(self, table: str, ids: Any, weight: Any) -> None:
        """Sets the weights of distinct `ids`, and zeroes their state."""
        index, checked = self._rows_of(table, ids)
        shape = (len(checked), self.tables[index].dim)
        weight = as_weight_tensor(weight, "The weights")
        if weight.shape != shape:
            raise InputError(
                f"The weights for table {table!r} have shape {tuple(weight.shape)}; give {shape}."
            )
        if len(checked.unique()) < len(checked):
            raise InputError(f"An id occurs twice in a write to table {table!r}; give each once.")
        self._engine.operator.store_of[index].write(index, checked, {WEIGHT: weight})

    def stats(self) -> dict[str, TableStats]:
        stores = self._engine.operator.store_of
        return {table.name: stores[index].stats(index) for index, table in enumerate(self.tables)}

    def check(self) -> None:
        """Waits for the GPU, and raises if it met a bad id, bad offsets or a bad gradient."""
        self._engine.operator.kernels.check(wait=True)

    def close(self) -> None:
        """Frees the tables."""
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

    def _traced_forward(self, ids: Ids) -> Embedded:
        shape, size = self._shape, ids.batch_size
        positions = positions_of(shape.features, ids.features)
        lengths, elements = [], 0
        for feature, dim in shape.sequences.items():
            first_bag = ids.features.index(feature) * size
            length: Any = (ids.offsets[first_bag + size] - ids.offsets[first_bag]).item()
            torch._check(length >= 0)
            lengths.append(length)
            elements += length * dim
        pooled, sequences = compiled_pool(
            *(self._marker, ids.weights, ids.values, ids.offsets, self._engine.handle),
            *(positions, size, self.training, shape.pooled_width, elements, self.output_dtype),
        )
        return Embedded(shape, pooled, sequences, lengths)

    def _rows_of(self, name: str, ids: Any) -> tuple[int, Tensor]:
        names = [table.name for table in self.tables]
        if name not in names:
            raise InputError(f"There is no table {name!r}; the tables are {names}.")
        self.check()
        index, checked = names.index(name), as_id_tensor(ids, f"The ids for table {name!r}")
        if checked.ndim != 1:
            raise InputError(f"The ids for table {name!r} are not a flat list; flatten them.")
        rows = self.tables[index].rows
        if rows is not None and len(strays := checked[(checked < 0) | (checked >= rows)]):
            raise IdError(
                f"Table {name!r} has no id {int(strays[0])}; give ids from 0 to {rows - 1}."
            )
        return index, checked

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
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
        operator = self._engine.operator
        expected = {
            key: None
            for index in range(len(self.tables))
            for key in state.keys_of(operator, index, prefix).values()
        }
        missing_keys += [key for key in expected if key not in state_dict]
        unexpected_keys += [k for k in state_dict if k.startswith(prefix) and k not in expected]
        state.restore(operator, state_dict, prefix)
