"""Finds the files that paths, folders and globs name, and streams their text as UTF-8."""

import codecs
import glob
import re
from collections.abc import Generator, Sequence
from pathlib import Path

import pyarrow as pa

from longtail.core.errors import InputError
from longtail.data.options import as_path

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
_NOT_DATA = re.compile(
    r"^(readme|licen[sc]e)|\.(md|jsonl?|crc|toml|safetensors|png)$", re.IGNORECASE
)
# Also checkpoints and rows on SSD, since a run may lie inside the folder that it was trained on.
_HIDDEN = re.compile(r"[._].*|generation-\d+-[0-9a-f]{8}|longtail-[0-9a-f]{16}", re.DOTALL)


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("longtail.western", _as_western)


def find_files(patterns: Sequence[str | Path]) -> list[Path]:
    """The files that `patterns` name, in order, with day_2 before day_10 inside each."""
    files = []
    for pattern in patterns:
        path = as_path(pattern)
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = {file for match in matches for file in _files_in(match)}
        if not found:
            raise InputError(f"There is no data file at {pattern}. Check the path.")
        files += sorted(found, key=_natural_order)
    return files


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is a pipe or a device, which reads only once. Save it to a file.")
    return [
        file
        for file in path.rglob("*")
        if file.is_file()
        and not _NOT_DATA.search(file.name)
        and not any(map(_HIDDEN.fullmatch, file.relative_to(path).parts))
    ]


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def read_text(path: Path, encoding: str | None) -> Generator[tuple[bytes, float]]:
    """Chunks of the file as UTF-8, each with the share of the file that has been read.

    With no `encoding` and no byte-order mark, a byte that is not UTF-8 is read as Windows-1252.
    """
    size = max(path.stat().st_size, 1)
    with path.open("rb") as file:
        magic = file.read(8)
        file.seek(0)
        for start, kind in _FOREIGN.items():
            if magic.startswith(start):
                raise InputError(f"{path} is {kind}. Unpack it, or save it as CSV or Parquet.")
        compression = next((v for k, v in _COMPRESSIONS.items() if magic.startswith(k)), None)
        stream = pa.input_stream(file, compression=compression)
        try:
            chunk = stream.read(CHUNK_BYTES)
            encoding = encoding or next((v for k, v in _BOMS.items() if chunk.startswith(k)), None)
            errors = "strict" if encoding else "longtail.western"
            decoder = codecs.getincrementaldecoder(encoding or "utf-8")(errors)
            text = decoder.decode(chunk).removeprefix("\ufeff")
            if "\0" in text[:1024]:
                raise InputError(
                    f"{path} is not text. Give CSV, TSV or Parquet, or name its --encoding."
                )
            while chunk:
                yield text.encode(), file.tell() / size
                chunk = stream.read(CHUNK_BYTES)
                text = decoder.decode(chunk, final=not chunk)
            yield text.encode(), 1.0
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text. Name its --encoding.") from error
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
