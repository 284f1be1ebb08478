"""The tables' part of a state dict: `tables.<name>.<entry>`, all of them plain tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from longtail.core import counts
from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT
from longtail.core.table import Uniform
from longtail.embeddings.operator import Operator
from longtail.embeddings.shards import ROWS_AT_ONCE, LocalShard
from longtail.kernels import generator
from longtail.kernels.catalog import MAX_SLOTS
from longtail.kernels.memory import CPU


def keys_of(operator: Operator, table: int, prefix: str) -> dict[str, str]:
    """Maps each of a table's entries to its key."""
    entries = [field.name for field in operator.catalog.signatures[table].layout.fields]
    if operator.tables[table].rows is None:
        entries.append("ids")
    stem = f"{prefix}tables.{operator.tables[table].name}."
    return {entry: stem + entry for entry in (*entries, "step", "generator", "init")}


def export(operator: Operator, prefix: str) -> dict[str, Tensor]:
    """A fixed table gives its live planes. A growing one gives copies, in the order of the ids."""
    _refuse_cached_tables(operator)
    operator.kernels.check(wait=True)
    catalog, state = operator.catalog, {}
    for index, table in enumerate(operator.tables):
        store = operator.store_of[index]
        no_ids = torch.empty(0, dtype=torch.int64, device=operator.device)
        ids, rows = next(store.scan(index, MAX_SLOTS), None) or (no_ids, store.read(index, no_ids))
        if table.rows is None:
            ids, order = ids.sort()
            rows = {"ids": ids, **counts.readable({name: own[order] for name, own in rows.items()})}
        else:
            # Aliases with storages of their own: sending a tensor to another process moves its
            # storage into shared memory, which must not take the rows from under the kernels.
            rows = {name: from_dlpack(plane) for name, plane in rows.items()}
        seed, init = catalog.origins[index]
        entries = {
            **rows,
            "step": catalog.steps[index].clone(),
            "generator": torch.tensor([generator.VERSION, generator.signed(seed)], device=CPU),
            "init": torch.tensor([init.low, init.high], dtype=torch.float64, device=CPU),
        }
        state.update({key: entries[name] for name, key in keys_of(operator, index, prefix).items()})
    return state


def live_weights(operator: Operator, table: int) -> Tensor:
    """Of a fixed table, as `export` gives them."""
    _refuse_cached_tables(operator)
    operator.kernels.check(wait=True)
    _, rows = next(operator.store_of[table].scan(table, MAX_SLOTS))
    return from_dlpack(rows[WEIGHT])


def restore(operator: Operator, state: Mapping[str, Tensor], prefix: str) -> None:
    """Loads each table whose weights are in `state`. Nothing changes unless all of them fit."""
    _refuse_cached_tables(operator)
    tables = {}
    for index in range(len(operator.tables)):
        keys = keys_of(operator, index, prefix)
        if keys[WEIGHT] in state:
            tables[index] = {name: state[key] for name, key in keys.items() if key in state}
            has_ids = keys[WEIGHT].removesuffix(WEIGHT) + "ids" in state
            _check(operator, index, tables[index], has_ids)
    with operator.lock:
        for index, entries in tables.items():
            _load(LocalShard(operator, index, operator.tables[index]), entries)


def _refuse_cached_tables(operator: Operator) -> None:
    for table in operator.tables:
        if table.storage is not None:
            raise InputError(
                f"Table {table.name!r} lies behind a cache, so it has no state dict, and cannot be "
                "copied or moved to another device. Use longtail.save and longtail.load."
            )


def _check(operator: Operator, index: int, entries: Mapping[str, Tensor], has_ids: bool) -> None:
    table, layout = operator.tables[index], operator.catalog.signatures[index].layout

    def refuse(cause: str) -> InputError:
        return InputError(f"Table {table.name!r} cannot load this state: {cause}.")

    if strays := [name for name, value in entries.items() if not isinstance(value, Tensor)]:
        raise refuse(f"its {strays[0]} is not a tensor; give what state_dict() returned")
    if has_ids != (table.rows is None):
        saved, remedy = ("growing", "leave out") if has_ids else ("fixed", "give")
        raise refuse(f"it comes from a {saved} table; {remedy} `rows`, as that table did")
    rows = entries["ids"].numel() if table.rows is None else table.rows
    shapes = {field.name: layout.shape(field, rows) for field in layout.fields}
    for name, shape in {
        **shapes,
        "ids": (rows,),
        "step": (),
        "generator": (2,),
        "init": (2,),
    }.items():
        if name in entries and entries[name].shape != shape:
            raise refuse(
                f"its {name} has shape {tuple(entries[name].shape)}, not {shape}; "
                "build the table with the rows, dim and rule that it was saved with"
            )
    for name in ("ids", "generator"):
        if name in entries and entries[name].dtype != torch.int64:
            raise refuse(f"its {name} became {entries[name].dtype}; keep that entry as int64")
    if has_ids and len(torch.unique(entries["ids"])) < rows:
        raise refuse("an id occurs twice; keep one row for each")
    if "generator" in entries and int(entries["generator"][0]) != generator.VERSION:
        raise refuse("it comes from a newer longtail; upgrade")
    if "init" in entries:
        Uniform(*entries["init"].tolist())


def _load(shard: LocalShard, entries: Mapping[str, Tensor]) -> None:
    (seed, init), grows = shard.origin, shard.table.rows is None
    if "generator" in entries:
        seed = int(entries["generator"][1])
    if "init" in entries:
        init = Uniform(*entries["init"].tolist())
    shard.restart(seed, init, int(entries.get("step", 0)), keeps_rows=not grows)
    names = [field.name for field in shard.layout.fields if field.name in entries]
    count = len(entries[WEIGHT])
    for start in range(0, count, ROWS_AT_ONCE):
        stop = min(start + ROWS_AT_ONCE, count)
        ids = entries["ids"][start:stop] if grows else torch.arange(start, stop, device=CPU)
        # The state may alias the table, and torch refuses to copy a tensor onto itself by index.
        rows = {name: entries[name][start:stop].clone() for name in names}
        shard.write(ids, counts.storable(rows))
