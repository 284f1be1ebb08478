"""Streams a table's weights in the order of its ids, from any storage and from any ranks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from longtail.core.layout import WEIGHT
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard
from longtail.training.team import Team

Rows = Iterator[tuple[np.ndarray, np.ndarray]]
"""Pieces of ascending ids, each with their weights. None is empty."""

_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 21  # in a piece


class _Block(NamedTuple):
    table: str
    first_column: int
    rows: int
    rank: int
    number: int


class Gatherer:
    """Rank 0 asks for pieces as it needs them, and the other ranks answer. Collective."""

    def __init__(self, module: TableModule, team: Team) -> None:
        shards = [shard for shard in module.local_shards() if shard.is_primary]
        self._team, self._streams = team, [_ascending(shard) for shard in shards]
        own = [
            _Block(shard.table.name, shard.first_column, shard.stats().rows, team.rank, at)
            for at, shard in enumerate(shards)
        ]
        self._blocks: dict[str, dict[int, list[_Block]]] = defaultdict(lambda: defaultdict(list))
        for block in sorted(itertools.chain(*team.gather(own))):
            self._blocks[block.table][block.first_column].append(block)

    def serve(self, use: Callable[[], None]) -> None:
        """Runs `use` on rank 0, which meanwhile may call `rows`."""

        def lead() -> None:
            try:
                use()
            finally:
                self._team.tell(None)

        try:
            wanted: _Block | None
            while self._team.rank and (wanted := self._team.tell(None)):
                if wanted.rank == self._team.rank:
                    self._team.send_to_leader(next(self._streams[wanted.number], None))
            self._team.lead(lead)
        finally:
            self._streams.clear()  # an open scan would keep its database from closing

    def learnt(self, table: str) -> int:
        """How many rows a growing table has."""
        return sum(block.rows for block in self._blocks[table][0])

    def rows(self, table: str) -> Rows:
        by_columns = self._blocks[table].values()
        return _side_by_side([_merged(list(map(self._fetch, parts))) for parts in by_columns])

    def _fetch(self, block: _Block) -> Rows:
        if block.rank == 0:
            yield from self._streams[block.number]
            return
        while True:
            self._team.tell(block)
            if (piece := self._team.receive_from(block.rank)) is None:
                return
            yield piece


def _ascending(shard: LocalShard) -> Rows:
    """Every row of a fixed block, or the learnt rows of a growing one."""
    table, size = shard.table, max(1, min(_MOST_ROWS, _MOST_VALUES // shard.layout.dim))

    def read(ids: np.ndarray) -> np.ndarray:
        return shard.read(torch.from_numpy(ids))[WEIGHT].cpu().numpy()

    if table.rows is not None and shard.part >= table.rows:
        return  # more parts than rows
    if table.rows is None and table.storage is None:
        for piece in shard.learnt_ids():
            for ids in np.split(piece.numpy(), range(size, len(piece), size)):
                yield ids, read(ids)
        return
    pieces = shard.scan(size, ascending=table.storage is not None)
    stored = ((ids.cpu().numpy(), rows[WEIGHT].cpu().numpy()) for ids, rows in pieces)
    if table.rows is None or table.storage is None:
        yield from stored
        return
    # On SSD, the rows that were never trained are absent, and reading makes their first values.
    queue, span = _Queue(stored), size * shard.parts
    for start in range(shard.part, table.rows, span):
        ids = np.arange(start, min(start + span, table.rows), shard.parts)
        weights, absent = (
            np.empty((len(ids), shard.layout.dim), np.float32),
            np.ones(len(ids), bool),
        )
        for trained, values in queue.take(ids[-1]):
            places = (trained - start) // shard.parts
            weights[places], absent[places] = values, False
        if absent.any():
            weights[absent] = read(ids[absent])
        yield ids, weights


class _Queue:
    def __init__(self, rows: Rows) -> None:
        self._rows, self.head = rows, next(rows, None)

    def take(self, last: int) -> Rows:
        """The rows up to the id `last`."""
        while self.head is not None and self.head[0][0] <= last:
            ids, weights = self.head
            cut = int(np.searchsorted(ids, last, "right"))
            self.head = (ids[cut:], weights[cut:]) if cut < len(ids) else next(self._rows, None)
            yield ids[:cut], weights[:cut]


def _in_step(streams: list[Rows]) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """The streams' pieces, cut at the same ids."""
    queues = [_Queue(stream) for stream in streams]
    while ends := [queue.head[0][-1] for queue in queues if queue.head is not None]:
        yield [piece for queue in queues for piece in queue.take(min(ends))]


def _merged(parts: list[Rows]) -> Rows:
    """Joins blocks that have different ids."""
    if len(parts) == 1:
        yield from parts[0]
        return
    for pieces in _in_step(parts):
        ids, weights = map(np.concatenate, zip(*pieces, strict=True))
        order = ids.argsort(kind="stable")
        yield ids[order], weights[order]


def _side_by_side(columns: list[Rows]) -> Rows:
    """Joins blocks that have the same ids."""
    for pieces in _in_step(columns):
        yield pieces[0][0], np.hstack([weights for _, weights in pieces])
