"""Opens a file of any format as a source of blocks."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from longtail.core.errors import InputError
from longtail.data.formats.decoding import read_text
from longtail.data.formats.libsvm import LibsvmSource, kind_of
from longtail.data.formats.parquet import ParquetSource, is_parquet
from longtail.data.formats.raw import Fragment
from longtail.data.formats.reading import MAX_LINE_BYTES, Reading
from longtail.data.formats.split import too_long
from longtail.data.formats.text import TextSource

_SNIFFED_BYTES = 1 << 18


class Source(Protocol):
    origin: str
    names: tuple[str, ...]  # none, if the file is empty
    has_header: bool
    description: str

    def fragments(self, columns: Mapping[str, str], size: int | None = None) -> list[Fragment]:
        """All rows, in order: as one, or cut about every `size` bytes where that can be done.

        `columns` maps each name wanted to the source's name for it.
        """


def open_source(path: Path, reading: Reading, known: Sequence[str] = ()) -> Source:
    """`known` are names that the header may hold, which helps to find it."""
    if is_parquet(path):
        return ParquetSource(path)
    head, final = _head(path, reading)
    if head.lstrip().startswith((b'{"', b"[{", b"{\n", b"[\n")):
        raise InputError(f"{path} is JSON. Save it as CSV or Parquet.")
    if reading.separator is None and (kind := kind_of(head)):
        return LibsvmSource(path, reading, known, kind)
    return TextSource(path, reading, known, head, final)


def _head(path: Path, reading: Reading) -> tuple[bytes, bool]:
    """Enough text to tell the dialect, and whether that is all there is."""
    text = b""
    with closing(read_text(path, reading.encoding)) as chunks:
        for chunk, _ in chunks:
            text += chunk
            size = _SNIFFED_BYTES
            while size < len(text):
                if max(text.count(b"\n", 0, size), text.count(b"\r", 0, size)) > 50:
                    return text[:size], False
                size *= 2
            if len(text) > MAX_LINE_BYTES:
                if b"\n" not in text and b"\r" not in text:
                    raise too_long(str(path), 1)
                return text, False
    return text, True
