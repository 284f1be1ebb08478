"""Arrow's own files and streams, Feather among them, as blocks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats.location import DataFile
from longtail.data.formats.raw import Fragment, RawRows
from longtail.data.formats.structs import column_at, routes

_FILE, _STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_BLOCK_ROWS = 16_384


def is_arrow(start: bytes) -> bool:
    return start.startswith((_FILE, _STREAM))


class ArrowSource:
    has_header = True
    description = "Arrow"

    def __init__(self, file: DataFile, known: Sequence[str]) -> None:
        self.origin, self._file = str(file), file
        with self._reader() as (reader, _):
            self._routes = routes(reader.schema, self.origin, bool(known))
        self.names = tuple(self._routes)

    @contextmanager
    def _reader(self) -> Iterator[tuple[Any, IO[bytes]]]:
        opener = pa.ipc.open_file if self._file.start() == _FILE else pa.ipc.open_stream
        with self._file.open() as stream:
            try:
                yield opener(stream, options=pa.ipc.IpcReadOptions(use_threads=False)), stream
            except (OSError, pa.ArrowException) as error:
                raise InputError(
                    f"{self.origin} is not a whole Arrow file. Copy it again. ({error})"
                ) from error

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        return [Fragment(self._file.size, partial(self._blocks, columns))]

    def _blocks(self, columns: Mapping[str, str]) -> Iterator[RawRows]:
        with self._reader() as (reader, stream):
            done, batches = 0, reader
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                batch.validate(full=True)  # or a damaged offset would lead outside the buffer
                share = min(stream.tell() / self._file.size, 1)
                for start in range(0, len(batch), _BLOCK_ROWS):
                    rows = batch.slice(start, _BLOCK_ROWS)
                    cells = {name: column_at(rows, self._routes[c]) for name, c in columns.items()}
                    yield RawRows(self.origin, cells, np.arange(len(rows)) + done + 1, share=share)
                    done += len(rows)
