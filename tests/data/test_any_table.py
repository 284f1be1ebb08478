"""Properties of all formats. With LONGTAIL_FUZZ=N, each takes N fresh examples."""

import csv
import gzip
import io
import json
import lzma
import os
import unicodedata
from contextlib import suppress

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from longtail.core.errors import InputError
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.data.formats.split import split_stream

FUZZ = int(os.environ.get("LONGTAIL_FUZZ", "0"))
seeded = settings(
    derandomize=not FUZZ,
    max_examples=FUZZ or 150,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

WORDS = st.text("ab é,;|\t\"'\n:=/%\\{щ", max_size=6).map(lambda text: f"w{text}x")
ROWS = st.fixed_dictionaries(
    {
        "user": st.none() | st.integers(-(2**63) + 1, 2**63 - 1),
        "word": st.none() | WORDS,
        "price": st.none() | st.integers(-(10**6), 10**6).map(lambda cents: cents / 16),
        "tags": st.lists(st.integers(0, 2**62), max_size=3),
        "click": st.integers(0, 1),
    }
)


@st.composite
def as_text(draw, rows):
    separator, mark = draw(st.sampled_from(",;\t|\x01")), draw(st.sampled_from(".,"))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    ending, text = draw(st.sampled_from(["\n", "\r\n"])), io.StringIO(newline="")
    columns = draw(st.permutations(list(rows[0])))
    writer = csv.DictWriter(
        text, columns, delimiter=separator, quoting=quoting, lineterminator=ending
    )
    writer.writeheader()
    for row in rows:
        price = "" if row["price"] is None else f"{row['price']:.4f}".replace(".", mark)
        writer.writerow(row | {"price": price, "tags": "|".join(map(str, row["tags"]))})
    return text.getvalue()


@st.composite
def as_file(draw, rows):
    form = draw(st.sampled_from(["text", "text", "JSON", "Parquet", "Arrow"]))
    if form in ("Parquet", "Arrow"):
        table, file, size = pa.Table.from_pylist(rows), io.BytesIO(), draw(st.integers(1, 9))
        if form == "Parquet":
            pq.write_table(table, file, row_group_size=size)
        else:
            pyarrow.feather.write_feather(table, file, chunksize=size)
        return file.getvalue()
    if form == "JSON":
        rows = rows[:1] + [{k: v for k, v in row.items() if v is not None} for row in rows[1:]]
        text = "\n".join(json.dumps(row, ensure_ascii=draw(st.booleans())) for row in rows)
    else:
        text = draw(as_text(rows))
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    pack = draw(st.sampled_from([bytes, gzip.compress, lambda raw: lzma.compress(raw, preset=0)]))
    return pack(content)


def fnv(word):
    state = 0xCBF29CE484222325
    for byte in unicodedata.normalize("NFC", word).encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state - (state >> 63 << 64)


@seeded
@given(st.lists(ROWS, min_size=1, max_size=12), st.data())
def test_any_table_comes_back_from_any_format(write, read, rows, data):
    trained = write("user,word,price,tags,click\n1,a,0.5,1|2,1\n2,b,1.5,3,0\n", "trained.csv")
    found = read(trained, then=write(data.draw(as_file(rows)), "any"))
    assert found["user"] == [-(2**63) if row["user"] is None else row["user"] for row in rows]
    assert found["word"] == [fnv(row["word"]) if row["word"] else -(2**63) for row in rows]
    assert found["price"] == [row["price"] for row in rows]
    assert found["tags"] == [row["tags"] for row in rows]
    assert found["label"] == [row["click"] for row in rows]


PIECES = st.sampled_from([*(bytes([byte]) for byte in b'a1,,;\t""\r\n\n\0\xff'), b"b" * 70])
BYTES = st.lists(PIECES | st.binary(max_size=3), max_size=40).map(b"".join)


@seeded
@given(BYTES, st.sampled_from(",;\t"), st.integers(1, 200))
def test_any_bytes_split_as_the_csv_module_has_them(content, separator, step):
    content = content.replace(b" ", b"_")  # which it would keep around a cell
    text = content.decode("latin-1")
    data = text.encode()
    chunks = ((data[at : at + step], 0.0) for at in range(0, len(data), step))
    lots = [lot for lot, _ in split_stream(chunks, separator, "test")]
    found = [lot.row(index) for lot in lots for index in range(len(lot))]
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True))
    except csv.Error:  # A stray quote is then plain text, so nothing else may be lost.
        marks = dict.fromkeys(map(ord, f'"\r\n{separator}'))
        assert "".join(map("".join, found)).translate(marks) == text.translate(marks)
    else:
        assert found == [row for row in rows if any(row)]


@seeded
@given(st.sampled_from([b"", b"a,b\n1,2\n", b'{"a":1}\n{"a":', b"1 2:3\n"]), BYTES)
@example(start=b"a,b\n1,2\n", rest=b"a\r,,1")
def test_any_file_is_read_or_refused(write, start, rest):
    with suppress(InputError):
        source = open_source(write(start + rest, "any"), Reading())
        for fragment in source.fragments({n: n for n in source.names}) if source.names else ():
            for block in fragment.blocks():
                assert {len(cells) for cells in block.columns.values()} == {len(block)}
                for fault in block.faults:
                    assert all(block.describe(fault, row) for row in fault.rows.nonzero()[0])
