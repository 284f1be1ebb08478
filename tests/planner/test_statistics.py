import numpy as np
import pytest
import torch

from longtail import rules
from longtail.core.storage import HostMemory
from longtail.core.table import Table
from longtail.embeddings import Embeddings
from longtail.planner import Constraint, Topology, Workload, plan
from longtail.planner.popularity import Popularity
from tests.planner.problems import GB, MB, SGD, plan_one

TABLE = Table("t", 128, rows=1_000_000)


@pytest.mark.parametrize(
    ("sharding", "shard_dim", "shards", "hosts", "input_mb", "output_mb"),
    [
        ("replicated", None, 8, {2}, 0.5, 2),
        ("table_wise", None, 1, {1}, 4, 16),
        ("row_wise", None, 8, {2}, 0.5, 16),
        ("column_wise", 32, 4, {1, 2}, 4, 4),
        ("table_column_wise", 32, 4, {1}, 4, 4),
        ("table_row_wise", None, 4, {1}, 1, 16),
        ("grid", 64, 8, {2}, 1, 8),
    ],
)
def test_shards_have_torchrecs_statistics(sharding, shard_dim, shards, hosts, input_mb, output_mb):
    made = plan_one(TABLE, sharding, shard_dim)
    assert [(s.input_mb, s.output_mb) for s in made.shards] == [(input_mb, output_mb)] * shards
    holders = {shard.rank for shard in made.shards}
    assert len(holders) == shards
    assert len({rank // 4 for rank in holders}) in hosts
    assert (made.tables[0].input_mb, made.tables[0].output_mb) == (4, 16)

    table = made.table_stats()["t"]
    assert table.ranks == tuple(sorted(holders))
    assert (table.input_mb, table.output_mb) == (shards * input_mb, shards * output_mb)
    for rank, stats in enumerate(made.rank_stats()):
        held = rank in holders
        assert (stats.input_mb, stats.output_mb) == (held * input_mb, held * output_mb)
        assert (stats.device_bytes > 0) == held


@pytest.mark.parametrize(("output_dtype", "output_mb"), [(torch.float32, 16), (None, 8)])
def test_output_follows_the_workloads_dtype_or_the_tables(output_dtype, output_mb):
    table = Table("t", 128, rows=1_000_000, dtype=torch.bfloat16)
    made = plan_one(table, "table_wise", output_dtype=output_dtype, id_dtype=torch.int32)
    assert (made.shards[0].input_mb, made.shards[0].output_mb) == (2, output_mb)
    assert (made.tables[0].input_mb, made.tables[0].output_mb) == (2, output_mb)


def test_features_add_up_and_only_a_sequences_output_is_shared_by_rows():
    table = Table("t", 128, rows=1_000_000, features={"bag": "mean", "list": None})
    made = plan_one(table, "row_wise", ids_per_sample={"bag": 16, "list": 4})
    assert (made.tables[0].input_mb, made.tables[0].output_mb) == (4 + 1, 16 + 64)
    assert {(s.input_mb, s.output_mb) for s in made.shards} == {(5 / 8, 16 + 64 / 8)}


def test_three_rows_over_four_ranks_leave_an_empty_shard():
    made = plan_one(Table("t", 8, rows=3), "table_row_wise")
    assert [(s.part, s.rows, s.device_bytes) for s in made.shards] == [
        *((part, 1, 32) for part in range(3)),
        (3, 0, 0),
    ]
    assert [s.input_mb for s in made.shards] == pytest.approx([4 / 3, 4 / 3, 4 / 3, 0])


def test_each_column_shard_repeats_per_row_state_and_exchanges_its_sums():
    rule, table = rules.RowwiseAdagrad(lr=0.1), Table("t", 10, rows=1000)
    shards = plan_one(table, "column_wise", 4, rule=rule).shards
    assert [(s.first_column, s.columns, s.device_bytes) for s in shards] == [
        (0, 4, 20_000),
        (4, 4, 20_000),
        (8, 2, 12_000),
    ]
    # One float for each id that arrives, to each of the two other shards. Every rank's batch has
    # all of so small a table's ids, and sends each once.
    assert shards[0].sync_mb * MB == pytest.approx(8 * 1000 * 4 * 2, rel=0.01)
    large = plan_one(Table("t", 10, rows=10**6), "column_wise", 4, rule=rule).shards
    assert large[0].sync_mb * MB == 8 * 4096 * 16 * 4 * 2
    assert {s.sync_mb for s in plan_one(table, "column_wise", 4).shards} == {0}


def test_a_tables_own_rule_wins_and_a_frozen_table_holds_weights_only():
    tables = [
        Table("usual", 8, rows=100),
        Table("own", 8, rows=100, rule=rules.RowwiseAdagrad(lr=0.1)),
        Table("frozen", 8, rows=100, trainable=False),
    ]
    made = plan(tables, rules.Adam(lr=0.1), Topology(1, 1, "cpu", "1GB"), Workload(16))
    assert [shard.device_bytes for shard in made.shards] == [9600, 3600, 3200]
    assert [shard.update_ms > 0 for shard in made.shards] == [True, True, False]


@pytest.mark.parametrize("rule", [rules.Adam(lr=0.1), rules.PartialRowwiseAdam(lr=0.1)])
def test_estimated_bytes_equal_allocated_bytes_for_bfloat16_weights_and_float32_state(rule):
    table = Table("t", 10, rows=4091, dtype=torch.bfloat16)
    (shard,) = plan([table], rule, Topology(1, 1, "cpu", "1GB"), Workload(16)).shards
    with Embeddings([table], rule) as embeddings:
        assert shard.device_bytes == embeddings.stats()["t"].bytes


def test_estimated_bytes_equal_allocated_bytes_for_a_growing_table():
    table, rule = Table("t", 10, dtype=torch.bfloat16), rules.Adam(lr=0.1)
    workload = Workload(16, expected_ids={"t": 5000})
    (shard,) = plan([table], rule, Topology(1, 1, "cpu", "1GB"), workload).shards
    with Embeddings([table], rule) as embeddings:
        embeddings.write_rows("t", torch.arange(5000), torch.zeros(5000, 10))
        assert shard.device_bytes == embeddings.stats()["t"].bytes


@pytest.mark.parametrize("rows", [5000, None])
def test_estimated_bytes_equal_allocated_bytes_in_host_memory(rows):
    # Just room for 150 rows and their index.
    table = Table("t", 10, rows=rows, storage=HostMemory(cache=150 * 56 + 4096))
    workload = Workload(16, expected_ids={} if rows else {"t": 5000})
    (shard,) = plan([table], SGD, Topology(1, 1, "cuda", "1GB"), workload).shards
    with Embeddings([table], SGD) as embeddings:
        embeddings.write_rows("t", torch.arange(5000), torch.zeros(5000, 10))
        next(embeddings.local_shards()[0].scan(1))  # It sends the changed rows back first.
        assert shard.cache_bytes + shard.host_bytes == embeddings.stats()["t"].bytes


def test_usage_counts_are_part_of_a_row():
    tables = [Table("plain", 8), Table("tracked", 8, track_usage=True)]
    workload = Workload(16, expected_ids={"plain": 100, "tracked": 100})
    plain, tracked = plan(tables, SGD, Topology(1, 1, "cpu", "1GB"), workload).shards
    assert tracked.device_bytes - plain.device_bytes == 100 * 8


def test_the_host_tier_pays_for_its_slots_and_its_misses():
    topology = Topology(1, 1, "cuda", "40GB", host_bandwidth="10GB/s")
    (on_device,) = plan_one(TABLE, topology=topology).shards
    table = Table("t", 128, rows=1_000_000, storage=HostMemory(cache="64MB"))
    (shard,) = plan_one(table, topology=topology).shards
    # 2**18 cells of 16 bytes, and for each row 512 bytes and 16 of the cache's own.
    ids, cached = 4096 * 16, (64 * MB - 2**22) // 528
    fetched, host_ms = 512 * Popularity(10**6, 1.05).misses(ids, cached), 1e3 / (10 * GB)
    index_ms = ids * 24 * 1e3 / (20 * GB)
    more = shard.lookup_ms - on_device.lookup_ms, shard.update_ms - on_device.update_ms
    assert more == pytest.approx((index_ms + (12 * ids + fetched) * host_ms, fetched * host_ms))


def test_times_follow_the_documented_equations():
    topology = Topology(
        2,
        4,
        "cuda",
        "40GB",
        memory_bandwidth="1000GB/s",
        intra_host_bandwidth="100GB/s",
        inter_host_bandwidth="10GB/s",
    )
    made = plan_one(TABLE, "table_wise", topology=topology, skew=0)
    (shard,) = made.shards
    ids, lengths, output = 8 * 4096 * 16, 8 * 4096 * 4, 16 * MB
    distinct = 1e6 * (1 - (1 - 1e-6) ** ids)
    memory_ms, host_ms = 1e3 / (1000 * GB), 1e3 / (20 * GB)
    lookup_ms = 0.002 + (ids * 516 + output) * memory_ms
    assert shard.lookup_ms == pytest.approx(lookup_ms)
    update_ms = (ids * 528 + output + distinct * 1024) * memory_ms
    assert shard.update_ms == pytest.approx(update_ms, rel=1e-5)
    to_each = (ids * 8 + lengths + 2 * output) / 8
    assert shard.exchange_ms == pytest.approx(1e3 * to_each * (3 / (100 * GB) + 4 / (10 * GB)))
    own_ms = 4 * output / 8 * memory_ms + ids / 8 * 29 * host_ms
    assert made.tables[0].local_ms == pytest.approx(own_ms + 0.001 + 2 + 6 * (7 * 0.03 + 0.1))
    times = [stats.total_ms for stats in made.rank_stats()]
    assert made.step_ms == times[shard.rank]
    assert made.imbalance == pytest.approx(max(times) / np.mean(times))


def test_one_growing_table_sends_every_id_from_host_to_host():
    def exchange_ms(rows):
        tables, workload = [TABLE, Table("other", 8, rows=rows)], Workload(4096, {"t": 16})
        wishes = {"t": Constraint("table_wise")}
        made = plan(tables, SGD, Topology(2, 1, "cuda", "40GB"), workload, wishes)
        return made.table_stats()["t"].exchange_ms

    slower = 1e3 * 4096 * (16 * 8 + 4) * (1 / GB - 1 / (12 * GB))
    assert exchange_ms(None) - exchange_ms(100) == pytest.approx(slower)


def test_short_bags_cost_a_split_table_no_more_traffic_than_a_whole_one():
    def exchange_ms(sharding, ids):
        shards = plan_one(TABLE, sharding, ids_per_sample={"t": ids}).shards
        return sum(shard.exchange_ms for shard in shards)

    (output_mb,) = {s.output_mb for s in plan_one(TABLE, "row_wise", ids_per_sample={}).shards}
    assert output_mb == 16 / 8
    assert exchange_ms("row_wise", 1) == pytest.approx(exchange_ms("table_wise", 1))
    assert exchange_ms("row_wise", 16) > 3 * exchange_ms("table_wise", 16)


def test_one_rank_exchanges_nothing():
    made = plan([TABLE], SGD, Topology(1, 1, "cpu", "2GB"), Workload(512))
    assert made.rank_stats()[0].exchange_ms == 0
    assert made.imbalance == 1


@pytest.mark.parametrize("skew", [0, 0.7, 1.05, 1.4])
def test_distinct_rows_and_misses_match_a_simulated_cache(skew):
    rows, draws, cached = 100_000, 2000, 6000
    chances = np.arange(1, rows + 1) ** -float(skew)
    batches = np.random.default_rng(0).choice(rows, (200, draws), p=chances / chances.sum())
    last_used, distinct, misses = np.zeros(rows), [], []
    for step, batch in enumerate(batches):
        recent = np.argpartition(-last_used, cached)[:cached]
        ids = np.unique(batch)
        distinct.append(len(ids))
        misses.append(len(np.setdiff1d(ids, recent[last_used[recent] > 0])))
        last_used[batch] = 1 + step * draws + np.arange(draws)
    popularity = Popularity(rows, skew)
    assert popularity.distinct(draws) == pytest.approx(np.mean(distinct), rel=0.02)
    assert popularity.misses(draws, cached) == pytest.approx(np.mean(misses[-60:]), rel=0.05)
    assert popularity.misses(draws, rows) == 0
