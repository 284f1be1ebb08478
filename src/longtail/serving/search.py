"""The items whose vectors have the largest dot products with each query, in bounded memory."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from longtail.core.products import dot_products
from longtail.data.compiling import inlined, kernel
from longtail.data.intrinsics import prefetch
from longtail.data.schema.rows import Bags, Float32s, Int64s

_QUERIES, _SCORES = 512, 1 << 19  # in a block
_STRETCH = 64  # of scores, which one pass in vectors nearly always rules out


class TopLists(NamedTuple):
    """`[queries, k]`, the best first. A short list ends in place -1."""

    places: Int64s
    scores: Float32s


def search(
    queries: Float32s, items: Float32s, k: int, excluded: Bags, among: Int64s | None = None
) -> TopLists:
    """`excluded` has each query's places in ascending order, and `among` all that may be listed.

    `items` may be mapped from disk. Of equal scores, the lower place wins.
    """
    count = len(items if among is None else among)
    places, scores = _empty(len(queries), min(k, count))
    size = max(_SCORES // max(min(len(queries), _QUERIES), items.shape[1]), 1)
    for start in range(0, count, size):
        stop = min(start + size, count)
        own = np.arange(start, stop) if among is None else among[start:stop]
        block = torch.from_numpy(items[start:stop] if among is None else items[own])
        for first in range(0, len(queries), _QUERIES):
            rows = slice(first, first + _QUERIES)
            found = dot_products(torch.from_numpy(queries[rows]), block).numpy()
            _keep_best(
                found, own, excluded.values, excluded.offsets[first:], places[rows], scores[rows]
            )
    return _ranked(places, scores)


def best_of(
    queries: Float32s, items: Float32s, candidates: Int64s, k: int, excluded: Bags
) -> TopLists:
    """As `search`, among a row of places for each query, in which -1 is none."""
    lists = _empty(len(queries), k)
    _score(queries, items, candidates, excluded.values, excluded.offsets, *lists)
    return _ranked(*lists)


def _empty(queries: int, k: int) -> TopLists:
    return TopLists(np.full((queries, k), -1, np.int64), np.full((queries, k), -np.inf, np.float32))


def _ranked(places: Int64s, scores: Float32s) -> TopLists:
    order = np.lexsort((places, -scores))
    return TopLists(np.take_along_axis(places, order, 1), np.take_along_axis(scores, order, 1))


@kernel
def _keep_best(
    found: Any, columns: Any, excluded: Any, offsets: Any, places: Any, scores: Any
) -> None:
    """Each row of `places` and `scores` is a heap, with its worst first."""
    for row in range(len(found)):
        own, heap = found[row], scores[row]
        for start in range(0, len(own), _STRETCH):
            stretch, worst, better = own[start : start + _STRETCH], heap[0], np.int32(0)
            for at in range(len(stretch)):
                better |= np.int32(stretch[at] > worst)
            for at in range(len(stretch) * better):
                place = columns[start + at]
                if stretch[at] > heap[0] and not _has(
                    excluded, offsets[row], offsets[row + 1], place
                ):
                    _replace_worst(heap, places[row], stretch[at], place)


@partial(kernel, fastmath={"reassoc"})
def _score(
    queries: Any, items: Any, candidates: Any, excluded: Any, offsets: Any, places: Any, scores: Any
) -> None:
    for row in range(len(queries)):
        query, own = queries[row], candidates[row]
        for at, place in enumerate(own):
            for column in range(0, len(query), 16):
                prefetch(items, own[min(at + 4, len(own) - 1)] * len(query) + column)
            item, score = items[max(place, 0)], np.float32(0)
            for column in range(len(query)):
                score += query[column] * item[column]
            is_better = place >= 0 and _is_worse(scores[row, 0], places[row, 0], score, place)
            if is_better and not _has(excluded, offsets[row], offsets[row + 1], place):
                _replace_worst(scores[row], places[row], score, place)


@kernel
def _has(values: Any, low: int, high: int, value: int) -> bool:
    stop = high
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return bool(low < stop and values[low] == value)


@inlined
def _is_worse(score: Any, place: int, other_score: Any, other_place: int) -> bool:
    return bool(score < other_score or (score == other_score and place > other_place))


@kernel
def _replace_worst(scores: Any, places: Any, score: Any, place: int) -> None:
    at = 0
    while 2 * at + 1 < len(scores):
        child, other = 2 * at + 1, min(2 * at + 2, len(scores) - 1)
        if _is_worse(scores[other], places[other], scores[child], places[child]):
            child = other
        if not _is_worse(scores[child], places[child], score, place):
            break
        scores[at], places[at], at = scores[child], places[child], child
    scores[at], places[at] = score, place
