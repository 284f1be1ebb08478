"""Reads, writes and counts whole rows of sharded tables. Each function is collective."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import PeerError
from longtail.core.table import Table
from longtail.distributed.engine import ShardedEngine
from longtail.embeddings.holdings import in_sorted_pieces, joined
from longtail.kernels.catalog import signature_of
from longtail.stores.store import CacheStats, TableStats


def read(engine: ShardedEngine, table: Table, ids: Tensor) -> dict[str, Tensor]:
    wire = engine.wire
    own = [holding for holding in engine.holdings if holding.table is table and holding.is_primary]
    asked = _from_all(engine, table, ids.cpu().clone())
    with wire.together("read_rows"):
        answers = []
        for wanted in asked:
            places = [(holding, holding.owns(wanted).nonzero()[:, 0]) for holding in own]
            answers.append(
                [
                    (
                        at,
                        holding.first_column,
                        {k: v.cpu() for k, v in holding.read(wanted[at]).items()},
                    )
                    for holding, at in places
                ]
            )
    layout = signature_of(table, engine.rules[engine.tables.index(table)]).layout
    rows = {
        f.name: torch.empty(layout.shape(f, len(ids)), dtype=f.dtype, device="cpu")
        for f in layout.fields
    }
    for at, column, fields in (part for answer in wire.exchange(answers) for part in answer):
        for name, values in fields.items():
            place = (
                rows[name] if values.ndim == 1 else rows[name].narrow(1, column, values.shape[1])
            )
            place[at] = values
    return {name: values.to(wire.device) for name, values in rows.items()}


def write(engine: ShardedEngine, table: Table, ids: Tensor, weight: Tensor) -> None:
    ids = torch.cat(_from_all(engine, table, ids.cpu().clone()))
    weight = torch.cat(engine.wire.share(weight.cpu().clone()))
    firsts = torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1])
    with engine.wire.together("write_rows"):
        for holding in (holding for holding in engine.holdings if holding.table is table):
            own = firsts[holding.owns(ids[firsts])]
            columns = weight.narrow(1, holding.first_column, holding.layout.dim)
            holding.write_weights(ids[own], columns[own])


def learnt_ids(engine: ShardedEngine, table: Table) -> Iterator[Tensor]:
    """All travel at once, so that ranks need not take the pieces in step."""
    with engine.wire.together("learnt_ids"):
        own = [holding for holding in engine.holdings if holding.table is table]
        ids = joined(ids for holding in own if holding.lists_ids for ids in holding.learnt_ids())
    return in_sorted_pieces(_from_all(engine, table, ids))


def stats(engine: ShardedEngine) -> dict[str, TableStats]:
    own = []
    with engine.wire.together("stats"):
        for holding in engine.holdings:
            figures = holding.stats()
            rows = figures.rows if holding.lists_ids else 0
            cache = figures.cache and dataclasses.astuple(figures.cache)
            own.append((holding.table.name, rows, figures.bytes, cache))
    shards = [shard for rank in engine.wire.share(own) for shard in rank]
    result = {}
    for table in engine.tables:
        _, counts, sizes, caches = zip(
            *(shard for shard in shards if shard[0] == table.name), strict=True
        )
        sums = [sum(column) for column in zip(*filter(None, caches), strict=True)]
        result[table.name] = TableStats(
            table.rows or sum(counts), sum(sizes), CacheStats(*sums) if sums else None
        )
    return result


def _from_all(engine: ShardedEngine, table: Table, ids: Tensor) -> list[Tensor]:
    names, all_ids = zip(*engine.wire.share((table.name, ids)), strict=True)
    if len(set(names)) > 1:
        raise PeerError(
            f"The ranks name different tables, {sorted(set(names))}; give the same one."
        )
    return list(all_ids)
