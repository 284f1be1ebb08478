"""Batches from the spools, made in a thread ahead of the steps that take them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, count, pairwise

import numpy as np
import torch

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.ahead import ahead
from longtail.data.feed.batches import Batch, Batcher
from longtail.data.feed.dataset import Dataset
from longtail.data.feed.lanes import lane_batches
from longtail.data.feed.rare_ids import RareIds
from longtail.data.feed.spool import Chunk, Pieces, count_rows

_BATCHES_AHEAD, _ROWS_COUNTED_AT_ONCE = 8, 1 << 14

Pairs = Generator[tuple[Batch, Batch | None]]
"""Each of this rank's batches, with the one that follows it if that is at hand."""


class Feeder:
    """`prepare` runs in that thread. Batches then move to the device that was asked for."""

    def __init__(
        self,
        data: Dataset,
        batcher: Batcher,
        batch_size: int,
        prepare: Callable[[Batch], Batch],
        team: Team,
        progress: Progress,
    ) -> None:
        self._data, self._batcher, self._size = data, batcher, batch_size
        self._prepare, self._team, self._progress = prepare, team, progress
        self._done = self._expected = 0  # rows of the task in hand
        self._rare: RareIds | None = None

    def hide_rare_ids(self, features: Sequence[str], least: int, with_validation: bool) -> None:
        """From the training batches. All the rows must have been parsed."""
        self._rare = RareIds(self.as_stored(with_validation), features, least)

    def as_stored(self, with_validation: bool, share: slice = slice(None)) -> Iterator[Batch]:
        """The rows that have been parsed, or a `share` of their chunks, for counting."""
        chunks = self._all if with_validation else self._data.train_chunks
        return self._batcher.batches(self._data.spool.windows(chunks[share]), _ROWS_COUNTED_AT_ONCE)

    @property
    def _all(self) -> list[Chunk]:
        return self._data.train_chunks + self._data.valid_chunks

    def epoch(
        self, number: int, seed: int, skipped: int, device: torch.device, idle: Callable[[], None]
    ) -> Pairs:
        """After `skipped` batches. `idle` is called now and then while a round is waited for.

        The first epoch goes through the rounds in turn, and each may end in a short batch. Later
        ones mix them all.
        """
        data, rng = self._data, np.random.default_rng([seed, number])
        self._progress.start(f"Epoch {number}")
        self._done, self._expected = 0, max(data.estimates.rows - skipped * self._size, 1)
        if number > 1:
            yield from self._pairs(data.train_chunks, rng, skipped, device)
            return
        for index in count():
            while index == len(data.rounds):
                data.await_round()
                idle()
            chunks = data.rounds[index].train
            if skipped < (steps := -(-count_rows(chunks) // self._size)):
                own = np.random.default_rng([seed, number, index]) if index else rng
                yield from self._pairs(chunks, own, skipped, device)
            skipped = max(skipped - steps, 0)
            if data.rounds[index].is_last:
                return

    def epoch_of_all(self, number: int, seed: int, skipped: int, device: torch.device) -> Pairs:
        """As `epoch`, with the validation rows among the others. All must have been parsed."""
        self._progress.start(f"Fitting again: epoch {number}")
        self._done, self._expected = 0, max(count_rows(self._all) - skipped * self._size, 1)
        return self._pairs(self._all, np.random.default_rng([seed, number]), skipped, device)

    def validation(self, device: torch.device) -> Pairs:
        self._progress.start("Validating")
        self._done, self._expected = 0, count_rows(self._data.valid_chunks)
        return self._pairs(self._data.valid_chunks, None, 0, device)

    def _pairs(
        self,
        chunks: Sequence[Chunk],
        rng: np.random.Generator | None,
        skipped: int,
        device: torch.device,
    ) -> Pairs:
        left = count_rows(chunks) - skipped * self._size
        made: Iterator[Batch] = map(self._prepare, self._batches(chunks, rng, skipped))
        if self._rare is not None and rng is not None:
            made = map(self._rare.hidden, made)
        with closing(ahead(made, _BATCHES_AHEAD)) as source:
            for batch, upcoming in pairwise(chain((batch.to(device) for batch in source), [None])):
                assert batch is not None
                yield batch, upcoming
                self._done, left = self._done + min(left, self._size), left - self._size
                self._progress.update(min(self._done / self._expected, 1), self._done)

    def _batches(
        self, chunks: Sequence[Chunk], rng: np.random.Generator | None, skipped: int
    ) -> Iterator[Batch]:
        """Every rank reads all of a small input, and of a run that began before there were lots."""
        spool, size, rank, ranks = self._data.spool, self._size, self._team.rank, self._team.size
        if not self._data.in_lots:
            windows = spool.windows(chunks, rng)
            return self._batcher.batches(windows, size, rank=rank, ranks=ranks, skipped=skipped)
        pieces, key = Pieces(spool, chunks, rng), int(rng.integers(2**63)) if rng else 0
        return map(self._batcher.batch, lane_batches(pieces, size, key, rank, ranks, skipped))
