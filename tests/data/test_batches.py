import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.data.ahead import ahead
from longtail.data.feed.batches import Batcher
from longtail.data.feed.hashing import checksum
from longtail.data.feed.id_counts import DistinctCount
from longtail.data.feed.spool import Spool, SpoolWriter
from longtail.data.schema.columns import Column, Scaling, Schema
from longtail.data.schema.rows import Bags, EncodedRows, RecordLayout
from longtail.data.schema.scaling import Scaler, with_scaling

ROWS, WINDOW = 200_000, 1 << 18
CHANCES = 0.3, 0.3, 0.02, 0.02, 0.36  # so that some rows' ids all fit in 32 bits
USERS = Schema((Column("user", "id"),))


def numbered(count):
    no_numbers, labels = np.empty((0, count), np.float32), np.zeros(count, np.float32)
    return EncodedRows.pack(RecordLayout.of(USERS), np.arange(count)[None], no_numbers, [], labels)


def epochs(folder, cut, seeds):
    rows = numbered(ROWS)
    with closing(Spool(folder, rows.layout)) as spool:
        writer = SpoolWriter(spool, np.random.default_rng(0), WINDOW)
        for start in range(0, ROWS, cut):
            writer.add(rows[start : start + cut])
        chunks, rngs = writer.take(), map(np.random.default_rng, seeds)
        assert not list(folder.iterdir())
        return [[window.bags().values for window in spool.windows(chunks, rng)] for rng in rngs]


def test_an_epoch_gives_each_row_once_in_bounded_windows_that_are_fair_samples(tmp_path):
    first, second = epochs(tmp_path, 7001, [1, 2])
    for windows in (first, second):
        assert np.array_equal(np.sort(np.concatenate(windows)), np.arange(ROWS))
        assert max(window.nbytes for window in windows) <= WINDOW // 2
        # Were the input sorted by label, every batch would still be about half positive.
        shares = (np.concatenate(windows) < ROWS // 2).reshape(-1, 1000).mean(axis=1)
        assert np.abs(shares - 0.5).max() < 0.08
    assert not np.array_equal(first[0], second[0])


def test_the_order_does_not_depend_on_how_the_input_was_cut(tmp_path):
    (small,), (large,) = epochs(tmp_path, 999, [1]), epochs(tmp_path, ROWS, [1])
    assert np.array_equal(np.concatenate(small), np.concatenate(large))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    roles=st.lists(st.sampled_from(["id", "number", "list", "weighted"]), min_size=1, max_size=5),
    count=st.integers(1, 90),
    size=st.integers(1, 70),
)
def test_batches_hold_each_rows_values_after_the_spool(tmp_path_factory, roles, count, size):
    rng, scaling = np.random.default_rng(count), Scaling(0, 1, (2.5,))
    schema = Schema(tuple(Column(str(i), r, scaling=scaling) for i, r in enumerate(roles)))
    singles, numbers, lists, expected = [], [], [], []  # by feature and row: ids, and weights
    for role in roles:
        lengths = (
            rng.integers(0, 12, count) if role in ("list", "weighted") else np.ones(count, int)
        )
        ids, offsets = rng.integers(-(2**63), 2**63, lengths.sum()), np.cumsum([0, *lengths])
        narrow = rng.choice([-(2**31), 2**31 - 1, 2**31, -(2**31) - 1, 7], len(ids), p=CHANCES)
        ids = np.where(rng.random(len(ids)) < 0.95, narrow, ids)
        weights = rng.normal(size=len(ids)).astype("f4") if role == "weighted" else None
        if role == "number":
            numbers.append(rng.integers(0, 6, count))
            ids = (numbers[-1] > 2).astype(int)
        elif role == "id":
            singles.append(ids)
        else:
            lists.append(Bags(ids, offsets, weights))
        factors = np.ones(len(ids)) if weights is None else weights
        expected.append([np.split(own, offsets[1:-1]) for own in (ids, factors)])
    singles, numbers = np.array(singles, "i8"), np.array(numbers, "f4").reshape(-1, count)
    labels = np.arange(count, dtype=np.float32)
    rows = EncodedRows.pack(
        RecordLayout.of(schema), singles.reshape(-1, count), numbers, lists, labels
    )
    with closing(Spool(tmp_path_factory.getbasetemp(), rows.layout)) as spool:
        writer = SpoolWriter(spool, rng, 2000)
        writer.add(rows)
        made = list(Batcher(schema, None).batches(spool.windows(writer.take(), rng), size))
    assert [len(batch) for batch in made] == [min(size, count - at) for at in range(0, count, size)]
    assert sorted(label for batch in made for label in batch.labels.tolist()) == labels.tolist()
    for batch in made:
        own = batch.labels.long().tolist()
        bags = [bag.tolist() for bag in batch.ids.values.tensor_split(batch.ids.offsets[1:-1])]
        assert bags == [ids[row].tolist() for ids, _ in expected for row in own]
        np.testing.assert_allclose(batch.numbers, np.log1p(numbers.T[own]), rtol=1e-6)
        if "weighted" in roles:
            factors = np.concatenate([factors[row] for _, factors in expected for row in own])
            assert batch.ids.weights.tolist() == factors.tolist()


