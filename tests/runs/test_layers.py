"""Layers and their differences, beside dicts of rows."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from longtail.runs import keyed_rows, layers
from longtail.runs.layers import Layer, as_arrays
from longtail.runs.quantizing import converted
from longtail.runs.weights import WeightFile

IDS = np.array([-(2**63), *range(-30, 30), 2**63 - 1])


def some_rows(rng, ids):
    """They are often equal by chance, or differ only in the sign of a zero."""
    values = np.float32([0, -0.0, np.nan])
    return {
        int(id_): (rng.choice(values, 2).tobytes(), rng.integers(2, size=rng.integers(3)).tolist())
        for id_ in ids
    }


def as_stored(rows):
    ids = sorted(rows)
    return {
        "ids": np.array(ids, np.int64),
        "pair": np.frombuffer(b"".join(rows[own][0] for own in ids), np.float32).reshape(-1, 2),
        "none": np.empty((len(ids), 0), np.int64),
        "list": np.array([item for own in ids for item in rows[own][1]], np.int64),
        "list_offsets": np.cumsum([0, *(len(rows[own][1]) for own in ids)], dtype=np.int32),
    }


def as_dict(arrays):
    lists = np.split(arrays["list"], arrays["list_offsets"][1:])
    rows = zip(arrays["ids"].tolist(), arrays["pair"], lists, strict=False)
    return {id_: (pair.tobytes(), items.tolist()) for id_, pair, items in rows}


@pytest.mark.parametrize("seed", range(25))
def test_patches_read_as_the_file_that_they_would_make(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_BYTES_AT_ONCE", 1 + 20 * seed)
    monkeypatch.setattr(layers, "_IDS_AT_ONCE", 7)
    rng = np.random.default_rng(seed)

    def some_ids():
        return IDS[rng.random(len(IDS)) < rng.choice([0, 0.1, 0.5, 1])]

    first = some_rows(rng, some_ids())
    top = base = Layer.of(as_stored(first))
    last = first
    for _ in range(2):
        changed = some_rows(rng, some_ids())
        removed = np.setdiff1d(some_ids(), np.array(list(changed), np.int64))
        top = Layer.of(as_stored(changed) | {"removed": removed}, top)
        last = {id_: row for id_, row in last.items() if id_ not in removed} | changed
        assert top.is_patch()

    WeightFile("f0", top.shapes(), as_arrays(top.pieces(), top.shapes())).write(tmp_path)
    written = load_file(tmp_path / "f0.safetensors")
    assert list(as_dict(written).items()) == sorted(last.items())
    wanted = some_ids()
    assert list(as_dict(top.read(wanted)).items()) == [(i, last[i]) for i in wanted if i in last]

    pairs = keyed_rows.in_step(base.pieces(), top.pieces())
    changed, gone = zip(*(keyed_rows.changes(*pair) for pair in pairs), strict=True)
    assert np.concatenate(gone).tolist() == sorted(first.keys() - last.keys())
    found = [item for piece in changed for item in as_dict(piece).items()]
    assert found == sorted((id_, row) for id_, row in last.items() if first.get(id_) != row)


@pytest.mark.parametrize(
    "wrong",
    [
        {"pair": np.zeros((1, 2), np.float32)},
        {"pair": np.zeros((2, 3), np.float32)},
        {"pair": np.zeros((2, 2), np.float16)},
        {"ids": np.int32([1, 2])},
        {"ids": np.int64([[1], [2]])},
        {"ids": np.int64([2, 1])},
        {"ids": np.int64([2, 2])},
        {"removed": np.int32([5])},
        {"removed": np.int64([6, 5])},
        {"removed": np.int64([2])},
        {"list_offsets": np.int32([0, 0])},
    ],
)
def test_a_patch_that_does_not_fit_is_known(wrong):
    rows = as_stored(some_rows(np.random.default_rng(0), [1, 2]))
    assert not Layer.of(rows | wrong, Layer.of(rows)).is_patch()


def test_int4_is_stored_as_the_manual_says():
    rows = {"weight": np.float32([[-14, 2.2, 14], [0, 0, 0]])}
    packed = converted(rows, 3, "int4")
    assert packed["weight"].tolist() == [[0x91, 0x8F], [0x88, 0x88]]
    assert packed["scale"].tolist() == [[2], [0]]
    assert converted(packed, 3, "float32")["weight"].tolist() == [[-14, 2, 14], [0, 0, 0]]


@pytest.mark.parametrize("dim", [1, 2, 15])
def test_int4_is_within_half_a_level(dim):
    weight = np.random.default_rng(dim).normal(size=(50, dim)).astype(np.float32)
    back = converted(converted({"weight": weight}, dim, "int4"), dim, "float32")["weight"]
    assert (abs(back - weight) <= abs(weight).max(1, keepdims=True) / 13.99).all()
