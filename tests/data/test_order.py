from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed import holding_out, rounds
from longtail.data.feed.dataset import open_dataset
from longtail.training import Config
from longtail.training.recipe import make_input

MAY_4 = datetime(2022, 5, 4, tzinfo=UTC)
# Every half hour for four days, and a millisecond before each.
TIMES = [MAY_4 + timedelta(minutes=30 * (at // 2), milliseconds=at % 2 - 1) for at in range(384)]
MILLISECONDS = [round(own.timestamp() * 1000) for own in TIMES]
SPELLINGS = {
    "ms": MILLISECONDS,
    "ns": [own * 10**6 for own in MILLISECONDS],
    "seconds": [own / 1000 for own in MILLISECONDS],
    "timestamp": TIMES,
    "text": [own.isoformat() for own in TIMES],
}


@pytest.fixture
def split(tmp_path):
    """Which of the values are held out, from a file that has them in no order."""

    def run(values, suffix="parquet", **settings):
        path, rows = tmp_path / f"log.{suffix}", np.random.default_rng(0).permutation(len(values))
        table = pa.table({"row": rows, "when": pa.array(values).take(rows), "y": rows % 2})
        if suffix == "csv":
            pyarrow.csv.write_csv(table, path)
        else:
            pq.write_table(table, path, row_group_size=8)
        config = Config(files=[path], label="y", dense=["row"], order_by="When", **settings)
        with ExitStack() as stack:
            data = stack.enter_context(
                open_dataset(make_input(config), tmp_path, Progress(), Team())
            )
            data.await_all()
            run.data = data
            windows = data.spool.windows(data.valid_chunks)
            return sorted(int(row) for own in windows for row in own.numbers()[0])

    return run


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("value", "last"),
    [
        ("2022-05-05", "2022-05-05 23:59:59.999Z"),
        ("20220505", "2022-05-05 23:59:59.999Z"),
        ("2022-05-05+08:00", "2022-05-05 15:59:59.999Z"),
        ("2022-05-05 00:00", "2022-05-05 00:00Z"),
        ("2022-05-05T11:59:59.999-03:30", "2022-05-05 15:29:59.999Z"),
        ("2022-05-05T11:59:59.998Z", "2022-05-05 11:59:59.998Z"),
    ],
)
def test_rows_after_a_time_are_held_out(split, spelling, value, last):
    wanted = [at for at, own in enumerate(TIMES) if own > datetime.fromisoformat(last)]
    assert split(SPELLINGS[spelling], valid_after=value) == wanted


@pytest.mark.parametrize("value", ["2022-05-05", "20220505", "2022-05-05 12:00", 20220505])
@pytest.mark.parametrize("written", ["%Y%m%d", "%Y-%m-%d"])
def test_dates_are_cut_after_the_day(split, written, value):
    days = [own.strftime(written) for own in TIMES]
    wanted = [at for at, own in enumerate(TIMES) if own.day > 5]
    assert split(days, "csv", valid_after=value) == wanted


@pytest.mark.parametrize("value", [MILLISECONDS[100], MILLISECONDS[100] / 1000])
def test_a_unix_time_cuts_written_ones(split, value):
    assert split(SPELLINGS["text"], valid_after=value) == [*range(101, len(TIMES))]


@pytest.mark.parametrize(
    ("value", "first"), [("20010200", 25), ("20010105", 6), ("2020-01-01", 24)]
)
def test_a_value_may_be_in_the_columns_format(split, value, first):
    hours = [20010100 + 100 * (at // 24) + at % 24 for at in range(48)]
    assert split(hours, date_format="%y%m%d%H", valid_after=value) == [*range(first, len(hours))]


def test_dates_in_a_given_format_are_in_the_order_of_time(split):
    days = [int(f"{own:%d%m%Y}") for own in (MAY_4 + timedelta(days=7 + at) for at in range(28))]
    days = [f"{own:08}" for own in days]
    assert split(days, "csv", date_format="%d%m%Y", valid_after="2022-05-31") == [*range(21, 28)]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("first", [1_651_708_800 * 10**9 + 1, 2**63 - 200, -(2**62), -50, 0.5])
def test_numbers_keep_every_digit(split, suffix, first):
    values = [first + at for at in range(100)]
    assert split(values, suffix, valid_after=values[60]) == [*range(61, 100)]
    assert split(values, suffix, valid_last=True) == [*range(90, 100)]


@pytest.mark.parametrize(("fraction", "held"), [(0.01, 20), (0.25, 20), (0.35, 40), (0.99, 80)])
def test_ties_stay_together(split, monkeypatch, fraction, held):
    monkeypatch.setattr(holding_out, "_MOMENTS_AT_ONCE", 7)
    found = split([at // 20 for at in range(100)], valid_last=True, valid_fraction=fraction)
    assert found == [*range(100 - held, 100)]


@pytest.mark.parametrize(("last", "is_in_rounds"), [(500, True), (998, False), (1, False)])
def test_a_cut_is_made_in_rounds(split, monkeypatch, last, is_in_rounds):
    monkeypatch.setattr(rounds, "ROUND_BYTES", 2000)
    monkeypatch.setattr(rounds, "FRAGMENT_BYTES", 100)
    assert split(range(1000), valid_after=last) == [*range(last + 1, 1000)]
    assert (len(split.data.rounds) > 1) == is_in_rounds


def test_only_a_time_stays_an_input_by_itself(split):
    def role(values, **settings):
        split(values, **settings)
        return split.data.estimates.schema.columns[1].role

    days = [20220504 + at % 4 for at in range(40)]
    assert (role(TIMES), role(days), role(days, sparse=["when"])) == ("time", "ignored", "id")


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (
            MILLISECONDS,
            {"valid_after": "2023-01-01"},
            r"to validate on.*1651622399999 \(2022-05-03",
        ),
        (TIMES, {"valid_after": "2020-01-01"}, "to train on.* to 2022-05-07 23:30:00 UTC"),
        (TIMES, {"valid_after": "May"}, "'May' is no value of column 'when'"),
        (TIMES, {"valid_after": "2022-02-30"}, "no value of column 'when'"),
        (range(40), {"valid_after": "2022-05-05"}, "is a time, but column 'when' holds numbers"),
        ([*range(39), None], {}, r"row \d+, column 'when': it has no value"),
        ([7] * 40, {"valid_last": True}, "'when' is 7 in every row"),
        (range(40), {"valid_last": True, "valid_after": 3}, "leave out"),
    ],
)
def test_what_cannot_be_ordered_is_explained(split, values, settings, message):
    with pytest.raises(InputError, match=message):
        split(values, **settings)


def test_a_row_with_no_order_may_be_skipped(split):
    assert split([None, *range(40)], valid_last=True, skip_bad_rows=True) == [37, 38, 39, 40]


def test_a_config_may_give_a_date_without_quotes(tmp_path):
    (tmp_path / "a.toml").write_text('order_by = "day"\nvalid_after = 2022-05-05\n')
    assert Config.load(tmp_path / "a.toml").valid_after == "2022-05-05"
