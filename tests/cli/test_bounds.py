"""Admission and eviction in runs with a label, and updates of runs that recommend."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.events import bags, bounding
from tests.cli.days import arrays, manifest, model_of, rows_of, stop_after, write_clicks

ONCE = ["--valid-fraction", 0, "--epochs", 1, "--json"]


@pytest.fixture
def days(longtail, tmp_path):
    """Trains on each day in turn, and returns its report and its run."""
    runs = []

    def train(path, *flags):
        runs.append(out := tmp_path / f"run-{len(runs)}")
        origin = ["--init", runs[-2]] if runs[1:] else []
        return longtail("train", path, *origin, *flags, *ONCE, "--out", out).json, out

    return train


def users_in(run):
    return set(rows_of(run, "user_id/id"))


def test_rare_ids_are_seldom_admitted_and_linear_terms_follow(days, tmp_path):
    users = np.concatenate([np.arange(100, 1100), np.arange(1000) % 10])
    flags = ["--label", "click", "--sparse", "user_id", "--batch-size", 32, "--admit-after", 5]
    _, run = days(write_clicks(tmp_path / "day.parquet", users), *flags)
    table = arrays(run, "f0")
    assert set(range(10)) < set(table["ids"])
    assert 150 < len(table["ids"]) - 10 < 250
    # A user's one row moved its own linear term, towards its own label.
    clicks = pq.read_table(tmp_path / "day.parquet")["click"].to_numpy()[table["ids"][10:] - 100]
    assert np.array_equal(table["linear"][10:, 0] > 0, clicks == 1)


def test_forgetting_may_begin_in_an_update_and_is_carried_on(days, tmp_path):
    def day(first, *flags):
        users = np.concatenate([first + np.arange(200) % 20, np.arange(56) % 4])
        return days(write_clicks(tmp_path / "day.parquet", users), *flags)

    day(100, "--label", "click", "--batch-size", 64)  # Each day has 4 steps.
    report, run = day(200, "--forget-after", 8)
    assert (report["rows_added"], report["rows_removed"]) == (20, 0)
    report, run = day(300)
    assert (report["rows_added"], report["rows_removed"], report["steps"]) == (20, 20, 12)
    assert users_in(run) == {*range(4), *range(200, 220), *range(300, 320)}


def test_a_full_table_keeps_the_most_used_and_lets_new_ids_in(days, tmp_path):
    users = np.concatenate([np.arange(400) % 10, 100 + np.arange(200)])
    flags = ["--label", "click", "--batch-size", 64, "--max-rows", 40]
    report, run = days(write_clicks(tmp_path / "first.parquet", users), *flags)
    assert set(range(10)) < users_in(run)
    assert (len(users_in(run)), report["rows_added"], report["rows_removed"]) == (40, 240, 170)
    later = write_clicks(tmp_path / "later.parquet", 1000 + np.arange(64) % 40)
    for _ in range(3):
        _, run = days(later)
    assert users_in(run) == set(range(1000, 1040))


def write_events(path, events):
    """From triples of a user, an item and a time."""
    pq.write_table(
        pa.table(
            dict(zip(("user", "item", "at"), map(list, zip(*events, strict=True)), strict=True))
        ),
        path,
    )
    return path


def news(day, users):
    """Each user reads three of the day's six items."""
    return [(u, 10 * day + (u + n) % 6, 100 * day + n) for u in users for n in range(3)]


def histories(run):
    users = arrays(run, "users")
    parts = np.split(users["history"], users["history_offsets"][1:-1])
    return dict(zip(users["ids"].tolist(), (own.tolist() for own in parts), strict=True))


def plain_histories(events):
    found = {}
    for user, item, _ in sorted(set(events), key=lambda event: event[2]):
        found.setdefault(user, []).append(item)
    return found


PARTIES = ["--user", "user", "--item", "item", "--dim", 8]
ORDERED = [*PARTIES, "--order-by", "at"]


