"""Opens a file of any format as a source of blocks."""

from collections.abc import Sequence
from contextlib import closing

from longtail.data.formats import names
from longtail.data.formats.archives import ZIP, only_member, unpacked
from longtail.data.formats.decoding import read_text
from longtail.data.formats.foreign import refuse_vowpal_wabbit
from longtail.data.formats.ipc import ArrowSource, is_arrow
from longtail.data.formats.jsonl import JsonSource, is_json_lines
from longtail.data.formats.libsvm import LibsvmSource, kind_of
from longtail.data.formats.location import DataFile, File, located
from longtail.data.formats.parquet import ParquetSource, is_parquet
from longtail.data.formats.partitions import PartitionSource
from longtail.data.formats.raw import Source as Source
from longtail.data.formats.reading import MAX_LINE_BYTES, Reading
from longtail.data.formats.split import too_long
from longtail.data.formats.text import TextSource

_SNIFFED_BYTES = 1 << 18


def open_source(file: File, reading: Reading, known: Sequence[str] = ()) -> Source:
    """`known` are names that the header may hold, which helps to find it."""
    file = located(file)
    source = _open_format(file, reading, known)
    # Without a header, columns go by position, and one more would shift them.
    if not (source.has_header and source.names) or isinstance(source, LibsvmSource):
        return source
    stored = set(map(names.key, source.names))
    constants = {
        name: value
        for name, value in file.constants.items()
        if names.key(name) not in stored and (known or name not in file.incidental)
    }
    return PartitionSource(source, constants) if constants else source


def _open_format(file: DataFile, reading: Reading, known: Sequence[str]) -> Source:
    if (start := file.start()).startswith(ZIP):
        file = only_member(file)
        start = file.start()
    if is_parquet(file, start) or is_arrow(start):
        columnar = ArrowSource if is_arrow(start) else ParquetSource
        return columnar(unpacked(file) if file.member else file, known)
    head, final = _head(file, reading)
    if is_json_lines(file, head):
        return JsonSource(file, reading, known)
    if reading.separator is None:
        if kind := kind_of(head):
            return LibsvmSource(file, reading, known, kind)
        refuse_vowpal_wabbit(file, head)
    return TextSource(file, reading, known, head, final)


def _head(file: DataFile, reading: Reading) -> tuple[bytes, bool]:
    """Enough text to tell the dialect, and whether that is all there is."""
    text = b""
    with closing(read_text(file, reading.encoding)) as chunks:
        for chunk, _ in chunks:
            text += chunk
            size = _SNIFFED_BYTES
            while size < len(text):
                if max(text.count(b"\n", 0, size), text.count(b"\r", 0, size)) > 50:
                    return text[:size], False
                size *= 2
            if len(text) > MAX_LINE_BYTES:
                if b"\n" not in text and b"\r" not in text:
                    raise too_long(str(file), 1)
                return text, False
    return text, True
