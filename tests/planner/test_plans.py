"""Plans as data: JSON, checks and text."""

import json
import pickle
import re
from pathlib import Path

import pytest

from longtail.core.errors import InputError
from longtail.core.table import Table
from longtail.planner import Plan, Topology, Workload, plan
from tests.planner.problems import SGD

SAVED = (Path(__file__).parent / "plan-version-1.json").read_text()
TABLES = [
    Table("country", 4, rows=200),
    Table("user", 16),
    Table("item", 10, rows=1001),
    Table("query", 8, rows=5_000_000),
]


def test_a_plan_of_the_first_version_opens():
    made = Plan.from_json(SAVED)
    made.check(TABLES, 4)
    assert [
        (s.table, s.sharding, s.rank, s.part, s.rows, s.first_column, s.columns, s.tier)
        for s in made.shards
    ] == [
        *(("country", "replicated", rank, 0, 200, 0, 4, "device") for rank in range(4)),
        ("user", "table_row_wise", 2, 0, 25_000, 0, 16, "host"),
        ("user", "table_row_wise", 3, 1, 25_000, 0, 16, "host"),
        ("item", "grid", 2, 0, 501, 0, 6, "device"),
        ("item", "grid", 3, 1, 500, 0, 6, "device"),
        ("item", "grid", 0, 0, 501, 6, 4, "device"),
        ("item", "grid", 1, 1, 500, 6, 4, "device"),
        ("query", "table_wise", 1, 0, 5_000_000, 0, 8, "ssd"),
    ]
    assert made.step_ms == pytest.approx(json.loads(SAVED)["step_ms"])
    assert Plan.from_json(made.to_json()) == made == pickle.loads(pickle.dumps(made))


def test_statistics_follow_a_shard_that_is_moved_by_hand():
    content = json.loads(SAVED)
    content["shards"][10]["rank"] = 3
    on_ssd = [stats.ssd_bytes > 0 for stats in Plan.from_json(json.dumps(content)).rank_stats()]
    assert on_ssd == [False, False, False, True]


def shard(at, **changes):
    return lambda content: content["shards"][at].update(changes)


@pytest.mark.parametrize(
    ("damage", "wanted"),
    [
        (shard(10, rank=4), "'query' has a shard on rank 4, but the ranks are 0 to 3"),
        (shard(10, rank=-1), "shards[10]: rank is -1"),
        (shard(10, rank="1"), "shards[10]: rank is '1'"),
        (shard(10, columns=7), "no shard for column 7"),
        (shard(10, columns=9), "its dim is 8"),
        (shard(10, rows=5), "that shard says 5"),
        (shard(10, table="quary"), "did you mean 'query'?"),
        (shard(10, tier="disk"), "tier is 'disk'"),
        (shard(10, cache_bytes=0), "have a cache"),
        (shard(10, rnak=0), "no key 'rnak'"),
        (shard(10, lookup_ms=float("nan")), "lookup_ms is nan"),
        (shard(0, rank=1), "once on each of the 4 ranks"),
        (shard(4, rank=1), "table_row_wise, but lies on several hosts"),
        (shard(4, rank=3), "two parts of column 0 on one rank"),
        (shard(4, part=1), "some rows of column 0 in two shards"),
        (shard(4, sharding="row_wise"), "is both"),
        (shard(6, rank=0), "column 0 lies on several hosts"),
        (lambda c: [shard(at, first_column=5)(c) for at in (8, 9)], "column 5 in two shards"),
        (lambda c: [shard(at, sharding="row_wise")(c) for at in range(6, 10)], "columns are split"),
        (lambda c: c["shards"].pop(7), "no shard for part 1 of 2"),
        (lambda c: c["shards"].pop(10), "'query' has no shards"),
        (lambda c: c["shards"][0].pop("rank"), "'rank' is missing"),
        (lambda c: c["tables"].append(c["tables"][0]), "distinct names"),
        (lambda c: c["topology"].update(hosts=1), "the ranks are 0 to 1"),
        (lambda c: c.update(shards=None), "shards is None"),
        (lambda c: c.update(version=3), "upgrade longtail"),
        (lambda c: c.pop("format"), "not a longtail plan"),
    ],
)
def test_a_damaged_plan_is_refused(damage, wanted):
    content = json.loads(SAVED)
    damage(content)
    with pytest.raises(InputError, match=re.escape(wanted)):
        Plan.from_json(json.dumps(content))


@pytest.mark.parametrize(
    "text", ["", SAVED[:300], "[]", b"\xff\xfe\xfd", "[" * 100_000, None], ids=range(6)
)
def test_other_text_is_refused(text):
    with pytest.raises(InputError, match="to_json"):
        Plan.from_json(text)


@pytest.mark.parametrize(
    ("tables", "world_size", "wanted"),
    [
        (TABLES, 2, "is for 4 ranks, but there are 2"),
        (TABLES[:3], 4, "has a table 'query', which is not among those given"),
        ([*TABLES, Table("new", 4)], 4, "has no table 'new'"),
        ([Table("country", 4, rows=201), *TABLES[1:]], 4, "200 rows of dim 4, but it is 201 rows"),
        ([Table("country", 4), *TABLES[1:]], 4, "but it is growing"),
    ],
)
def test_a_plan_for_other_tables_or_ranks_is_refused(tables, world_size, wanted):
    with pytest.raises(InputError, match=re.escape(wanted)):
        Plan.from_json(SAVED).check(tables, world_size)


def test_text_lists_a_tables_own_ranks():
    lines = [line.split() for line in str(Plan.from_json(SAVED)).splitlines()]
    assert ["user", "table_row_wise", "2x1", "2-3", "host", "~50,000"] in [x[:6] for x in lines]
    assert ["item", "grid", "2x2", "0-3", "device", "1,001"] in [x[:6] for x in lines]


def test_text_for_hundreds_of_ranks_is_summarized():
    tables = [Table(f"t{at}", 16, rows=10 ** (3 + at % 5)) for at in range(60)]
    made = plan(tables, SGD, Topology(32, 8, "cuda", "80GB"), Workload(256))
    text, times = str(made), [stats.total_ms for stats in made.rank_stats()]
    assert len(text.splitlines()) < 50
    assert "The 20 costliest of 60 tables" in text
    assert f"{times.index(max(times))} (slowest)" in text
