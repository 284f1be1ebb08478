"""Cells in a call give the ids and numbers that the general reader gives them."""

import datetime
import itertools

import numpy as np
import pyarrow as pa
import pytest

from longtail.core.errors import InputError
from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import Reading
from longtail.data.schema.call_values import CallReader
from longtail.data.schema.calls import CallMatcher
from longtail.data.schema.columns import Column, Label, Schema
from longtail.data.schema.encode import Encoder
from longtail.data.schema.joined import JoinedRows

IDS = [
    *(0, 7, -3, 2**62 + 1, 2**53 + 1, 2**63, 10**30, 7.0, 1.5, float("nan"), 1e17, None, True),
    *("7", "007", " 7 ", "7.0", "ann", "", "N/A", "1e+05", "1.23E+12", "é", "e\u0301", "deadbeef"),
]
NUMBERS = [0, -2, 2**60 + 1, 10**400, 0.1, 1e300, float("-inf"), None, False, "1,234.5", "?", "x"]
TIMES = [
    *(1_700_000_000, 1_700_002_800_000, 1.7e9 + 0.5, 1_700_000_000 * 10**9, 0, 5, None, ""),
    *("2024-02-29", "2024-02-29T23:59:59", "2024-02-29 23:10", "2024-02-29T23:59:59.900Z"),
    *("2024-02-29T23:30:00-02:00", "1969-12-31 23:59:59", "1700000000", "31.01.2024", "soon"),
    datetime.datetime(2024, 3, 1, 5),
]
LISTS = [
    *([], [1, 2], ["a", None, "7"], [2**70, "b"], [1.0, None], [1.5], list(range(300)), None),
    *("a|b", "a||7|", "", "['a', 'b']", "a,b"),
]
FOR_FILES = " To leave out such rows, use --skip-bad-rows."
CASES = {
    "id": (Column("x", "id"), IDS),
    "binary": (Column("x", "id", is_binary=True), [b"\xff", b"7", 7, None]),
    "both": (Column("x", "both"), IDS),
    "number": (Column("x", "number"), NUMBERS),
    "unit": (Column("x", "number", unit="kg", placeholders=("tbd",)), [2, "2 kg", "tbd", "2 lb"]),
    "time": (Column("x", "time"), TIMES),
    "formatted": (Column("x", "time", date_format="%Y-%d-%m"), ["2024-01-02", 1_700_000_000]),
    "list": (Column("x", "list"), LISTS),
    "sequence": (Column("x", "sequence", separator=","), LISTS),
    "wrapped": (Column("x", "list", separator=",", is_wrapped=True), ["{a,b}", ["a", "b"]]),
    "weighted": (Column("x", "weighted", separator=" "), ["1:0.5 2:3", "", "7:x"]),
    "vector": (
        Column("x", "vector", width=2),
        [[1, 0.5], [None, 1e300], ["1", 2], [1], [], None, "[1, 2]"],
    ),
}


def schema_of(*columns):
    return Schema(columns, (Label(name="y", task="binary"),))


def generally(schema, table):
    encoder = Encoder(schema, Reading())
    return [part.rows.compact().tolist() for part in encoder.read_source(TableSource(table))]


def in_a_call(schema, context, table):
    joined = JoinedRows(schema, ())
    reader, call = CallReader(joined), CallMatcher(joined).call(context, table, "rows")
    return [reader.encoded(values).compact().tolist() for values, _ in reader.read(call)]


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except InputError as error:
        return str(error).partition("column 'x'")[2].removesuffix(FOR_FILES) or error


@pytest.mark.parametrize("case", CASES)
def test_every_pair_of_cells_is_read_as_in_a_table(case):
    column, cells = CASES[case]
    schema = schema_of(column)
    for pair in itertools.combinations_with_replacement(cells, 2):
        table = {"x": list(pair)}
        assert outcome(in_a_call, schema, None, table) == outcome(generally, schema, table), pair


@pytest.mark.parametrize("case", CASES)
def test_a_context_is_read_as_if_each_row_had_it(case):
    column, cells = CASES[case]
    schema = schema_of(column, Column("item", "id"))
    for cell in cells:
        expanded = outcome(generally, schema, {"x": [cell] * 3, "item": [1, 2, 3]})
        assert outcome(in_a_call, schema, {"x": cell}, [1, 2, 3]) == expanded, cell


@pytest.mark.parametrize("role", ["id", "both", "time"])
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint64", "float64", "float32", "str"])
def test_arrays_are_read_as_in_a_table(role, dtype):
    schema, cells = schema_of(Column("x", role)), np.array([0, 2**30, 1_700_000_000]).astype(dtype)
    masked = np.ma.array(cells, mask=[0, 1, 0])
    for column in (cells, cells[::-1][:2], pa.array(cells), masked, pa.array(masked)):
        table = {"x": column}
        assert outcome(in_a_call, schema, None, table) == outcome(generally, schema, table)


def test_lists_of_mixed_types_stay_lists():
    schema = schema_of(Column("x", "list"))
    mixed, spelt = [[1, "a, b"], None], [["1", "a, b"], None]
    assert generally(schema, {"x": mixed}) == generally(schema, {"x": spelt})


def test_fields_of_nested_records_are_columns():
    schema = schema_of(Column("user.home.town", "id"), Column("item.price", "number"))
    flat = generally(schema, {"user.home.town": ["Oslo"] * 3, "item.price": [2, None, None]})
    context, items = {"user": {"home": {"town": "Oslo"}}}, [{"price": 2}, {}, None]
    assert in_a_call(schema, context, [{"item": own} for own in items]) == flat
    assert in_a_call(schema, context, pa.table({"item": items})) == flat
    with pytest.raises(InputError, match=r"'item\.price' is in neither"):
        in_a_call(schema, context, [{"item": {"prize": 2}}])


def test_a_long_context_shortens_the_blocks_and_errors_count_rows_across_them():
    schema = schema_of(Column("tags", "list"), Column("x", "number"))
    joined, context = JoinedRows(schema, ()), {"tags": [1] * 50_000}
    call = CallMatcher(joined).call(context, [*range(99), "free"], "rows")
    blocks = CallReader(joined).read(call)
    assert next(blocks)[0].numbers.size < 50
    with pytest.raises(InputError, match="rows, row 100, column 'x': 'free' is not a number"):
        list(blocks)
