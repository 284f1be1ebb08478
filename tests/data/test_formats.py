import gzip
import io
import json
import lzma
import pickle
import sqlite3
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from longtail.core.errors import InputError
from longtail.data.formats import decoding
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import find_files
from longtail.data.formats.memory import TableSource
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source

CSV = "user,at.city,price,tags,click\n1,Zürich,1.5,3|4,1\n2,,2,,0\n9007199254740993,Oslo,,4|5,1\n"
ROWS = [
    {"user": 1, "at": {"city": "Zürich"}, "price": 1.5, "tags": [3, 4], "click": 1},
    {"click": 0, "user": 2, "price": 2},
    {"user": 2**53 + 1, "at": {"city": "Oslo"}, "price": None, "tags": [4, 5], "click": 1},
]
TABLE = pa.Table.from_pylist(ROWS)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def saved(writer, table=TABLE, **options):
    writer(table, file := io.BytesIO(), **options)
    return file.getvalue()


def write_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


FORMS = {
    "JSON lines": lines(ROWS),
    "JSON lines from Windows": b"\xef\xbb\xbf" + lines(ROWS).replace(b"\n", b"\r\n \r\n").rstrip(),
    "JSON lines in gzip": gzip.compress(lines(ROWS)),
    "Parquet": saved(pq.write_table),
    "Feather": saved(pyarrow.feather.write_feather, chunksize=2),
    "Arrow stream": saved(write_stream),
    "xz": lzma.compress(CSV.encode()),
    "lz4": pa.Codec("lz4").compress(CSV.encode(), asbytes=True),
    "zip": zipped({"d/": "", "d/a.csv": CSV, "README.txt": "Hi", "__MACOSX/._a.csv": "x"}),
    "zip of JSON lines": zipped({"a.jsonl": lines(ROWS)}),
    "zip of Parquet": zipped({"a.parquet": saved(pq.write_table)}),
    "row numbers": "".join(f"{i}," * bool(i) + f"{s}\n" for i, s in enumerate(CSV.splitlines())),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_reads_as_csv_does(write, read, form):
    clean, other = write(CSV), write(FORMS[form])
    assert read(other) == read(clean) == read(clean, then=other) == read(other, then=clean)
    assert read(other)["user"] == [1, 2, 2**53 + 1]
    assert open_source(other, Reading()).names == ("user", "at.city", "price", "tags", "click")


@pytest.mark.parametrize("table", [TABLE, TABLE.to_pydict(), TABLE.to_pandas()], ids=type)
def test_a_struct_in_memory_gives_a_column_for_each_field(table):
    (fragment,) = TableSource(table).fragments({"city": "at.city"})
    assert next(fragment.blocks()).columns["city"].to_pylist() == ["Zürich", None, "Oslo"]


def database():
    (connection := sqlite3.connect(":memory:")).execute("create table t (a)")
    content = connection.serialize()
    connection.close()
    return content


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return file.getvalue()


REFUSED = {
    "an Excel workbook": zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}),
    "an ORC file": saved(pyarrow.orc.write_table),
    "an Avro file": b"Obj\x01\x04\x14avro.codec",
    "a pickle": pickle.dumps(ROWS),
    "a NumPy file": saved(lambda _, file: np.save(file, np.ones(3))),
    "a SQLite database": database(),
    "a TFRecord file": (5).to_bytes(8, "little") + b"1234hello5678",
    "a tar archive": tar(),
    "several files: 'a.csv', 'b.csv'": zipped({"a.csv": CSV, "b.csv": CSV}),
    "not JSON lines": json.dumps(ROWS[0], indent=2),
    "limit of 10,000 columns": lines({"seen": {f"item{n}": 1}} for n in range(50_000)),
    "Vowpal Wabbit": "1 |f 3:0.5\n-1 2.0 'tag|user a b |item c:2\n0 | price:.23 age:4\n",
    "not a whole Arrow file": FORMS["Feather"][:-20],
    "cut short or damaged": FORMS["xz"][:-20],
    "is not text": np.random.default_rng(0).bytes(2000),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_read_is_refused_by_name(write, read, name):
    with pytest.raises(InputError, match=name):
        read(write(REFUSED[name], "a.tfrecord" if "TFRecord" in name else "a"))


def test_text_that_only_resembles_another_format_is_read(write, read):
    assert read(write("ORCID,click\n1,1\n2,0\n"))["label"] == [1, 0]
    assert read(write("1 | a b | 3\n0 | c d | 4\n"), label="c0")["c2"] == [3, 4]


def test_a_flipped_bit_fails_a_parquet_checksum(write, read):
    table = pa.table({"user": [0x1122334455, 7, 2**40], "click": [1, 0, 1]})
    whole = saved(pq.write_table, table, write_page_checksum=True, compression="none")
    assert read(write(whole))["user"][0] == 0x1122334455
    with pytest.raises(InputError, match=r"not a whole Parquet file.*checksum"):
        read(write(whole.replace(b"\x55\x44\x33", b"\x54\x44\x33", 1)))


def test_zones_with_an_offset_and_lists_of_categories(write, read):
    table = pa.table(
        {
            "when": pa.array([3600 * h for h in (1, 2, 3)], pa.timestamp("s", "+05:30")),
            "tags": pa.array([["1"], ["2", "3"], []], pa.list_(pa.dictionary("int8", "string"))),
            "click": [1, 0, 1],
        }
    )
    rows = read(write(saved(pq.write_table, table, row_group_size=1)))
    assert (rows["when"], rows["tags"]) == ([1, 2, 3], [[1], [2, 3], []])


