import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.core.errors import InputError
from longtail.data.formats.location import located
from longtail.data.formats.ranges import text_ranges
from longtail.data.formats.reading import MAX_LINE_BYTES
from longtail.data.formats.split import split_stream

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
QUOTED = st.text('a,"\t\n', max_size=3)


def records(data, separator=",", step=1 << 20):
    chunks = ((data[at : at + step], 0.0) for at in range(0, len(data), step))
    return [
        (int(part.lines[index]), part.row(index))
        for part, _ in split_stream(chunks, separator, "test")
        for index in range(len(part))
    ]


@seeded
@given(
    st.lists(st.lists(st.text('ab,;"\t\r\né:', max_size=5), min_size=1, max_size=4), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 20),
)
def test_cells_and_lines_agree_with_the_csv_module(rows, separator, quoting, step):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
    text.seek(0)
    reader, expected, line = csv.reader(text, delimiter=separator), [], 1
    for row in reader:
        if any(row):
            expected.append((line, row))
        line = reader.line_num + 1
    assert records(text.getvalue().encode(), separator, step) == expected


@seeded
@given(st.text('a ,:"\r\n', max_size=40), st.sampled_from([",", "::", " "]), st.integers(1, 9))
def test_any_text_splits_alike_however_it_is_chunked(text, separator, step):
    assert records(text.encode(), separator, step) == records(text.encode(), separator)


@seeded
@given(
    st.lists(st.lists(st.text("ab1", max_size=70) | QUOTED, min_size=1, max_size=30), max_size=6),
    st.sampled_from(",\t"),
)
def test_long_lines_agree_with_the_csv_module(rows, separator):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator).writerows(rows)
    found = records(text.getvalue().encode(), separator)
    assert [row for _, row in found] == [row for row in rows if any(row)]


@seeded
@given(st.text('aaa,"\r\n\n', max_size=120), st.integers(2, 40))
def test_any_file_splits_alike_in_stretches(tmp_path_factory, text, size):
    (path := tmp_path_factory.getbasetemp() / "cut.csv").write_bytes(data := f"a\n{text}".encode())
    found = [
        (text_range.lines_before() + int(lot.lines[index]), lot.row(index))
        for text_range in text_ranges(located(path), None, ",", size)
        for lot, _ in text_range.records()
        for index in range(len(lot))
    ]
    assert found == records(data)


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (b'1,"a\nb"\n' * 1000, 8),
        (b"1,abcde\r" * 1000, 1),
        (("1,a\n" * 1000).encode("utf-16"), 1),
        (gzip.compress(b"1,abcde\n" * 1000, 0), 1),
    ],
    ids=["quoted", "CR", "UTF-16", "gzip"],
)
def test_a_file_is_cut_only_where_it_can_be_entered(tmp_path, content, count):
    (path := tmp_path / "a").write_bytes(content)
    rows = [
        sum(len(lot) for lot, _ in s.records()) for s in text_ranges(located(path), None, ",", 1000)
    ]
    assert (len(rows), sum(rows)) == (count, 1000)
    assert min(rows) > 100


@pytest.mark.parametrize(
    ("text", "separator", "rows"),
    [
        ("1::Alien: 3::5", "::", [["1", "Alien: 3", "5"]]),
        ('a, "b, c", d \r1,2,3\r', ",", [["a", "b, c", "d"], ["1", "2", "3"]]),
        ("1   2  3\n", " ", [["1", "2", "3"]]),
        ('"Great" film\t1\n5" disk\t0\n', "\t", [['"Great" film', "1"], ['5" disk', "0"]]),
        ('"open,1\nb,0\n"c",1\n', ",", [['"open', "1"], ["b", "0"], ["c", "1"]]),
    ],
)
def test_what_strict_csv_has_no_rule_for(text, separator, rows):
    assert [row for _, row in records(text.encode(), separator)] == rows


def test_an_endless_line_is_refused_at_the_limit():
    def endless():
        yield b"a,b\n", 0.0
        for _ in range(2 * MAX_LINE_BYTES >> 22):
            yield b"x" * (1 << 22), 0.0
        pytest.fail("read on past the limit")

    with pytest.raises(InputError, match="line 2: longer than the limit of 16 MB"):
        list(split_stream(endless(), ",", "test"))
