"""Tables on SSD, whose parts are their engine's own files."""

import dataclasses
import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

import longtail as lt
from longtail.stores.backing import engine_named
from tests import reference
from tests.checkpoint import helpers
from tests.checkpoint.helpers import ADAM, NARROW_ADAM, contents, embeddings, generation, rows
from tests.reference import assert_same_bits

# Enough ids to pass through the cache several times.
SHAPE = {"pool_size": 3000, "batch_size": 64}


@pytest.fixture
def build(tmp_path, engine):
    """Makes modules in RAM or on SSD, and closes them after the test."""
    made = []

    def module(placement, rule=ADAM, steps=0, seed=3, **settings):
        if placement != "ram":
            folder, offload = tmp_path / f"live-{len(made)}", placement != "state in ram"
            own = {"log": "rocksdb", "rocksdb": "log"}[engine] if placement == "other" else engine
            settings["storage"] = lt.SSD(folder, cache="96KB", engine=own, offload_state=offload)
        made.append(embeddings(rule, seed, **settings))
        reference.train(made[-1], steps, seed=seed, **SHAPE)
        return made[-1]

    yield module
    for each in made:
        each.close()


def data_files_in(folder):
    return sorted([*folder.rglob("*.sst"), *folder.rglob("*.seg")])


def inodes(folder):
    return {path.stat().st_ino for path in data_files_in(folder)}


