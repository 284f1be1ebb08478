"""Histories, batches, search and metrics, each against plain Python."""

import math
import uuid
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.core.progress import Progress
from longtail.data.events import bags
from longtail.data.events.batches import EventBatcher, Sampling
from longtail.data.events.split import read_split
from longtail.data.events.towers import TowerBatcher
from longtail.data.schema.rows import Bags
from longtail.serving import approximate, search
from longtail.tasks.top_lists import ListMetrics
from longtail.training import Config
from longtail.training.recommending import event_input


def as_bags(lists):
    values = np.array([own for each in lists for own in each], np.int64)
    return Bags(values, np.cumsum([0, *map(len, lists)]))


def as_lists(given):
    return [own.tolist() for own in np.split(given.values, given.offsets[1:-1])]


@pytest.fixture
def split(tmp_path):
    def read(table, **settings):
        pq.write_table(table, path := tmp_path / "log.parquet")
        config = Config(files=[path], user="u", item="i", **settings)
        return read_split(event_input(config), tmp_path, Progress())[0]

    return read


@pytest.fixture
def events():
    """Times in nanoseconds, which a float would merge. Every event has an item of its own."""
    rng = np.random.default_rng(0)
    users = rng.zipf(1.5, 400) % 30 * 7 - 50
    return pa.table({"u": users, "i": np.arange(400), "t": 17 * 10**17 + rng.permutation(400)})


def in_order(events):
    rows = sorted(events.to_pylist(), key=lambda row: row["t"])
    users = sorted({row["u"] for row in rows})
    return [[row["i"] for row in rows if row["u"] == user] for user in users]


def test_histories_are_the_same_in_any_order_and_in_pieces(split, events, monkeypatch):
    monkeypatch.setattr(bags, "EVENTS_AT_ONCE", 23)
    assert as_lists(split(events, order_by="t").log.histories) == in_order(events)
    tied = events.set_column(2, "t", pa.array(events["t"].to_numpy() % 3))
    for settings in ({}, {"order_by": "t"}):
        first, second = (split(own, **settings) for own in (tied, tied[::-1]))
        assert as_lists(first.log.histories) == as_lists(second.log.histories)
        assert as_lists(first.wanted) == as_lists(second.wanted)


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({}, lambda own, times: own[1:][-1:]),
        ({"valid_fraction": 0}, lambda own, times: []),
        ({"valid_after": 17 * 10**17 + 349}, lambda own, times: [i for i in own if times[i] > 349]),
        ({"valid_last": True}, lambda own, times: [i for i in own if times[i] >= 360]),
    ],
)
@pytest.mark.parametrize("is_ordered", [True, False])
def test_an_epoch_asks_for_each_kept_event_once_and_has_no_other(
    split, events, settings, held, is_ordered
):
    found, times = split(events, order_by="t", **settings), events["t"].to_numpy() - 17 * 10**17
    kept = [own[: len(own) - len(held(own, times))] for own in in_order(events)]
    assert as_lists(found.wanted) in (
        [
            held(own, times)
            for own, rest in zip(in_order(events), kept, strict=True)
            if 0 < len(rest) < len(own)
        ],
        [[]] * (not found.judged.size),
    )
    sampling = Sampling(is_ordered=is_ordered, length=5, batch_size=16, negatives=9)
    towers = TowerBatcher.pair(found.joined, None)
    batcher = EventBatcher(found.log, found.firsts, found.kept, towers, sampling)
    asked, offered = Counter(), set()
    for rank in range(3):
        for batch, _ in batcher.epoch(0, 1, 0, rank, 3):
            items, histories = batch.items.ids.values, batch.histories
            offered.update(items.tolist())
            assert (histories.offsets.diff() <= 5).all()
            targets = items[batch.targets.events].tolist()
            before = items[histories.events[batch.asked[batch.targets.owners]]].tolist()
            asked.update(zip(before, targets, strict=True) if is_ordered else targets)
    expected = [pairwise(own) if is_ordered else own for own in kept]
    assert asked == Counter(each for own in expected for each in own)
    assert offered <= {item for own in kept for item in own}