def test_the_checksum_notices_any_bit_and_the_order():
    words = np.arange(40)
    flipped = [words ^ (np.arange(40) == at) << bit for at in (0, 39) for bit in range(64)]
    others = [words, words[::-1].copy(), words[:-1], *flipped]
    assert len({checksum(each, 0) for each in others} | {checksum(words, 1)}) == len(others) + 1


def scaling_of(numbers):
    return Scaler(with_scaling(Schema((Column("x", "number"),)), numbers[None]))


def binned(numbers, scaler):
    scaler.write_bins(numbers[None], bins := np.empty(len(numbers), np.int64), np.zeros(1, int))
    return bins


def standardized(numbers, scaler):
    return scaler.standardized(numbers[None])[0]


def test_neighbouring_floats_are_binned_by_their_exact_edges():
    numbers = (np.arange(40, dtype=np.int32) + 0x3F800000).view(np.float32)
    assert binned(numbers, scaling_of(numbers)).tolist() == list(range(40))


def test_few_values_have_a_bin_each_and_missing_ones_the_last():
    numbers = np.array([5, -1, 5, 0.25, np.nan], np.float32)
    scaling = scaling_of(numbers)
    assert binned(numbers, scaling).tolist() == [2, 0, 2, 1, 3]
    scaled = standardized(numbers, scaling)
    assert (scaled[:4].mean(), scaled[:4].std(), scaled[4]) == pytest.approx((0, 1, 0), abs=1e-6)
    assert standardized(np.array([3e38], np.float32), scaling) == 8


def test_a_common_value_does_not_swallow_the_quantiles():
    rng = np.random.default_rng(0)
    numbers = np.where(rng.random(64_000) < 0.9, 0, rng.lognormal(size=64_000)).astype(np.float32)
    counts = np.bincount(binned(numbers, scaling_of(numbers)))
    assert counts[0] == (numbers == 0).sum()
    assert len(counts) == 65
    assert counts[1:].max() - counts[1:].min() <= 2


def test_working_ahead_passes_errors_on_and_ends_its_thread():
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(ahead((1 / n for n in (1, 0)), 2))
    with closing(ahead(range(10**9), 2)) as items:
        assert [next(items), next(items)] == [0, 1]
    assert threading.active_count() == threads


@pytest.mark.parametrize(("size", "ranks"), [(4, 1), (4, 2), (7, 3), (2, 3), (11, 2), (100, 4)])
@pytest.mark.parametrize("skipped", [0, 1, 3])
def test_ranks_share_each_batch_and_get_as_many(size, ranks, skipped):
    rows, batcher = numbered(23), Batcher(USERS, None)
    windows = [rows[:9], rows[9:10], rows[10:]]
    by_rank = [
        batcher.batches(windows, size, rank=rank, ranks=ranks, skipped=skipped)
        for rank in range(ranks)
    ]
    steps = list(zip(*by_rank, strict=True))
    joined = [sorted(id_ for part in step for id_ in part.ids.values.tolist()) for step in steps]
    assert joined == [list(range(at, min(at + size, 23))) for at in range(skipped * size, 23, size)]
    assert all(np.ptp([len(part) for part in step]) <= 1 for step in steps)


@pytest.mark.parametrize(("count", "error"), [(0, 0), (16_383, 0), (300_000, 0.03)])
def test_distinct_ids_are_counted_exactly_or_closely(count, error):
    counter, ids = DistinctCount(), np.arange(count) * 2**32 - 7
    for part in np.array_split(np.concatenate([ids, ids[::3]]), 9):
        counter.add(part)
    assert counter.estimate() == pytest.approx(count, rel=error)
