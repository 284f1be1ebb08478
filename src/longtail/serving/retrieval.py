"""From histories to top lists, over live tables or over those of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from longtail.core.errors import NonFiniteGradientError
from longtail.data.events import bags
from longtail.data.events.batches import PackedHistories
from longtail.data.events.reading import on_disk
from longtail.data.events.towers import TowerBatcher
from longtail.data.events.vocabulary import Vocabulary
from longtail.data.formats.raw import Mask
from longtail.data.schema.rows import Bags, Float32s, Int64s
from longtail.kernels.memory import on_device
from longtail.models.network import Lookups
from longtail.models.retrieval import RetrievalNetwork
from longtail.serving.approximate import ApproximateIndex
from longtail.serving.device_search import DeviceSearch
from longtail.serving.search import TopLists, search
from longtail.tasks import LIST_TITLES
from longtail.tasks.top_lists import ListMetrics

USERS_AT_ONCE = 1024
_ITEMS_AT_ONCE = 1024  # no more than a step looks up, so that any cache holds them
_MOST_VALUES_IN_MEMORY = 1 << 26


@dataclass(frozen=True)
class Choice:
    """Which items may be listed."""

    k: int
    keeps_seen: bool
    among: Int64s | None = None  # ascending places
    index: ApproximateIndex | None = None


@dataclass
class Retriever:
    """On several ranks, all call `item_vectors` and `user_vectors` equally often."""

    network: RetrievalNetwork
    lookups: Lookups
    towers: tuple[TowerBatcher, TowerBatcher]
    items: Vocabulary
    popularity: Int64s
    device: torch.device
    folder: Path | None = None  # for the vectors of a large catalogue

    @cached_property
    @torch.no_grad()
    def item_vectors(self) -> Float32s:
        count, dim = len(self.items), self.network.design.dim
        if count * dim > _MOST_VALUES_IN_MEMORY:
            vectors = on_disk(count * dim, np.float32, self.folder).reshape(count, dim)
        else:
            vectors = torch.empty(count, dim, dtype=torch.float32).numpy()
        for start in range(0, count, _ITEMS_AT_ONCE):
            batch = self.towers[1].batch(self.items.ids[start : start + _ITEMS_AT_ONCE])
            own = self.network.item_vectors(self.lookups, batch.to(self.device))
            vectors[start : start + _ITEMS_AT_ONCE] = _finite(own)
        return vectors

    def known(self, histories: Bags) -> Bags:
        """From ids to places, without the items that the catalogue lacks."""
        places = self.items.find(histories.values)
        return bags.chosen(Bags(places, histories.offsets), places >= 0)

    @torch.no_grad()
    def user_vectors(self, users: Int64s, histories: Bags) -> tuple[Float32s, Mask]:
        """From histories of places. Only users who have one get a vector, as the mask says."""
        starts, stops = histories.offsets[:-1], histories.offsets[1:]
        has_history = stops > starts
        starts = np.maximum(starts, stops - self.network.longest_history)
        latest = bags.spans(histories.values, starts[has_history], stops[has_history])
        places, events = np.unique(latest.values, return_inverse=True)
        vectors = self.network.user_vectors(
            self.lookups,
            self.towers[0].batch(users[has_history]).to(self.device),
            on_device(torch.from_numpy(self.item_vectors[places]), self.device),
            PackedHistories.of(events, latest.offsets).to(self.device),
        )
        return _finite(vectors), has_history

    def queries(
        self, users: Int64s, histories: Bags, keeps_seen: bool
    ) -> tuple[Float32s, Bags, Mask]:
        """As `user_vectors`, with the places that each vector's list leaves out."""
        vectors, has_history = self.user_vectors(users, histories)
        values, offsets, _ = _excluded(histories, keeps_seen)
        return vectors, Bags(values, np.append(offsets[:-1][has_history], len(values))), has_history

    def search(self, queries: Float32s, excluded: Bags, choice: Choice) -> TopLists:
        if choice.index and choice.among is None:
            return choice.index.search(queries, choice.k, excluded)
        if self.device.type == "cpu":
            return search(queries, self.item_vectors, choice.k, excluded, choice.among)
        return self._on_device.search(queries, choice.k, excluded, choice.among)

    @cached_property
    def _on_device(self) -> DeviceSearch:
        return DeviceSearch(self.item_vectors, self.device)

    def top(self, users: Int64s, histories: Bags, choice: Choice) -> tuple[TopLists, Mask]:
        """The mask marks users with no history, who get popular items."""
        vectors, seen, has_history = self.queries(users, histories, choice.keeps_seen)
        found = self.search(vectors, seen, choice)
        if has_history.all():
            return found, ~has_history
        popular = self.popular(Bags(np.empty(0, np.int64), np.zeros(2, np.int64)), choice)
        lists = TopLists(*(own.repeat(len(users), axis=0) for own in popular))  # type: ignore[arg-type]
        lists.places[has_history], lists.scores[has_history] = found
        return lists, ~has_history

    def popular(self, histories: Bags, choice: Choice) -> TopLists:
        """An item's score is then its share of all events."""
        seen, ranked = _excluded(histories, choice.keeps_seen), self._by_popularity
        if choice.among is not None:
            ranked = choice.among[(-self.popularity[choice.among]).argsort(kind="stable")]
        enough = np.sort(ranked[: choice.k + np.diff(seen.offsets).max(initial=0)])
        ones = np.ones((len(seen.offsets) - 1, 1), np.float32)
        return search(ones, self._shares, choice.k, seen, enough)

    @cached_property
    def _by_popularity(self) -> Int64s:
        return (-self.popularity).argsort(kind="stable")

    @cached_property
    def _shares(self) -> Float32s:
        return np.asarray(self.popularity[:, None] / max(self.popularity.sum(), 1), np.float32)


class Comparison:
    """The model's lists beside the most popular items, for the same users."""

    def __init__(self, items: Vocabulary, cutoffs: Sequence[int], choice: Choice) -> None:
        self.model, self.popularity = (ListMetrics(cutoffs, items.ids) for _ in range(2))
        self._choice, self.without_history = choice, 0

    def add(self, retriever: Retriever, users: Int64s, histories: Bags, wanted: Bags) -> None:
        """Both are bags of ids."""
        histories = retriever.known(histories)
        lists, are_popular = retriever.top(users, histories, self._choice)
        self.model.add(lists.places, wanted)
        self.popularity.add(retriever.popular(histories, self._choice).places, wanted)
        self.without_history += int(are_popular.sum())

    def merge(self, other: "Comparison") -> None:
        self.model.merge(other.model)
        self.popularity.merge(other.popularity)
        self.without_history += other.without_history

    def result(self) -> dict[str, object]:
        return {**self.model.result(), "popularity": self.popularity.result()}

    def summary(self) -> list[str]:
        own, others = self.model.result(), self.popularity.result()
        titles = {f"{name}@{self._choice.k}": LIST_TITLES[name] for name in ("hit_rate", "ndcg")}
        return [
            f"{title}@{self._choice.k} {own[key]:.4f} (popularity {others[key]:.4f})"
            for key, title in titles.items()
        ]


def _excluded(histories: Bags, keeps_seen: bool) -> Bags:
    if keeps_seen:
        return Bags(histories.values[:0], np.zeros_like(histories.offsets))
    return bags.distinct(histories)


def _finite(vectors: torch.Tensor) -> Float32s:
    if not np.isfinite(values := vectors.cpu().numpy()).all():
        raise NonFiniteGradientError(
            "A vector is not finite. Check the run for damage with `longtail inspect --verify`."
        )
    return values
