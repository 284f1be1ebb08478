"""An SSD folder: its lock, and the manifest that says what it holds and whether it is whole."""

import contextlib
import json
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from longtail.core.disk import contents, replacing, sync
from longtail.core.errors import StorageError
from longtail.core.storage import SSD, SSD_ENGINES, SsdEngine
from longtail.core.table import Uniform
from longtail.core.tensor_files import dtype_name
from longtail.kernels import generator
from longtail.kernels.catalog import Catalog
from longtail.stores.backing import engine_named

if sys.platform != "win32":
    import fcntl

# A folder is marked with the first version that could open it.
_VERSIONS = {"rocksdb": 1, "log": 2}
VERSION = max(_VERSIONS.values())
MANIFEST, LOCK, ROWS = "longtail-ssd.json", "longtail-ssd.lock", "rows"
# Files on their way to a checkpoint or from one.
STAGING = "rows.staging"
_DRAFT = MANIFEST + ".draft"
_LARGEST_MANIFEST = 64 << 20
_START_OVER = "give SSD(..., fresh=True) to delete its rows"

_locks: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A worker that outlives a killed trainer would keep its folder locked."""
    for lock in _locks:
        lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)


@dataclass(frozen=True)
class TableProgress:
    """What a table has beside its rows."""

    seed: int
    init: Uniform
    step: int
    learnt: int

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "init": [float(self.init.low), float(self.init.high)]}


def describe(catalog: Catalog, table: int) -> dict[str, Any]:
    """All that must be the same for a table to use rows that another left."""
    layout = catalog.signatures[table].layout
    return {
        "name": catalog.tables[table].name,
        "rows": catalog.tables[table].rows,
        "dim": layout.dim,
        "block": catalog.blocks[table]._asdict(),
        "fields": [vars(field) | {"dtype": dtype_name(field.dtype)} for field in layout.fields],
    }


class Folder:
    """Holds the folder's lock from its creation until `release`.

    `tables` are descriptions; a table's position among them is its prefix in the engine.
    `progress` is `None` if the folder starts empty.
    """

    def __init__(self, ssd: SSD, tables: list[dict[str, Any]]) -> None:
        self.path, self._ssd, self._tables = ssd.path, ssd, tables
        self.is_in_use, self._sequence = False, 0
        if sys.platform == "win32":
            raise StorageError(
                "Tables on SSD need Linux or macOS. On Windows, run under WSL, or keep the tables "
                "in memory."
            )
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            self._refuse_foreign_files()
            self._lock = (self.path / LOCK).open("ab", buffering=0)
        _locks.add(self._lock)
        try:
            with self._explained():
                self._take_lock()
                self.engine = ssd.engine or self._engine_left()
                self.progress = self._progress_left()
                for left_by_a_kill in self.path.glob(f"{STAGING}*"):
                    shutil.rmtree(left_by_a_kill, ignore_errors=True)
        except BaseException:
            self._lock.close()
            raise

    def mark_in_use(self) -> None:
        """From here until `mark_closed`, the rows on disk are not to be trusted."""
        self._write_manifest(None, None)
        self.is_in_use = True

    def delete_rows(self) -> None:
        if (self.path / ROWS).exists():
            with self._explained():
                shutil.rmtree(self.path / ROWS)

    def mark_closed(self, progress: list[TableProgress], sequence: int) -> None:
        """`sequence` is the engine's count of writes, which ties the manifest to its files."""
        self._write_manifest(progress, sequence)

    def check_sequence(self, sequence: int) -> None:
        if sequence != self._sequence:
            raise StorageError(
                f"The rows in {self.path} are not those that its manifest was written for. Copy "
                f"the whole folder again, while it is closed, or {_START_OVER}."
            )

    def release(self) -> None:
        # Closing alone would leave the lock with a child that is between fork and exec.
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._lock.close()

    def _refuse_foreign_files(self) -> None:
        names = {entry.name for entry in contents(self.path)} - {LOCK, _DRAFT}
        if names and MANIFEST not in names:
            raise StorageError(
                f"{self.path} holds files that are not longtail's rows, such as {min(names)!r}; "
                "give SSD a new or empty folder."
            )

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(
                f"{self.path} is in use by another module or process; close() that one first, "
                "or give this one another folder."
            ) from None

    def _engine_left(self) -> SsdEngine:
        """It outlasts `fresh=True`, so that a crash changes no engine."""
        with contextlib.suppress(FileNotFoundError, ValueError, AttributeError, RecursionError):
            if (name := self._manifest().get("engine")) in SSD_ENGINES:
                return SSD_ENGINES[SSD_ENGINES.index(name)]
        return "rocksdb"

    def _manifest(self) -> Any:
        with (self.path / MANIFEST).open("rb") as file:
            return json.loads(file.read(_LARGEST_MANIFEST))

    def _progress_left(self) -> list[TableProgress] | None:
        if self._ssd.fresh or not (self.path / MANIFEST).exists():
            return None
        try:
            return self._read(self._manifest())
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise StorageError(
                f"{self.path / MANIFEST} is damaged; restore it, or {_START_OVER}."
            ) from error

    def _read(self, manifest: dict[str, Any]) -> list[TableProgress]:
        if manifest["version"] > VERSION or manifest["generator"] > generator.VERSION:
            raise StorageError(f"{self.path} was written by a newer longtail; upgrade.")
        if manifest["progress"] is None:
            raise StorageError(
                f"{self.path} was not closed cleanly, so its rows may be from different steps. To "
                f"go on, {_START_OVER}, and load a checkpoint."
            )
        if (engine := manifest.get("engine", "rocksdb")) != self.engine:
            raise StorageError(
                f"{self.path} holds rows of the engine {engine!r}, not {self.engine!r}. Leave out "
                f"`engine` to open it, move its rows with a checkpoint, or {_START_OVER}."
            )
        if cause := self._difference(manifest):
            raise StorageError(
                f"{self.path} holds other tables than these: {cause}. Build them as before, use "
                f"another folder, or {_START_OVER}."
            )
        if not (self.path / ROWS / engine_named(self.engine).METADATA[0]).exists():
            raise StorageError(
                f"The rows that belong in {self.path / ROWS} are missing; restore them, or "
                f"{_START_OVER}."
            )
        self._sequence = int(manifest["sequence"])
        return [
            TableProgress(
                int(own["seed"]), Uniform(*own["init"]), int(own["step"]), int(own["learnt"])
            )
            for own, _ in zip(manifest["progress"], self._tables, strict=True)
        ]

    def _difference(self, manifest: dict[str, Any]) -> str | None:
        if manifest["offload_state"] != self._ssd.offload_state:
            return f"it has offload_state={manifest['offload_state']}"
        names = [table["name"] for table in manifest["tables"]]
        if names != [table["name"] for table in self._tables]:
            return f"they are {names}"
        for stored, wanted in zip(manifest["tables"], self._tables, strict=True):
            for key in wanted:
                if stored[key] != wanted[key]:
                    return f"{wanted['name']!r} has {key} {stored[key]}, not {wanted[key]}"
        return None

    def _write_manifest(self, progress: list[TableProgress] | None, sequence: int | None) -> None:
        manifest = {
            "version": _VERSIONS[self.engine],
            "engine": self.engine,
            "generator": generator.VERSION,
            "offload_state": self._ssd.offload_state,
            "tables": self._tables,
            "sequence": sequence,
            "progress": None if progress is None else [own.as_json() for own in progress],
        }
        with self._explained():
            with replacing(self.path / MANIFEST, _DRAFT) as file:
                file.write(json.dumps(manifest, indent=1).encode())
            sync(self.path)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"{self.path} cannot hold the tables' rows: {error.strerror or error}. Give SSD a "
                "folder that can be written and locked, on a disk with free space."
            ) from error
