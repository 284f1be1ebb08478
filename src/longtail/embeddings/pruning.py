"""Chooses the rows that `prune` removes, in one scan and in memory that follows their number."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.core import counts
from longtail.core.errors import InputError
from longtail.core.settings import is_count, is_number
from longtail.embeddings.shards import ROWS_AT_ONCE, LocalShard, joined

Share = Callable[[Callable[[], Any]], list[Any]]
"""Runs a function on every rank, and returns all their results."""
Worth = Callable[[Tensor, Tensor, int], Tensor]
"""What stands for rows' uses, given those, the steps since their last, and the table's steps."""


class Limits(NamedTuple):
    min_uses: int | None
    max_age: int | None
    max_rows: int | None

    def check(self) -> None:
        steps = [limit for limit in (self.min_uses, self.max_age) if limit is not None]
        if not (self.max_rows is None or is_count(self.max_rows, least=0)):
            raise InputError(f"max_rows is {self.max_rows!r}; give a number of rows.")
        if self == (None, None, None) or not all(is_number(own) and own >= 0 for own in steps):
            raise InputError(
                "Give prune min_uses, max_age or both, as counts of steps, or give it max_rows."
            )


class _Weakest:
    """The `count` rows that go first: the least used, then the oldest, then the highest ids."""

    def __init__(self, count: int) -> None:
        self._count, self._held = count, 0
        self._merits: list[Tensor] = []
        self._ids: list[Tensor] = []
        self._strongest: tuple[Tensor, Tensor] | None = None

    def offer(self, merits: Tensor, ids: Tensor) -> None:
        if self._count <= 0:
            return
        if self._strongest is not None:
            merit, id_ = self._strongest
            weaker = (merits < merit) | ((merits == merit) & (ids > id_))
            merits, ids = merits[weaker], ids[weaker]
        self._merits.append(merits)
        self._ids.append(ids)
        self._held += len(ids)
        if self._held > 2 * self._count:
            merits, ids = self.rows()
            self._merits, self._ids, self._held = [merits], [ids], len(ids)
            self._strongest = merits[-1], ids[-1]

    def rows(self) -> tuple[Tensor, Tensor]:
        merits, ids = joined(self._merits), joined(self._ids)
        order = torch.from_numpy(np.lexsort((~ids.numpy(), merits.numpy()))[: max(self._count, 0)])
        return merits[order], ids[order]


def prune(
    shards: Sequence[LocalShard], limits: Limits, share: Share, worth: Worth = lambda uses, *_: uses
) -> Tensor:
    """`shards` are this rank's blocks of one table. Returns all the ids that went, in order."""
    listed, excess = [shard for shard in shards if shard.lists_ids], 0
    if limits.max_rows is not None:
        excess = sum(share(lambda: sum(own.stats().rows for own in listed))) - limits.max_rows
    found = share(lambda: _scan(listed, limits, excess, worth))
    stale = joined(ids for ids, _ in found)
    weakest = _Weakest(excess - len(stale))
    for _, candidates in found:
        weakest.offer(*candidates)
    removed = joined([stale, weakest.rows()[1]]).sort().values
    share(lambda: remove(shards, removed))
    return removed


def remove(shards: Sequence[LocalShard], ids: Tensor) -> None:
    for shard in shards:
        shard.remove(ids[shard.owns(ids)])


def _scan(
    shards: Sequence[LocalShard], limits: Limits, excess: int, worth: Worth
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The ids of the stale rows, and the weakest `excess` of the others."""
    stale, weakest = [], _Weakest(excess)
    if limits.min_uses is None and limits.max_age is None and excess <= 0:
        shards = []
    for shard in shards:
        step = min(shard.step, counts.MOST)
        oldest = 0 if limits.max_age is None else step - limits.max_age + 1
        for ids, rows in shard.scan(ROWS_AT_ONCE):
            uses, last = (counts.decoded(rows[name].cpu()) for name in counts.FIELDS)
            # In float64, since a limit may be a float, and torch would compare in float32.
            goes = (uses.double() < (limits.min_uses or 0)) | (last.double() < oldest)
            stale.append(ids.cpu()[goes])
            if excess > 0:
                merits = worth(uses, step - last, step) << 32 | last
                weakest.offer(merits[~goes], ids.cpu()[~goes])
    return joined(stale), weakest.rows()
