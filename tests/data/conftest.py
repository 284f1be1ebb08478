from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from longtail.data.formats.files import find_files
from longtail.data.formats.reading import Reading
from longtail.data.schema.encode import Encoder
from longtail.data.schema.infer import survey
from longtail.data.schema.rows import EncodedRows
from longtail.tasks.choosing import LabelFlags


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


def encoded(encoder, path):
    return [part.rows for part in encoder.read(encoder.fragments(find_files([path])))]


def by_column(rows, schema):
    values, offsets, weights = rows.bags()
    named = {"label": rows.labels().tolist()}
    for column, numbers in zip(schema.numbers, rows.numbers().tolist(), strict=True):
        named[column.name] = [None if number != number else number for number in numbers]
    for index, feature in enumerate(schema.features):
        name = feature.column.name if feature.kind != "weekday" else "weekday"
        bounds = offsets[index * len(rows) : (index + 1) * len(rows) + 1]
        if feature.is_jagged:
            items = values.tolist()
            if feature.kind == "weighted":
                items = [{"id": i, "weight": w} for i, w in zip(items, weights, strict=True)]
            named[name] = [items[start:end] for start, end in pairwise(bounds)]
        elif feature.kind != "bin":
            named[name] = values[bounds[0] : bounds[-1]].tolist()
    return named


@pytest.fixture
def read():
    """Reads a file as training does, or `then` by that file's schema. Returns lists by column."""

    def read(path, label="click", roles=None, then=None, **settings):
        rules = {k: settings.pop(k) for k in ("positive", "threshold", "task") if k in settings}
        reading = Reading(**settings)
        flags = LabelFlags(label=[label], **rules)
        found = survey(find_files([path]), reading, roles or {}, flags.targets)
        schema, targets = found.schema, found.targets
        windows = encoded(Encoder(schema, reading, targets), path)
        if then:
            windows = encoded(Encoder(schema, reading, targets.renewed(learning=False)), then)
        return by_column(EncodedRows.joined(windows), schema)

    return read