def test_histories_and_the_catalogue_are_brought_up_to_date(days, longtail, tmp_path, monkeypatch):
    monkeypatch.setattr(bags, "EVENTS_AT_ONCE", 50)
    first, second = (
        news(0, range(40)) + news(1, range(30, 35)),
        news(2, range(20, 30)) + news(2, [77]),
    )
    _, before = days(write_events(tmp_path / "first.parquet", first), *ORDERED)
    report, run = days(write_events(tmp_path / "second.parquet", second + news(0, [21, 39])))
    assert histories(run) == plain_histories(first + second)
    assert (report["train_rows"], report["rows_added"], report["users"]) == (33, 6, 41)
    old, new = rows_of(before, "item/id"), rows_of(run, "item/id")
    assert all(new[item] == old[item] for item in range(10, 16))
    items = arrays(run, "items")
    counts = np.unique([item for _, item, _ in first + second], return_counts=True)[1]
    fading = np.where(items["ids"] < 20, np.exp(-33 / len(first)), 1)
    np.testing.assert_allclose(items["popularity"], counts * fading)
    longtail("recommend", run, "--k", 18, "--out", tmp_path / "top.parquet")
    top = pq.read_table(tmp_path / "top.parquet").to_pylist()
    unmet = set(items["ids"]) - set(histories(run)[77])
    assert {row["item"] for row in top if row["user"] == 77} == unmet
    assert histories(days(tmp_path / "second.parquet")[1]) == histories(run)


def test_forgotten_users_and_items_leave_the_whole_run(days, tmp_path):
    events = [news(day, [0, *range(10 * day + 1, 10 * day + 7)]) for day in range(4)]
    for day, own in enumerate(events):  # Each day has 1 step.
        flags = [*PARTIES, "--batch-size", 64, "--forget-after", 2] * (not day)
        report, run = days(write_events(tmp_path / "day.parquet", own), *flags)
    expected = plain_histories(events[2] + events[3])
    assert {user: set(own) for user, own in histories(run).items()} == {
        u: set(own) for u, own in expected.items()
    }
    assert set(rows_of(run, "user/id")) == set(expected)
    assert (
        set(rows_of(run, "item/id"))
        == set(arrays(run, "items")["ids"])
        == {*range(20, 26), *range(30, 36)}
    )
    assert (report["rows_added"], report["rows_removed"]) == (12, 12)


def test_a_bounded_catalogue_admits_popular_items_and_cuts_histories(days, tmp_path, monkeypatch):
    monkeypatch.setattr(bounding, "LONGEST_HISTORY", 4)
    rare = [(user, 1000 + user, 50) for user in range(200)]
    _, run = days(
        write_events(tmp_path / "a.parquet", news(0, range(200)) + rare),
        *ORDERED,
        "--admit-after",
        10,
    )
    items = set(arrays(run, "items")["ids"])
    assert set(range(6)) < items == set(rows_of(run, "item/id"))
    assert 8 < len(items) - 6 < 35
    later = news(1, range(190, 290))
    _, run = days(write_events(tmp_path / "b.parquet", later), "--max-rows", 12)
    assert set(rows_of(run, "item/id")) == {*range(6), *range(10, 16)}
    whole = plain_histories(news(0, range(200)) + later)
    assert histories(run) == {user: whole[user][-4:] for user in range(190, 202)}


def test_an_update_of_events_resumes_on_ssd_and_runs_on_ranks(
    days, longtail, tmp_path, monkeypatch
):
    _, run = days(write_events(tmp_path / "a.parquet", news(0, range(40))), *PARTIES)
    later = write_events(tmp_path / "b.parquet", news(1, range(20, 70)))
    command = [
        "train",
        later,
        "--init",
        run,
        "--max-rows",
        60,
        "--batch-size",
        64,
        "--epochs",
        1,
        "--out",
    ]
    longtail(*command, tmp_path / "ram")
    longtail(*command, tmp_path / "ranks", "--nproc", 2)
    stop_after(monkeypatch, 1)
    longtail(*command, tmp_path / "ssd", "--ssd", tmp_path, "--memory", "4MB", code=143)
    longtail("train", "--resume", "--out", tmp_path / "ssd")
    assert model_of(tmp_path / "ssd") == model_of(tmp_path / "ram")
    assert manifest(tmp_path / "ssd")["training"]["valid_rows"] == 50
    assert histories(tmp_path / "ranks") == histories(tmp_path / "ram")
    assert set(rows_of(tmp_path / "ranks", "user/id")) == set(histories(tmp_path / "ram"))
