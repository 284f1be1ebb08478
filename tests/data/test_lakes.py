"""Partitioned folders, Delta tables and URLs."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from typer.testing import CliRunner

from longtail.cli.commands import app
from longtail.core.errors import InputError
from longtail.data.formats.cells import MISSING_ID
from longtail.data.formats.files import find_files
from longtail.data.formats.reading import Reading
from longtail.data.formats.sources import open_source
from longtail.training.config import Config

TABLE = pa.table(
    {
        "user": [1, 2, 3, 4],
        "country": ["de", "a/b=c %41 é", None, "007"],
        "price": [1.5, 2.0, 2.0, None],
        "click": [1, 0, 1, 0],
    }
)


def by_user(rows):
    return {name: [cells[at] for at in np.argsort(rows["user"])] for name, cells in rows.items()}


def partitioned(table, folder, by, form="parquet"):
    from pyarrow.dataset import write_dataset

    if form == "delta":
        write_deltalake(folder, table, partition_by=by)
    else:
        write_dataset(table, folder, format=form, partitioning=by, partitioning_flavor="hive")


@pytest.mark.parametrize("form", ["parquet", "csv", "arrow", "delta"])
def test_partitions_are_columns(tmp_path, read, form):
    pyarrow.csv.write_csv(TABLE, clean := tmp_path / "a.csv")
    partitioned(TABLE, folder := tmp_path / "t", ["country", "price"], form)
    assert by_user(read(clean, then=folder)) == read(clean)
    assert by_user(read(clean, then=folder / "country=de"))["country"] == read(clean)["country"][:1]


def test_a_folder_above_gives_a_column_only_if_it_varies(tmp_path):
    partitioned(TABLE, folder := tmp_path / "lr=0.1", ["click"])

    def names(*patterns):
        return open_source(find_files(patterns)[0], Reading()).names[3:]

    assert names(folder) == names(folder / "*/*") == names(*folder.iterdir()) == ("click",)
    assert names(folder / "click=1") == ()


def test_a_delta_table_is_read_as_it_is_now(tmp_path, read):
    folder = tmp_path / "lake" / "a table"
    for first in (0, 1000):
        rows = pa.table({"user": range(first, first + 200), "click": [0, 1] * 100})
        write_deltalake(folder, rows, mode="overwrite")
    for path in (folder, folder.parent, folder / "*.parquet", folder.as_uri()):
        assert read(path, roles={"user": "id"})["user"] == list(range(1000, 1200))
    (live,) = find_files(list(folder.glob("*.parquet")))

    shutil.move(live.path, tmp_path / "away")
    with pytest.raises(InputError, match="lacks its file"):
        read(folder)
    shutil.move(tmp_path / "away", live.path)

    DeltaTable(folder).delete("user >= 1002")
    wider = pa.table({"user": [5], "click": [1], "item": [9]})
    write_deltalake(folder, wider, mode="append", schema_mode="merge")
    rows = by_user(read(folder))
    assert (rows["user"], rows["item"]) == ([5, 1000, 1001], [9, MISSING_ID, MISSING_ID])


@pytest.mark.parametrize("feature", ["deletionVectors", "columnMapping"])
def test_a_delta_table_whose_files_mislead_is_refused(tmp_path, read, feature):
    write_deltalake(tmp_path, TABLE)
    (log,) = (tmp_path / "_delta_log").glob("*.json")
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    for action in actions:
        if "protocol" in action:
            action["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7}
            action["protocol"] |= {"readerFeatures": [feature], "writerFeatures": [feature]}
        if "metaData" in action and feature == "columnMapping":
            action["metaData"]["configuration"] = {"delta.columnMapping.mode": "name"}
            schema = json.loads(action["metaData"]["schemaString"])
            for at, field in enumerate(schema["fields"], 1):
                field["metadata"]["delta.columnMapping.id"] = at
                field["metadata"]["delta.columnMapping.physicalName"] = f"col-{at}"
            action["metaData"]["schemaString"] = json.dumps(schema)
    log.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(InputError, match=f"Delta table with {feature}"):
        read(tmp_path)


def test_delta_without_its_extra_gives_the_line_that_installs_it(tmp_path, read, monkeypatch):
    write_deltalake(tmp_path, TABLE)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"pip install 'longtail\[delta\]'"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("Iceberg", "metadata/00001-a.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "snapshot/snapshot-1"),
    ],
)
def test_other_table_formats_are_refused_by_name(tmp_path, kind, log):
    partitioned(TABLE, tmp_path / "t/data", ["click"])
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).touch()
    for pattern in ("", "t", "t/data", "t/**/*.parquet"):
        with pytest.raises(InputError, match=f"in the {kind} format"):
            find_files([tmp_path / pattern])


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as reading takes."""

    def do_GET(self):
        url = urlsplit(self.path)
        path, query = self.server.root / unquote(url.path[1:]), dict(parse_qsl(url.query))
        status, headers, body = 200, {}, b""
        if "list-type" in query:
            body = self.listing(path, query.get("prefix", ""), query.get("start-after", ""))
        elif path.is_file():
            body = path.read_bytes()
            headers = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT", "ETag": '"1"'}
            if span := self.headers.get("Range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status, body = 206, body[first : last + 1]
        elif path.parent != self.server.root:
            status = 404
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def listing(self, bucket, prefix, after):
        keys = sorted(str(file.relative_to(bucket)) for file in bucket.rglob("*") if file.is_file())
        entries = [
            f"<Contents><Key>{key}</Key><Size>{(bucket / key).stat().st_size}</Size>"
            "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            for key in keys
            if key.startswith(prefix) and key > after
        ]
        count = f"<KeyCount>{len(entries)}</KeyCount>"
        return f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>".encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """Gives the URL of a path in `tmp_path / "bucket"`."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "bucket").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.root = tmp_path
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        query = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        yield lambda path: f"s3://bucket/{path}?{query}"
        server.shutdown()


def test_urls_read_as_paths_do(tmp_path, read, s3):
    pyarrow.csv.write_csv(TABLE, clean := tmp_path / "bucket/a b.csv")
    partitioned(TABLE, tmp_path / "bucket/parts", ["country"])
    for _ in range(2):
        write_deltalake(tmp_path / "bucket/delta", TABLE, mode="overwrite")
    for path in ("a b.csv", "*.csv", "parts/", "parts/**/*.parquet", "delta"):
        assert by_user(read(clean, then=s3(path))) == read(clean)
    with pytest.raises(InputError, match="no data file at s3://bucket/part"):
        find_files([s3("part")])


@pytest.mark.parametrize("rest", ["key:hun/ter2@bucket/a.csv", "bucket/a.csv?sig=hunter2"])
def test_a_secret_in_a_url_is_neither_stored_nor_shown(rest):
    url = f"example://{rest}"
    for use in (find_files, lambda files: Config(files=files).portable()):
        with pytest.raises(InputError, match="holds a password or a key") as caught:
            use([url])
        assert "ter2" not in str(caught.value)


def test_a_url_cannot_name_a_package_to_import():
    with pytest.raises(InputError, match=r"fsspec\+memory:// URLs are not read"):
        find_files(["fsspec+memory://a.csv"])


def test_one_run_scores_the_same_rows_alike_in_every_format(tmp_path, s3):
    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    rng, folder = np.random.default_rng(0), tmp_path / "bucket"
    table = pa.table(
        {
            "row": range(300),
            "user": rng.integers(2**62, 2**62 + 20, 300),
            "country": rng.choice(["de", "fr", "07"], 300),
            "price": pa.array(rng.random(300).round(3), mask=rng.random(300) < 0.1),
            "click": rng.integers(0, 2, 300),
        }
    )
    pyarrow.csv.write_csv(table, folder / "a.csv")
    pq.write_table(table, folder / "a.parquet")
    rows = [{k: v for k, v in row.items() if v is not None} for row in table.to_pylist()]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    partitioned(table, folder / "parts", ["country"])
    partitioned(table, folder / "delta", ["country"], "delta")
    model, out = tmp_path / "run", tmp_path / "scores.csv"
    flags = ["--label", "click", "--ignore", "row", "--epochs", 1, "--out", model]
    run("train", s3("parts"), "--valid", s3("a.jsonl"), *flags)
    assert list(Config.load(model / "config.toml").files) == [s3("parts")]
    scores = []
    for path in (*(folder / name for name in ("a.csv", "a.jsonl", "parts", "delta")), s3("parts")):
        run("predict", model, path, "--keep", "row", "--out", out)
        scores.append(pyarrow.csv.read_csv(out).sort_by("row")["score"].to_numpy())
    assert len(set(scores[0])) > 50
    np.testing.assert_allclose(scores[1:], [scores[0]] * 4, rtol=1e-6)
