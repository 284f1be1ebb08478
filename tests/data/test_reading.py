import datetime as dt
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.core.errors import InputError
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import find_files

CLEAN = """user,city,price,when,tags,click
1,Zürich,1.5,2024-01-13 10:00:00,3|4,1
2,Oslo,1200.25,2024-02-14 23:30:00,4,0
3,Oslo,,2024-03-15 00:00:00,,1
4,Lima,0.75,,5|3|4,0
"""
HEADER, _, BODY = CLEAN.partition("\n")


def by_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAVED_AS = {
    "tabs": CLEAN.replace(",", "\t"),
    "double colons": CLEAN.replace(",", "::"),
    "comma and space": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "UTF-16": CLEAN.encode("utf-16"),
    "latin-1": CLEAN.encode("latin-1"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "zstd": pa.Codec("zstd").compress(CLEAN.encode(), asbytes=True),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "title": "Clicks, by day\n\n" + CLEAN,
    "padded title": "Clicks,,,,,\n# exported 2024,,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "all quoted": by_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "trailing separators": by_line(lambda line: line + ","),
    "trailing separators on rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "pandas index": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.splitlines())),
    "column order": by_line(lambda line: ",".join(reversed(line.split(",")))),
    "missing words": CLEAN.replace("Oslo,,", "Oslo,NULL,").replace("0.75,,", "0.75,NA,"),
    "spreadsheet error": CLEAN.replace("Oslo,,", "Oslo,#DIV/0!,"),
    "true and false": CLEAN.replace(",1\n", ",True\n").replace(",0\n", ",FALSE\n"),
    "yes and no": CLEAN.replace(",1\n", ",yes\n").replace(",0\n", ",No\n"),
    "plus and minus": CLEAN.replace(",1\n", ",+1\n").replace(",0\n", ",-1.0\n"),
    "printed lists": CLEAN.replace("5|3|4", "[5 3 4]").replace("3|4", "\"['3', '4']\""),
    "totals": CLEAN + "Total,,1202.5,,,2\n\n",
    "totals with no line break": CLEAN + ",Grand total:,1202.5,,,",
    "zones": CLEAN.replace("13 10:00:00", "13T12:00:00.5+02:00").replace("30:00", "30:00Z"),
}


def test_a_clean_file(write, read):
    rows = read(write(CLEAN))
    assert rows["user"] == [1, 2, 3, 4]
    assert rows["price"] == [1.5, 1200.25, None, 0.75]
    assert rows["when"] == [10, 23, 0, 24]
    assert rows["weekday"] == [dt.date(2024, m, 12 + m).weekday() for m in (1, 2, 3)] + [7]
    assert rows["tags"] == [[3, 4], [4], [], [5, 3, 4]]
    assert rows["label"] == [1, 0, 1, 0]
    assert rows["city"][0] != rows["city"][1] == rows["city"][2]


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_as_the_clean_one(write, read, form):
    clean, saved = write(CLEAN), write(SAVED_AS[form])
    assert read(saved) == read(clean)
    assert read(clean, then=saved) == read(clean)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["5 kg", "0.5kg", "", "-2 kg"], [5, 0.5, None, -2]),
        (["$5", "$1,200.50", "NA", "-$2"], [5, 1200.5, None, -2]),
        (["12%", "0.5 %", "3", "-2%"], [12, 0.5, 3, -2]),
        (["5,5\u00a0€", "1.200,00\u00a0€", "", "-2 €"], [5.5, 1200, None, -2]),
        (["5\u2009kg", "0.5\u2009kg", "", "-2\u2009kg"], [5, 0.5, None, -2]),
        (["USD 5", "USD 0.5", "", "USD -2"], [5, 0.5, None, -2]),
        (["5 m2", "0.5 m2", "", "70 m2"], [5, 0.5, None, 70]),
        (["\u22125 °C", "\u22120,5 °C", "", "2 °C"], [-5, -0.5, None, 2]),
        (["\u2212$5", "$\u22120.5", "", "$2"], [-5, -0.5, None, 2]),
        (["1'250 CHF", "2\u2019000.50 CHF", "", "-2 CHF"], [1250, 2000.5, None, -2]),
        (["($3)", "($1,200.50)", "", "$2 "], [-3, -1200.5, None, 2]),
        ([" $(3.00)", " $ (4.50)", " $-   ", " $  2.00 ", "-"], [-3, -4.5, 0, 2, None]),
        (["(3,50 €)", "(4,00) €", " -   € ", "2,00 €"], [-3.5, -4, 0, 2]),
    ],
)
def test_numbers_with_a_unit_are_numbers(write, read, cells, numbers):
    path = write("x;y;click\n" + "".join(f"{cell};{cell or 1};1\n" for cell in cells))
    assert read(path)["x"] == read(path, roles={"x": "number"})["x"] == numbers


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["\u22125,5", "\u22121\u00a0200", "2,25"], [-5.5, -1200, 2.25]),
        (["1'250.50", "12\u2019000", "3"], [1250.5, 12000, 3]),
    ],
)
def test_swedish_and_swiss_numbers_are_numbers(write, read, cells, numbers):
    assert read(write("x;click\n" + "".join(f"{cell};1\n" for cell in cells)))["x"] == numbers


