import threading
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from longtail.data.ahead import ahead
from longtail.data.batches import batches, shared_batches
from longtail.data.distinct import DistinctCount
from longtail.data.scaling import binned, standardized, with_scaling
from longtail.data.schema import Column, Schema
from longtail.data.spool import Spool

ROWS, WINDOW = 200_000, 1 << 17


def epochs(folder, cut, seeds):
    rows = pa.record_batch({"row": np.arange(ROWS)})
    with closing(Spool(folder, np.random.default_rng(0), WINDOW)) as spool:
        for start in range(0, ROWS, cut):
            spool.add(rows[start : start + cut])
        spool.finish()
        assert not list(folder.iterdir())
        rngs = map(np.random.default_rng, seeds)
        return [[window["row"].to_numpy() for window in spool.windows(rng)] for rng in rngs]


def test_an_epoch_gives_each_row_once_in_bounded_windows_that_are_fair_samples(tmp_path):
    first, second = epochs(tmp_path, 7001, [1, 2])
    for windows in (first, second):
        assert np.array_equal(np.sort(np.concatenate(windows)), np.arange(ROWS))
        assert max(window.nbytes for window in windows) <= WINDOW
        # Were the input sorted by label, every batch would still be about half positive.
        shares = (np.concatenate(windows) < ROWS // 2).reshape(-1, 1000).mean(axis=1)
        assert np.abs(shares - 0.5).max() < 0.08
    assert not np.array_equal(first[0], second[0])


def test_the_order_does_not_depend_on_how_the_input_was_cut(tmp_path):
    (small,), (large,) = epochs(tmp_path, 999, [1]), epochs(tmp_path, ROWS, [1])
    assert np.array_equal(np.concatenate(small), np.concatenate(large))


@pytest.mark.parametrize("size", [1, 4, 7, 100])
def test_batches_hold_each_rows_ids_across_windows(size):
    lists = [list(range(row % 4)) for row in range(23)]
    columns = {"f0": np.arange(23), "f1": pa.array(lists, pa.large_list(pa.int64()))}
    rows = pa.record_batch(columns | {"label": np.arange(23, dtype=np.float32)})
    schema = Schema((Column("user", "id"), Column("tags", "list")), None)
    made = list(batches([rows[:9], rows[9:10], rows[10:]], schema, size, None))
    assert [len(batch) for batch in made] == [min(size, 23 - at) for at in range(0, 23, size)]
    for batch in made:
        bags = [bag.tolist() for bag in batch.ids.values.tensor_split(batch.ids.offsets[1:-1])]
        own = batch.labels.long().tolist()
        assert bags == [[row] for row in own] + [lists[row] for row in own]


def scaling_of(numbers):
    schema = Schema((Column("x", "number"),), None)
    return with_scaling(schema, pa.record_batch({"f0": numbers})).columns[0].scaling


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
    rows = pa.record_batch({"f0": np.arange(23), "label": np.zeros(23, np.float32)})
    windows, schema = [rows[:9], rows[9:10], rows[10:]], Schema((Column("user", "id"),), None)
    by_rank = [
        shared_batches(windows, schema, size, None, rank=rank, ranks=ranks, skipped=skipped)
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
