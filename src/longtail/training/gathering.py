"""Writes a run's weights, in the order of their ids, from any storage and from any ranks."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from longtail.core.disk import is_visible
from longtail.core.errors import Account, account_of, relayed
from longtail.core.layout import USES, WEIGHT
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard
from longtail.runs.mapped import file_shapes
from longtail.runs.run import DENSE
from longtail.runs.weights import LinkedFile, Shapes, WeightFile, WrittenFile, bytes_of
from longtail.runs.writer import removed_on_failure, written
from longtail.training.patching import Pieces, patched
from longtail.training.setup import Setup

_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 21  # in a piece of each of a table's parts together


class _Block(NamedTuple):
    """As one rank holds it. A replicated table has one on each."""

    table: str
    first_column: int
    part: int
    rank: int
    number: int  # among the rank's
    rows: int
    columns: int


class _Answer(NamedTuple):
    piece: tuple[np.ndarray, np.ndarray] | None  # until there is no more
    failure: Account | None = None


class Gatherer:
    """Each file has one rank that writes it, and asks the others for their pieces. Collective.

    The ranks ask and answer in turns, so all can write at once.
    """

    def __init__(
        self, module: TableModule, setup: Setup, suspects: Mapping[str, np.ndarray]
    ) -> None:
        """A table that has `suspects` differs from the earlier run's in no other ids."""
        shards, team = module.local_shards(), setup.team
        self._setup, self._team, self._suspects = setup, team, suspects
        self._companions = {place: name for name, place in setup.network.companions().items()}
        self._hosts = {name: host for (host, _), name in self._companions.items()}
        among = (suspects.get(self._hosts.get(own.table.name, own.table.name)) for own in shards)
        self._streams = list(map(_ascending, shards, among))
        own = [
            _Block(
                s.table.name, s.first_column, s.part, team.rank, at, s.stats().rows, s.layout.dim
            )
            for at, s in enumerate(shards)
        ]
        self._all = sorted(chain(*team.gather(own)))
        self._blocks: dict[str, dict[int, dict[int, _Block]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        """By table, first column and part. Of replicas, this rank's own."""
        for block in chain(reversed(self._all), own):
            self._blocks[block.table][block.first_column][block.part] = block
        self._arrived: dict[_Block, deque[_Answer]] = {}  # of the table in hand

    def write(self, target: Path) -> list[WrittenFile]:
        """Returns the files of all the ranks, in an order that does not depend on them."""
        shapes = file_shapes(self._setup.network, self._learnt)
        writers, rank = self._writers(shapes), self._team.rank

        def write_own() -> dict[str | None, list[WrittenFile]]:
            with self._answering_to_the_end():
                is_visible(target)
                done: dict[str | None, list[WrittenFile]] = {}
                if rank == 0:
                    done[None] = [written(self._dense(), target)]
                for name in (own for own in shapes if writers[own] == rank):
                    done[name] = [written(own, target) for own in self._files(name, shapes[name])]
                return done

        try:
            with nullcontext() if rank else removed_on_failure(target):
                by_rank = self._team.each(write_own)
        finally:
            self._streams.clear()  # an open scan would keep its database from closing
        return [*by_rank[0][None], *chain(*(by_rank[writers[name]][name] for name in shapes))]

    @contextmanager
    def _answering_to_the_end(self) -> Iterator[None]:
        """Also after a failure of this rank's, so that the others are not left waiting."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        while self._take_turn(None):
            pass
        if failure:
            raise failure

    def _writers(self, shapes: Mapping[str, Shapes]) -> dict[str, int]:
        """The rank that would finish each file first, if another's values cost it double."""
        held: dict[str, Counter[int]] = defaultdict(Counter)
        for block in self._all:
            held[self._hosts.get(block.table, block.table)][block.rank] += (
                4 * block.rows * block.columns
            )
        loads, writers = [0] * self._team.size, {}
        for name in sorted(shapes, key=lambda own: -bytes_of(shapes[own])):
            size = bytes_of(shapes[name])
            ends = [load + 2 * size - min(held[name][at], size) for at, load in enumerate(loads)]
            writers[name] = rank = ends.index(min(ends))
            loads[rank] = ends[rank]
        return writers

    def _dense(self) -> WeightFile:
        dense = {key: own.cpu() for key, own in self._setup.network.state_dict().items()}
        # numpy has no bfloat16, and loading narrows it again.
        wide = {key: own.float() for key, own in dense.items() if own.dtype == torch.bfloat16}
        return WeightFile.of(DENSE, {key: own.numpy() for key, own in (dense | wide).items()})

    def _files(self, name: str, shapes: Shapes) -> Sequence[WeightFile | LinkedFile]:
        setup = self._setup

        def rows(key: str) -> Pieces:
            return self._rows(self._companions.get((name, key), name))

        def pieces() -> Iterator[tuple[str, np.ndarray]]:
            """A table and its companions learn the same ids, so their rows line up."""
            for key in shapes.keys() - {"ids"}:
                for ids, weights in rows(key):
                    yield key, weights
                    if key == "weight" and "ids" in shapes:
                        yield "ids", ids

        if setup.origin and name in self._suspects:
            return patched(
                setup.origin.tables[name], self._suspects[name], rows, setup.writer.folder
            )
        return [WeightFile(setup.run.tables[name].file, shapes, pieces())]

    def _learnt(self, table: str) -> int:
        return sum(block.rows for block in self._blocks[table][0].values())

    def _rows(self, table: str) -> Pieces:
        by_columns = [parts.values() for _, parts in sorted(self._blocks[table].items())]
        self._arrived = {block: deque() for block in chain(*by_columns)}
        return _side_by_side([_merged(list(map(self._fetch, parts))) for parts in by_columns])

    def _fetch(self, block: _Block) -> Pieces:
        while True:
            if not self._arrived[block]:
                self._take_turn([own for own, answers in self._arrived.items() if not answers])
            piece, failure = self._arrived[block].popleft()
            if failure:
                raise relayed(failure, block.rank)
            if piece is None:
                del self._arrived[block]
                return
            yield piece

    def _take_turn(self, wanted: Sequence[_Block] | None) -> bool:
        """A rank that has written all its files wants `None`. Returns whether any has not."""
        by_rank: list[list[_Block]] = [[] for _ in range(self._team.size)]
        for block in wanted or ():
            by_rank[block.rank].append(block)
        asked = self._team.exchange([None if wanted is None else own for own in by_rank])
        answers = self._team.exchange([list(map(self._answer, own or ())) for own in asked])
        for block, answer in zip(chain(*by_rank), chain(*answers), strict=True):
            self._arrived[block].append(answer)
        return any(own is not None for own in asked)

    def _answer(self, block: _Block) -> _Answer:
        try:
            return _Answer(next(self._streams[block.number], None))
        except Exception as error:  # Its writer raises it, and this rank goes on taking turns.
            if self._team.size == 1:
                raise
            return _Answer(None, account_of(error))


def _ascending(shard: LocalShard, among: np.ndarray | None) -> Pieces:
    """Every row of a fixed block or the learnt rows of a growing one, or those `among` some ids."""
    table, size = shard.table, min(_MOST_ROWS, _MOST_VALUES // shard.layout.dim) // shard.parts + 1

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
