"""A log of events as a training set."""

import math
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.ahead import ahead
from longtail.data.events import bags
from longtail.data.events.batches import EventBatch, EventBatcher, popularity
from longtail.data.events.split import EarlierLog, EventInput, SplitLog, read_split
from longtail.data.events.towers import TowerBatcher
from longtail.data.feed.copies import find_input
from longtail.data.feed.id_counts import IdCount
from longtail.data.feed.sharing import share_arrays, shared_folder
from longtail.data.schema.columns import BINS, Label
from longtail.models.network import Lookups, Network
from longtail.models.retrieval import RetrievalNetwork
from longtail.runs.event_files import event_files, open_event_log
from longtail.runs.run import Run
from longtail.runs.side_rows import side_row_files
from longtail.serving.retrieval import USERS_AT_ONCE, Choice, Comparison, Retriever
from longtail.training.config import Config
from longtail.training.origin import Origin
from longtail.training.recipe import Recipe, make_run
from longtail.training.resuming import Position
from longtail.training.retrieval_recipe import (
    RetrievalRecipe,
    dim_for,
    history_design,
    retrieval_objective,
)
from longtail.training.stopping import Interrupted, Stop
from longtail.training.training_set import Validation

_BATCHES_AHEAD, _CUTOFF = 8, 10
_MANY_REPEATS = 0.05
_EPOCHS_OF_AN_UPDATE = 2


@contextmanager
def open_events(
    config: Config,
    folder: Path,
    position: Position | None,
    origin: Origin | None,
    progress: Progress,
    stop: Stop,
    team: Team,
) -> Iterator["EventSet"]:
    """Rank 0 reads the files, and the others map what it wrote. Collective."""
    own: list[SplitLog] = []

    def read() -> tuple[Any, ...]:
        earlier = None
        if origin:
            size = config.batch_size or origin.lineage.batch_size or 1024
            joined, log = origin.joined, open_event_log(origin.run, origin.weights)
            earlier = EarlierLog(log, joined, origin.lineage.steps, size)
        split, bad_rows = read_split(event_input(config), folder, progress, earlier)
        own.append(split)
        return split.schema, bad_rows.report()

    with shared_folder(folder, team) as shared:
        if team.size > 1:
            find_input(config.files, config.valid, False, progress, team)
        schema, report = team.lead(read)
        files = share_arrays(own[0].files() if own else {}, shared, team)
        split = own[0] if own else SplitLog.restored(files, schema)
        yield EventSet(config, split, report, origin, folder, progress, stop, team)


def event_input(config: Config) -> EventInput:
    given = {own.name: getattr(config, own.name, None) for own in fields(EventInput)}
    given |= {"reading": config, "bins": BINS if config.bins is None else config.bins}
    return EventInput(**given)  # type: ignore[arg-type]


class EventSet:
    labels: tuple[Label, ...] = ()

    def __init__(
        self,
        config: Config,
        split: SplitLog,
        reading_report: Mapping[str, Any],
        origin: Origin | None,
        folder: Path,
        progress: Progress,
        stop: Stop,
        team: Team,
    ) -> None:
        self.config, self.split, self.origin, self.folder = config, split, origin, folder
        self.progress, self.stop, self.team = progress, stop, team
        self._reading_report, self.has_validation = reading_report, bool(len(split.judged))
        self.constants = side_row_files(split.joined) + event_files(split.stored)
        self.towers = TowerBatcher.pair(split.joined, config.buckets)
        if not config.keep_seen and (share := split.repeated_share()) >= _MANY_REPEATS:
            progress.note(
                f"Warning: {share:.0%} of the events repeat an item that their user had met, and "
                "such items are never recommended. If people come back to them, add --keep-seen."
            )
        if not self.has_validation and config.valid_fraction != 0:
            progress.note("Warning: no user has events on both sides of the split to validate on.")

    def await_all(self) -> None:
        """It is read whole before the first step."""

    def new_run(self) -> tuple[Run, Network]:
        if self.origin:
            return self.origin.new_run(self.config)
        config, events = self.config, len(self.split.log)
        objective, history = retrieval_objective(config), history_design(config, events)
        config = replace(config, dim=dim_for(config, events))
        return make_run(config, self.split.schema, objective, history)

    def recipe(self, network: Network) -> Recipe:
        recipe = RetrievalRecipe.of_events(self.config, self.split, network, self.distinct_ids)
        return self.origin.continued(recipe, _EPOCHS_OF_AN_UPDATE) if self.origin else recipe

    def fit(self, run: Run, network: Network, recipe: Recipe, fits_validation: bool) -> "EventFit":
        assert isinstance(network, RetrievalNetwork)
        assert isinstance(recipe, RetrievalRecipe)
        return EventFit(self, network, recipe, fits_validation)

    def badness(self, run: Run, figures: Mapping[str, Any]) -> float:
        ndcg = figures.get(f"ndcg@{_CUTOFF}")
        return math.inf if ndcg is None else 1 / (ndcg + 1e-9)

    @cached_property
    def _ids(self) -> tuple[dict[str, IdCount], dict[str, IdCount]]:
        """Of the users' features, and of the items'."""
        log = self.split.log
        return self.towers[0].count_ids(log.users.ids), self.towers[1].count_ids(log.items.ids)

    @property
    def distinct_ids(self) -> dict[str, int]:
        return {name: count.distinct for own in self._ids for name, count in own.items()}

    def id_counts(self, recipe: Recipe, is_exact: bool) -> Mapping[str, IdCount]:
        """For each target a step looks up at most one user, and a few candidates."""
        assert isinstance(recipe, RetrievalRecipe)
        candidates = min(2 * recipe.batch_size + recipe.negatives, len(self.split.log.items))
        users, items = self._ids
        factor = candidates * self.team.size / recipe.batch_size  # Every rank looks them all up.
        return users | {n: own._replace(per_row=own.per_row * factor) for n, own in items.items()}

    def kept_ids(self) -> Mapping[str, np.ndarray]:
        events, log = self.split.schema.events, self.split.stored
        assert events is not None
        return {events.user: log.users.ids, events.item: log.items.ids}

    def identity(self, rounds: int | None = None) -> dict[str, Any]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, Any]:
        report, checksums = self.report(), []
        for arrays in self.split.files().values():
            # Of several spellings of one id, the order of the rows decides which is kept.
            chosen = (own for name, own in arrays.items() if "spellings" not in name)
            checksums += [zlib.crc32(own.ravel().view(np.uint8).data) for own in chosen]
        return {
            "rounds": 1,
            "is_whole": True,
            "rows": [report["train_rows"], report["valid_rows"]],
            "checksums": checksums,
            "parts": [feature.kind for feature in self.split.schema.features],
        }

    def report(self) -> dict[str, Any]:
        split, log = self.split, self.split.log
        held = len(split.wanted.values) if self.config.valid else len(log) - int(split.kept.sum())
        return {
            "train_rows": int((split.kept - split.firsts).sum()),
            "valid_rows": held,
            **self._reading_report,
            "users": len(split.stored.users),
            "items": len(log.items),
        }


