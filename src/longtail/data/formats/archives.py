"""Finds the one table in a zip archive."""

import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import NamedTemporaryFile
from zipfile import BadZipFile, ZipFile

from longtail.core.errors import InputError
from longtail.data.formats.foreign import not_read
from longtail.data.formats.location import DataFile
from longtail.data.formats.names import listing

ZIP = b"PK\x03\x04"

_NO_TABLE = re.compile(r"(^|/)([._]|readme|licen[sc]e)|/$|\.(md|pdf)$", re.IGNORECASE)
_CONTAINERS = {
    r"xl/workbook\.\w+": "an Excel workbook",
    r"META-INF/manifest\.xml": "an OpenDocument file",
    r".*\.npy": "a NumPy file",
    r".*/data\.pkl": "a PyTorch file",
}


def only_member(file: DataFile) -> DataFile:
    with _unpacking(file), file.open() as stream, ZipFile(stream) as archive:
        names = archive.namelist()
        for pattern, kind in _CONTAINERS.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise not_read(file, kind)
        tables = [name for name in names if not _NO_TABLE.search(name)]
        if len(tables) != 1:
            held = f"several files: {listing(tables)}" if tables else "no table"
            raise InputError(f"{file} is a zip archive of {held}. Unpack it, and name your files.")
        member = replace(file, member=tables[0])
        member.start()  # fails if it needs a password
        return member


def unpacked(file: DataFile) -> DataFile:
    """For formats that are not read in order, since each step back in a member starts it anew."""
    copy = NamedTemporaryFile(prefix="longtail-")  # noqa: SIM115 - it goes with the result
    with _unpacking(file), file.open() as stream:
        shutil.copyfileobj(stream, copy)
    copy.flush()
    return replace(file, path=copy.name, filesystem=None, member=None, unpacked=copy)


@contextmanager
def _unpacking(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{file} is a zip archive that cannot be read ({error}). Unpack it, or copy it again."
        ) from error
