import numpy as np
import pytest
import torch

from longtail.data.schema.rows import Bags
from longtail.serving import device_search


@pytest.mark.parametrize("room", [1 << 30, 0], ids=["kept", "sent in blocks"])
@pytest.mark.parametrize("among", [None, np.arange(3, 50, 4)])
@pytest.mark.parametrize("k", [5, 60])
def test_lists_are_those_of_a_plain_sort(counting, monkeypatch, room, among, k):
    """Whole numbers, so that scores are exact and many are equal."""
    for name, value in {"_QUERIES": 4, "_SCORES": 32, "device_memory": lambda _: room}.items():
        monkeypatch.setattr(device_search, name, value)
    rng = np.random.default_rng(0)
    queries, items = (rng.integers(-2, 3, (rows, 3)).astype(np.float32) for rows in (9, 50))
    seen = rng.random((9, 50)) < np.linspace(0, 1, 9)[:, None]
    excluded = Bags(seen.nonzero()[1], np.append(0, seen.sum(1).cumsum()))
    searcher = device_search.DeviceSearch(items, torch.device("cuda"))
    with counting() as waits:
        lists = searcher.search(queries, k, excluded, among)
    assert len(waits) == 1, waits

    allowed = np.arange(50) if among is None else among
    scores = np.where(seen, -np.inf, queries @ items.T)[:, allowed]
    order = (-scores).argsort(axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, 1)
    assert lists.scores.dtype == np.float32
    assert np.array_equal(lists.scores, best)
    assert np.array_equal(lists.places, np.where(np.isfinite(best), allowed[order], -1))
