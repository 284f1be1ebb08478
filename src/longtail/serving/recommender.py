"""A saved run's users, items and histories, and lists for them."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.core.settings import is_count
from longtail.data.events import bags
from longtail.data.events.reading import ids_in, listed_keys
from longtail.data.events.towers import TowerBatcher
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import MAX_IDS_IN_CELL
from longtail.data.schema.joined import JoinedRows
from longtail.data.schema.rows import Bags, Float32s, Int64s
from longtail.data.schema.side_files import SideFiles, joins_served
from longtail.models.network import Network
from longtail.models.retrieval import RetrievalNetwork
from longtail.runs.event_files import open_event_log
from longtail.runs.mapped import MappedTables
from longtail.runs.run import Run
from longtail.serving.approximate import ApproximateIndex, index_of, sampled_rows
from longtail.serving.retrieval import Choice, Retriever


@dataclass(frozen=True)
class Recommendations:
    """The best first. Scores are cosines, or for `popular` items their shares of all events."""

    items: list[Any]
    scores: list[float]
    popular: bool
    """Whether the user had no history, and so got what most people met."""


class Recommender:
    """`newer` joined files, whose rows `joined` has, may bring items that the run never saw."""

    def __init__(
        self,
        run: Run,
        weights: Path,
        network: Network,
        lookups: MappedTables,
        joined: JoinedRows,
        newer: Sequence[SideFiles],
    ) -> None:
        self.keeps_seen, self.schema = run.retrieval.keeps_seen, run.schema
        assert run.schema.events is not None
        assert isinstance(network, RetrievalNetwork)
        self.events, log = run.schema.events, open_event_log(run, weights)
        for side in newer:
            for join in joins_served(side, joined).values():
                if join.key == self.events.item:
                    log = log.with_items(*listed_keys(side, join))
        self.log, towers = log, TowerBatcher.pair(joined, run.design.buckets)
        self.retriever = Retriever(
            network, lookups, towers, log.items, log.popularity, lookups.device
        )
        self._indexes: dict[bool, ApproximateIndex | None] = {}
        self._lock = threading.Lock()

    def recommend(
        self, user: Any, k: int, history: Any, items: Any, keep_seen: bool | None, approximate: bool
    ) -> Recommendations:
        user, history, items = (
            list(own) if isinstance(own, Iterator) else own for own in (user, history, items)
        )
        if history is None and _is_list(user):
            user, history = None, user
        if not is_count(k):
            raise InputError(f"k is {k!r}; give a positive integer.")
        if _is_list(user):
            raise InputError("user is a list; give one id beside a history.")
        users = (
            np.array([MISSING_ID]) if user is None else self._ids([user], self.events.user, "user")
        )
        histories = self.log.histories_of(users)
        if history is not None:
            added = self._ids(history, self.events.item, "history")
            histories = bags.followed_by(histories, Bags(added, np.array([0, len(added)])))
        among = None if items is None else self.places(self._ids(items, self.events.item, "items"))
        choice = self.choice(int(k), keep_seen, among, approximate)
        lists, are_popular = self.retriever.top(users, self.retriever.known(histories), choice)
        listed = lists.places >= 0
        names = self.log.items.spelt(lists.places[listed]).to_pylist()
        return Recommendations(names, lists.scores[listed].tolist(), bool(are_popular[0]))

    def choice(
        self, k: int, keep_seen: bool | None, among: Int64s | None, approximate: bool
    ) -> Choice:
        keeps_seen = self.keeps_seen if keep_seen is None else keep_seen
        if approximate and among is None:
            with self._lock:
                if keeps_seen not in self._indexes:
                    sample = partial(self._sample, keeps_seen)
                    self._indexes[keeps_seen] = index_of(self.retriever.item_vectors, sample)
        return Choice(k, keeps_seen, among, self._indexes.get(keeps_seen) if approximate else None)

    def _sample(self, keeps_seen: bool) -> tuple[Float32s, Bags]:
        users = self.log.users.ids[sampled_rows(len(self.log.users))]
        histories = self.retriever.known(self.log.histories_of(users))
        return self.retriever.queries(users, histories, keeps_seen)[:2]

    def places(self, items: Int64s) -> Int64s:
        """Of those that the catalogue has, ascending."""
        places = np.unique(self.log.items.find(items))
        return places[places >= 0]

    def _ids(self, given: Any, column: str, argument: str) -> Int64s:
        if not _is_list(given):
            raise InputError(f"{argument} is {given!r:.80}; give a list of items' ids.")
        if argument == "history" and len(given) > MAX_IDS_IN_CELL:
            raise InputError(f"history has over {MAX_IDS_IN_CELL:,} ids. Keep the latest ones.")
        source = TableSource(
            {argument: list(given) if isinstance(given, set | frozenset) else given}
        )
        parts = [ids for ids, _ in ids_in(source, argument, self.schema, column)]
        return np.concatenate([np.empty(0, np.int64), *parts])


def _is_list(given: object) -> bool:
    is_one = isinstance(given, str | bytes | dict | pa.Scalar) or getattr(given, "ndim", 1) == 0
    return hasattr(given, "__len__") and not is_one
