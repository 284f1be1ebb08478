"""An export that deltas have brought up to date is the export that would have been made whole."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from safetensors.numpy import load_file

from longtail.core.disk import locked
from longtail.core.errors import InputError
from longtail.runs import layers
from longtail.runs.mapped import open_network
from longtail.runs.run import open_run
from longtail.runs.stored import StoredFile
from longtail.runs.weights import WeightFile
from longtail.runs.writer import claim
from longtail.serving import Predictor, apply
from longtail.training import Config, export, train
from tests import processes

ROOT = Path(__file__).parents[2]
USERS = 400


def save(columns, path):
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def files_of(folder):
    return {path.stem: path for path in open_run(folder)[1].iterdir()}


def arrays_of(folder):
    return {name: load_file(path) for name, path in files_of(folder).items()}


def bits_of(arrays):
    return {key: (own.dtype, own.shape, own.tobytes()) for key, own in arrays.items()}


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def commit(run, files, out):
    with claim(out, True) as writer:
        writer.commit(run, files, {})
    return out


def next_day(run, out, seed=0):
    """A fiftieth of the first table's rows change, as many go, and as many ids may come."""
    rng, files = np.random.default_rng(seed), arrays_of(run)
    table = files["f0"]
    count = max(1, len(table["weight"]) // 50)
    places = rng.permutation(len(table["weight"]))
    table["weight"][places[:count]] += 0.5
    if "linear" in table:
        table["linear"][places[-1]] += 0.5
    if "ids" in table:
        absent = np.setdiff1d(np.arange(USERS), table["ids"])
        table["ids"][places[count : 2 * count]] = rng.permutation(absent)[:count]
        files["f0"] = {key: own[table["ids"].argsort()] for key, own in table.items()}
    files["dense"]["output.bias"] += 0.01
    return commit(open_run(run)[0], [WeightFile.of(*own) for own in files.items()], out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Of an odd dim, and with rows to score that have users whom training never saw."""
    folder, rng = tmp_path_factory.mktemp("deltas"), np.random.default_rng(0)
    user, item = rng.integers(USERS - 20, size=2000), rng.integers(30, size=2000)
    log = save({"user": user, "item": item, "click": (user + item) % 2}, folder / "log.csv")
    given = {"files": [log], "label": "click", "sparse": ["user", "item"], "dim": 7, "epochs": 1}
    for name, buckets in (("growing", None), ("fixed", 500)):
        train(Config(**given, buckets=buckets, valid_fraction=0, out=folder / name))
    rows = {"user": np.arange(USERS), "item": np.arange(USERS) % 30}
    return SimpleNamespace(growing=folder / "growing", fixed=folder / "fixed", rows=rows)


@pytest.fixture
def day(runs, tmp_path):
    """An export, the next day's run, and the delta between them."""
    live, delta, run = (tmp_path / name for name in ("live", "delta", "run"))
    old = export(runs.growing, live)["model_version"]
    made = export(next_day(runs.growing, run), delta, since=live)
    return SimpleNamespace(live=live, delta=delta, run=run, old=old, new=made["model_version"])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["growing", "fixed"])
def test_a_chain_of_deltas_gives_the_whole_export(runs, tmp_path, monkeypatch, kind, dtype):
    monkeypatch.setattr(layers, "_BYTES_AT_ONCE", 3000)
    run, (live, whole, delta) = getattr(runs, kind), (tmp_path / n for n in ("a", "b", "c"))
    export(run, live, dtype=dtype)
    first, was_patched = Predictor(live), []
    before = first.predict(runs.rows)
    for seed in range(6):
        run = next_day(run, tmp_path / "run", seed)
        made = export(run, delta, since=whole if seed % 2 else live, overwrite=True)
        apply(delta, live)
        version = export(run, whole, dtype=dtype, overwrite=True)["model_version"]
        ours, theirs = Predictor(live), Predictor(whole)
        assert ours.run.model_version == made["model_version"] == version
        assert np.array_equal(ours.predict(runs.rows), theirs.predict(runs.rows))
        was_patched.append("f0.patch" in files_of(live))
    assert was_patched[:2] == [True, True]
    assert not all(was_patched)
    assert not np.array_equal(ours.predict(runs.rows), before)
    assert np.array_equal(first.predict(runs.rows), before)


def test_a_delta_holds_only_what_changed_and_the_rest_is_linked(longtail, runs, day):
    old, new = (arrays_of(own)["f0"] for own in (runs.growing, day.run))
    made = longtail("export", day.run, "--since", day.live, "--out", day.delta, "--overwrite")
    (weights,) = day.delta.glob("weights-*")
    assert {own.stem for own in weights.iterdir()} == {"dense", "f0.patch"}
    patch, count = load_file(weights / "f0.patch.safetensors"), len(old["ids"]) // 50
    assert patch["removed"].tolist() == sorted(set(old["ids"]) - set(new["ids"]))
    assert len(patch["ids"]) == 2 * count + 1
    said = [line.split() for line in made.out.splitlines()]
    assert ["changed", "rows", str(2 * count + 1)] in said
    assert ["removed", "rows", str(count)] in said

    inodes = {name: files_of(day.live)[name].stat().st_ino for name in ("f0", "f1")}
    done = longtail("apply", day.delta, day.live, "--json").json
    assert (done["base_version"], done["model_version"]) == (day.old, day.new)
    assert inodes == {name: files_of(day.live)[name].stat().st_ino for name in inodes}
    assert all(path.stat().st_nlink == 1 for path in weights.iterdir())


def test_all_readers_see_through_a_patch(longtail, runs, tmp_path):
    live, delta, again = (tmp_path / name for name in ("live", "delta", "again"))
    export(runs.growing, live, dtype="int4")
    export(run := next_day(runs.growing, tmp_path / "run"), delta, since=live)
    apply(delta, live)
    ids, predictor = arrays_of(run)["f0"]["ids"], Predictor(live)
    held = longtail("inspect", live, "--verify", "--json").json
    assert (held["weights"], held["columns"][0]["table_rows"]) == ("verified", len(ids))
    assert (
        predictor._tables.unknown_share("user/id", np.arange(USERS)) == (USERS - len(ids)) / USERS
    )
    assert predictor._tables.unknown_share("user/id", ids) == 0

    export(run, tmp_path / "whole", dtype="int4")
    export(live, again, dtype="int4")
    assert bits_of(arrays_of(again)["f0"]) == bits_of(arrays_of(tmp_path / "whole")["f0"])
    export(live, again, overwrite=True)
    scores = predictor.predict(runs.rows)
    assert np.array_equal(Predictor(again).predict(runs.rows), scores)
    np.testing.assert_allclose(scores, Predictor(run).predict(runs.rows), atol=0.05)

    example = runpy.run_path(ROOT / "examples" / "read_export.py")["Export"]
    rows = csv.DictReader(save(runs.rows, tmp_path / "rows.csv").read_text().splitlines())
    np.testing.assert_allclose(list(map(example(live).score, rows)), scores, atol=1e-6)
    with pytest.raises(SystemExit, match="is a delta"):
        example(delta)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_run_may_be_an_earlier_one_with_changed_rows(runs, day, tmp_path, dtype):
    export(runs.growing, earlier := tmp_path / "earlier", dtype=dtype)
    run, weights = open_run(earlier)
    dense, users, items = (StoredFile(run, weights, name) for name in run.files)
    (rows,) = users.pieces()
    changed = users.read(np.array([*rows["ids"][[3, 8]], 10**6]))
    changed["weight"] += 1
    files = [*dense.linked(), *users.updated(changed, rows["ids"][:2]), items.whole("float32")]
    later = commit(open_run(runs.growing)[0], files, tmp_path / "later")
    assert ("f0.patch" in files_of(later)) == (dtype == "float32")

    rows["weight"] = rows["weight"].copy()
    rows["weight"][[3, 8]] += 1
    version = export(later, tmp_path / "whole")["model_version"]
    assert bits_of(arrays_of(tmp_path / "whole")["f0"]) == bits_of(
        {key: own[2:] for key, own in rows.items()}
    )
    for source, base, wanted in ((later, day.live, version), (day.run, later, day.new)):
        export(source, day.delta, since=base, overwrite=True)
        assert apply(day.delta, day.live)["model_version"] == wanted


def test_an_export_of_the_first_release_takes_deltas(tmp_path):
    released = ROOT / "tests" / "training" / "format_1"
    live = shutil.copytree(released / "dlrm", tmp_path / "live")
    files = arrays_of(live)
    files["f0"]["weight"][0] += 1
    run = commit(open_run(live)[0], [WeightFile.of(*own) for own in files.items()], tmp_path / "r")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.runs.stored.LARGEST_PATCH", 1)
        export(run, tmp_path / "delta", since=released / "dlrm")
        apply(tmp_path / "delta", live)
    assert "f0.patch" in files_of(live)
    assert json.loads((live / "run.json").read_text())["version"] == 2  # or it would be misread
    assert Predictor(live).run.model_version == Predictor(run).run.model_version
    export(live, tmp_path / "whole", dtype="float16")
    assert bits_of(arrays_of(tmp_path / "whole")["f0"]) == bits_of(files["f0"])


def test_joined_rows_and_histories_travel_by_the_row(tmp_path):
    def trained(name, users, items, seed):
        user, item = np.repeat(users, 3), np.repeat(users, 3) * np.tile([1, 3, 7], len(users)) % 50
        item[user == 5] += seed
        events = {"user": [f"u{own}" for own in user], "item": item}
        items = np.random.default_rng(seed).permutation(items)
        tags = ["|".join(map(str, range(own % 4 + seed * (own == 9)))) for own in items]
        side = save({"item": items, "tags": tags, "maker": items % 5}, tmp_path / "items.csv")
        given = {"user": "user", "item": "item", "lists": ["tags"], "sparse": ["maker"], "dim": 4}
        files = {"files": [save(events, tmp_path / "log.csv")], "join": [side]}
        train(Config(**given, **files, epochs=1, valid_fraction=0, out=tmp_path / name))
        return tmp_path / name

    live, delta = tmp_path / "live", tmp_path / "delta"
    export(trained("monday", np.arange(200), np.arange(300), 0), live)
    run = trained("tuesday", np.arange(1, 201), np.arange(301)[np.arange(301) != 100], 1)
    export(run, delta, since=live)
    (weights,) = delta.glob("weights-*")
    joined, users = (load_file(weights / f"{own}.patch.safetensors") for own in ("j0", "users"))
    assert (joined["ids"].tolist(), joined["removed"].tolist()) == ([9, 300], [100])
    assert (bytes(users["spellings"]) in (b"u5u200", b"u200u5"), len(users["removed"])) == (True, 1)
    apply(delta, live)
    for name in ("j0", "users", "items"):
        assert bits_of(arrays_of(live)[name]) == bits_of(arrays_of(run)[name])
    assert Predictor(live).recommend("u5") == Predictor(run).recommend("u5")

    files = arrays_of(run)  # An array that is new, or changes in most rows, travels alone.
    files["items"]["popularity"] += 1
    files["users"]["other"] = np.arange(200)
    commit(open_run(run)[0], [WeightFile.of(*own) for own in files.items()], run)
    export(run, delta, since=live, overwrite=True)
    sent = [load_file(path) for path in delta.glob("weights-*/*")]
    assert {key for arrays in sent for key, own in arrays.items() if len(own) > 1} == {
        "whole.popularity",
        "whole.other",
    }
    assert apply(delta, live)["model_version"] == Predictor(run).run.model_version


def test_a_day_with_no_change_gives_an_empty_delta(runs, day):
    assert export(runs.growing, day.delta, since=day.live, overwrite=True)["bytes"] == 0
    assert apply(day.delta, day.live)["model_version"] == day.old


def test_a_predictor_that_opens_during_an_apply_gets_the_new_model(day, monkeypatch):
    waiting = [day.delta]

    def open_late(*arguments):
        if waiting:
            apply(waiting.pop(), day.live)
        return open_network(*arguments)

    monkeypatch.setattr("longtail.serving.predictor.open_network", open_late)
    assert Predictor(day.live).run.model_version == day.new


def test_a_damaged_delta_changes_nothing(day):
    before = everything_in(day.live)
    for path, data in everything_in(day.delta).items():
        flipped = data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]
        for harmed in (data[:-9], data.replace(day.old.encode(), day.new.encode()), flipped):
            if harmed != data:
                path.write_bytes(harmed)
                with pytest.raises(InputError, match="is damaged"):
                    apply(day.delta, day.live)
        path.unlink()
        with pytest.raises(InputError, match=r"is damaged|is not a run"):
            apply(day.delta, day.live)
        path.write_bytes(data)
    assert everything_in(day.live) == before


