"""A checkpoint's folder: a manifest, and the generation of files that it names.

A save fills a new generation, and replacing the manifest commits it. So a process that dies at
any moment leaves the old checkpoint or the new one, and at worst a generation that nothing names.
"""

import dataclasses
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from longtail.checkpoint import files, manifest
from longtail.checkpoint.manifest import GENERATION, NAME, Manifest
from longtail.core.disk import contents, is_litter, is_visible, link_or_copy, locked, sync
from longtail.core.errors import InputError, StorageError

# What saves put in a generation. A killed save of the first release may have left a `.tmp`.
_OWN_FILE = re.compile(
    r"(object|settings|rows)(-[0-9]+)+\.(json|safetensors)|next\.json"
    r"|(rocksdb|log)(-[0-9]+)+(\.tmp)?"
)


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        given = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise InputError(f"The checkpoint's path is {given}; give a folder's path, first.")
    return Path(path).expanduser().absolute()


@contextmanager
def writing(folder: Path) -> Iterator[str]:
    """Takes `folder` for one save, and yields the name of a new, empty generation."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a checkpoint is a folder; give another path.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in created:
        sync(path.parent)
    with locked(folder, "write") as held:
        if not held:
            raise StorageError(
                f"Another process is saving to {folder}. Give each run a folder of its own."
            )
        _refuse_if_foreign(folder)
        _sweep(folder)  # A killed save may hold the space that this one needs.
        numbers = [int(path.name.split("-")[1]) for path in _generations(folder)]
        name = f"generation-{max(numbers, default=0) + 1}-{secrets.token_hex(4)}"
        try:
            (folder / name).mkdir()
            yield name
        except BaseException:
            # An interruption may come just after the commit.
            with suppress(OSError):
                if _current(folder) != name:
                    _remove(folder / name)
                for path in created:
                    path.rmdir()
            raise
        _sweep(folder)


def commit(folder: Path, content: Manifest) -> None:
    generation = folder / content.generation
    staged = generation / "next.json"
    files.write(staged, [manifest.dump(content)])
    sync(generation)
    sync(folder)
    staged.replace(folder / NAME)
    sync(folder)


def duplicate(source: Path, target: Path) -> None:
    """Replaces the checkpoint at `target` by the one at `source`, whose files it links."""
    with reading(source) as found, writing(target) as name:
        generation = source / found.generation
        paths = sorted(path.relative_to(generation) for path in generation.rglob("*"))
        for path in paths:
            if (generation / path).is_dir():
                (target / name / path).mkdir()
            else:
                link_or_copy(generation / path, target / name / path, [generation / path])
        for path in paths:
            sync(target / name / path)
        commit(target, dataclasses.replace(found, generation=name))


@contextmanager
def reading(folder: Path) -> Iterator[Manifest]:
    """Yields the manifest, and meanwhile keeps a save from removing the files that it names."""
    if not (is_visible(folder / NAME) and (folder / NAME).is_file()):
        raise InputError(f"There is no checkpoint at {folder}: {_why_none(folder)}.")
    while True:
        found = manifest.read(folder)
        generation = folder / found.generation
        with locked(generation, "read"):
            # A save may have replaced the checkpoint before the lock was taken.
            if _current(folder) == found.generation:
                if not (is_visible(generation) and generation.is_dir()):
                    raise files.damaged(generation, "is missing")
                yield found
                return


def _why_none(folder: Path) -> str:
    if not folder.exists():
        return "it does not exist. Check the path"
    if folder.is_dir() and _generations(folder):
        return f"its {NAME} is missing, so its first save never ended, or a copy left that out"
    return f"it is not a folder with a {NAME}. Give the path that longtail.save was given"


def _refuse_if_foreign(folder: Path) -> None:
    """Others' files beside a checkpoint are left alone. Without one, the folder is theirs."""
    generations = _generations(folder)
    if (folder / NAME).is_file():
        try:
            content = manifest.read_json(folder / NAME)
        except StorageError:
            if generations:
                return  # Ours, and damaged: a good checkpoint may take its place.
        else:
            if manifest.is_manifest(content):
                manifest.refuse_newer(content, folder)
                return
    if others := sorted(path.name for path in contents(folder) if path not in generations):
        raise InputError(
            f"{folder} holds files that are not a checkpoint's, such as {others[0]!r}. "
            "Give a new or empty folder."
        )


def _generations(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if GENERATION.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]


def _current(folder: Path) -> str | None:
    try:
        return manifest.read(folder).generation
    except (StorageError, FileNotFoundError):
        return None


def _sweep(folder: Path) -> None:
    """Removes the generations that the manifest does not name. What resists waits for next time."""
    current = _current(folder)
    if current is None and (folder / NAME).exists():
        return  # A damaged manifest does not say which generation matters.
    if stale := [path for path in _generations(folder) if path.name != current]:
        sync(folder)  # A save that was killed may not have synced its commit.
    for generation in stale:
        with suppress(OSError), locked(generation, "write") as held:
            if held:
                _remove(generation)


def _remove(generation: Path) -> None:
    for path in generation.iterdir():
        if _OWN_FILE.fullmatch(path.name) or is_litter(path):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)  # macOS removes `._name` with `name`.
    generation.rmdir()
