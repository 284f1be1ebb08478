"""Streams a run's weights, in the order of their ids, from any storage and from any ranks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from longtail.core.layout import USES, WEIGHT
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard
from longtail.runs.mapped import file_shapes
from longtail.runs.run import DENSE
from longtail.runs.weights import LinkedFile, Shapes, WeightFile
from longtail.training.patching import Pieces, patched
from longtail.training.setup import Setup

_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 21  # in a piece


class _Source(NamedTuple):
    table: str
    first_column: int
    rows: int
    rank: int
    number: int


class Gatherer:
    """Rank 0 asks for pieces as it needs them, and the other ranks answer. Collective."""

    def __init__(
        self, module: TableModule, setup: Setup, suspects: Mapping[str, np.ndarray]
    ) -> None:
        """A table that has `suspects` differs from the earlier run's in no other ids."""
        shards, team = [shard for shard in module.local_shards() if shard.is_primary], setup.team
        self._setup, self._team, self._suspects = setup, team, suspects
        hosts = {name: host for name, (host, _) in setup.network.companions().items()}
        among = (suspects.get(hosts.get(own.table.name, own.table.name)) for own in shards)
        self._streams = list(map(_ascending, shards, among))
        own = [
            _Source(shard.table.name, shard.first_column, shard.stats().rows, team.rank, at)
            for at, shard in enumerate(shards)
        ]
        self._blocks: dict[str, dict[int, list[_Source]]] = defaultdict(lambda: defaultdict(list))
        for block in sorted(itertools.chain(*team.gather(own))):
            self._blocks[block.table][block.first_column].append(block)

    def serve(self, use: Callable[[], None]) -> None:
        """Runs `use` on rank 0, which meanwhile may call `files`."""

        def lead() -> None:
            try:
                use()
            finally:
                self._team.gather(None)

        try:
            wanted: Any
            while self._team.rank and (wanted := self._team.gather(None)[0]):
                if wanted.rank == self._team.rank:
                    piece = next(self._streams[wanted.number], None)
                    dist.send_object_list([piece], 0, self._team.group)
            self._team.lead(lead)
        finally:
            self._streams.clear()  # an open scan would keep its database from closing

    def files(self) -> Iterator[WeightFile | LinkedFile]:
        run, network, origin = self._setup.run, self._setup.network, self._setup.origin
        dense = {key: own.cpu() for key, own in network.state_dict().items()}
        # numpy has no bfloat16, and loading narrows it again.
        wide = {key: own.float() for key, own in dense.items() if own.dtype == torch.bfloat16}
        yield WeightFile.of(DENSE, {key: own.numpy() for key, own in (dense | wide).items()})
        tables = {place: name for name, place in network.companions().items()}

        def rows(name: str, key: str) -> Pieces:
            return self._rows(tables.get((name, key), name))

        def pieces(name: str, shapes: Shapes) -> Iterator[tuple[str, np.ndarray]]:
            """A table and its companions learn the same ids, so their rows line up."""
            for key in shapes.keys() - {"ids"}:
                for ids, weights in rows(name, key):
                    yield key, weights
                    if key == "weight" and "ids" in shapes:
                        yield "ids", ids

        for name, shapes in file_shapes(network, self._learnt).items():
            if origin and name in self._suspects:
                suspects, folder = self._suspects[name], self._setup.writer.folder
                yield from patched(origin.tables[name], suspects, partial(rows, name), folder)
            else:
                yield WeightFile(run.tables[name].file, shapes, pieces(name, shapes))

    def _learnt(self, table: str) -> int:
        return sum(block.rows for block in self._blocks[table][0])

    def _rows(self, table: str) -> Pieces:
        by_columns = self._blocks[table].values()
        return _side_by_side([_merged(list(map(self._fetch, parts))) for parts in by_columns])

    def _fetch(self, block: _Source) -> Pieces:
        if block.rank == 0:
            yield from self._streams[block.number]
            return
        while True:
            self._team.gather(block)
            dist.recv_object_list(box := [None], block.rank, self._team.group)
            if (piece := box[0]) is None:
                return
            yield piece


def _ascending(shard: LocalShard, among: np.ndarray | None) -> Pieces:
    """Every row of a fixed block or the learnt rows of a growing one, or those `among` some ids."""
    table, size = shard.table, max(1, min(_MOST_ROWS, _MOST_VALUES // shard.layout.dim))

    def read(ids: np.ndarray) -> np.ndarray:
        return shard.read(torch.from_numpy(ids))[WEIGHT].float().cpu().numpy()

    if table.rows is not None and shard.part >= table.rows:
        return  # more parts than rows
    if among is not None:
        yield from _present(shard, torch.from_numpy(among), size)
        return
    if table.rows is None and table.storage is None:
        for piece in shard.learnt_ids():
            for ids in np.split(piece.numpy(), range(size, len(piece), size)):
                yield ids, read(ids)
        return
    pieces = shard.scan(size, ascending=table.storage is not None)
    stored = ((ids.cpu().numpy(), rows[WEIGHT].float().cpu().numpy()) for ids, rows in pieces)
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


def _present(shard: LocalShard, among: torch.Tensor, size: int) -> Pieces:
    """Only a bounded table may lack an id that it was trained on, and it counts uses."""
    for ids in torch.split(among[shard.owns(among)], size):
        if len(ids):
            rows = {name: own.cpu() for name, own in shard.read(ids).items()}
            has_row = rows.get(USES.name, torch.ones(len(ids))) != 0
            if has_row.any():
                yield ids[has_row].numpy(), rows[WEIGHT][has_row].float().numpy()


class _Queue:
    def __init__(self, rows: Pieces) -> None:
        self._rows, self.head = rows, next(rows, None)

    def take(self, last: int) -> Pieces:
        """The rows up to the id `last`."""
        while self.head is not None and self.head[0][0] <= last:
            ids, weights = self.head
            cut = int(np.searchsorted(ids, last, "right"))
            self.head = (ids[cut:], weights[cut:]) if cut < len(ids) else next(self._rows, None)
            yield ids[:cut], weights[:cut]


def _in_step(streams: list[Pieces]) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """The streams' pieces, cut at the same ids."""
    queues = [_Queue(stream) for stream in streams]
    while ends := [queue.head[0][-1] for queue in queues if queue.head is not None]:
        yield [piece for queue in queues for piece in queue.take(min(ends))]


def _merged(parts: list[Pieces]) -> Pieces:
    """Joins blocks that have different ids."""
    if len(parts) == 1:
        yield from parts[0]
        return
    for pieces in _in_step(parts):
        ids, weights = map(np.concatenate, zip(*pieces, strict=True))
        order = ids.argsort(kind="stable")
        yield ids[order], weights[order]


def _side_by_side(columns: list[Pieces]) -> Pieces:
    """Joins blocks that have the same ids."""
    for pieces in _in_step(columns):
        yield pieces[0][0], np.hstack([weights for _, weights in pieces])
