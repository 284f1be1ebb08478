"""An SSD folder's files on their way into a checkpoint and back, as hard links where they can be.

A link shares its bytes with the live file, so a save must not take for granted that they are
whole. It checks each file that it has not checked before, and so costs what has changed.
"""

import fnmatch
import json
import shutil
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from longtail.checkpoint import files, manifest
from longtail.checkpoint.files import File
from longtail.core.disk import contents, link_or_copy, sync
from longtail.core.errors import StorageError
from longtail.stores.backing import engine_named
from longtail.stores.ssd import SsdStore

ROW_COUNTS = "longtail-rows.json"


class _Identity(NamedTuple):
    """Of a file, under any of its names, until it is written to."""

    device: int
    inode: int
    size: int
    modified: int


class _Twin(NamedTuple):
    """A checkpoint's file that was found whole, and has the bytes of a live one."""

    path: Path
    identity: _Identity | None


_twins: "weakref.WeakKeyDictionary[SsdStore, dict[_Identity | None, _Twin]]" = (
    weakref.WeakKeyDictionary()
)


def _identity(path: Path) -> _Identity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Identity(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def write(disk: SsdStore, folder: Path, link: bool) -> list[File]:
    """Makes `folder`, in a new generation, a copy of the disk's rows."""
    engine, earlier, twins = engine_named(disk.engine), _twins.get(disk, {}), {}
    replaced = _files_replaced(folder.parent)
    folder.mkdir()
    with disk.snapshot() as sources:
        for source in sources:
            target, identity = folder / source.name, _identity(source)
            if source.suffix != engine.DATA_SUFFIX:
                shutil.copyfile(source, target)
                continue
            twin = earlier.get(identity)
            # On another file system, the copy that the last save made can still be linked.
            spares = [twin.path] if twin and _identity(twin.path) == twin.identity else []
            link_or_copy(source, target, [source, *spares] if link else [])
            twins[identity] = made = _Twin(target, _identity(target))
            # A file may have rotted since it was checked. That must not cost a checkpoint that
            # does without it.
            is_checked = twin is not None and twin.identity == made.identity
            is_shared = replaced is not None and made.identity in replaced
            if not (is_checked and (replaced is None or is_shared)) and engine.is_damaged(target):
                raise _damaged_live_file(disk, source.name, is_shared)
    files.write(folder / ROW_COUNTS, [json.dumps(disk.stored_rows).encode()])
    listed = [
        files.adopt(path, has_own_checksums=path.suffix == engine.DATA_SUFFIX)
        for path in sorted(contents(folder))
    ]
    sync(folder)
    if link:  # A later save must not link to an independent copy.
        _twins[disk] = twins
    return listed


def verify(folder: Path, listed: Sequence[File], engine_name: str) -> None:
    engine = engine_named(engine_name)
    for file in listed:
        files.verify(folder, file)
    for file in listed:
        if file.name.endswith(engine.DATA_SUFFIX) and engine.is_damaged(folder / file.name):
            raise files.damaged(folder / file.name, "does not match its checksums")


def row_counts(folder: Path, listed: Sequence[File]) -> dict[int, int] | None:
    """By prefix. The first release did not save them."""
    if all(file.name != ROW_COUNTS for file in listed):
        return None
    return {int(prefix): rows for prefix, rows in manifest.read_json(folder / ROW_COUNTS).items()}


def adopt(
    disk: SsdStore, folder: Path, listed: Sequence[File], counts: dict[int, int], link: bool
) -> None:
    """Replaces the disk's rows by those of `folder`, which has been verified."""
    engine, twins = engine_named(disk.engine), {}

    def fill(staging: Path) -> None:
        for name in (file.name for file in listed):
            source, target = folder / name, staging / name
            if source.suffix == engine.DATA_SUFFIX:
                link_or_copy(source, target, [source] if link else [])
                twins[_identity(target)] = _Twin(source, _identity(source))
            elif any(fnmatch.fnmatchcase(name, pattern) for pattern in engine.METADATA):
                shutil.copyfile(source, target)
            else:
                continue
            sync(target)
        sync(staging)

    disk.replace_rows(fill, counts)
    _twins[disk] = twins if link else {}


def _files_replaced(generation: Path) -> set[_Identity | None] | None:
    """Those of the checkpoint that this generation is to replace, if there is one."""
    checkpoint = generation.parent
    with suppress(StorageError, FileNotFoundError):
        return set(map(_identity, (checkpoint / manifest.read(checkpoint).generation).glob("*/*")))
    return None


def _damaged_live_file(disk: SsdStore, name: str, is_shared: bool) -> StorageError:
    earlier = "links to the same file" if is_shared else "is unharmed"
    return StorageError(
        f"Nothing was saved, because the tables' rows are damaged: {name} in {disk.path} does not "
        f"match its checksums. What was saved there before {earlier}. Check the disk, build the "
        "module with SSD(..., fresh=True), and load a checkpoint."
    )