def test_corrected_candidates_count_as_the_whole_catalogue_does(split):
    rng = np.random.default_rng(0)
    table = pa.table({"u": np.arange(6000) // 2, "i": rng.zipf(1.3, 6000) % 500})
    found = split(table, valid_fraction=0)
    sampling = Sampling(is_ordered=False, length=5, batch_size=100, negatives=50)
    towers = TowerBatcher.pair(found.joined, None)
    batches = EventBatcher(found.log, found.firsts, found.kept, towers, sampling).epoch(0, 1, 0)
    counts = [batch.corrections.exp().sum() for batch, _ in batches]
    assert np.mean(counts) == pytest.approx(len(found.log.items), rel=0.02)


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([7, -3, 100], pa.int8()),
        pa.array([7, 2**64 - 1, 2**63], pa.uint64()),
        pa.array(["007", "7", "Zoë =1"]),
        pa.array(["1", "2", "3"]),
        pa.array([b"\xff\x00", b"\x00", b" \x01"]),
        pa.array([uuid.UUID(int=n << 100 | 255).bytes for n in range(3)], pa.uuid()),
    ],
)
def test_ids_come_back_as_they_were_given(split, ids):
    log = split(pa.table({"u": ids, "i": ids[::-1]})).log
    for vocabulary in (log.users, log.items):
        spelt = vocabulary.spelt(np.arange(3))
        assert (spelt.type, set(spelt.to_pylist())) == (ids.type, set(ids.to_pylist()))


@pytest.mark.parametrize("k", [1, 7, 500])
@pytest.mark.parametrize("is_narrowed", [False, True])
def test_search_is_a_sort_of_all_the_scores(k, is_narrowed, monkeypatch):
    monkeypatch.setattr(search, "_QUERIES", 4)
    monkeypatch.setattr(search, "_SCORES", 600)
    rng = np.random.default_rng(k)
    queries, items = (rng.integers(-3, 4, (n, 5)).astype(np.float32) for n in (9, 333))  # with ties
    seen = [sorted(set(rng.integers(333, size=40 * at))) for at in range(9)]
    among = np.flatnonzero(rng.random(333) < (0.5 if is_narrowed else 1))
    found = search.search(queries, items, k, as_bags(seen), among if is_narrowed else None)
    for query, own, places, scores in zip(queries, seen, *found, strict=True):
        best = sorted(set(among) - set(own), key=lambda at: (-query @ items[at], at))[:k]
        assert places.tolist() == best + [-1] * (min(k, len(among)) - len(best))
        assert scores[: len(best)].tolist() == (items[best] @ query).tolist()


def test_the_approximate_index_finds_nearly_all_and_nothing_that_is_left_out():
    pytest.importorskip("faiss")
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((50, 31))
    items, queries = (
        (centres[rng.integers(50, size=n)] + rng.standard_normal((n, 31)) / 2).astype(np.float32)
        for n in (20_000, 400)
    )
    items /= np.linalg.norm(items, axis=1, keepdims=True)
    nearest = search.search(queries, items, 600, as_bags([[]] * 400)).places
    seen = [sorted(own[: 3 if at else 600]) for at, own in enumerate(nearest)]
    index = approximate.index_of(items, lambda: (queries[200:], as_bags(seen[200:])))
    found = index.search(queries[:200], 10, as_bags(seen[:200])).places
    exact = search.search(queries[:200], items, 10, as_bags(seen[:200])).places
    assert 0.95 <= (found[:, :, None] == exact[:, None]).any(2).mean() < 1
    assert found[0].tolist() == exact[0].tolist()
    assert not any(set(own) & set(met) for own, met in zip(found, seen, strict=False))


def test_list_metrics_are_their_definitions():
    rng, ids = np.random.default_rng(0), np.arange(40) * 3
    lists = [rng.permutation(40)[: rng.integers(9)].tolist() for _ in range(30)]
    wanted = [rng.integers(45, size=rng.integers(1, 12)).tolist() for _ in lists]
    metrics = ListMetrics([3, 8, 50], ids)
    for part in (slice(7), slice(7, None)):
        places = np.array([own + [-1] * (8 - len(own)) for own in lists[part]])
        metrics.add(places, as_bags([[3 * at for at in own] for own in wanted[part]]))
    expected = {}
    for k in (3, 8, 50):
        pairs = [(own[:k], set(good)) for own, good in zip(lists, wanted, strict=True)]
        expected[f"hit_rate@{k}"] = np.mean([bool(good & set(own)) for own, good in pairs])
        expected[f"recall@{k}"] = np.mean([len(good & set(own)) / len(good) for own, good in pairs])
        expected[f"ndcg@{k}"] = np.mean(
            [
                sum((item in good) / math.log2(at + 2) for at, item in enumerate(own))
                / sum(1 / math.log2(at + 2) for at in range(min(k, len(good))))
                for own, good in pairs
            ]
        )
        expected[f"coverage@{k}"] = len({item for own, _ in pairs for item in own}) / 40
    assert metrics.result() == pytest.approx(expected)
