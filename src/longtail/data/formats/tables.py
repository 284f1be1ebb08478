"""Finds the table formats' folders, in which not every data file belongs to the table."""

import re
from pathlib import PurePosixPath

from longtail.core.errors import InputError
from longtail.data.formats.delta import LiveFile, live_files
from longtail.data.formats.volumes import Listing, Volume

_LOG_FOLDERS = ("_delta_log", ".hoodie", "metadata", "_versions", "snapshot")
_LOG = re.compile(
    r"(?P<root>.*?)/(?:(?P<Delta>_delta_log/.+)|(?P<Hudi>\.hoodie/.+)"
    r"|(?P<Iceberg>metadata/[^/]+\.metadata\.json(?:\.gz)?)"
    r"|(?P<Lance>_versions/[^/]+\.manifest)|(?P<Paimon>snapshot/snapshot-\d+))"
)


class Tables:
    """Remembers what it has looked up, since a shell's glob names each of a table's files."""

    def __init__(self) -> None:
        self._above: dict[str, dict[str, str]] = {}
        self._live: dict[str, dict[str, LiveFile]] = {}

    def live(self, volume: Volume, path: str, listing: Listing) -> dict[str, dict[str, LiveFile]]:
        """The files of each Delta table that lies in `path`, or that `path` lies in."""
        kinds = _kinds(list(listing))
        # A file that is named by itself is a table's only if it could be one of its data files.
        if path not in listing or path.endswith(".parquet"):
            for folder in map(str, PurePosixPath(path).parents[:-1]):
                if (address := volume.address(folder)) not in self._above:
                    logs = [volume.children(f"{folder}/{name}") for name in _LOG_FOLDERS]
                    self._above[address] = _kinds([file for log in logs for file in log])
                kinds = self._above[address] | kinds
        return {root: self._files(volume, root, kind) for root, kind in kinds.items()}

    def _files(self, volume: Volume, root: str, kind: str) -> dict[str, LiveFile]:
        address = volume.address(root)
        if kind != "Delta":
            raise InputError(
                f"{address} is a table in the {kind} format, which longtail does not read: its "
                "files may hold deleted rows. Export the table as Parquet."
            )
        if address not in self._live:
            files = live_files(address, volume.storage_options())
            self._live[address] = {f"{root}/{name}": file for name, file in files.items()}
        return self._live[address]


def _kinds(paths: list[str]) -> dict[str, str]:
    """Each table's format, by its folder. A Delta table may keep another's log beside its own."""
    logs = [match for match in map(_LOG.fullmatch, paths) if match]
    return {log["root"]: str(log.lastgroup) for log in sorted(logs, key=lambda m: bool(m["Delta"]))}
