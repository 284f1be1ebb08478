"""What the planner decides, and what it says when it cannot."""

import re

import pytest
import torch

from longtail import rules
from longtail.core.errors import CapacityError, InputError
from longtail.core.storage import SSD, HostMemory
from longtail.core.table import Table
from longtail.planner import Constraint, Plan, Topology, Workload, plan
from tests.planner.problems import GB, MB, SGD, TWO_HOSTS, plan_one

ONE_GB = {"dim": 64, "rows": 2**22}


def tiers(made):
    return {shard.table: shard.tier for shard in made.shards}


def test_a_tiny_table_stays_whole_and_one_too_large_for_a_device_is_split():
    tables = [Table("tiny", 64, rows=10), Table("huge", 64, rows=400_000_000)]
    made = plan(tables, SGD, TWO_HOSTS, Workload(4096))
    assert {(s.rows, s.columns) for s in made.shards if s.table == "tiny"} == {(10, 64)}
    assert len(made.table_stats()["huge"].ranks) >= 3


def test_tables_that_fit_stay_on_the_device_however_cold():
    topology = Topology(1, 1, "cuda", "2.5GB", host_memory="1TB", ssd_capacity="1TB")
    tables = [Table("hot", **ONE_GB), Table("unused", **ONE_GB), Table("tiny", 4, rows=9)]
    made = plan(tables, SGD, topology, Workload(512, {"hot": 50, "unused": 0}))
    assert set(tiers(made).values()) == {"device"}


def test_the_hottest_table_gets_the_fastest_tier():
    topology = Topology(1, 1, "cuda", "1.5GB", host_memory="1.5GB", ssd_capacity="2GB")
    tables = [Table(name, **ONE_GB) for name in ("cold", "hot", "warm")]
    made = plan(tables, SGD, topology, Workload(512, {"cold": 1, "hot": 100, "warm": 10}))
    assert tiers(made) == {"hot": "device", "warm": "host", "cold": "ssd"}


def test_spare_memory_goes_to_the_caches_that_save_most():
    def planned(memory):
        topology = Topology(1, 1, "cpu", memory, ssd_capacity="1TB")
        tables = [Table(name, 64, rows=2**25) for name in ("hot", "cold")]
        return plan(tables, SGD, topology, Workload(512, {"hot": 20, "cold": 1}))

    small, large = planned("1GB"), planned("4GB")
    hot, cold = large.shards
    assert hot.cache_bytes > 2 * cold.cache_bytes > 0
    assert 0.98 * 4 * GB < large.rank_stats()[0].total_device_bytes <= 4 * GB
    assert hot.ssd_ms < small.shards[0].ssd_ms
    assert hot.host_bytes == 0


def test_a_table_with_storage_keeps_its_tier_and_its_cache():
    def planned(**storage):
        table = Table("t", **ONE_GB, storage=SSD("rows", cache="128MB", **storage))
        return plan_one(table, "table_wise", rule=rules.Adagrad(lr=0.1)).shards[0]

    whole, weights_only = planned(), planned(offload_state=False)
    assert (whole.tier, whole.cache_bytes, whole.device_bytes) == ("ssd", 128 * MB, 128 * MB)
    # The state then lies in host memory, with each row's id and an index of 2**23 cells.
    assert weights_only.device_bytes == 128 * MB
    assert weights_only.host_bytes - whole.host_bytes == GB + 32 * MB + 128 * MB
    assert whole.ssd_bytes - weights_only.ssd_bytes == GB


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("dims", "paths", "folders"),
    [([8], "-", 1), ([8] * 5, "-----", 1), ([8, 4, 8], "---", 2), ([8, 4, 8, 8], "aab-", 3)],
)
def test_write_buffers_count_once_for_each_folder_of_a_rank(device, dims, paths, folders):
    tables = [
        Table(f"t{at}", dim, rows=20_000, storage=None if path == "-" else SSD(path, cache="1MB"))
        for at, (dim, path) in enumerate(zip(dims, paths, strict=True))
    ]
    wishes = {table.name: Constraint("row_wise", tier="ssd") for table in tables}

    def planned(ram):
        topology = Topology(2, 2, device, "1GB", host_memory=2 * ram)
        return plan(tables, SGD, topology, Workload(64, dense_memory=0), wishes)

    for stats in planned(folders * 192 * MB + 8 * MB).rank_stats():
        beside_caches = stats.device_bytes + stats.host_bytes - stats.cache_bytes
        assert beside_caches == folders * 192 * MB + 3 * 5000 * len(tables)
    with pytest.raises(CapacityError, match="write buffers take 192 MB"):
        planned(folders * 192 * MB - 8 * MB)


