"""Approximate search by faiss: some cells of the items are scanned in codes of 2 bits a value,
and the best of those are scored exactly."""

import math
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from longtail.core.errors import InputError
from longtail.data.events.bags import spans
from longtail.data.schema.rows import Bags, Float32s, Int64s
from longtail.serving.search import TopLists, best_of, search

Sample = Callable[[], tuple[Float32s, Bags]]

_FEWEST_ITEMS = 20_000  # Below this, exact search is over before an index is built.
_WANTED_SHARE = 0.97  # of the exact lists, on a sample, so that all have 0.95
_ROWS_A_CELL, _ROWS_AT_ONCE = 40, 1 << 16
_SAMPLED_QUERIES, _MOST_CANDIDATES = 512, 1 << 22


def index_of(items: Float32s, sample: Sample) -> "ApproximateIndex | None":
    if not find_spec("faiss"):
        raise InputError("Approximate search needs faiss. Run: pip install faiss-cpu")
    return ApproximateIndex(items, sample) if len(items) >= _FEWEST_ITEMS else None


def sampled_rows(count: int) -> Int64s:
    return np.random.default_rng(0).choice(count, min(count, _SAMPLED_QUERIES), replace=False)


class ApproximateIndex:
    """`sample` gives queries as `search` will get them. For each `k` it finds the least effort that
    serves those, and where none is cheaper than exact search, that is used."""

    def __init__(self, items: Float32s, sample: Sample) -> None:
        faiss, self._items, self._sample = _faiss(), items, sample
        self._cells, width = round(math.sqrt(len(items))), _even(items[:1]).shape[1]
        layout = f"IVF{self._cells},PQ{width // 2}x4fsr"
        self._index = faiss.index_factory(width, layout, faiss.METRIC_INNER_PRODUCT)
        rows = np.random.default_rng(0).choice(len(items), _ROWS_A_CELL * self._cells)
        self._index.train(_even(items[np.sort(rows)]))
        for start in range(0, len(items), _ROWS_AT_ONCE):
            self._index.add(_even(items[start : start + _ROWS_AT_ONCE]))
        self._efforts: dict[int, tuple[int, int] | None] = {}

    def search(self, queries: Float32s, k: int, excluded: Bags) -> TopLists:
        if k not in self._efforts:
            self._efforts[k] = self._least_effort(k)
        if (effort := self._efforts[k]) is None:
            return search(queries, self._items, k, excluded)
        lists = self._searched(queries, k, excluded, *effort)
        # Such as those of a user who has met all the candidates.
        if len(short := np.flatnonzero(lists.places[:, -1] < 0)):
            own = spans(excluded.values, excluded.offsets[short], excluded.offsets[short + 1])
            lists.places[short], lists.scores[short] = search(queries[short], self._items, k, own)
        return lists

    def _least_effort(self, k: int) -> tuple[int, int] | None:
        """The cells to scan, and the candidates to score."""
        queries, excluded = self._sample()
        exact = search(queries, self._items, k, excluded).scores[:, -1:]
        seen = int(np.quantile(np.diff(excluded.offsets), 0.9))
        for level in range(64):
            cells, candidates = math.ceil(4 * 1.5**level), seen + math.ceil(4 * k * 1.25**level)
            if cells > self._cells / 2 or candidates > len(self._items) / 50:
                break
            found = self._searched(queries, k, excluded, cells, candidates).scores
            if np.mean(found >= exact - 1e-6) >= _WANTED_SHARE:
                return cells, candidates
        return None

    def _searched(
        self, queries: Float32s, k: int, excluded: Bags, cells: int, candidates: int
    ) -> TopLists:
        settings, parts = _faiss().SearchParametersIVF(nprobe=cells), []
        for start in range(0, max(len(queries), 1), size := _MOST_CANDIDATES // candidates + 1):
            own = queries[start : start + size]
            places = self._index.search(_even(own), candidates, params=settings)[1]
            parts.append(
                best_of(
                    own, self._items, places, k, excluded._replace(offsets=excluded.offsets[start:])
                )
            )
        return TopLists(*map(np.concatenate, zip(*parts, strict=True)))


def _faiss() -> Any:
    """On macOS faiss brings a second copy of torch's OpenMP runtime, which aborts on finding the
    first, and whose worker threads crash. So it gets none, which each calling thread must say."""
    if sys.platform == "darwin":
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
        import_module("faiss").omp_set_num_threads(1)
    return import_module("faiss")


def _even(rows: Float32s) -> Float32s:
    """A code stands for two values."""
    return np.pad(rows, ((0, 0), (0, rows.shape[1] % 2)))