class EventFit:
    def __init__(
        self,
        events: EventSet,
        network: RetrievalNetwork,
        recipe: RetrievalRecipe,
        fits_validation: bool,
    ) -> None:
        self._events, self._network, split = events, network, events.split
        self._title = "Fitting again: epoch" if fits_validation else "Epoch"
        kept = np.diff(split.log.histories.offsets) if fits_validation else split.kept
        sampling = recipe.sampling(network)
        self._batcher = EventBatcher(split.log, split.firsts, kept, events.towers, sampling)
        if not self._batcher.target_count:
            raise InputError(
                "No user has two events to train on, so there is no next item to learn. Check "
                "--user, hold out fewer events, loosen any bound such as --max-rows, or leave "
                "out any --order-by."
            )

    def epoch(
        self, number: int, skipped: int, idle: Callable[[], None], device: torch.device
    ) -> Generator[tuple[EventBatch, EventBatch | None]]:
        progress, team = self._events.progress, self._events.team
        progress.start(f"{self._title} {number}")
        made = self._batcher.epoch(self._events.config.seed, number, skipped, team.rank, team.size)
        with closing(ahead(made, _BATCHES_AHEAD)) as source:
            moved = ((batch.to(device), done) for batch, done in source)
            for (batch, done), (upcoming, _) in pairwise(chain(moved, [(None, 0)])):
                assert batch is not None
                yield batch, upcoming
                progress.update(done / self._batcher.target_count, done)

    def loss_count(self) -> int:
        return self._batcher.target_count

    def distinct_ids(
        self, features: Mapping[str, Sequence[str]], most: Mapping[str, float]
    ) -> dict[str, np.ndarray]:
        """Negatives are drawn as it goes."""
        return {}

    @cached_property
    def _popularity(self) -> np.ndarray:
        split = self._events.split
        return popularity(split.log, split.firsts, split.kept)

    def validate(
        self, lookups: Lookups, outputs: Callable[[Any, Any], torch.Tensor], device: torch.device
    ) -> Validation:
        events, split, team = self._events, self._events.split, self._events.team
        if not events.has_validation:
            return Validation({}, [])
        events.progress.start("Validating")
        log, (wanted, offsets, _) = split.log, split.wanted
        retriever = Retriever(
            self._network,
            lookups,
            events.towers,
            log.items,
            self._popularity,
            device,
            events.folder,
        )
        own = Comparison(log.items, [_CUTOFF], Choice(_CUTOFF, events.config.keep_seen))
        for start in range(0, len(split.judged), USERS_AT_ONCE):
            if signal := team.largest(events.stop.number)[0]:
                raise Interrupted(signal, saved=True)
            stop = min(start + USERS_AT_ONCE, len(split.judged))
            share = np.arange(start, stop)[team.rank :: team.size]
            starts = log.histories.offsets[places := log.users.find(split.judged[share])]
            histories = bags.spans(log.histories.values, starts, starts + split.kept[places])
            targets = bags.spans(wanted, offsets[share], offsets[share + 1])
            own.add(retriever, split.judged[share], histories, targets)
            events.progress.update(stop / len(split.judged), stop)
        whole, *others = team.gather(own)
        for other in others:
            whole.merge(other)
        return Validation(whole.result(), whole.summary())
