"""Ranks that each parse a share of the input. They are threads here, and sizes are scaled down."""

import io
import json
import pickle
import shutil
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from longtail.core.errors import InputError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.data.feed import copies, rounds, spool
from longtail.data.feed.batches import Batcher
from longtail.data.feed.dataset import open_dataset
from longtail.data.feed.feeding import Feeder
from longtail.data.feed.id_counts import count_ids
from longtail.data.feed.sharing import shared_folder
from longtail.data.formats import sources
from longtail.kernels.memory import CPU
from longtail.training import Config
from longtail.training.recipe import make_input

ROWS, BATCH = 6000, 100
ROW = np.arange(ROWS)
LOG = {"row": ROW, "user": ROW * 7 % 501, "when": ROW * 11 % 1000, "y": ROW * ROW % 7 % 2}
SKIP = {"skip_bad_rows": True, "valid_fraction": 0}


class Threads(Team):
    def __init__(self, rank, size, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, size, board, barrier

    def gather(self, value):
        self._board[self.rank] = pickle.dumps(value)
        self._barrier.wait(60)
        values = list(map(pickle.loads, self._board))
        self._barrier.wait(60)
        return values

    def exchange(self, values):
        return [own[self.rank] for own in self.gather(values)]


class Notes(Progress, list):
    note = list.append


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "ROUND_BYTES", 20_000)
    monkeypatch.setattr(rounds, "FRAGMENT_BYTES", 2000)
    monkeypatch.setattr(sources, "_SNIFFED_BYTES", 1000)
    monkeypatch.setattr(copies, "_PIECE_BYTES", 10_000)


@pytest.fixture(autouse=True)
def close_to_open(monkeypatch):
    """All that NFS promises: others see nothing of a file until its writer has closed it."""

    class Unseen(io.BytesIO):
        def __init__(self, path):
            self._path = path
            path.touch(exist_ok=False)

        def close(self):
            if self._path.parent.exists():
                self._path.write_bytes(self.getvalue())
            super().close()

    monkeypatch.setattr(spool, "opened_to_write", Unseen)


@pytest.fixture
def read(tmp_path):
    """What each rank made of the files, or of its own `paths`. Any rank's error is raised."""
    (folder := tmp_path / "run").mkdir()

    def rows_in(pairs):
        return [batch.ids.values[: len(batch)].tolist() for batch, _ in pairs]

    def on_rank(team, files, changes, settings):
        config = Config(**{"label": "y", "sparse": ["row", "user"], **settings}, files=[files])
        given, notes = replace(make_input(config), **changes), Notes()
        with open_dataset(given, folder, notes, team) as data:
            schema = data.estimates.schema
            feeder = Feeder(data, Batcher(schema, None), BATCH, lambda own: own, team, notes)
            starts = (1, 0), (2, 0), (2, 17)
            steps = [rows_in(feeder.epoch(epoch, 0, done, CPU, int)) for epoch, done in starts]
            steps.append(rows_in(feeder.validation(CPU)))
            counts = count_ids(data.spool, data.train_chunks, schema.features, ROWS, notes, team)
            team.gather(None)
            facts = data.estimates, data.labels, data.rounds[-1].bad_rows.report(), counts
            return SimpleNamespace(steps=steps, notes=notes, facts=facts, data=data)

    def run(ranks, paths, changes=(), **settings):
        paths = paths if isinstance(paths, list) else [paths] * ranks
        shared = ranks, [None] * ranks, threading.Barrier(ranks)
        with ThreadPoolExecutor(ranks) as pool:
            jobs = [
                pool.submit(on_rank, Threads(rank, *shared), path, dict(changes), settings)
                for rank, path in enumerate(paths)
            ]
        assert not list(folder.iterdir())
        assert len({type(job.exception()) for job in jobs}) == 1
        first, *others = found = [job.result() for job in jobs]
        assert all(own.facts == first.facts for own in others)
        passes = zip(*(own.steps for own in found), strict=True)
        passes = [list(zip(*own, strict=True)) for own in passes]
        assert all(np.ptp(list(map(len, shares))) <= 1 for shares in passes[1][:-1])
        first.steps = [[sorted(np.concatenate(step).tolist()) for step in own] for own in passes]
        return first

    return run


