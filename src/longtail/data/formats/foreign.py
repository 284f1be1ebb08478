"""Names the formats that are not read, so that none is taken for delimited text."""

import re

from longtail.core.errors import InputError
from longtail.data.formats.location import DataFile

_STARTS = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"ORC.{0,64}\0": "an ORC file",
    rb"Obj\x01": "an Avro file",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x93NUMPY": "a NumPy file",
    rb"\x89HDF": "an HDF5 file",
    rb"SQLite format 3\0": "a SQLite database",
    rb".{8}DUCK.\0": "a DuckDB database",
    rb"FEA1\0": "a Feather file of version 1",
    rb"(RDX\d\n)?X\n\0\0": "an R data file",
    rb"%PDF-": "a PDF document",
    rb"(?i:\s*<(\?xml|!doctype html|html))": "XML or a web page",
}
_ARCHIVES = {
    rb".{257}ustar[\0 ]": "a tar archive",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"Rar!\x1a": "a RAR archive",
    rb"PK\x03\x04": "a zip archive inside another archive",
    rb"PAR1\x15|ARROW1\0": "Parquet or Arrow that was compressed as a whole",
}
_TFRECORD = re.compile(r"\.tfrec(ords?)?\b", re.IGNORECASE)
# A label, perhaps a weight and a tag, and then namespaces, or features with values.
_VOWPAL_WABBIT = re.compile(
    rb"[-+.\d][-+.\d:, ]* [^\s|,;]* ?\|([A-Za-z_][\w:.]* +[^\s|]| [^|]*\w:-?\.?\d)([^|]| \|)*"
)


def not_read(file: DataFile, kind: str) -> InputError:
    return InputError(f"{file} is {kind}, which is not read. Save it as CSV or Parquet.")


def refuse_foreign(file: DataFile, start: bytes) -> None:
    """`start` is the file's first bytes, decompressed."""
    for pattern, kind in _STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            raise not_read(file, kind)
    for pattern, kind in _ARCHIVES.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{file} is {kind}. Unpack it.")
    if _TFRECORD.search(file.name) and b"\0" in start[:8]:
        raise not_read(file, "a TFRecord file")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer. Fetch its data with git lfs pull.")


def refuse_vowpal_wabbit(file: DataFile, head: bytes) -> None:
    lines = [line for line in head[:4096].splitlines() if line.strip()][:20]
    found = [bool(_VOWPAL_WABBIT.fullmatch(line)) for line in lines]
    if found and found[0] and 2 * sum(found) > len(found):
        raise InputError(
            f"{file} is in Vowpal Wabbit's format, which is not read. Save it as libsvm, or as "
            "CSV with a column for each namespace."
        )
