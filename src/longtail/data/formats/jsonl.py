"""JSON lines, as blocks. Each key is a column, and a row that lacks one has no value there.

Arrow parses each chunk by itself, so a key's type may differ between blocks. A chunk that Arrow
refuses, for a bad line or a key of two types, is parsed line by line.
"""

import json
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from longtail.core.errors import InputError
from longtail.data.formats import names
from longtail.data.formats.arrays import array_of, is_list
from longtail.data.formats.location import DataFile
from longtail.data.formats.ranges import TextRange, text_ranges
from longtail.data.formats.raw import BadRows, Fault, Fragment, RawRows
from longtail.data.formats.reading import MAX_LINE_BYTES, Reading
from longtail.data.formats.split import too_long
from longtail.data.formats.structs import check_width, column_at, routes

_SEARCHED_BYTES = 256 << 20  # for keys, when none is known
_LF, _BRACE = b"\n{"


def is_json_lines(file: DataFile, head: bytes) -> bool:
    if re.match(rb"\s*(\[\s*[{\[]|[{\[]\s*\n)", head):
        raise InputError(
            f"{file} is JSON, but not JSON lines. Save it with one object on each line."
        )
    return bool(re.match(rb'\s*\{\s*["}]', head) or re.search(r"\.(jsonl|ndjson)\b", file.name))


class JsonSource:
    has_header = True
    description = "JSON lines"

    def __init__(self, file: DataFile, reading: Reading, known: Sequence[str]) -> None:
        self.origin, self._file, self._encoding = str(file), file, reading.encoding
        keys: dict[str, None] = {}
        searched = 0
        wanted = set(map(names.key, known)) - set(map(names.key, [*file.constants, *file.keys]))
        (whole,) = text_ranges(file, reading.encoding, None, None)
        if not file.keys:  # Where ids are used as keys, parsing would take rows times keys.
            first, _ = next(whole.chunks(), (b"", 0))
            check_width(len(set(re.findall(rb'[{,] ?"([^"]{0,200})":', first))), self.origin)
        with closing(self._parsed(whole)) as blocks:
            for block, size in blocks:
                if not (block.columns or reading.skip_bad_rows or file.is_legacy):
                    BadRows().settle(block, block.faults)  # or the file would pass for empty
                keys |= dict.fromkeys(block.columns)
                check_width(len(keys), self.origin)
                searched += size
                if wanted <= set(map(names.key, keys)) if known else searched > _SEARCHED_BYTES:
                    break
        spelt = set(map(names.key, keys))
        keys |= {key: None for key in file.keys if names.key(key) not in spelt}
        file.keys.update(keys)
        # An object that is null in some rows is no column beside its fields.
        objects = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
        self.names = tuple(key for key in keys if known or key not in objects)

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        cut = text_ranges(self._file, self._encoding, None, size)
        return [Fragment(each.size, partial(self._blocks, columns, each)) for each in cut]

    def _blocks(self, columns: Mapping[str, str], text_range: TextRange) -> Iterator[RawRows]:
        for block, _ in self._parsed(text_range):
            absent = pa.nulls(len(block), pa.large_string())
            typed = {key: cells for key, cells in block.columns.items() if cells.type != pa.null()}
            cells = {name: typed.get(own, absent) for name, own in columns.items()}
            yield replace(block, columns=cells)

    def _parsed(self, text_range: TextRange) -> Generator[tuple[RawRows, int]]:
        """Blocks with whatever keys they have, and the size of their text."""
        line, schema = 1, None
        for text, share in self._whole_lines(text_range):
            data = np.frombuffer(text, np.uint8)
            ends = np.flatnonzero(data == _LF)
            starts = np.append(0, ends[:-1] + 1)
            rows = np.flatnonzero((ends - starts > 1) | (data[starts] > ord(" ")))
            batch = _by_arrow(text, schema) if (data[starts[rows]] == _BRACE).all() else None
            faults = []
            if batch is not None and len(batch) == len(rows):
                schema = batch.schema
                found = routes(schema, self.origin)
                columns = {name: column_at(batch, route) for name, route in found.items()}
            else:
                columns, rows, fault = _by_line(text, self.origin)
                faults.append(fault)
            if len(rows):
                block = RawRows(self.origin, columns, rows + line, "line", share, faults)
                yield replace(block, places_before=text_range.lines_before), len(text)
            line += len(ends)

    def _whole_lines(self, text_range: TextRange) -> Iterator[tuple[bytes, float]]:
        pending, line = b"", 1
        for chunk, share in text_range.chunks():
            pending += chunk
            if end := pending.rfind(b"\n") + 1:
                yield pending[:end], share
                line, pending = line + chunk.count(b"\n"), pending[end:]
            if len(pending) > MAX_LINE_BYTES:
                raise too_long(self.origin, text_range.lines_before() + line)
        if pending:
            yield pending + b"\n", 1.0


def _by_arrow(text: bytes, likely: pa.Schema | None) -> pa.RecordBatch | None:
    """`likely` is the last chunk's schema, which mostly saves parsing twice."""

    def parse(schema: pa.Schema | None) -> pa.RecordBatch:
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )
        table.validate()
        return table.combine_chunks().to_batches()[0]

    for schema in [likely, None] if likely else [None]:
        with suppress(pa.ArrowException, IndexError, RecursionError):
            batch = parse(schema)
            exact = pa.schema(zip(batch.schema.names, map(_exact_type, batch.columns), strict=True))
            return batch if exact == batch.schema else parse(exact)
    return None


def _exact_type(cells: pa.Array) -> pa.DataType:
    """Arrow takes text for times if it can, and rounds integers that int64 cannot hold."""
    kind = cells.type
    if pa.types.is_struct(kind):
        fields = zip(kind, cells.flatten(), strict=True)
        return pa.struct([(field.name, _exact_type(child)) for field, child in fields])
    if is_list(kind):
        return pa.list_(_exact_type(cells.flatten()))
    if pa.types.is_floating(kind) and 2**53 <= (pc.max(pc.abs(cells)).as_py() or 0) < np.inf:
        return pa.decimal128(38, 0)
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _by_line(text: bytes, origin: str) -> tuple[dict[str, pa.Array], np.ndarray, Fault]:
    """The columns, the index of each row's line, and the lines that are not objects."""
    lines = {at: line for at, line in enumerate(text.split(b"\n")) if line.strip()}
    rows: list[dict[str, Any]] = []
    problems = {}
    for line in lines.values():
        try:
            if not isinstance(value := json.loads(line.decode()), dict):
                raise ValueError("another kind of value")
            if b"\\ud" in line.lower():  # half of a surrogate pair has no UTF-8
                json.dumps(value, ensure_ascii=False).encode()
            rows.append(dict(_flattened(value, "")))
        except (ValueError, RecursionError) as error:
            shown, cause = names.quoted(line.decode()), getattr(error, "msg", error)
            problems[len(rows)] = f"{shown} is not a JSON object ({cause}). Mend the line."
            rows.append({})
    keys = dict.fromkeys(key for row in rows for key in row)
    check_width(len(keys), origin)
    columns = {key: array_of([row.get(key) for row in rows]) for key in keys}
    bad = np.isin(np.arange(len(rows)), list(problems))
    return columns, np.array(list(lines), np.int64), Fault(bad, problems.__getitem__)


def _flattened(value: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        name = prefix + key if prefix else key.strip()
        yield from _flattened(item, f"{name}.") if isinstance(item, dict) else [(name, item)]