@pytest.mark.parametrize("cell", ["(3 kg)", "- kg"])
def test_only_money_is_read_as_accounts_write_it(write, read, cell):
    with pytest.raises(InputError, match="is not a number in 'kg'"):
        read(write("x,click\n5 kg,1\n6 kg,0\n"), then=write(f"x,click\n{cell},1\n"))


@pytest.mark.parametrize("ending", ["\n\n", "\r\r\n", "\n,\n"])
def test_blank_rows_do_not_hide_a_quoted_decimal_comma(write, read, ending):
    assert read(write('x,click\n"1,5",1\n"2,25",0\n'.replace("\n", ending)))["x"] == [1.5, 2.25]
    with pytest.raises(InputError, match="Name the --decimal mark"):
        read(write('x,click\n"1,250",1\n3,0' + ending))


def test_a_column_with_a_unit_settles_its_own_decimal_mark(write, read):
    rows = read(write("x;z;click\n1.250 kg;1,5;1\n5.5 kg;2,5;0\n"))
    assert (rows["x"], rows["z"]) == ([1.25, 5.5], [1.5, 2.5])


@pytest.mark.parametrize(("first", "later"), [("Jan", "Feb"), ("March", "May"), ("AM", "PM")])
def test_a_month_or_half_of_the_day_is_no_unit(write, read, first, later):
    trained = write(f"day,click\n10 {first},1\n11 {first},0\n")
    days = read(trained, then=write(f"day,click\n10 {first},1\n10 {later},0\n"))["day"]
    assert len(set(days)) == 2


def test_a_unit_that_training_never_saw_is_named_as_the_cause(write, read):
    with pytest.raises(InputError, match=r"line 2, column 'price': '\$5' has a unit, and the"):
        read(write("price,click\n1.5,1\n2,0\n"), then=write("price,click\n$5,1\n"))


def test_another_unit_is_a_bad_row_and_a_label_may_have_one(write, read):
    kilos = write("weight,paid\n5 kg,$1.50\n6 kg,$20\n")
    assert read(kilos, "paid", task="regression") == {"weight": [5, 6], "label": [1.5, 20]}
    with pytest.raises(InputError, match=r"line 3, column 'weight': '7 g' is not a number in 'kg'"):
        read(kilos, "paid", task="regression", then=write("weight,paid\n5,2\n7 g,3\n"))


@pytest.mark.parametrize(
    ("rows", "kept"),
    [
        ("Shell,5,1\nEsso,7,0\nTotal,12,1\n", 2),
        ("Shell,5,1\nEsso,7,0\nTotal,6,1\n", 3),
        ("Shell,5,1\nEsso,-7,0\nAral,4,0\nTotal,2,1\n", 3),
        ("Shell,5,1\nEsso,-7,-1\nAral,4,1\nTotal,3,1\n", 4),
        ("Shell,5,1\nEsso,7,0\nAral,6,0\nTotal,8,1\n", 4),
        ("Total,5,1\nEsso,7,0\nTotal,12,1\n", 3),
        ("Shell,5,1\nEsso,7,0\nTotal,12,1\nEsso,1,0\n", 4),
    ],
)
def test_a_category_named_total_is_data(write, read, rows, kept):
    assert len(read(write("brand,litres,click\n" + rows))["label"]) == kept


def test_parquet_reads_as_text_does(write, read):
    times = [dt.datetime(2024, 1, 13, 10), dt.datetime(2024, 2, 14, 23, 30)]
    columns = {
        "user": pa.array([1, 2, 3, 4], pa.uint64()),
        "city": pa.array(["Zürich", "Oslo", "Oslo", "Lima"]).dictionary_encode(),
        "price": pa.array([1.5, 1200.25, None, 0.75], pa.float32()),
        "when": [*times, dt.datetime(2024, 3, 15), None],
        "tags": [[3, 4], [4, None], None, [5, 3, 4]],
        "click": [True, False, True, False],
    }
    clean, typed = write(CLEAN), write(columns)
    assert read(typed) == read(clean) == read(clean, then=typed) == read(typed, then=clean)


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda item: pa.list_(item, 2)])
@pytest.mark.parametrize("item", [pa.int32(), pa.int64(), pa.uint32()])
def test_lists_of_any_type_read_alike(write, read, kind, item):
    lists = [[row, 2**31 - 1] for row in range(20_000)]
    path = write({"tags": pa.array(lists, kind(item)), "click": [0, 1] * 10_000})
    assert read(path)["tags"] == lists


