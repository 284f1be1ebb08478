import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.encode import Encoder
from longtail.data.infer import survey
from longtail.data.labels import LabelReader
from longtail.data.options import Reading
from longtail.data.schema import Label


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes, or a dict of columns (as Parquet), and returns the path."""

    def write(content, name=None):
        suffix = "parquet" if isinstance(content, dict) else "csv"
        path = tmp_path / (name or f"{len(list(tmp_path.iterdir()))}.{suffix}")
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read():
    """Reads a file as training does, or `then` by that file's schema. Returns lists by column."""

    def read(path, label="click", roles=None, then=None, **settings):
        rules = {k: settings.pop(k) for k in ("positive", "threshold", "task") if k in settings}
        reading = Reading(**settings)
        schema = survey([path], reading, Label(name=label, **rules), roles or {}).schema
        labels = LabelReader(schema.label, learning=True)
        parts = list(Encoder(schema, reading, labels).read_files([path]))
        if then:
            labels = LabelReader(labels.label, learning=False)
            parts = list(Encoder(schema, reading, labels).read_files([then]))
        rows = pa.Table.from_batches([part.rows for part in parts])
        named = {"label": rows["label"].to_pylist()}
        for feature in schema.features:
            name = feature.column.name if feature.part != "weekday" else "weekday"
            values = rows[feature.name].to_pylist()
            named.setdefault(name, [None if value != value else value for value in values])
        return named

    return read
