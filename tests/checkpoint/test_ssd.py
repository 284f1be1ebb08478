"""Tables on SSD, whose parts are RocksDB's own checkpoints."""

import shutil

import pytest
import torch

import longtail as lt
from tests import reference
from tests.checkpoint import helpers
from tests.checkpoint.helpers import ADAM, NARROW_ADAM, contents, embeddings, generation, rows
from tests.reference import assert_same_bits

# Enough ids to pass through the cache several times.
SHAPE = {"pool_size": 3000, "batch_size": 64}


@pytest.fixture
def build(tmp_path):
    """Makes modules in RAM or on SSD, and closes them after the test."""
    made = []

    def module(placement, rule=ADAM, steps=0, seed=3, **settings):
        if placement != "ram":
            folder, offload = tmp_path / f"live-{len(made)}", placement == "ssd"
            settings["storage"] = lt.SSD(folder, cache="96KB", offload_state=offload)
        made.append(embeddings(rule, seed, **settings))
        reference.train(made[-1], steps, seed=seed, **SHAPE)
        return made[-1]

    yield module
    for each in made:
        each.close()


def every_row(module):
    return rows(module, SHAPE["pool_size"] + 20)


@pytest.mark.parametrize(
    ("source", "target", "rule"),
    [
        ("ssd", "ssd", NARROW_ADAM),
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
    data_files = list(generation(folder).glob("rocksdb-0-0/*.sst"))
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
    paths = [path for path in generation(folder).glob("rocksdb-0-0/*") if path.stat().st_size]
    assert {"CURRENT", ".sst"} <= {path.suffix or path.name for path in paths}
    for path in paths:
        whole = path.read_bytes()
        for harm in (helpers.flip_a_bit, lambda path: path.unlink()):
            harm(path)
            with pytest.raises(lt.StorageError, match="damaged"):
                lt.load(folder, {"tables": module})
            assert_same_bits(every_row(module), before)
        path.write_bytes(whole)
