"""A data file: where its bytes are, and what its folders or its table's log add to them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import pyarrow as pa


@dataclass(frozen=True, eq=False)
class DataFile:
    path: str  # in its file system
    size: int
    origin: str  # as messages name it
    filesystem: Any = None  # Arrow's, unless the file is local
    member: str | None = None  # of a zip archive
    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)  # columns that it may lack
    # Those of `constants` that may be no more than a folder's name, so are not trained on.
    incidental: frozenset[str] = frozenset()
    # Shared by files that were found together: the JSON keys that any has shown so far.
    keys: dict[str, None] = field(default_factory=dict)
    unpacked: IO[bytes] | None = None  # a temporary file at `path`, which lasts as long as this
    is_legacy: bool = False  # whether to give just the rows and columns that the first release did

    def __str__(self) -> str:
        return self.origin

    @property
    def name(self) -> str:
        return Path(self.member or self.path).name

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        remote = self.filesystem
        with remote.open_input_file(self.path) if remote else Path(self.path).open("rb") as file:
            if self.member is None:
                yield file
            else:
                with ZipFile(file) as archive, archive.open(self.member) as member:
                    yield member

    def start(self) -> bytes:
        """Enough to tell a format by."""
        with self.open() as file:
            return file.read(8)


File = DataFile | Path


def located(file: File) -> DataFile:
    if isinstance(file, DataFile):
        return file
    return DataFile(str(file), file.stat().st_size, str(file))
