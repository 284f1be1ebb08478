"""Batches of histories, packed end to end, with the items that their events are set against."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.core.ids import Ids
from longtail.data.events import bags
from longtail.data.events.log import EventLog
from longtail.data.events.towers import TowerBatcher
from longtail.data.feed.batches import Batch
from longtail.data.schema.rows import Int64s
from longtail.kernels.memory import on_device

FOLDS = 4
"""Of a history with no order. One query, from the other folds, asks for all of a fold's events."""


@dataclass(frozen=True)
class PackedHistories:
    """History `h` is `events[offsets[h] : offsets[h + 1]]`, the oldest first. None is empty."""

    events: Tensor  # indexes of items' vectors
    offsets: Tensor
    owners: Tensor  # each event's history
    noise: Tensor | None = None
    """In training, a random integer for each event, which no number of ranks changes."""

    @classmethod
    def of(
        cls, events: np.ndarray, offsets: np.ndarray, noise: Int64s | None = None
    ) -> "PackedHistories":
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        arrays = events, offsets, owners, noise
        return cls(*(None if own is None else torch.from_numpy(own) for own in arrays))  # type: ignore[arg-type]

    @property
    def folds(self) -> Tensor:
        """In training, each event's fold, from `FOLDS` times its history on."""
        return _folds(self.owners, self.noise)  # type: ignore[no-any-return]

    def to(self, device: torch.device) -> "PackedHistories":
        return PackedHistories(*_moved(self, device))


@dataclass(frozen=True)
class EventBatch:
    items: Batch  # The candidates: all that the whole step's histories have, and some others.
    item_noise: Tensor
    corrections: Tensor  # less the log of each candidate's chance to be one
    users: Batch
    histories: PackedHistories
    met: PackedHistories  # each history's distinct candidates, with its last target
    asked: Tensor  # the events that have a query
    targets: PackedHistories  # the candidates that each query asks for

    @property
    def ids(self) -> Ids:
        """What a step looks up first."""
        return self.items.ids

    def to(self, device: torch.device) -> "EventBatch":
        return self if device == self.asked.device else EventBatch(*_moved(self, device))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    is_ordered: bool  # Each event then asks for the next, and otherwise the others ask for it.
    length: int  # of a window of a history
    batch_size: int  # about how many targets a step has
    negatives: int  # drawn evenly, beside the step's own items


class EventBatcher:
    """Each user's events from `firsts` up to `kept` are targets. Earlier ones are only history."""

    def __init__(
        self,
        log: EventLog,
        firsts: Int64s,
        kept: Int64s,
        towers: tuple[TowerBatcher, TowerBatcher],
        sampling: Sampling,
    ) -> None:
        self._log, self._sampling, (self._users, self._items) = log, sampling, towers
        self._firsts = np.maximum(firsts, sampling.is_ordered)
        self._targets = (kept - self._firsts).clip(0)
        self.target_count = int(self._targets.sum())
        counts = popularity(log, firsts, kept)
        # Only items that these events have are drawn, so others are neither learnt nor unlearnt.
        self._pool, self._shares = log.items.ids[counts > 0], counts / max(counts.sum(), 1)

    def epoch(
        self, seed: int, number: int, skipped: int, rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[EventBatch, int]]:
        """One rank's share of each step after `skipped`, with the targets so far on all ranks."""
        windows = self._windows(np.random.default_rng([seed, number]))
        done = bags.offsets_of(windows[3] - windows[2])
        for step, group in enumerate(bags.groups(done, self._sampling.batch_size)):
            if step >= skipped:
                rng = np.random.default_rng([seed, number, step + 1])
                yield self._batch(windows[:, group], rng, rank, ranks), int(done[group.stop])

    def _windows(self, rng: np.random.Generator) -> Int64s:
        """Rows of users, and of where their events start, their targets start, and both stop."""
        length, targets = self._sampling.length, self._targets
        # A long history is cut at other places in each epoch.
        shifts = np.where(targets > length, rng.integers(length, size=len(targets)), 0)
        counts = -(-(targets + shifts) // length)
        users = np.repeat(np.arange(len(targets)), counts)
        numbers = bags.ranges(np.zeros_like(counts), counts)[0]
        order = rng.permutation(len(users))
        users, numbers = users[order], numbers[order]
        cuts = numbers * length - shifts[users] + np.array([[0], [length]])
        firsts, stops = self._firsts[users] + cuts.clip(0, targets[users])
        starts = np.where(numbers, firsts, stops - length) - self._sampling.is_ordered
        places = self._log.histories.offsets[users] + np.stack([starts.clip(0), firsts, stops])
        return np.vstack([users, places])

    def _batch(
        self, windows: Int64s, rng: np.random.Generator, rank: int, ranks: int
    ) -> EventBatch:
        log, shift, pool = self._log, int(self._sampling.is_ordered), self._pool
        met, offsets, _ = bags.spans(log.histories.values, windows[1], windows[3])
        drawn = rng.choice(pool, min(self._sampling.negatives, len(pool)), replace=False)
        items, codes = np.unique(np.concatenate([met, drawn]), return_inverse=True)
        noise, item_noise = (rng.integers(1 << 62, size=len(own)) for own in (met, items))
        shares = self._shares[log.items.ids.searchsorted(items)]
        missed = (1 - shares) ** len(met) * (1 - len(drawn) / len(pool))

        users, starts, firsts, stops = windows[:, rank::ranks]
        begins = offsets[:-1][rank::ranks]
        inputs, own_offsets = bags.ranges(begins, begins + stops - starts - shift)
        asked = bags.ranges(own_offsets[:-1] + firsts - starts - shift, own_offsets[1:])[0]
        targets, cuts = codes[inputs[asked] + shift], np.arange(len(asked))
        histories = PackedHistories.of(codes[inputs], own_offsets, noise[inputs])
        if not shift:
            folds = _folds(histories.owners.numpy(), noise[inputs])[asked]
            cuts = np.unique(folds[order := folds.argsort(kind="stable")], return_index=True)[1]
            asked, targets = asked[order][cuts], targets[order]
        return EventBatch(
            self._items.batch(items),
            torch.from_numpy(item_noise),
            torch.from_numpy(-np.log1p(-missed.clip(max=1 - 1e-12)).astype(np.float32)),
            self._users.batch(log.users.ids[users]),
            histories,
            PackedHistories.of(
                *bags.distinct(bags.spans(codes, begins, begins + stops - starts))[:2]
            ),
            torch.from_numpy(asked),
            PackedHistories.of(targets, np.append(cuts, len(targets))),
        )


def popularity(log: EventLog, firsts: Int64s, kept: Int64s) -> Int64s:
    """Each item's events, among each user's from `firsts` up to `kept`."""
    counts, (history, offsets, _) = np.zeros(len(log.items), np.int64), log.histories
    for group in bags.groups(offsets):
        own = bags.spans(history, offsets[group] + firsts[group], offsets[group] + kept[group])
        ids, repeats = np.unique(own.values, return_counts=True)
        counts[log.items.find(ids)] += repeats
    return counts


def _folds(owners: Any, noise: Any) -> Any:
    return owners * FOLDS + (noise >> 48) % FOLDS  # Dropout takes lower bits.


def _moved(record: PackedHistories | EventBatch, device: torch.device) -> list[Any]:
    parts = (getattr(record, field.name) for field in fields(record))
    return [
        None if own is None else on_device(own, device) if torch.is_tensor(own) else own.to(device)
        for own in parts
    ]
