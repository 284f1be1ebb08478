"""A file's bytes, compressed or not and in any encoding, as chunks of UTF-8."""

import codecs
import re
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import pyarrow as pa

from longtail.core.errors import InputError

CHUNK_BYTES = 1 << 21

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2"}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\xfd7zXZ": "an xz archive",
    b"ARROW1": "an Arrow file",
}
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"} | {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# In these, a byte below 128 is always that ASCII character.
_ASCII_BASED = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d")


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("longtail.western", _as_western)


def read_text(
    path: Path, encoding: str | None, span: tuple[int, int] | None = None
) -> Generator[tuple[bytes, float]]:
    """Chunks of the file as UTF-8, each with the share that has been read.

    With no `encoding` and no byte-order mark, a byte that is not UTF-8 is read as Windows-1252.
    `span` is a range of the bytes of a file that `is_seekable`.
    """
    decoder, at_start = None, not (span and span[0])
    try:
        with closing(_read_span(path, *span) if span else _read_whole(path)) as chunks:
            for chunk, share in chunks:
                if decoder is None:
                    encoding = encoding or (_marked_encoding(chunk) if at_start else None)
                    errors = "strict" if encoding else "longtail.western"
                    decoder = codecs.getincrementaldecoder(encoding or "utf-8")(errors)
                if not (chunk.isascii() and _is_ascii_based(encoding)) or decoder.getstate()[0]:
                    chunk = decoder.decode(chunk).encode()
                if at_start:
                    chunk, at_start = chunk.removeprefix(codecs.BOM_UTF8), False
                    if b"\0" in chunk[:1024]:
                        raise InputError(
                            f"{path} is not text. Give CSV, TSV or Parquet, or name its --encoding."
                        )
                yield chunk, share
        if decoder and (rest := decoder.decode(b"", final=True)):
            yield rest.encode(), 1.0
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text. Name its --encoding.") from error
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.filename:  # it could not be opened
            raise
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error


def is_seekable(path: Path, encoding: str | None) -> bool:
    """Whether the text can be read from any line break on."""
    with path.open("rb") as file:
        magic = file.read(8)
    return not _compression(magic) and _is_ascii_based(encoding or _marked_encoding(magic))


def _is_ascii_based(encoding: str | None) -> bool:
    return bool(_ASCII_BASED.fullmatch(codecs.lookup(encoding or "utf-8").name))


def _marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _BOMS.items() if start.startswith(mark)), None)


def _compression(start: bytes) -> str | None:
    return next((name for mark, name in _COMPRESSIONS.items() if start.startswith(mark)), None)


def _read_whole(path: Path) -> Generator[tuple[bytes, float]]:
    size = max(path.stat().st_size, 1)
    with path.open("rb") as file:
        magic = file.read(8)
        file.seek(0)
        for start, kind in _FOREIGN.items():
            if magic.startswith(start):
                raise InputError(f"{path} is {kind}. Unpack it, or save it as CSV or Parquet.")
        compression = _compression(magic)
        stream = pa.input_stream(file, compression=compression) if compression else file
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk, file.tell() / size


def _read_span(path: Path, start: int, end: int) -> Generator[tuple[bytes, float]]:
    chunks = max(1, round((end - start) / CHUNK_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for done in range(1, chunks + 1):
            yield file.read(start + (end - start) * done // chunks - file.tell()), done / chunks
