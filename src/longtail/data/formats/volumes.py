"""Lists files, on this machine or behind a URL. Paths are absolute, with forward slashes."""

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from urllib.request import url2pathname

import pyarrow as pa

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.urls import scheme_of
from longtail.data.formats.location import DataFile

# Arrow would take more, by importing whatever package a URL names.
_SCHEMES = ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs")

Listing = dict[str, DataFile]


class LocalVolume:
    def __init__(self, pattern: Path) -> None:
        self._pattern = pattern

    def matches(self) -> dict[str, Listing]:
        """The files at or under each path that the pattern names."""
        given = self._pattern
        paths = [given] if given.exists() else map(Path, glob.glob(str(given), recursive=True))  # noqa: PTH207
        return {_absolute(path): self._listing(path) for path in paths}

    def _listing(self, path: Path) -> Listing:
        if not (path.is_file() or path.is_dir()):
            raise InputError(
                f"{path} is a pipe or a device, which reads only once. Save it to a file."
            )
        listing = {}
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            with suppress(FileNotFoundError):  # a run in the folder may be replacing its files
                listing[_absolute(file)] = DataFile(str(file), file.stat().st_size, str(file))
        return listing

    def children(self, folder: str) -> list[str]:
        with suppress(OSError):
            return [path.as_posix() for path in Path(folder).iterdir()]
        return []

    def address(self, path: str) -> str:
        return path

    def storage_options(self) -> dict[str, str]:
        return {}


def _absolute(path: Path) -> str:
    return Path(os.path.abspath(path)).as_posix()  # noqa: PTH100 - drops "..", and keeps links


@dataclass(frozen=True)
class RemoteVolume:
    filesystem: Any
    pattern: str
    prefix: str  # makes a URL of a path
    query: dict[str, str]

    def matches(self) -> dict[str, Listing]:
        fixed = re.sub(r"/[^/]*\*.*", "", self.pattern)
        wild = re.escape(self.pattern).replace(r"\*\*/", "(?:.+/)?").replace(r"\*", "[^/]*")
        entry = self.filesystem.get_file_info(fixed)
        found: dict[str, Listing] = {}
        for each in [entry] if entry.is_file else self._entries(fixed, recursive=True):
            if each.is_file and (match := re.match(rf"{wild}(?=/|$)", each.path)):
                file = DataFile(each.path, each.size, self.prefix + each.path, self.filesystem)
                found.setdefault(match[0], {})[each.path] = file
        return found

    def _entries(self, folder: str, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(folder, allow_not_found=True, recursive=recursive)
        return list(self.filesystem.get_file_info(selector))

    def children(self, folder: str) -> list[str]:
        with suppress(OSError, pa.ArrowException):  # the folders above may not be ours to list
            return [entry.path for entry in self._entries(folder, recursive=False)]
        return []

    def address(self, path: str) -> str:
        if "@" in self.prefix:  # Azure's URLs have the container before the host
            path = path.partition("/")[2]
        return self.prefix + quote(path)

    def storage_options(self) -> dict[str, str]:
        """The URL's settings, as deltalake names them."""
        options = {"region": self.query["region"]} if "region" in self.query else {}
        if endpoint := self.query.get("endpoint_override"):
            if "://" not in endpoint:
                endpoint = f"{self.query.get('scheme', 'https')}://{endpoint}"
            options |= {"endpoint": endpoint, "allow_http": str(endpoint[:5] == "http:").lower()}
        return options


Volume = LocalVolume | RemoteVolume


def volume_of(pattern: str | Path) -> Volume:
    if (scheme := scheme_of(pattern)) is None:
        return LocalVolume(as_path(pattern))
    url = urlsplit(str(pattern))
    if scheme == "file":
        return LocalVolume(Path(url2pathname(url.path)))
    if scheme not in _SCHEMES:
        raise InputError(
            f"{scheme}:// URLs are not read. Download the file, or give an s3://, gs://, abfs:// "
            "or hdfs:// URL."
        )
    from pyarrow.fs import FileSystem

    escaped = url._replace(path=quote(unquote(url.path))).geturl()
    filesystem, path = FileSystem.from_uri(escaped)
    host = "" if path.startswith(url.netloc) else url.netloc + "/" * (not path.startswith("/"))
    return RemoteVolume(
        filesystem, path.rstrip("/"), f"{scheme}://{host}", dict(parse_qsl(url.query))
    )