def test_names_match_in_any_case(write, read):
    clean = write(CLEAN)
    assert read(clean, then=write(HEADER.upper() + " \n" + BODY)) == read(clean)


def test_without_a_header_columns_are_numbered(write, read):
    rows = read(write(BODY), label="c5")
    assert (rows["c2"], rows["label"]) == ([1.5, 1200.25, None, 0.75], [1, 0, 1, 0])
    assert read(write("a,x,yes\nb,y,no\nc,x,yes\n"), label="c2")["label"] == [1, 0, 1]
    assert read(write("u,v,w\na,x,yes\nb,y,no\n"), label="w")["label"] == [1, 0]


def test_flags_settle_what_cannot_be_worked_out(write, read):
    path = write("2023~2024\nщи~1\nшип~0\n".encode("cp1251"))
    given = read(path, label="2024", separator="~", header=1, encoding="cp1251")
    assert given["2023"] == read(write("word,click\nщи,1\nшип,0\n"))["word"]


def test_every_row_of_uneven_row_groups_is_read_once(tmp_path, read):
    table = pa.table({"user": range(40_001), "click": [0, 1] * 20_000 + [1]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7001)
    assert read(tmp_path / "a.parquet", roles={"user": "id"})["user"] == list(range(40_001))


def test_ids_above_int64_stay_apart(write, read):
    big = [10000169349117863715, 10000169349117863716]
    text = read(write(f"a,click\n{big[0]},1\n{big[1]},0\n"))["a"]
    assert text[0] != text[1]
    assert read(write({"a": pa.array(big, pa.uint64()), "click": [1, 0]}))["a"] == text


def test_an_id_is_the_same_as_text_integer_and_float(write, read):
    text = read(write("user,click\n123,1\n123.0,0\n,1\n0123,0\n"))["user"]
    assert text[:3] == [123, 123, MISSING_ID]
    assert text[3] != 123
    for cells in ([123, None], [123.0, None], [123.0, float("nan")], ["123", None]):
        assert read(write({"user": cells, "click": [1, 0]}))["user"] == [123, MISSING_ID]


def test_an_id_that_a_float_has_rounded_is_refused(write, read):
    with pytest.raises(InputError, match=r"row 2, column 'user'.*through a float"):
        read(write({"user": [1.0, 2.0**60], "click": [1, 0]}))


def test_an_unknown_label_is_never_a_silent_negative(write, read):
    train, test = write("39,<=50K\n50,>50K\n38,<=50K\n"), write("50,>50K\n25,<=50K.\n")
    assert read(train, label="c1", positive=">50K")["label"] == [0, 1, 0]
    with pytest.raises(InputError, match=r"line 2, column 'c1': the label '<=50K\.' is unknown"):
        read(train, label="c1", positive=">50K", then=test)
    with pytest.raises(InputError, match=r"line 3, column 'c1': the label '>50K\.' is unknown"):
        read(write("39,<=50K\n50,>50K\n38,>50K.\n"), label="c1", positive=">50K")


def test_numeric_labels(write, read):
    text = write("user,y\n1,0.7\n2,0.69\n3,4\n")
    assert read(text, label="y", threshold=0.7)["label"] == [1, 0, 1]
    assert read(text, label="y", task="regression")["label"] == pytest.approx([0.7, 0.69, 4])
    narrow = write({"user": [1, 2], "y": pa.array([0.7, 0.69], pa.float32())})
    assert read(narrow, label="y", threshold=0.7)["label"] == [1, 0]


def test_one_late_latin1_byte_is_read(write, read):
    lines = [b"city,click", "é,1".encode(), *[b"a,0"] * 59_997, b"\xe9,1"]
    cities = read(write(b"\n".join(lines)))["city"]
    assert cities[-1] == cities[0] != cities[1]


@pytest.mark.parametrize("line", [60_000, 150_000])
def test_late_text_in_a_numeric_column_is_refused_or_skipped(write, read, line):
    path = write("price,click\n" + "1.5,1\n2.5,0\n" * (line // 2 - 1) + "free,1\n3.5,0\n", "p.csv")
    with pytest.raises(InputError, match=rf"p.csv, line {line}, column 'price': 'free' is not a"):
        read(path)
    assert read(path, skip_bad_rows=True)["price"][-2:] == [2.5, 3.5]


NAMES = [f"n{index}" for index in range(23)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            ",".join([*NAMES, "click"]) + "".join(f"\n{i % 2}" + ",1" * 24 for i in range(5)),
            "line 1: the header has 24 names, but the rows have 25 fields",
        ),
        ('user,click\n"a\nb",1\n\n2,0,9\n3,1\n4,0\n', "line 5: expected 2 fields .* found 3"),
        ("user,item,click\n1,2,1\n3,0\n4,5,1\n", "line 3: expected 3 fields .* found 2"),
        ("user,click\n1,1\n2,\n3,0\n", "line 3, column 'click': the label '' is missing"),
        ("user,click\n1,1\n2,0\n3,-1\n", "line 4.*third class"),
        ("user,click\n1,3\n2,4\n3,5\n", "holds '3', '4', '5'.*--threshold"),
        ("user,clicks\n1,1\n", "no column 'click'. Did you mean 'clicks'"),
        ("1,1\n2,0\n", "columns are c0 to c1"),
        ("price;click\n1,250;1\n2,500;0\n", "line 2, column 'price'.*--decimal"),
        ("day,click\n01/02/2024,1\n03/04/2024,0\n", "--date-format %d/%m/%Y"),
        ("tags,click\n" + "1|" * 100_001 + ",1\n2|3,0\n", "line 2.*limit of 100,000 ids"),
        ("a," * 10_001 + "click\n" + "1," * 10_001 + "1\n", "limit of 10,000 columns"),
        ("", "no rows"),
        ("user,click\n", "no rows"),
        (gzip.compress(CLEAN.encode() * 99)[:-30], "cut short or damaged"),
        (b"PAR1\x15 and no more", "not a whole Parquet file"),
        (b"PK\x03\x04 and no more", "a zip archive that cannot be read"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
        ('[{"user": 1, "click": 0}]', "is JSON, but not JSON lines"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_cause(write, read, content, message):
    with pytest.raises(InputError, match=message):
        read(write(content))


def test_ambiguous_numbers_and_dates_follow_their_flags(write, read):
    prices = write("price;click\n1,250;1\n2,500;0\n")
    assert read(prices, decimal=",")["price"] == [1.25, 2.5]
    assert read(prices, decimal=".")["price"] == [1250, 2500]
    days = write("day,click\n01/02/2024,1\n03/04/2024 1:30 PM,0\n")
    assert read(days, date_format="%d/%m/%Y")["weekday"] == [3, 2]
    assert read(days, date_format="%m/%d/%Y")["day"] == [0, 13]
    assert read(write("day,click\n01/02/2024,1\n01/13/2024,0\n"))["weekday"] == [1, 5]


@pytest.mark.parametrize("ticks", [1, 10**3, 10**6, 10**9])
def test_epoch_times_in_any_unit(write, read, ticks):
    seconds = int(dt.datetime(2024, 1, 13, 10, 30, tzinfo=dt.UTC).timestamp())
    rows = read(write(f"timestamp,click\n{seconds * ticks},1\n0,0\n"))
    assert (rows["timestamp"], rows["weekday"]) == ([10, 24], [5, 7])


def test_libsvm_agrees_with_scikit_learn(tmp_path, read):
    import numpy as np
    from sklearn.datasets import dump_svmlight_file

    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 9)).round(3) * (rng.random((60, 9)) < 0.3)
    labels, path = rng.choice([-1, 1], 60), tmp_path / "a.svm"
    dump_svmlight_file(values, labels, str(path), comment="made here", query_id=range(60))
    rows = read(path, label="c0")
    found = np.zeros_like(values)
    for row, terms in enumerate(rows["c1"]):
        for term in terms:
            found[row, term["id"]] = term["weight"]
    np.testing.assert_allclose(found, np.sign(values) * np.log2(1 + abs(values)), atol=1e-6)
    assert rows["label"] == (labels > 0).tolist()


def test_libffm_has_a_column_for_each_field(write, read):
    text = "1 0:7:1 2:9:3 0:8:1\n0\t2:5:1 # no field 0\n"
    rows = read(write(text), label="c0")
    assert rows["c1"] == [[{"id": 7, "weight": 1}, {"id": 8, "weight": 1}], []]
    assert rows["c3"] == [[{"id": 9, "weight": 2}], [{"id": 5, "weight": 1}]]
    assert read(write(text), label="c0", then=write("1 2:5:1\n"))["c1"] == [[]]
    with pytest.raises(InputError, match=r"line 3: .*a term is not field:id:weight"):
        read(write(text + "1 0:7\n"), label="c0")


def test_folders_and_globs_give_data_files_in_natural_order(tmp_path, write):
    names = ["day_2.csv", "day_10.csv", "x[1].csv"]
    for name in [*names, "_SUCCESS", ".hidden", "README.txt"]:
        write("a\n", name)
    assert [path.name for path in find_files([tmp_path])] == names
    assert [path.name for path in find_files([tmp_path / "day_*", tmp_path / names[2]])] == names
    with pytest.raises(InputError, match="no data file at"):
        find_files([tmp_path / "*.tsv"])
