"""Damage, interruptions, other people's files and other processes."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

import longtail as lt
from longtail.checkpoint import folder as folders
from longtail.checkpoint import parts
from tests.checkpoint import helpers
from tests.checkpoint.helpers import Box, Run, contents, generation, rewrite_manifest
from tests.reference import assert_same_bits


def value_in(folder):
    lt.load(folder, {"box": (box := Box())})
    return box.value


@pytest.mark.parametrize(
    "harm",
    [
        helpers.flip_a_bit,
        lambda path: helpers.flip_a_bit(path, 0.99),
        lambda path: path.write_bytes(path.read_bytes()[:-2]),
        lambda path: path.write_bytes(b""),
        Path.unlink,
    ],
    ids=["flipped", "flipped late", "cut", "emptied", "missing"],
)
def test_harm_to_any_file_is_named_and_nothing_changes(tmp_path, harm):
    lt.save(tmp_path, Run().train(0, 3).objects)
    run = Run(seed=4).train(0, 1)
    before = run.everything()
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(paths) == 9
    for path in paths:
        whole = path.read_bytes()
        harm(path)
        with pytest.raises(lt.LongtailError, match=path.name):
            lt.load(tmp_path, run.objects)
        assert_same_bits(run.everything(), before)
        path.write_bytes(whole)


def test_an_edited_number_in_the_manifest_is_noticed(tmp_path):
    lt.save(tmp_path, {"tables": helpers.trained()})
    path = tmp_path / "checkpoint.json"
    path.write_text(path.read_text().replace('"step": 3', '"step": 2'))
    with pytest.raises(lt.StorageError, match="does not match its checksum"):
        lt.load(tmp_path, {"tables": helpers.embeddings()})


def _table(content):
    return content["modules"][0]["tables"][0]


def _chunk(content):
    return _table(content)["parts"][0]["chunks"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=3), "newer checkpoint format.*Upgrade"),
        (lambda m: _table(m).update(generator=2), "version 2 of the generator.*Upgrade"),
        (lambda m: m.update(generation=".."), "generation is '..'"),
        (lambda m: _chunk(m)["file"].update(name="../../rows"), r"\.\."),
        (lambda m: _chunk(m)["file"].update(name="/rows"), "/rows"),
        (lambda m: m["databases"].update({"..": []}), r"\.\."),
        (lambda m: m["objects"]["tables"].update(modules={"": 1}), "a module is 1"),
        (lambda m: _table(m)["parts"][0].update(parts=2), "do not cover"),
        (lambda m: _table(m)["parts"][0].update(columns=9), "do not cover"),
        (lambda m: _table(m)["parts"].append(_table(m)["parts"][0]), "do not cover"),
        (lambda m: _table(m)["parts"][0].update(encoding="pickle"), "encoding is"),
        (lambda m: _table(m).update(step="3"), "step"),
        (lambda m: _table(m).pop("seed"), "seed"),
        (lambda m: _chunk(m).update(rows=7), "does not hold what the manifest says"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(tmp_path, change, message):
    lt.save(tmp_path, {"tables": helpers.trained()})
    rewrite_manifest(tmp_path, change)
    module = helpers.trained(steps=1)
    before = helpers.rows(module)
    with pytest.raises(lt.StorageError, match=message):
        lt.load(tmp_path, {"tables": module})
    assert_same_bits(helpers.rows(module), before)


def test_a_missing_checkpoint_is_explained(tmp_path):
    with pytest.raises(lt.InputError, match="does not exist"):
        value_in(tmp_path / "nowhere")
    with pytest.raises(lt.InputError, match="not a folder with a checkpoint"):
        value_in(tmp_path)
    lt.save(tmp_path, {"box": Box(1)})
    shutil.rmtree(generation(tmp_path))
    with pytest.raises(lt.StorageError, match=r"generation-1-\w+ is missing"):
        value_in(tmp_path)


def test_a_newer_checkpoint_is_not_overwritten_but_a_damaged_one_is(tmp_path):
    lt.save(tmp_path, {"box": Box(1)})
    rewrite_manifest(tmp_path, lambda content: content.update(version=3))
    before = contents(tmp_path)
    with pytest.raises(lt.StorageError, match="newer"):
        lt.save(tmp_path, {"box": Box(2)})
    assert contents(tmp_path) == before

    (tmp_path / "checkpoint.json").write_text("{")
    lt.save(tmp_path, {"box": Box(3)})
    assert value_in(tmp_path) == 3
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [("thesis.tex", "x"), ("checkpoint.json", '{"epoch": 3}'), ("checkpoint.json", "not JSON")],
)
def test_somebody_elses_folder_or_file_is_left_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(lt.InputError, match=f"not a checkpoint's, such as '{name}'"):
        lt.save(tmp_path, {"box": Box()})
    with pytest.raises(lt.InputError, match="is a file"):
        lt.save(tmp_path / name, {"box": Box()})
    assert contents(tmp_path) == {name: text.encode()}


def test_files_added_to_a_checkpoint_survive_later_saves(tmp_path):
    lt.save(tmp_path, {"box": Box(1)})
    notes = [tmp_path / "notes.txt", generation(tmp_path) / "notes.txt"]
    for path in notes:
        path.write_text("mine")
    for value in (2, 3):
        lt.save(tmp_path, {"box": Box(value)})
    assert value_in(tmp_path) == 3
    assert [path.read_text() for path in notes] == ["mine", "mine"]
    assert list(notes[1].parent.iterdir()) == [notes[1]]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.EIO, "I/O error"), lt.StorageError)],
    ids=["interrupt", "disk"],
)
def test_a_save_stopped_at_any_sync_leaves_one_whole_checkpoint(
    tmp_path, monkeypatch, fault, raised
):
    """The copy stands for a kill at that moment, which gives no chance to clean up."""
    runs = {epoch: Run().train(0, epoch) for epoch in (1, 2)}
    loaded, outcomes = Run(seed=9), []

    def epoch_in(folder):
        lt.load(folder, loaded.objects)
        assert_same_bits(loaded.everything(), runs[loaded.schedule.last_epoch].everything())
        return loaded.schedule.last_epoch

    for stop in itertools.count():
        folder, killed, syncs = tmp_path / f"{stop}", tmp_path / f"killed-{stop}", itertools.count()

        def fsync(_, folder=folder, killed=killed, syncs=syncs, stop=stop):
            if next(syncs) == stop:
                shutil.copytree(folder, killed)
                raise fault

        monkeypatch.setattr(os, "fsync", lambda _: None)
        lt.save(folder, runs[1].objects)
        monkeypatch.setattr(os, "fsync", fsync)
        try:
            lt.save(folder, runs[2].objects)
        except raised:
            outcomes.append(epoch_in(folder))
        else:
            break
        assert epoch_in(killed) == outcomes[-1]
        lt.save(killed, {"box": Box()})
        assert len(list(killed.iterdir())) == 2
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1) >= 9
    assert outcomes[-1] == 2


def test_everything_is_synced_before_the_commit_and_the_commit_before_any_removal(
    tmp_path, monkeypatch
):
    objects = Run().train(0, 1).objects
    lt.save(tmp_path, objects)
    old, synced = generation(tmp_path), {"before": set(), "after": set()}

    def fsync(descriptor):
        assert len(list(old.iterdir())) == 8
        moment = "before" if generation(tmp_path) == old else "after"
        synced[moment].add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    lt.save(tmp_path, objects)
    assert synced["before"] == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
    assert synced["after"] == {tmp_path.stat().st_ino}


def test_a_killed_first_save_is_no_checkpoint_and_no_obstacle(tmp_path):
    lt.save(tmp_path, {"box": Box(1)})
    (tmp_path / "checkpoint.json").rename(generation(tmp_path) / "next.json")
    with pytest.raises(lt.InputError, match="first save never ended"):
        value_in(tmp_path)
    lt.save(tmp_path, {"box": Box(2)})
    assert value_in(tmp_path) == 2
    assert len(list(tmp_path.iterdir())) == 2


def test_two_saves_cannot_share_a_folder(tmp_path):
    class Intruder(Box):
        def state_dict(self):
            with pytest.raises(lt.StorageError, match="Another process is saving"):
                lt.save(tmp_path, {"box": Box("second")})
            return super().state_dict()

    lt.save(tmp_path, {"box": Intruder("first")})
    assert value_in(tmp_path) == "first"


def test_a_save_does_not_remove_what_a_load_is_reading(tmp_path):
    class Overtaken(Box):
        def load_state_dict(self, state):
            lt.save(tmp_path, {"box": Box("newer")})

    lt.save(tmp_path, {"box": Box(), "tables": (saved := helpers.trained())})
    lt.load(tmp_path, {"box": Overtaken(), "tables": (loaded := helpers.embeddings())})
    assert_same_bits(helpers.rows(loaded), helpers.rows(saved))
    assert value_in(tmp_path) == "newer"
    lt.save(tmp_path, {"box": Box()})
    assert len(list(tmp_path.iterdir())) == 2


def test_a_load_that_is_overtaken_before_its_lock_takes_the_new_checkpoint(tmp_path, monkeypatch):
    lt.save(tmp_path, {"box": Box("old")})

    def overtaken(*args):
        monkeypatch.undo()
        lt.save(tmp_path, {"box": Box("new")})
        return folders.locked(*args)

    monkeypatch.setattr(folders, "locked", overtaken)
    assert value_in(tmp_path) == "new"


def test_a_failure_among_the_rows_says_that_the_tables_changed(tmp_path, monkeypatch):
    def full(*_):
        raise lt.CapacityError("No room.")

    lt.save(tmp_path, {"tables": helpers.trained()})
    monkeypatch.setattr(parts, "_place", full)
    with pytest.raises(lt.CapacityError, match="partly loaded"):
        lt.load(tmp_path, {"tables": helpers.embeddings()})