def test_many_tables_go_to_ssd_where_there_is_room_for_one_folder():
    tables = [Table(f"t{at}", **ONE_GB) for at in range(20)]
    made = plan(tables, SGD, Topology(1, 1, "cpu", "600MB", ssd_capacity="1TB"), Workload(512))
    assert set(tiers(made).values()) == {"ssd"}
    assert made.rank_stats()[0].total_device_bytes <= 600 * MB


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_table_in_host_memory_stays_there_behind_its_cache(device):
    table = Table("t", **ONE_GB, storage=HostMemory(cache="128MB"))
    made = plan_one(table, topology=Topology(1, 1, device, "40GB", ssd_capacity="1TB"))
    (shard,), rows = made.shards, GB + 32 * MB + 128 * MB
    assert (shard.tier, shard.cache_bytes, shard.ssd_bytes, shard.ssd_ms) == (
        "host",
        128 * MB,
        0,
        0,
    )
    in_memory = (128 * MB, rows) if device == "cuda" else (128 * MB + rows, 0)
    assert (shard.device_bytes, shard.host_bytes) == in_memory
    assert "1.156 GB" in str(made)
    made.check([table], 1)
    with pytest.raises(InputError, match="'t' in the host tier, but its storage is SSD"):
        made.check([Table("t", **ONE_GB, storage=SSD("rows", cache="1GB"))], 1)
    with pytest.raises(InputError, match="the ssd tier, but its storage is HostMemory"):
        plan_one(table, tier="ssd")


def test_the_host_tier_gets_the_spare_gpu_memory_as_its_cache():
    def planned(memory):
        topology = Topology(1, 1, "cuda", memory, host_memory="1TB")
        return plan_one(Table("t", 64, rows=2**25), topology=topology, dense_memory=0)

    small, large = planned("1GB"), planned("4GB")
    (shard,) = large.shards
    assert (shard.tier, shard.device_bytes) == ("host", shard.cache_bytes)
    assert 0.98 * 4 * GB < large.rank_stats()[0].total_device_bytes <= 4 * GB
    assert large.step_ms < small.step_ms
    with pytest.raises(CapacityError, match=r"host tier.* of device memory.*lower batch_size"):
        planned("12MB")


def test_tables_that_share_a_cache_count_it_once_where_all_lie_on_every_rank():
    tables = [Table(name, **ONE_GB, storage=SSD("rows", cache="1GB")) for name in "abc"]
    workload = Workload(512, {"a": 30})
    by_rows = dict.fromkeys("abc", Constraint("row_wise"))
    made = plan(tables, SGD, Topology(1, 2, "cuda", "1.5GB"), workload, by_rows)
    assert [stats.cache_bytes for stats in made.rank_stats()] == pytest.approx([GB, GB])
    assert made.table_stats()["a"].cache_bytes > 5 * made.table_stats()["b"].cache_bytes
    anywhere = plan(tables, SGD, Topology(1, 2, "cuda", "40GB"), workload)
    assert all(stats.cache_bytes >= GB - 2 for stats in anywhere.table_stats().values())


@pytest.mark.parametrize("storage", [SSD("rows", cache="4KB"), HostMemory(cache="4KB")])
def test_a_cache_too_small_for_a_step_is_refused(storage):
    with pytest.raises(CapacityError, match=r"'t' needs a cache of .* has 4 KB.*larger cache"):
        plan_one(Table("t", **ONE_GB, storage=storage))


