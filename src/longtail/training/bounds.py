"""--admit-after, --forget-after and --max-rows, for the tables that grow."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from longtail.core.table import Table
from longtail.embeddings import pruning
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard, joined
from longtail.training.setup import Setup


def bounded(tables: Sequence[Table], setup: Setup) -> list[Table]:
    """To recommend, items are admitted to the catalogue, and all of those get rows."""
    config, events = setup.config, setup.run.schema.events
    if not config.is_bounded:
        return list(tables)
    item_table, hosts = events and _table_of(events.item, setup), setup.network.companions()

    def bound(table: Table) -> Table:
        is_item = hosts.get(table.name, [table.name])[0] == item_table
        admit_after = 1 if is_item else config.admit_after or table.admit_after
        return replace(table, track_usage=True, admit_after=admit_after)

    return [table if table.rows or not table.trainable else bound(table) for table in tables]


def _table_of(column: str, setup: Setup) -> str | None:
    feature = next(own.name for own in setup.run.schema.features if own.column.name == column)
    return next((name for name, own in setup.run.tables.items() if feature in own.features), None)


class Evictor:
    """A table and its companions gain and lose the same ids. Its methods are collective."""

    def __init__(self, setup: Setup, module: TableModule) -> None:
        """Make it after any load, which sets the tables' draws."""
        self._setup, self._module, self._team = setup, module, setup.team
        self._hosts = {name: host for name, (host, _) in setup.network.companions().items()}
        self._growing = [t for t in module.tables if not t.rows and t.name not in self._hosts]
        self._first_step = setup.origin.lineage.steps if setup.origin else 0
        for shard in module.local_shards():
            if shard.table.name in self._hosts and shard.table.admit_after > 1:
                shard.draw_as(self._hosts[shard.table.name])

    def evict(self) -> dict[str, np.ndarray]:
        """Returns the ids that each table lost."""
        config, removed = self._setup.config, {}
        if not config.is_bounded:
            return {}
        self._module.check()
        limits = pruning.Limits(None, config.forget_after, config.max_rows)
        kept = {
            _table_of(column, self._setup): own
            for column, own in self._setup.data.kept_ids().items()
        }
        shards = self._module.local_shards()
        for name in (table.name for table in self._growing if table.track_usage):
            own = [shard for shard in shards if shard.table.name == name]
            if name in kept:
                ids = joined(self._team.each(_others, own, kept[name])).sort().values
                self._team.run(pruning.remove, own, ids)
            else:
                ids = pruning.prune(own, limits, self._team.each, self._faded_uses)
            companions = [shard for shard in shards if self._hosts.get(shard.table.name) == name]
            self._team.run(partial(pruning.remove, companions, ids))
            removed[name] = ids.numpy()
        return removed

    def _faded_uses(self, uses: Tensor, idle: Tensor, step: int) -> Tensor:
        """Halved for each stretch, as long as this run, in which the row had none. Otherwise ids
        that were once common would keep new ones out for good."""
        return uses >> (idle // max(step - self._first_step, 1)).clamp(0, 32)

    def figures(self, removed: int) -> dict[str, int]:
        """For the report, once so many rows have been removed."""
        shards, origin = self._module.local_shards(), self._setup.origin
        names = {table.name for table in self._growing}
        own = sum(s.stats().rows for s in shards if s.lists_ids and s.table.name in names)
        rows, steps = zip(
            *self._team.gather((own, max((s.step for s in shards), default=0))), strict=True
        )
        if not names:
            return {"steps": max(steps)}
        added = sum(rows) + removed - (sum(origin.learnt_rows.values()) if origin else 0)
        return {
            "steps": max(steps),
            "table_rows": sum(rows),
            "rows_added": added,
            "rows_removed": removed,
        }


def _others(shards: Sequence[LocalShard], kept: np.ndarray) -> Tensor:
    """The learnt ids that are not among the ascending `kept`."""
    pieces = (ids.numpy() for shard in shards if shard.lists_ids for ids in shard.learnt_ids())
    others = (ids[kept.take(kept.searchsorted(ids), mode="clip") != ids] for ids in pieces)
    return joined(map(torch.from_numpy, others))
