"""Hit rate, recall, NDCG and coverage of users' top lists."""

from collections.abc import Sequence

import numpy as np

from longtail.data.events import bags
from longtail.data.schema.rows import Bags, Int64s
from longtail.tasks import LIST_TITLES


class ListMetrics:
    """Means over users. A wanted item counts once, however often its user met it."""

    def __init__(self, cutoffs: Sequence[int], item_ids: Int64s) -> None:
        self._cutoffs, self._item_ids, self.users = sorted(set(cutoffs)), item_ids, 0
        self._sums = np.zeros((len(self._cutoffs), 3))
        self._best_ranks = np.full(len(item_ids), np.iinfo(np.int32).max, np.int32)

    def add(self, places: Int64s, wanted: Bags) -> None:
        """`places` are `[users, k]`, with -1 after a short list. No bag of wanted ids is empty."""
        wanted, (users, k), is_listed = bags.distinct(wanted), places.shape, places >= 0
        listed = Bags(self._item_ids[places.ravel()], np.arange(users + 1) * k)
        hits = bags.are_in(listed, wanted).reshape(users, k) & is_listed
        counts, gains = (
            np.diff(wanted.offsets),
            1 / np.log2(np.arange(max(k, len(wanted.values))) + 2),
        )
        for sums, cutoff in zip(self._sums, self._cutoffs, strict=True):
            own, ideal = hits[:, :cutoff], gains.cumsum()[np.minimum(counts, cutoff) - 1]
            found, gained = own.sum(1), (own * gains[: own.shape[1]]).sum(1)
            sums += np.count_nonzero(found), (found / counts).sum(), (gained / ideal).sum()
        ranks = np.nonzero(is_listed)[1].astype(np.int32)
        np.minimum.at(self._best_ranks, places[is_listed], ranks)
        self.users += users

    def merge(self, other: "ListMetrics") -> None:
        self._sums, self.users = self._sums + other._sums, self.users + other.users
        self._best_ranks = np.minimum(self._best_ranks, other._best_ranks)

    def result(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for sums, cutoff in zip(self._sums, self._cutoffs, strict=True):
            own = *sums / self.users, np.mean(self._best_ranks < cutoff)
            names = (f"{name}@{cutoff}" for name in LIST_TITLES)
            figures |= dict(zip(names, map(float, own), strict=True))
        return figures
