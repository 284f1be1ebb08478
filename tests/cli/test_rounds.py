"""Training while the input is still being parsed. Sizes are scaled down to small files."""

import gzip
import signal
import threading

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed import rounds, surveying
from longtail.data.feed.dataset import open_dataset
from longtail.data.feed.id_counts import count_ids
from longtail.data.feed.parsing import Parser
from longtail.data.formats import sources
from longtail.data.synthetic import click_log
from longtail.training import Config
from longtail.training.learner import Learner
from longtail.training.recipe import make_input
from longtail.training.resuming import Position

ROWS = 12_000
LOG = click_log(ROWS + 3000, seed=4)[0]
LOG = LOG.add_column(0, "row", pa.array(np.arange(len(LOG))))
FLAGS = ["--label", "click", "--sparse", "row", "--batch-size", 256, "--json"]


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "ROUND_BYTES", 130_000)
    monkeypatch.setattr(rounds, "FRAGMENT_BYTES", 8000)
    monkeypatch.setattr(sources, "_SNIFFED_BYTES", 4000)


@pytest.fixture
def log(tmp_path):
    pyarrow.csv.write_csv(LOG[:ROWS], path := tmp_path / "log.csv")
    return path


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step. `steps.at[n]` is called in the nth."""

    class Steps(list):
        def __init__(self):
            self.at = {}

    seen, step = Steps(), Learner.step

    def watched(learner, batch, upcoming):
        seen.append(batch.ids.values[: len(batch)].tolist())
        seen.at.get(len(seen), int)()
        return step(learner, batch, upcoming)

    monkeypatch.setattr(Learner, "step", watched)
    return seen


def as_row_groups(folder):
    pq.write_table(LOG[:ROWS], folder / "log", row_group_size=257, use_dictionary=False)


def as_gzip_files(folder):
    (folder / "log").mkdir()
    for start in range(0, ROWS, 150):
        with pa.output_stream(folder / "log" / f"{start}.csv.gz") as file:
            pyarrow.csv.write_csv(LOG[start : start + 150], file)


def as_text(folder):
    pyarrow.csv.write_csv(LOG[:ROWS], folder / "log")


@pytest.mark.parametrize("save", [as_text, as_row_groups, as_gzip_files])
def test_training_starts_before_parsing_ends_and_sees_each_row_once(
    longtail, outcome, steps, tmp_path, monkeypatch, save
):
    monkeypatch.setattr(rounds, "ROUND_BYTES", 60_000)
    save(tmp_path)
    command = ["train", tmp_path / "log", *FLAGS, "--valid-fraction", 0, "--epochs", 2, "--out"]
    longtail(*command, tmp_path / "eager")
    rows = np.concatenate(steps).reshape(2, ROWS)
    assert (np.sort(rows) == np.arange(ROWS)).all()
    assert np.ptp(steps[0]) > 0.75 * ROWS

    begun, held, parse = threading.Event(), [], Parser.training_files

    def late(parser, lots):
        if lots[0].number:
            held.append(begun.wait(60))
        return parse(parser, lots)

    monkeypatch.setattr(Parser, "training_files", late)
    steps.at[len(steps) + 2] = begun.set
    longtail(*command, tmp_path / "late")
    assert set(held) == {True}
    assert outcome(tmp_path / "late") == outcome(tmp_path / "eager")


def test_a_stop_in_any_round_repeats_and_skips_no_row(longtail, outcome, log, steps, tmp_path):
    command = ["train", log, *FLAGS, "--epochs", 2, "--resume", "--out"]
    longtail(*command, tmp_path / "whole")
    whole, stops = steps[:], (3, next(n for n, rows in enumerate(steps, 1) if len(rows) < 256), 30)
    steps.clear()
    for stop in stops:
        steps.at[stop] = lambda: signal.raise_signal(signal.SIGTERM)
        longtail(*command, tmp_path / "run", code=143)
        assert len(steps) == stop
    text = log.read_text()
    log.write_text(text.replace("phone", "PHONE"))
    assert "not the rows" in longtail(*command, tmp_path / "run", code=1).err
    log.write_text(text)
    longtail(*command, tmp_path / "run")
    assert steps == whole
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_the_same_rows_cut_otherwise_are_not_said_to_be_fewer(longtail, log, tmp_path):
    flags = [*FLAGS, "--valid-fraction", 0, "--epochs", 1, "--resume", "--out", tmp_path / "run"]
    (packed := tmp_path / "log.csv.gz").write_bytes(gzip.compress(log.read_bytes()))
    longtail("train", packed, *flags)
    assert "order or roles differ" in longtail("train", log, *flags, code=1).err


def test_a_run_begun_before_there_were_rounds_resumes_twice(
    longtail, log, steps, tmp_path, monkeypatch
):
    def first_version(position):
        data = {name: position.data[name] for name in ("rows", "parts")} | {"checksums": [1, 2]}
        return vars(position) | {"version": 1, "data": data}

    command = ["train", log, *FLAGS, "--valid-fraction", 0, "--epochs", 1, "--resume", "--out"]
    steps.at = dict.fromkeys((3, 6), lambda: signal.raise_signal(signal.SIGTERM))
    with monkeypatch.context() as patch:
        patch.setattr(surveying, "fragment_size", lambda paths: None)
        patch.setattr(Position, "state_dict", first_version)
        longtail(*command, tmp_path / "run", code=143)
    longtail(*command, tmp_path / "run", code=143)
    longtail(*command, tmp_path / "run")
    assert (np.sort(np.concatenate(steps)) == np.arange(ROWS)).all()


@pytest.mark.parametrize("column", ["user_id", "click"])
def test_a_sorted_file_trains_as_well(longtail, log, tmp_path, column):
    pyarrow.csv.write_csv(LOG[ROWS:], valid := tmp_path / "valid.csv")
    command = ["train", log, *FLAGS, "--epochs", 2, "--valid", valid, "--overwrite", "--out"]
    command = [word if word != "--sparse" else "--ignore" for word in command]
    shuffled = longtail(*command, tmp_path / "run").json
    pyarrow.csv.write_csv(LOG[:ROWS].sort_by(column), log)
    done = longtail(*command, tmp_path / "run")
    assert done.json["log_loss"] < shuffled["log_loss"] + 0.005
    assert ("sorted by label" in done.err) == (column == "click")


def test_a_bad_row_in_any_round_is_told_by_its_line(longtail, log, tmp_path):
    lines = log.read_text().splitlines(True)
    command = ["train", log, *FLAGS, "--epochs", 1, "--out", tmp_path / "run", "--overwrite"]
    for line in (9000, 9200, 9400):
        log.write_text("".join([*lines[: line - 1], "1,2,3,tv,free,0\n", *lines[line:]]))
        assert f"line {line}, column 'price': 'free'" in longtail(*command, code=1).err
    with log.open("a") as file:
        file.write("Total,,,,1e9,3000\n")
    done = longtail(*command, "--skip-bad-rows")
    assert (done.json["train_rows"] + done.json["valid_rows"]) == ROWS - 1
    assert done.json["bad_rows"] == 1
    assert f"Left out a totals row: {log}, line {ROWS + 2}" in done.err


def test_two_ranks_go_through_the_rounds_as_one_does(longtail, log, forked_ranks, tmp_path):
    forked_ranks.first = (
        "from longtail.data.feed import rounds\nfrom longtail.data.formats import sources\n"
        f"rounds.ROUND_BYTES = {rounds.ROUND_BYTES}\n"
        f"rounds.FRAGMENT_BYTES = {rounds.FRAGMENT_BYTES}\n"
        f"sources._SNIFFED_BYTES = {sources._SNIFFED_BYTES}\n"
    )
    command = ["train", log, *FLAGS, "--epochs", 1, "--out"]
    one = longtail(*command, tmp_path / "one").json
    two = longtail(*command, tmp_path / "two", "--nproc", 2).json
    assert two["train_rows"] == one["train_rows"]
    # Rounding may tip a ReLU. Another order of rows would change it by ten times as much.
    assert two["log_loss"] == pytest.approx(one["log_loss"], abs=1e-4)


def test_the_first_round_stands_for_the_whole(log, tmp_path):
    config = Config(files=[log], label="click", sparse=["row"], valid_fraction=0)
    with open_dataset(make_input(config), tmp_path, Progress(), Team()) as data:
        assert not data.is_whole
        estimates, features = data.estimates, data.estimates.schema.features
        counts = count_ids(
            data.spool, data.train_chunks, features, estimates.rows, Progress(), Team()
        )
    assert estimates.rows == pytest.approx(ROWS, rel=0.05)
    assert estimates.label_means[0] == pytest.approx(np.mean(LOG["click"]), abs=0.03)
    assert counts["row/id"].distinct == pytest.approx(ROWS, rel=0.05)
    assert counts["device/id"] == (4, 1)


def test_the_first_round_stands_for_each_label_and_the_weights(tmp_path):
    rng = np.random.default_rng(0)
    spend = pa.array(rng.normal(50, 4, len(LOG)), mask=rng.random(len(LOG)) < 0.5)
    log = LOG.append_column("spend", spend).append_column("w", [1 + 9 * LOG["click"].to_numpy()])
    pyarrow.csv.write_csv(log, tmp_path / "a.csv")
    config = Config(files=[tmp_path / "a.csv"], label="click,spend", weight="w")
    with open_dataset(make_input(config), tmp_path, Progress(), Team()) as data:
        assert not data.is_whole
    rate = np.average(log["click"], weights=log["w"])
    assert data.estimates.label_means == pytest.approx([rate, 50], rel=0.05)
    assert data.estimates.label_deviations[1] == pytest.approx(4, rel=0.1)
    assert data.estimates.schema.weight.mean == pytest.approx(np.mean(log["w"]), rel=0.1)