def rot(path):
    """Flips a bit in place, and leaves no other trace."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def every_row(module):
    return rows(module, SHAPE["pool_size"] + 20)


@pytest.mark.parametrize(
    ("source", "target", "rule"),
    [
        ("ssd", "ssd", NARROW_ADAM),
        ("ssd", "other", NARROW_ADAM),
        ("ssd", "ram", NARROW_ADAM),
        ("ram", "ssd", ADAM),
        ("state in ram", "ssd", ADAM),
        ("ssd", "state in ram", ADAM),
    ],
)
def test_dirty_rows_are_saved_and_a_warm_cache_is_replaced(tmp_path, build, source, target, rule):
    lt.save(tmp_path / "saved", {"tables": build(source, rule, steps=12)})
    loaded, unbroken = build(target, rule, steps=12, seed=8), build("ram", rule, steps=12)
    loaded.prefetch(lt.Ids.from_dict({"item": [0, 7], "user": [0, -1]}))
    lt.load(tmp_path / "saved", {"tables": loaded})
    assert loaded.stats()["user"].rows == unbroken.stats()["user"].rows
    assert_same_bits(every_row(loaded), every_row(unbroken))
    for module in (loaded, unbroken):
        reference.train(module, 6, seed=5, **SHAPE)
    assert_same_bits(every_row(loaded), every_row(unbroken))


def test_a_save_links_files_and_neither_training_nor_loading_changes_them(tmp_path, build):
    module, folder = build("ssd", steps=12), tmp_path / "saved"
    lt.save(folder, {"tables": module})
    data_files = data_files_in(folder)
    assert data_files
    assert all(path.stat().st_nlink == 2 for path in data_files)
    assert not list(generation(folder).glob("rows-*"))

    before, expected = contents(folder), every_row(module)
    reference.train(module, 12, seed=5, **SHAPE)
    lt.load(folder, {"tables": module})
    assert_same_bits(every_row(module), expected)
    assert contents(folder) == before

    module.close()
    shutil.rmtree(tmp_path / "live-0")
    lt.load(folder.rename(tmp_path / "moved"), {"tables": (in_ram := build("ram"))})
    assert_same_bits(every_row(in_ram), expected)


def test_a_trained_ssd_table_loads_without_its_state(tmp_path, build):
    lt.save(tmp_path / "saved", {"tables": (module := build("ssd", steps=4))})
    lt.load(tmp_path / "saved", {"tables": (frozen := build("ssd", None, seed=1))})
    expected = {key: value for key, value in every_row(module).items() if key[1] == "weight"}
    assert_same_bits(every_row(frozen), expected)


def test_usage_is_kept_and_can_be_gained_or_dropped(tmp_path, build):
    lt.save(tmp_path / "a", {"tables": (tracked := build("ssd", steps=4, track_usage=True))})
    expected = every_row(tracked)
    assert expected["user", "uses"].sum() > 0
    lt.load(tmp_path / "a", {"tables": (in_ram := build("ram", track_usage=True))})
    assert_same_bits(every_row(in_ram), expected)

    lt.load(tmp_path / "a", {"tables": (untracked := build("ram"))})
    lt.save(tmp_path / "b", {"tables": untracked})
    lt.load(tmp_path / "b", {"tables": in_ram})
    for key in expected:
        if key[1] in ("uses", "last_step"):
            expected[key] = torch.zeros_like(expected[key])
    assert_same_bits(every_row(in_ram), expected)


def test_harm_to_a_database_is_found_before_anything_changes(tmp_path, build):
    folder = tmp_path / "saved"
    lt.save(folder, {"tables": build("ssd", steps=12)})
    module = build("ram", steps=1, seed=8)
    before = every_row(module)
    paths = [path for path in generation(folder).glob("*-0-0/*") if path.stat().st_size]
    kinds = {path.suffix or path.name for path in paths}
    assert kinds >= {"CURRENT", ".sst"} or kinds >= {"SEGMENTS", ".seg"}
    for path in paths:
        whole = path.read_bytes()
        for harm in (helpers.flip_a_bit, lambda path: path.unlink()):
            harm(path)
            with pytest.raises(lt.StorageError, match="damaged"):
                lt.load(folder, {"tables": module})
            assert_same_bits(every_row(module), before)
        path.write_bytes(whole)


@pytest.mark.parametrize("has_counts", [True, False], ids=["new", "as first released"])
def test_loading_onto_the_same_engine_links_and_writes_no_row(tmp_path, build, has_counts):
    def without_counts(content):
        for listed in content["databases"].values():
            listed[:] = [file for file in listed if file["name"] != "longtail-rows.json"]

    saved, unbroken = tmp_path / "saved", build("ram", steps=12)
    lt.save(saved, {"tables": build("ssd", steps=12)})
    if not has_counts:
        helpers.rewrite_manifest(saved, without_counts)
    before = contents(saved)
    lt.load(saved, {"tables": (loaded := build("ssd", seed=8))})
    assert inodes(tmp_path / "live-2") == inodes(saved)
    assert [own.cache.bytes_written for own in loaded.stats().values()] == [0, 0]
    assert loaded.stats()["user"].rows == unbroken.stats()["user"].rows
    for module in (loaded, unbroken):
        reference.train(module, 30, seed=5, **SHAPE)
    loaded.close()
    with embeddings(ADAM, 9, storage=loaded.tables[0].storage) as reopened:
        assert_same_bits(every_row(reopened), every_row(unbroken))
    assert contents(saved) == before


def test_a_folder_that_held_other_tables_too_is_not_linked(tmp_path, build):
    lt.save(tmp_path / "saved", {"tables": (module := build("ssd", steps=12))})
    tables = [
        dataclasses.replace(
            table, storage=dataclasses.replace(table.storage, path=tmp_path / table.name)
        )
        for table in module.tables
    ]
    with lt.Embeddings(tables, ADAM) as apart:
        lt.load(tmp_path / "saved", {"tables": apart})
        assert_same_bits(every_row(apart), every_row(module))
        assert not any(
            inodes(tmp_path / table.name) & inodes(tmp_path / "saved") for table in tables
        )


def test_a_save_checks_only_the_files_that_are_new(tmp_path, build, engine, monkeypatch):
    module, checked, is_damaged = build("ssd", steps=12), [], engine_named(engine).is_damaged
    lt.save(tmp_path / "saved", {"tables": module})
    old = {path.name for path in data_files_in(tmp_path / "saved")}
    reference.train(module, 1, seed=5, **SHAPE)
    monkeypatch.setattr(
        engine_named(engine),
        "is_damaged",
        lambda path: checked.append(path.name) or is_damaged(path),
    )
    lt.save(tmp_path / "saved", {"tables": module})
    now = {path.name for path in data_files_in(tmp_path / "saved")}
    assert now & old
    assert sorted(checked) == sorted(now - old) != []


@pytest.mark.parametrize("is_known", [False, True], ids=["never checked", "checked before"])
def test_a_damaged_live_file_never_replaces_a_good_checkpoint(tmp_path, build, is_known):
    module, saved = build("ssd", steps=12), tmp_path / "saved"
    lt.save(saved, {"tables": module})
    expected, before = every_row(module), contents(saved)
    reference.train(module, 2, seed=5, **SHAPE)
    if is_known:
        lt.save(tmp_path / "elsewhere", {"tables": module})
    else:
        with module.local_shards()[0].disk.snapshot():
            pass
    rot(next(p for p in data_files_in(tmp_path / "live-0") if p.stat().st_ino not in inodes(saved)))
    with pytest.raises(lt.StorageError, match=r"Nothing was saved.*live-0.*is unharmed"):
        lt.save(saved, {"tables": module})
    assert contents(saved) == before
    lt.load(saved, {"tables": module})
    assert_same_bits(every_row(module), expected)


def blank_the_end(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    "harm", [rot, blank_the_end, Path.unlink, lambda path: os.truncate(path, 9)]
)
def test_whichever_live_file_is_harmed_the_checkpoint_still_loads(tmp_path, build, harm):
    """The save may also succeed, where the engine does without that file."""
    saved, loaded, refused = tmp_path / "saved", build("ram"), set()
    for number, pattern in enumerate(["*.s[se][tg]", "SEGMENTS", "MANIFEST-*", "CURRENT"]):
        lt.save(saved, {"tables": (module := build("ssd", steps=2))})
        old = every_row(module)
        reference.train(module, 2, seed=5, **SHAPE)
        new = every_row(module)
        lt.save(tmp_path / "elsewhere", {"tables": module})
        if not (paths := sorted((tmp_path / f"live-{number + 1}" / "rows").glob(pattern))):
            continue
        harm(paths[-1])
        try:
            lt.save(saved, {"tables": module})
        except lt.StorageError:
            refused.add(number)
        lt.load(saved, {"tables": loaded})
        assert_same_bits(every_row(loaded), old if number in refused else new)
    assert 0 in refused


def test_a_copy_outlives_harm_to_the_live_files_and_a_link_does_not(tmp_path, build):
    module, loaded = build("ssd", steps=12), build("ssd")
    expected = every_row(module)
    lt.save(tmp_path / "linked", {"tables": module})
    lt.save(tmp_path / "copied", {"tables": module}, link=False)
    lt.load(tmp_path / "copied", {"tables": loaded}, link=False)
    for path in data_files_in(tmp_path / "live-0") + data_files_in(tmp_path / "live-1"):
        rot(path)
    with pytest.raises(lt.StorageError, match="checkpoint is damaged"):
        lt.load(tmp_path / "linked", {"tables": loaded})
    lt.load(tmp_path / "copied", {"tables": loaded})
    assert_same_bits(every_row(loaded), expected)


def test_on_another_file_system_only_new_files_are_copied(tmp_path, build, monkeypatch):
    def link(target, source, real=Path.hardlink_to):
        if ("saved" in target.parts) != ("saved" in source.parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(target, source)

    monkeypatch.setattr(Path, "hardlink_to", link)
    module, saved = build("ssd", steps=12), tmp_path / "saved"
    lt.save(backup := tmp_path / "backup" / "saved", {"tables": module}, link=False)
    lt.save(saved, {"tables": module})
    assert not inodes(saved) & inodes(backup)
    old = {path.name: path.stat().st_ino for path in data_files_in(saved)}
    lt.load(saved, {"tables": (loaded := build("ssd"))})
    reference.train(loaded, 1, seed=5, **SHAPE)
    lt.save(saved, {"tables": loaded})
    kept = {path.name: path.stat().st_ino for path in data_files_in(saved) if path.name in old}
    assert kept
    assert kept.items() <= old.items()
    assert not inodes(saved) & (inodes(tmp_path / "live-0") | inodes(tmp_path / "live-1"))
    lt.load(saved, {"tables": module})
    assert_same_bits(every_row(module), every_row(loaded))


@pytest.mark.parametrize("action", [lt.save, lt.load])
def test_a_full_disk_harms_neither_the_checkpoint_nor_the_rows(
    tmp_path, build, monkeypatch, action
):
    def full(source, target, real=shutil.copyfile):
        if tmp_path in Path(target).parents:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, target)

    module, saved = build("ssd", steps=12), tmp_path / "saved"
    lt.save(saved, {"tables": module})
    reference.train(module, 2, seed=5, **SHAPE)
    before, expected = contents(saved), every_row(module)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        with pytest.raises(lt.StorageError, match="Free some disk space"):
            action(saved, {"tables": module})
    assert contents(saved) == before
    assert_same_bits(every_row(module), expected)
    action(saved, {"tables": module})