def saved(path, kind="text", **columns):
    table = pa.table(LOG | columns)
    if kind == "row groups":
        pq.write_table(table, path, row_group_size=100, use_dictionary=False, compression="none")
    elif kind == "json":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif kind == "gzip files":
        path.mkdir()
        for start in range(0, ROWS, 120):
            with pa.output_stream(path / f"{start}.csv.gz") as file:
                pyarrow.csv.write_csv(table[start : start + 120], file)
    else:
        pyarrow.csv.write_csv(table, path)
    return path


def rows_of(steps):
    return sorted(row for step in steps for row in step)


def assert_alike(ours, theirs):
    assert (ours.steps, ours.notes, ours.facts) == (theirs.steps, theirs.notes, theirs.facts)


@pytest.mark.parametrize(
    ("kind", "settings", "held"),
    [
        *((kind, {}, None) for kind in ("text", "row groups", "json", "gzip files")),
        ("text", {"valid_last": True}, ROW >= 5400),
        ("text", {"valid_last": True, "order_by": "when"}, LOG["when"] >= 900),
        ("text", {"valid_after": "699", "order_by": "when"}, LOG["when"] >= 700),
        ("text", {"valid_after": "5990", "order_by": "row"}, ROW > 5990),
    ],
)
def test_three_ranks_make_the_batches_of_one(read, tmp_path, monkeypatch, kind, settings, held):
    monkeypatch.setattr(
        rounds, "ROUND_BYTES", {"gzip files": 12_000, "json": 80_000}.get(kind, 20_000)
    )
    path = saved(tmp_path / "log", kind)
    one, three = (read(ranks, path, **settings) for ranks in (1, 3))
    assert_alike(three, one)
    assert len({chunk.file for chunk in three.data.rounds[0].train}) == 3
    first, second, resumed, valid = one.steps
    assert sorted(rows_of(first) + rows_of(valid)) == ROW.tolist()
    assert (rows_of(second), resumed) == (rows_of(first), second[17:])
    assert set(map(len, second[:-1])) == {BATCH}
    if held is None:
        assert len(rows_of(valid)) == pytest.approx(ROWS / 10, rel=0.15)
    else:
        assert rows_of(valid) == ROW[held].tolist()


