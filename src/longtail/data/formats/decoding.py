"""A file's bytes, compressed or not and in any encoding, as chunks of UTF-8."""

import codecs
import lzma
import re
import zlib
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.formats.foreign import refuse_foreign
from longtail.data.formats.location import DataFile

CHUNK_BYTES = 1 << 21

_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"BZh\d1AY": "bz2",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
}
_DAMAGE = OSError, EOFError, pa.ArrowException, lzma.LZMAError, zlib.error, BadZipFile
_CONTROLS = re.compile(rb"[\0\x02-\x08\x0e-\x1a]+")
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
    file: DataFile, encoding: str | None, span: tuple[int, int] | None = None
) -> Generator[tuple[bytes, float]]:
    """Chunks of the file as UTF-8, each with the share that has been read.

    With no `encoding` and no byte-order mark, a byte that is not UTF-8 is read as Windows-1252.
    `span` is a range of the bytes of a file that `is_seekable`.
    """
    decoder, at_start = None, not (span and span[0])
    try:
        with closing(_read_span(file, *span) if span else _read_whole(file)) as chunks:
            for chunk, share in chunks:
                if decoder is None:
                    encoding = encoding or (_marked_encoding(chunk) if at_start else None)
                    errors = "strict" if encoding else "longtail.western"
                    decoder = codecs.getincrementaldecoder(encoding or "utf-8")(errors)
                if not (chunk.isascii() and _is_ascii_based(encoding)) or decoder.getstate()[0]:
                    chunk = decoder.decode(chunk).encode()
                if at_start:
                    chunk, at_start = chunk.removeprefix(codecs.BOM_UTF8), False
                    if _is_binary(chunk[:1024]):
                        raise InputError(
                            f"{file} is not text. Give CSV, TSV or Parquet, or name its --encoding."
                        )
                yield chunk, share
        if decoder and (rest := decoder.decode(b"", final=True)):
            yield rest.encode(), 1.0
    except UnicodeError as error:
        raise InputError(f"{file} is not {encoding} text. Name its --encoding.") from error
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.filename:  # it could not be opened
            raise
        raise InputError(f"{file} is cut short or damaged ({error}). Copy it again.") from error


def is_seekable(file: DataFile, encoding: str | None) -> bool:
    """Whether the text can be read from any line break on."""
    magic = file.start()
    packed = file.member or _compression(magic)
    return not packed and _is_ascii_based(encoding or _marked_encoding(magic))


def _is_binary(start: bytes) -> bool:
    """A NUL here and there is damage to some rows of a text."""
    return b"\0" in start and len(_CONTROLS.findall(start)) > max(2, len(start) // 50)


def _is_ascii_based(encoding: str | None) -> bool:
    return bool(_ASCII_BASED.fullmatch(codecs.lookup(encoding or "utf-8").name))


def _marked_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _BOMS.items() if start.startswith(mark)), None)


def _compression(start: bytes) -> str | None:
    return next((name for mark, name in _COMPRESSIONS.items() if re.match(mark, start)), None)


def _read_whole(file: DataFile) -> Generator[tuple[bytes, float]]:
    compression = _compression(file.start())
    with replace(file, member=None).open() as stored, ExitStack() as stack:
        stream = stored
        if file.member:
            stream = stack.enter_context(ZipFile(stored).open(file.member))
        if compression == "xz":
            stream = stack.enter_context(lzma.open(stream))
        elif compression:
            stream = pa.input_stream(stream, compression=compression)
        chunk = stream.read(CHUNK_BYTES)
        refuse_foreign(file, chunk[:1024])
        while chunk:
            yield chunk, min(stored.tell() / max(file.size, 1), 1)
            chunk = stream.read(CHUNK_BYTES)


def _read_span(file: DataFile, start: int, end: int) -> Generator[tuple[bytes, float]]:
    chunks = max(1, round((end - start) / CHUNK_BYTES))
    with file.open() as stream:
        stream.seek(start)
        for done in range(1, chunks + 1):
            wanted = start + (end - start) * done // chunks - stream.tell()
            yield stream.read(wanted), done / chunks
