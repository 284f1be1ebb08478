"""Reads, writes and counts whole rows of sharded tables. Each function is collective."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from longtail.core.errors import PeerError
from longtail.core.table import Table
from longtail.distributed.engine import ShardedEngine
from longtail.embeddings.shards import LocalShard, in_sorted_pieces, joined
from longtail.kernels.catalog import signature_of
from longtail.stores.store import CacheStats, TableStats


def read(engine: ShardedEngine, table: Table, ids: Tensor) -> dict[str, Tensor]:
    comm = engine.comm
    own = [shard for shard in engine.local_shards if shard.table is table and shard.is_primary]
    asked = _from_all(engine, table, ids.cpu().clone())
    with comm.together("read_rows"):
        answers = [[_answer(shard, wanted) for shard in own] for wanted in asked]
    layout = signature_of(table, engine.rules[engine.tables.index(table)]).layout
    rows = {
        f.name: torch.empty(layout.shape(f, len(ids)), dtype=f.dtype, device="cpu")
        for f in layout.fields
    }
    for at, column, fields in (part for answer in comm.exchange(answers) for part in answer):
        for name, values in fields.items():
            place = (
                rows[name] if values.ndim == 1 else rows[name].narrow(1, column, values.shape[1])
            )
            place[at] = values
    return {name: values.to(comm.device) for name, values in rows.items()}


def write(engine: ShardedEngine, table: Table, ids: Tensor, weight: Tensor) -> None:
    ids = torch.cat(_from_all(engine, table, ids.cpu().clone()))
    weight = torch.cat(engine.comm.share(weight.cpu().clone()))
    firsts = torch.from_numpy(np.unique(ids.numpy(), return_index=True)[1])
    with engine.comm.together("write_rows"):
        for shard in (shard for shard in engine.local_shards if shard.table is table):
            own = firsts[shard.owns(ids[firsts])]
            columns = weight.narrow(1, shard.first_column, shard.layout.dim)
            shard.write_weights(ids[own], columns[own])


def learnt_ids(engine: ShardedEngine, table: Table) -> Iterator[Tensor]:
    """All travel at once, so that ranks need not take the pieces in step."""
    with engine.comm.together("learnt_ids"):
        own = [shard for shard in engine.local_shards if shard.table is table]
        ids = joined(ids for shard in own if shard.lists_ids for ids in shard.learnt_ids())
    return in_sorted_pieces(_from_all(engine, table, ids))


def stats(engine: ShardedEngine) -> dict[str, TableStats]:
    own = []
    with engine.comm.together("stats"):
        for shard in engine.local_shards:
            figures = shard.stats()
            rows = figures.rows if shard.lists_ids else 0
            cache = figures.cache and dataclasses.astuple(figures.cache)
            own.append((shard.table.name, rows, figures.bytes, cache))
    reports = [report for rank in engine.comm.share(own) for report in rank]
    result = {}
    for table in engine.tables:
        _, counts, sizes, caches = zip(
            *(report for report in reports if report[0] == table.name), strict=True
        )
        sums = [sum(column) for column in zip(*filter(None, caches), strict=True)]
        result[table.name] = TableStats(
            table.rows or sum(counts), sum(sizes), CacheStats(*sums) if sums else None
        )
    return result


def _answer(shard: LocalShard, ids: Tensor) -> tuple[Tensor, int, dict[str, Tensor]]:
    """Which of `ids` the shard holds, its first column, and those rows."""
    at = shard.owns(ids).nonzero()[:, 0]
    return at, shard.first_column, {name: own.cpu() for name, own in shard.read(ids[at]).items()}


def _from_all(engine: ShardedEngine, table: Table, ids: Tensor) -> list[Tensor]:
    names, all_ids = zip(*engine.comm.share((table.name, ids)), strict=True)
    if len(set(names)) > 1:
        raise PeerError(
            f"The ranks name different tables, {sorted(set(names))}; give the same one."
        )
    return list(all_ids)