def test_a_growing_table_is_planned_from_its_expected_ids():
    table = Table("user", 16)
    made = plan_one(table, "table_row_wise", expected_ids={"user": 4000})
    # Each has 1,000 rows with their ids, and an index of 2,048 cells.
    assert {(s.rows, s.device_bytes) for s in made.shards} == {(1000, 1000 * 72 + 2048 * 16)}
    assert made.notes == ()
    assumed = plan_one(table)
    assert assumed.tables[0].rows == 1_000_000
    assert "No expected_ids were given for 'user'" in str(assumed)


def test_a_table_off_the_slowest_rank_does_not_repeat_its_index_for_nothing():
    tables = [Table("user", 64), Table("item", 128, rows=50_000_000)]
    workload = Workload(4096, {"item": 30}, expected_ids={"user": 200_000_000})
    constraints = {"item": Constraint("table_row_wise")}
    problem = tables, SGD, Topology(2, 8, "cuda", "40GB"), workload
    fastest = plan(*problem, constraints, fastest=True)
    assert fastest.table_stats()["user"].device_bytes < 1.3 * 200_000_000 * 64 * 4

    def fullest(made):
        return max(stats.total_device_bytes for stats in made.rank_stats())

    # By default it has a second index, but only because that relieves the fullest device.
    made = plan(*problem, constraints)
    whole_rows = plan(*problem, constraints | {"user": Constraint("row_wise")})
    assert len({shard.first_column for shard in made.shards if shard.table == "user"}) <= 2
    assert fullest(made) < 0.95 * fullest(whole_rows)
    assert made.step_ms <= whole_rows.step_ms


def test_a_shard_in_memory_has_no_more_rows_than_slots():
    table, topology = Table("t", 1, rows=2**32), Topology(1, 4, "cuda", "1TB")
    assert {shard.rows for shard in plan_one(table, topology=topology).shards} == {2**30}
    with pytest.raises(CapacityError, match="'t' needs 4,294,967,296 rows in a shard"):
        plan_one(table, "table_wise", topology=topology)


def test_more_column_blocks_than_ranks_are_spread_evenly():
    made = plan_one(Table("t", 128, rows=100), "table_column_wise", 16, ranks=[4, 6])
    assert sorted(shard.rank for shard in made.shards) == [4] * 4 + [6] * 4


@pytest.mark.parametrize("first_rows", [10, 2**22 * 3])
def test_the_second_table_fitting_nowhere_is_named_with_a_remedy(first_rows):
    tables = [Table("first", 64, rows=first_rows), Table("second", 64, rows=2**22 * 20)]
    with pytest.raises(CapacityError) as caught:
        plan(tables, SGD, Topology(1, 2, "cuda", "8GB"), Workload(16, dense_memory="1GB"))
    message = str(caught.value)
    assert message.startswith("Table 'second' (20 GB of weights and state) does not fit")
    assert "needs 10 GB of device memory on a rank, and 7 GB is available" in message
    assert "ssd_capacity" in message
    assert "first" not in message


def test_tables_that_fit_only_one_at_a_time_are_explained():
    tables = [Table("first", **ONE_GB), Table("second", **ONE_GB)]
    wanted = r"'second'.* needs 1 GB .* 512 MB is available after the table before it.*bfloat16"
    with pytest.raises(CapacityError, match=wanted):
        plan(tables, SGD, Topology(1, 1, "cpu", "1.5GB"), Workload(1, dense_memory=0))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (
            {"ranks": [0], "tier": "device"},
            "device memory on a rank.*loosen the table's constraint",
        ),
        ({"tier": "host"}, "of host memory on a host, and 8 GB.*raise host_memory"),
        ({"tier": "ssd"}, "of SSD on a host, and 4 GB.*raise ssd_capacity"),
        ({"dense_memory": "41GB"}, "dense_memory takes 41 GB of a rank's 40 GB"),
    ],
)
def test_a_shortage_names_the_memory_that_is_short(settings, wanted):
    topology = Topology(2, 4, "cuda", "40GB", host_memory="8GB", ssd_capacity="4GB")
    with pytest.raises(CapacityError, match=wanted):
        plan_one(Table("t", 64, rows=2**28), topology=topology, **settings)