@pytest.mark.parametrize(("first", "last"), [(6, 20_001), (6, 7), (29_999, 30_001)])
@pytest.mark.parametrize("ending", ["\n", "\r\n\r\n"])
def test_two_stray_quotes_swallow_no_rows_in_silence(write, read, first, last, ending):
    titles = {first: '"Best tv', last: 'tv 27"'}
    rows = [f"{line},{titles.get(line, 'radio')},{line % 2}" for line in range(2, 30_002)]
    line = first if ending == "\n" else 2 * first - 1
    with pytest.raises(InputError, match=f"line {line}: a quote opens here, and joins"):
        read(write(ending.join(["user,title,click", *rows])))


def test_text_over_several_lines_is_one_cell(write, read):
    text = 'user,review,click\n1,"Good, cheap\nand, I think, fast\nso, buy",1\n2,"a,b\nc,d",0\n'
    assert read(write(text))["user"] == [1, 2]


@pytest.mark.parametrize("before", [1, 2000])
@pytest.mark.parametrize("row", ["a\0b,1", "\0" * 600 + "a,1", '"a\0",1'])
def test_a_nul_makes_a_bad_row(write, read, before, row):
    path = write("user,click\n" + "5,1\n" * before + f"{row}\n6,0\n")
    with pytest.raises(InputError, match=f"line {before + 2}: it holds a NUL"):
        read(path)
    assert read(path, skip_bad_rows=True)["user"] == [5] * before + [6]


@pytest.mark.parametrize("chunk", [64, 1 << 21])
@pytest.mark.parametrize(
    "values",
    [
        [1, 2, "a", "3", True, None],
        [2**63 - 1, 2**53 + 1, 1.0, 5],
        [2**64 - 1, 2**64 - 2, 7],
        ["2024-01-13", "2024-01-13T10:00:00+02:00", "2024-01-13 10:00:00"],
    ],
)
def test_a_key_keeps_its_ids_whatever_types_it_has(write, read, monkeypatch, values, chunk):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", chunk)
    values = [value for value in values for _ in range(6)]
    text = write("a,click\n" + "".join(f"{value},1\n" for value in values))
    path = write(lines({"a": value, "click": 1} for value in values))
    assert read(path, roles={"a": "id"}) == read(text, roles={"a": "id"})


def test_keys_that_come_late_or_change(write, read, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 100)
    early = [{"click": 1, "tags": [], "at": None}] * 9 + [{"click": 1, "tags": [1]}] * 9
    late = {"click": 0, "tags": ["2", 3], "user": 7, "at": {"x": 0.5}}
    rows = read(write(lines([*early, late])))
    assert rows.keys() == {"label", "tags", "user", "at.x"}
    assert rows["user"] == [MISSING_ID] * 18 + [7]
    assert rows["tags"] == [[]] * 9 + [[1]] * 9 + [[2, 3]]
    assert rows["at.x"] == [None] * 18 + [0.5]


def test_a_key_may_be_absent_from_a_later_file_but_not_from_all(tmp_path, write, read):
    (tmp_path / "d").mkdir()
    first = write(lines([{"user": 1, "click": 1}]), "d/part-0.json")
    second = write(lines([{"click": 0}]), "d/part-1.json")
    assert read(tmp_path / "d")["user"] == [1, MISSING_ID]
    with pytest.raises(InputError, match="no column 'user'"):
        read(first, then=second)


@pytest.mark.parametrize("bad", ['{"user": 3, "cli', "null", "[1]", '{"a":1}{"a":2}', "[" * 5000])
def test_a_bad_json_line_is_named_or_skipped(write, read, bad):
    path = write(f'{{"user": 1, "click": 1}}\n\n{bad}\n{{"user": 2, "click": 0}}\n')
    with pytest.raises(InputError, match=r"line 3: .* is not a JSON object"):
        read(path)
    assert read(path, skip_bad_rows=True)["user"] == [1, 2]


@pytest.mark.parametrize("text", ["{'user': 1, 'click': 1}\n" * 3, '{"user": 1, "click": 1}\r' * 3])
def test_a_file_of_only_bad_json_lines_does_not_pass_for_empty(write, read, text):
    with pytest.raises(InputError, match=r"line 1: .* is not a JSON object"):
        read(write(text, "log.jsonl"))


def test_json_lines_are_cut_into_fragments_that_know_their_lines(write):
    source = open_source(write(lines({"n": n, "q": '"'} for n in range(1, 501))), Reading())
    blocks = [block for each in source.fragments({"n": "n"}, 1000) for block in each.blocks()]
    assert len(blocks) > 5
    found = [n for block in blocks for n in block.columns["n"].to_pylist()]
    places = [block.places_before() + line for block in blocks for line in block.places]
    assert found == places == list(range(1, 501))


def test_json_in_a_folder_is_data_only_where_nothing_else_is(tmp_path, write):
    (tmp_path / "run").mkdir()
    for name in ("a.jsonl", "b.json.gz", "info.json", "_SUCCESS", "run/run.json", "run/x.jsonl"):
        write("{}", name)
    assert [file.name for file in find_files([tmp_path])] == ["a.jsonl", "b.json.gz"]
    (tmp_path / "b.json.gz").rename(tmp_path / "b.csv")
    assert [file.name for file in find_files([tmp_path])] == ["b.csv"]
