"""Blocks to encoded rows: an Arrow batch with a column for each feature, and the label."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data import names
from longtail.data.ahead import ahead
from longtail.data.block import BadRows, Block, Fault, Mask
from longtail.data.convert import to_ids, to_lists, to_numbers
from longtail.data.labels import LabelReader
from longtail.data.options import Reading
from longtail.data.schema import Column, Schema
from longtail.data.sources import Source, open_source
from longtail.data.times import to_seconds

LABEL = "label"

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Encoded:
    rows: pa.RecordBatch  # the good rows only
    good: Mask  # which of the block's rows those are
    block: Block


class Encoder:
    """Reads sources by a schema; with `labels` the label too, and `keep` columns as they are."""

    def __init__(
        self,
        schema: Schema,
        reading: Reading,
        labels: LabelReader | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        self.bad_rows = BadRows(reading.skip_bad_rows)
        self._schema, self._reading, self._labels = schema, reading, labels
        self._inputs, self._features = schema.inputs, [f.name for f in schema.features]
        self._wanted = [column.name for column in self._inputs] + list(keep)
        self._wanted += [labels.label.name] if labels else []

    def check(self, paths: Iterable[Path]) -> None:
        """Finds a missing column now, not after hours spent on the files before it."""
        for path in paths:
            if (source := self._open(path)).names:
                self._match(source)

    def read_files(self, paths: Sequence[Path]) -> Generator[Encoded]:
        """Splitting and converting each run in a thread, ahead of the caller."""

        def encoded() -> Iterator[Encoded]:
            with closing(ahead(self._blocks(paths), 2)) as blocks:
                yield from map(self._encode, blocks)

        return ahead(encoded(), 2)

    def read(self, source: Source) -> Iterator[Encoded]:
        return map(self._encode, source.blocks(self._match(source)))

    def _blocks(self, paths: Sequence[Path]) -> Iterator[Block]:
        """The files' blocks, each with the share of all the files that has been read."""
        sizes = [path.stat().st_size + 1 for path in paths]
        done, total, rows = 0, sum(sizes), 0
        for path, size in zip(paths, sizes, strict=True):
            if (source := self._open(path)).names:
                for block in source.blocks(self._match(source)):
                    rows += len(block)
                    yield replace(block, share=(done + block.share * size) / total)
            done += size
        if not rows:
            raise no_rows(paths)

    def _encode(self, block: Block) -> Encoded:
        arrays: list[pa.Array] = []
        faults = list(block.faults)
        for column in self._inputs:
            parts, fault = self._convert(block, column)
            arrays += parts
            faults.append(fault)
        columns = dict(zip(self._features, arrays, strict=True))
        if self._labels:
            columns[LABEL], label_faults = self._labels.read(block)
            faults += label_faults
        good = self.bad_rows.settle(block, faults)
        rows = pa.record_batch(columns)
        return Encoded(rows if good.all() else rows.filter(good), good, block)

    def _open(self, path: Path) -> Source:
        known = [column.name for column in self._inputs] if self._schema.has_header else []
        return open_source(path, self._reading, known)

    def _match(self, source: Source) -> dict[str, str]:
        """The source's name for each column that is wanted."""
        schema = self._schema
        trained = [column.name for column in schema.columns]
        counted = tuple(map(str, range(len(source.names))))  # as pandas names unnamed columns
        if schema.has_header or (source.has_header and source.names != counted):
            return {name: names.find(name, source.names, source.origin) for name in self._wanted}
        # Columns go by position, so only the label may be left out.
        if schema.label and not self._labels and len(source.names) == len(trained) - 1:
            trained.remove(schema.label.name)
        if len(source.names) != len(trained):
            raise InputError(
                f"{source.origin} has {len(source.names)} columns, but the training file has "
                f"{len(trained)}. With no header, the columns must be the same and in order."
            )
        own = dict(zip(trained, source.names, strict=True))
        return {name: own[names.find(name, trained, source.origin)] for name in self._wanted}

    def _convert(self, block: Block, column: Column) -> tuple[list[pa.Array], Fault]:
        name = column.name
        if column.role in ("list", "weighted"):
            lists, fault = to_lists(block, name, column.separator or "|", column.role != "list")
            return [lists], fault
        if column.role == "time":
            seconds, fault = to_seconds(
                block, name, self._reading.date_format or column.date_format
            )
            missing = np.isnan(seconds)
            hours = np.where(missing, 0, seconds).astype(np.int64) // 3600
            weekdays = (hours // 24 + 3) % 7  # 1970 began on a Thursday
            return [np.where(missing, 24, hours % 24), np.where(missing, 7, weekdays)], fault
        parts: list[np.ndarray] = []
        if column.role != "id":
            numbers, fault = to_numbers(block, name)
            parts.append(numbers.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32))
        if column.role != "number":  # where both are read, a cell need only be an id
            ids, fault = to_ids(block, name)
            parts.insert(0, ids)
        return parts, fault


def no_rows(paths: Sequence[Path]) -> InputError:
    others = f" or the {len(paths) - 1} other files" if len(paths) > 1 else ""
    return InputError(f"There are no rows in {paths[0]}{others}. Check how it was exported.")