TABLES = [Table("item", 8, rows=100), Table("user", 8)]


def planning(tables=TABLES, rule=SGD, constraints=None, **workload):
    return lambda: plan(tables, rule, TWO_HOSTS, Workload(8, **workload), constraints)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda: Topology(0, 1, "cpu", "1GB"), "hosts is 0"),
        (lambda: Topology(1, 1, "gpu", "1GB"), "'cuda' or 'cpu'"),
        (lambda: Topology(1, 1, "cpu", "16 gigs"), "device_memory is '16 gigs'"),
        (lambda: Topology(1, 1, "cpu", float("nan")), "device_memory is nan"),
        (lambda: Topology(1, 1, "cpu", 1, inter_host_bandwidth="100Gb/s"), "not bits"),
        (lambda: Topology(1, 1, "cpu", 1, memory_bandwidth=0), "memory_bandwidth is 0"),
        (lambda: Workload(1.5), "batch_size is 1.5"),
        (lambda: Workload(1, 16), "a dict from each feature's name"),
        (lambda: Workload(1, {"a": -1}), "ids_per_sample of 'a' is -1"),
        (lambda: Workload(1, id_dtype=torch.float32), "id_dtype"),
        (lambda: Constraint("rowwise"), "did you mean 'row_wise'?"),
        (lambda: Constraint("row_wise", 4), "shard_dim has no meaning"),
        (lambda: Constraint(ranks=[]), "a list of ranks"),
        (planning([]), "one or more longtail.Table"),
        (planning(TABLES * 2), "Two tables have the name 'item'"),
        (planning(rule=rules.SGD), "rule is"),
        (planning(ids_per_sample={"itme": 2}), "no feature 'itme'; did you mean 'item'?"),
        (planning(expected_ids={"item": 5}), "both rows and expected_ids"),
        (planning(constraints={"users": Constraint()}), "did you mean 'user'?"),
        (planning(constraints={"user": "row_wise"}), "longtail.Constraint"),
        (planning(constraints={"user": Constraint(ranks=[8])}), "ranks 0 to 7"),
        (planning(constraints={"user": Constraint("replicated", ranks=[0])}), "every rank"),
        (planning([Table("t", 1, rows=2**31 + 1)], id_dtype=torch.int32), "wider id_dtype"),
    ],
)
def test_bad_arguments_are_named(call, wanted):
    with pytest.raises(InputError, match=re.escape(wanted)):
        call()


def test_the_log_is_priced_as_faster_and_larger_than_rocksdb():
    def shard(engine, storage=None):
        table = Table("t", 127, rows=10**8, storage=storage)
        topology = Topology(1, 1, "cuda", "1GB", ssd_capacity="1TB", ssd_engine=engine)
        made = plan([table], rules.RowwiseAdagrad(0.1), topology, Workload(512))
        assert Plan.from_json(made.to_json()) == made
        return made.shards[0]

    rocksdb, log = shard("rocksdb"), shard("log")
    assert (rocksdb.host_bytes, log.host_bytes) == (
        3 * 10**8 + 192 * 2**20,
        20 * 10**8 + 32 * 2**20,
    )
    assert (rocksdb.ssd_bytes, log.ssd_bytes) == (520 * 10**8, 960 * 10**8)
    assert rocksdb.ssd_ms == pytest.approx(2 * log.ssd_ms)
    assert shard("rocksdb", SSD("rows", cache="1MB", engine="log")).host_bytes == log.host_bytes
    assert shard("log", SSD("rows", cache="1MB")).host_bytes == rocksdb.host_bytes
    with pytest.raises(InputError, match="ssd_engine"):
        shard("lmdb")