def test_damage_in_a_patch_is_never_written_again(longtail, day, tmp_path):
    apply(day.delta, day.live)
    export(next_day(day.run, day.run, 1), day.delta, since=day.live, overwrite=True)
    path = files_of(day.live)["f0.patch"]
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    before = everything_in(day.live)
    for command in (
        ["apply", day.delta, day.live],
        ["inspect", day.live, "--verify"],
        ["export", day.live, "--out", tmp_path / "out"],
        ["export", day.run, "--since", day.live, "--out", tmp_path / "out"],
    ):
        assert "f0.patch.safetensors is damaged" in longtail(*command, code=1).err
    assert everything_in(day.live) == before
    path.unlink()
    with pytest.raises(InputError, match="is damaged"):
        Predictor(day.live)


def test_mistakes_are_named(longtail, runs, day, tmp_path):
    export(runs.growing, other := tmp_path / "other", dtype="int8")
    since, before = ["--since", day.live, "--out", tmp_path / "out"], everything_in(tmp_path)
    for message, *command in (
        ("another base", "apply", day.delta, other),
        ("not a delta", "apply", day.live, day.delta),
        ("is a run", "apply", day.delta, runs.growing),
        ("is not a run", "apply", day.delta, tmp_path / "out"),
        ("is a delta", "export", day.delta, *since),
        ("in --buckets", "export", runs.fixed, *since),
        ("is in float32", "export", day.run, *since, "--dtype", "int8"),
        ("would replace the base", "export", day.run, *since, "--out", day.live, "--overwrite"),
        ("--overwrite", "export", day.run, *since, "--out", day.delta),
    ):
        assert message in longtail(*command, code=1).err
    with locked(day.live, "write"):
        assert "Another longtail" in longtail("apply", day.delta, day.live, code=1).err
    assert everything_in(tmp_path) == before
    assert longtail("inspect", day.delta, "--verify", "--json").json["base_version"] == day.old
    longtail("apply", day.delta, day.live)
    assert "already applied" in longtail("apply", day.delta, day.live, code=1).err


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(day, tmp_path):
    """The folder is copied before each thing that `apply` does to it, as a kill would leave it."""
    program = """
import shutil, sys
from longtail.serving import apply
delta, live, copies = sys.argv[1:]
steps, busy = 0, False
def copy(event, arguments):
    global steps, busy
    if not busy and (event.startswith("os.") or event == "open" and live in str(arguments[0])):
        steps, busy = steps + 1, True
        shutil.copytree(live, f"{copies}/{steps}")
        busy = False
sys.addaudithook(copy)
apply(delta, live)
busy = True"""
    done = processes.run([sys.executable, "-c", program, day.delta, day.live, tmp_path / "left"])
    assert done.returncode == 0, done.stderr
    found = []
    for left in (tmp_path / "left").iterdir():
        found.append(export(left, tmp_path / "whole", overwrite=True)["model_version"])
        if found[-1] == day.old:
            assert apply(day.delta, left)["model_version"] == day.new
            assert len(list(left.iterdir())) == 2
    assert set(found) == {day.old, day.new}


def test_apply_starts_without_the_heavy_imports(day, start):
    process = start("apply", day.delta, day.live, fresh=True, PYTHONPROFILEIMPORTTIME="1")
    out, imports = process.communicate()
    assert day.new in out
    assert [name for name in ("torch", "numba", "pyarrow") if f" {name}\n" in imports] == []