def test_each_batch_is_a_fair_sample_of_which_a_rank_reads_its_share(read, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_PIECES", 32)
    monkeypatch.setattr(spool.SpoolWriter.__init__, "__defaults__", (32_000,))
    words, real = Counter(), spool.Spool.read

    def counted(self, spans):
        words[id(self)] += sum(size for _, _, size in spans)
        return real(self, spans)

    monkeypatch.setattr(spool.Spool, "read", counted)
    path = saved(tmp_path / "log")
    steps = read(1, path).steps[1][:-1]
    assert max(abs(np.mean(step) / np.mean(rows_of(steps)) - 1) for step in steps) < 0.3
    whole = sum(words.values())
    words.clear()
    read(4, path)
    assert len(words) == 4
    assert max(words.values()) < 0.35 * whole


def test_joins_classes_bad_rows_and_other_files_are_told_as_by_one_process(read, tmp_path):
    labels = np.where(LOG["y"], "buy", np.where(ROW == 5000, "rare", "skip")).astype(object)
    labels[bad := ROW % 700 == 650] = ""
    path = saved(tmp_path / "log", y=labels)
    valid = saved(tmp_path / "valid", y=np.where(ROW % 2, "rare", "buy"))
    (tmp_path / "users.csv").write_text("user,age\n" + "".join(f"{n},{n}.5\n" for n in range(400)))
    flags = {"positive": "buy", "valid": [valid], "join": [tmp_path / "users.csv"]}
    one, three = (read(ranks, path, skip_bad_rows=True, **flags) for ranks in (1, 3))
    assert_alike(three, one)
    assert three.data.labels[0].negatives == ("skip", "rare")
    unmatched = int((LOG["user"][~bad] >= 400).sum() + (LOG["user"] >= 400).sum())
    assert three.facts[2] == {"bad_rows": 8, "unmatched_rows": {"users.csv:user": unmatched}}
    assert sum("is missing" in note for note in three.notes) == 3
    assert rows_of(three.steps[-1]) == ROW.tolist()
    assert len({chunk.file for chunk in three.data.valid_chunks}) == 3


@pytest.mark.parametrize("every", [211, 1500])
def test_any_ranks_bad_row_stops_all_as_it_would_one(read, tmp_path, monkeypatch, every):
    monkeypatch.setattr("longtail.data.formats.decoding.CHUNK_BYTES", 2000)
    monkeypatch.setattr("longtail.data.schema.sample._ROWS", 100)
    path = saved(tmp_path / "log", y=np.where((ROW % every == 0) & (ROW > 999), "2", LOG["y"]))
    with pytest.raises(InputError, match=r"^\S+log, line \d+, column 'y'") as by_one:
        read(1, path)
    for ranks in (2, 3):
        with pytest.raises(InputError) as by_several:
            read(ranks, path)
        assert str(by_several.value) == str(by_one.value)


def test_every_lot_keeps_to_the_first_rows_class_of_zero(read, tmp_path):
    labels = np.where(LOG["y"], 1, np.where(ROW < 5870, 0, -1))
    found = read(2, saved(tmp_path / "log", y=labels), skip_bad_rows=True)
    assert found.facts[2]["bad_rows"] == (labels == -1).sum()
    labels[:500] = labels[5500:5870] = 1  # Now the first rows do not tell, and no lot has both.
    with pytest.raises(InputError, match="both 0 and -1"):
        read(2, saved(tmp_path / "log", y=labels), **SKIP)


def test_a_files_first_dates_settle_those_of_all_its_lots(read, tmp_path):
    (tmp_path / "days").mkdir()
    saved(tmp_path / "days" / "1.csv", when=["2024-01-31"] * ROWS)
    saved(tmp_path / "days" / "2.csv", when=np.where(ROW < 50, "31/01/2024", "01/02/2024"))
    assert read(2, tmp_path / "days", **SKIP).facts[2] == {"bad_rows": 0}


def test_hosts_may_have_their_own_copies_or_none(read, tmp_path):
    path = saved(tmp_path / "log")
    copy = shutil.copyfile(path, tmp_path / "copy")
    one, four = read(1, path), read(4, [path, copy, tmp_path / "absent", copy])
    assert "1 of 4 ranks cannot find the input" in four.notes.pop(0)
    assert_alike(four, one)


def test_a_log_that_is_being_written_is_the_same_for_a_hosts_ranks(read, tmp_path, monkeypatch):
    path, lock = saved(tmp_path / "log"), threading.Lock()

    def growing(*arguments, real=copies.find_files):
        with lock, path.open("a") as file:
            file.write("1,1,1,1\n")
            return real(*arguments)

    monkeypatch.setattr(copies, "find_files", growing)
    assert rows_of(read(3, path, valid_fraction=0).steps[0]) == ROW.tolist()


def test_only_what_a_kill_left_is_removed_from_the_runs_folder(tmp_path):
    for name in (".shared-0a1b2c3d", ".shared-notes", ".shared-0a1b2c3d.old"):
        (tmp_path / name).mkdir()
    with shared_folder(tmp_path, Team()):
        assert {own.name for own in tmp_path.iterdir()} == {".shared-notes", ".shared-0a1b2c3d.old"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace(b"\n4321,", b"\n4322,"), "b/1.csv, which differs from rank 0"),
        (lambda text: text + b"1,1,1,1\n", "b/1.csv, which differs from rank 0"),
        (None, "has 1 files, and rank 0 has 2"),
    ],
)
def test_copies_that_differ_are_refused(read, tmp_path, change, cause):
    (first := tmp_path / "a").mkdir()
    shutil.copy(saved(first / "0.csv"), first / "1.csv")
    file = Path(shutil.copytree(first, tmp_path / "b"), "1.csv")  # with the same times
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(InputError, match=f"different copies of the input: rank 2 .*{cause}"):
        read(4, [first, first, file.parent, file.parent])


@pytest.mark.parametrize(
    ("columns", "settings", "released"),
    [
        ({}, {}, [3031154436097294106, 3908072571813413692, 2319992749]),
        ({}, {"valid_last": True}, [6565933947638977373, 8029329481903126614, 3244489631]),
        ({"y": ROW // 3000}, {}, [8539134631866387412, 524002389397232466, 1452942449]),
    ],
)
def test_a_run_of_the_first_release_keeps_its_order(read, tmp_path, columns, settings, released):
    """That release gave the numbers: checksums of both kinds of rows, and of its steps."""
    changes = {"in_lots": False, "reading_version": 1}
    found = read(2, saved(tmp_path / "log", **columns), changes, **settings)
    sums = [own[-1].checksum for own in (found.data.train_chunks, found.data.valid_chunks)]
    assert [*sums, zlib.crc32(np.concatenate(found.steps[0] + found.steps[1]))] == released
