import math

import pytest
import torch

import longtail as lt
from longtail.core.sizes import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"name": ""}, "name"),
        ({"dim": 0}, "dim"),
        ({"dim": 8.0}, "dim"),
        ({"dim": 65_537}, "dim"),
        ({"rows": 0}, "rows"),
        ({"rows": 2**63}, "rows"),
        ({"features": {}}, "features"),
        ({"features": ["a"]}, "features"),
        ({"features": {"a": "min"}}, "the pooling of 'a'"),
        ({"dtype": torch.float64}, "dtype"),
        ({"storage": "rows.db"}, "storage"),
        ({"rule": lt.rules.SGD}, "rule"),
        ({"init": (0, 1)}, "init"),
        ({"init": lt.Uniform(0, 1e5), "dtype": torch.float16}, "init"),
        ({"track_usage": True, "rows": 5}, "track_usage"),
        ({"admit_after": 0}, "admit_after"),
        ({"admit_after": 2, "rows": 5}, "admit_after"),
    ],
)
def test_a_table_names_the_setting_that_is_wrong(settings, named):
    with pytest.raises(lt.InputError, match=f": {named} is .*; give "):
        lt.Table(**{"name": "t", "dim": 4, **settings})


@pytest.mark.parametrize("bounds", [(1, 0), (0, math.inf), (math.nan, 1), ("0", 1)])
def test_a_range_must_be_one(bounds):
    with pytest.raises(lt.InputError, match="no range"):
        lt.Uniform(*bounds)


@pytest.mark.parametrize(
    ("size", "count"),
    [("2GB", 2 << 30), ("1.5 mib", 3 << 19), ("4k", 4096), ("17", 17), (2e3, 2000), ("3 B", 3)],
)
def test_sizes_are_powers_of_1024(size, count):
    assert parse_bytes(size) == count
    assert parse_bytes(format_bytes(count)) == pytest.approx(count, rel=1e-3)


@pytest.mark.parametrize("size", ["", "GB", "-1GB", "2 gigs", "1,5GB", True, None, math.inf, -1])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(lt.InputError, match="not a size"):
        parse_bytes(size)
