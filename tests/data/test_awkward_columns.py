"""Columns as teams really write them get the right role and the right values."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.cli.inspection import inspect
from longtail.core.errors import InputError
from longtail.data.formats.reading import Reading
from longtail.data.schema.columns import Column, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.infer import survey
from longtail.data.schema.rows import EncodedRows
from longtail.data.schema.scaling import Scaler, with_scaling
from longtail.tasks.choosing import LabelFlags
from longtail.training.config import Config

ROWS = 400
CLICKS = np.random.default_rng(1).integers(0, 2, ROWS)
VECTORS = np.random.default_rng(2).integers(-99, 99, (ROWS, 5)) / 64


def fnv(cell):
    state = 0xCBF29CE484222325
    for byte in cell if isinstance(cell, bytes) else cell.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state - (state >> 63 << 64)


@pytest.fixture
def look(write):
    def look(cells, labels=CLICKS, task="binary", **settings):
        path = write({"x": cells, "y": labels})
        choose = LabelFlags(label=["y"], task=task).targets
        found = survey([path], Reading(), {}, choose, **settings)
        encoder = Encoder(found.schema, Reading(skip_bad_rows=True))
        rows = EncodedRows.joined([own.rows for own in encoder.read(encoder.fragments([path]))])
        return found, rows

    return look


@pytest.mark.parametrize("stem", ["N{}", "{}x", "tag"])
@pytest.mark.parametrize(
    "spell",
    [
        *(mark.join for mark in (" ", ",", ", ", ";", "^", " > ")),
        lambda ids: str(tuple(ids)),
        lambda ids: "{" + ",".join(ids) + "}",
        lambda ids: "[" + " ".join(ids) + "]",
        json.dumps,
    ],
)
def test_lists_of_lettered_ids(look, stem, spell):
    rng = np.random.default_rng(0)
    names = [stem.format(at) if "{" in stem else stem + chr(97 + at) for at in range(26)]
    lists = [rng.choice(names, rng.integers(1, 6)).tolist() for _ in range(ROWS)]
    values, offsets, _ = look(list(map(spell, lists)))[1].bags()
    assert values.tolist() == [fnv(item) for items in lists for item in items]
    assert np.diff(offsets).tolist() == list(map(len, lists))


@pytest.mark.parametrize(
    "names",
    [
        ["Never married", "Married civilian spouse", "Divorced", "Married spouse absent"],
        ["New York", "York", "San Jose", "San Luis Obispo", "Paris"],
        ["Austin, TX", "Dallas, TX", "Reno, NV"],
        ["SW1A 1AA", "M1 1AE", "B33 8TH"],
        ["red", "light red", "dark red", "blue", "light blue", "dark blue"],
        ["(0,10]", "[10,30)", "0"],
    ],
)
def test_categories_with_spaces_stay_ids(look, names):
    found, rows = look(cells := np.resize(names, ROWS))
    assert (found.schema.columns[0].role, found.warnings) == ("id", [])
    assert len(set(rows.bags().values)) == len(set(cells))


@pytest.mark.parametrize(
    "cells",
    [
        *(pa.array(list(VECTORS.astype(kind))) for kind in ("f2", "f4", "f8")),
        pa.array(list(VECTORS), pa.list_(pa.float64(), 5)),
        *([spell(row.tolist()) for row in VECTORS] for spell in (json.dumps, lambda x: str((*x,)))),
        *([mark.join(map(str, row)) for row in VECTORS] for mark in " ,|"),
    ],
)
def test_vectors(look, cells):
    found, rows = look(cells)
    np.testing.assert_array_equal(rows.numbers().T, VECTORS)
    scaled = Scaler(with_scaling(found.schema, rows.numbers())).standardized(rows.numbers())
    np.testing.assert_allclose(scaled.T, (VECTORS - VECTORS.mean(0)) / VECTORS.std(0), atol=1e-5)


@pytest.mark.parametrize("spell", [lambda cell: cell, json.dumps])
def test_a_vector_may_be_missing_but_not_short(look, spell):
    found, rows = look(list(map(spell, [None, [0.5], *VECTORS[2:].tolist()])))
    assert np.isnan(rows.numbers()[:, 0]).all()
    assert rows.bags().values.tolist() == [1] + [0] * (ROWS - 2)
    (problem,) = found.doubts.problems
    assert "row 2, column 'x': expected a vector of 5 numbers, but found 1" in problem


@pytest.mark.parametrize("kind", [pa.binary(), pa.binary(8)])
def test_binary_ids_are_whole_but_in_released_runs(look, kind):
    cells = [(row % 300).to_bytes(8) for row in range(ROWS)]
    assert look(pa.array(cells, kind))[1].bags().values.tolist() == list(map(fnv, cells))
    assert len(set(look(pa.array(cells, kind), reading_version=1)[1].bags().values)) < 300


@pytest.mark.parametrize(("version", "has_all"), [(1, False), (2, True)])
def test_codes_have_a_bin_each(version, has_all):
    codes = np.append(np.zeros(120), np.arange(97)).astype(np.float32)
    schema = with_scaling(Schema((Column("x", "number"),), reading_version=version), codes[None])
    assert (len(schema.columns[0].scaling.edges) == 96) == has_all


@pytest.mark.parametrize(
    ("usual", "odd", "role"),
    [(["0.5", "1.5"], "<0.5", "number"), (["2024-01-31"], "never", "time"), (["1"], "5+", "both")],
)
def test_no_role_is_broken_by_its_own_sample(look, usual, odd, role):
    found, rows = look([*np.resize(usual, ROWS - 16), *[odd] * 16])
    assert (found.schema.columns[0].role, found.doubts.problems, len(rows)) == (role, [], ROWS)


@pytest.mark.parametrize("rounded", ["1,003E+12", "9,78E+12", "9.78E+12"])
def test_a_few_rounded_ids_are_counted(look, rounded):
    found, rows = look([rounded] * 2 + ["034545104X"] * (ROWS - 2))
    assert rows.bags().values[1:3].tolist() == [-(2**63), fnv("034545104X")]
    assert "has 2 ids that a spreadsheet rounded" in found.doubts.bad_rows.notes()[0]


@pytest.mark.parametrize("values", [5, 300])
def test_a_row_of_units_is_a_bad_row(write, read, values):
    path = write("x,click\nkg,1\n" + "".join(f"{row % values},{row % 2}\n" for row in range(ROWS)))
    with pytest.raises(InputError, match="line 2, column 'x': 'kg' is not a number"):
        read(path)


def test_later_files_may_put_the_day_first(write, read):
    path = write("day,click\n2024-03-11,1\n2024-03-12,0\n")
    later = write("day,click\n01/03/2024,1\n13/03/2024,0\n")
    assert read(path, then=later)["weekday"] == [4, 2]


def test_outcomes_are_pointed_out_and_rare_ids_are_not(look):
    rng = np.random.default_rng(0)
    assert "AUC" in look(CLICKS * (rng.random(ROWS) < 0.7))[0].warnings[0]
    assert not look([f"u{own}" for own in rng.integers(0, 2000, ROWS)])[0].warnings
    spent = rng.lognormal(size=ROWS)
    assert "correlation of 1.00" in look(spent**2, spent, "regression")[0].warnings[0]


def test_inspect_shows_all_that_would_stop_training(write):
    path = write("price,click\n" + "0.5,1\n" * 99 + "cheap,1\n0.5\n0.5,maybe\n")
    problems = inspect(Config(files=[str(path)], label="click"))["problems"]
    causes = "line 101, column 'price'", "line 102: expected 2", "line 103", "is positive"
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


def test_offset_zones_and_lists_of_categories_over_row_groups(tmp_path, read):
    items = pa.array(["a", "b", "c", "a"]).dictionary_encode()
    columns = {
        "at": pa.array([0, 3600, 7200, 0], pa.timestamp("s", "+05:30")),
        "tags": pa.ListArray.from_arrays([0, 1, 2, 3, 4], items),
        "click": [0, 1, 0, 1],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet", row_group_size=2)
    found = read(path)
    assert (found["at"], found["tags"]) == ([0, 1, 2, 0], [[fnv(own)] for own in "abca"])
