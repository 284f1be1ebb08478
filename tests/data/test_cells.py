import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.data.feed.hashing import bucket
from longtail.data.formats.cells import (
    BAD,
    MISSING,
    MISSING_ID,
    TEXT,
    VALUE,
    parse_id_columns,
    parse_ids,
    parse_number_columns,
    parse_numbers,
)
from longtail.data.formats.records import TextColumns
from longtail.data.formats.split import split

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def number(text, decimal="."):
    values, kinds = parse_numbers(pa.array([text], pa.string()), decimal)
    return values[0], kinds[0]


def id_of(text):
    ids, kinds = parse_ids(pa.array([text], pa.string()))
    return ids[0], kinds[0]


def fnv(text):
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state - (state >> 63 << 64)


@seeded
@given(st.floats(-1e30, 1e30), st.sampled_from(["", ".18e", ".3f", ",.2f", "+.6G"]))
def test_numbers_agree_with_python(value, spec):
    text = format(value, spec)
    expected = pytest.approx(float(text.replace(",", "")), rel=1e-15, abs=1e-280)
    assert number(text) == (expected, VALUE)
    assert number(text.translate(str.maketrans(".,", ",.")), ",") == (expected, VALUE)


@seeded
@given(
    st.floats(-1e30, 1e30),
    st.sampled_from([",.2f", ".6E"]),
    st.sampled_from(" '\u2019\u00a0\u2009\u202f"),
)
def test_a_true_minus_sign_and_each_mark_between_thousands_change_nothing(value, spec, mark):
    text = format(value, spec)
    assert number(text.replace(",", mark).replace("-", "\u2212")) == number(text)


@pytest.mark.parametrize("text", ["5'11", "'250", "\u2212", "\u2212-5", "1e\u2212", "1\u22122"])
def test_those_marks_elsewhere_make_no_number(text):
    assert number(text)[1] == BAD


@seeded
@given(st.decimals(-(10**6), 10**6, places=6))
def test_short_decimals_are_rounded_exactly_so_thresholds_hold(value):
    assert number(str(value))[0] == float(value)


@seeded
@given(st.text("0123456789+-.eEx", min_size=2, max_size=4))
def test_only_what_python_calls_a_number_is_one(text):
    try:
        expected = float(text)
    except ValueError:
        assert number(text)[1] == BAD
    else:
        assert number(text) == (pytest.approx(expected), VALUE)


@pytest.mark.parametrize("text", ["1,5", "1,2345", "0,123", "1234,567", "12 kg", "1.2.3", "$5"])
def test_doubtful_numbers_are_bad(text):
    assert number(text)[1] == BAD


@pytest.mark.parametrize("text", [None, "", " ", "NA", "n/a", "NULL", "None", "NaN", "?", "\\N"])
def test_missing_values(text):
    assert math.isnan(number(text)[0])
    assert number(text)[1] == MISSING
    assert id_of(text) == (MISSING_ID, MISSING)


@seeded
@given(st.integers(-(2**63) + 1, 2**63 - 1), st.sampled_from(["{}", " {} ", "{}.0", "{}.00"]))
def test_an_integer_is_its_own_id(value, form):
    assert id_of(form.format(value)) == (value, VALUE)


@seeded
@given(st.text("abc019é.-", min_size=1, max_size=20) | st.integers(2**63, 10**30).map(str))
def test_other_text_is_hashed_by_fnv1a(text):
    text = text if len(text) > 18 and text.isdigit() and int(text) >= 2**63 else f"x{text}"
    assert id_of(text) == (fnv(text), TEXT)


@seeded
@given(st.lists(st.text("0123456789", max_size=10) | st.text("09afAZ:/+-._é", max_size=9)))
def test_cells_parse_alike_in_place_and_whatever_follows_them(texts):
    lines = "".join(f"x,{text},1234567\n" for text in texts)
    records = split(lines.encode(), ",", line=1, final=True)[0]
    columns = TextColumns(records, {"a": 1}, np.zeros(len(texts), np.bool_))
    ids, numbers = np.empty((1, len(texts)), np.int64), np.empty((1, len(texts)), np.float32)
    parse_id_columns(columns, ["a"], ids)
    doubtful = parse_number_columns(columns, ["a"], ["."], numbers)
    assert ids[0].tolist() == [id_of(f" {text} ")[0] for text in texts]
    assert bool(doubtful) == any(number(text)[1] == BAD for text in texts)
    np.testing.assert_array_equal(numbers[0], np.float32([number(f" {t} ")[0] for t in texts]))
    for text, found in zip(texts, ids[0], strict=True):
        if text.isdigit():
            assert found == (int(text) if text == str(int(text)) else fnv(text))


def test_ids_with_exponents():
    assert id_of("1e+05") == (100_000, VALUE)
    assert id_of("1.23457E+15")[1] == BAD
    assert id_of("12e45678") == (fnv("12e45678"), TEXT)


def test_a_slice_of_an_array_is_read_from_its_offset():
    assert parse_ids(pa.array(["1", "22", "333"])[1:])[0].tolist() == [22, 333]
    assert parse_ids(pa.array(["1", None, "333"])[1:])[0].tolist() == [MISSING_ID, 333]


def test_buckets_follow_splitmix64():
    # The generator's first output from seed 0 is the finalizer of its increment.
    increment = np.array([0x9E3779B97F4A7C15], np.uint64).view(np.int64)
    assert bucket(increment, 1000).tolist() == [0xE220A8397B1DCDAF % 1000]
