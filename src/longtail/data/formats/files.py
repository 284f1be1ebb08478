"""Finds the files that paths, folders and globs name."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from longtail.core.disk import as_path
from longtail.core.errors import InputError

_NOT_DATA = re.compile(
    r"^(readme|licen[sc]e)|\.(md|jsonl?|crc|toml|safetensors|png)$", re.IGNORECASE
)
# Also checkpoints and rows on SSD, since a run may lie inside the folder that it was trained on.
_HIDDEN = re.compile(r"[._].*|generation-\d+-[0-9a-f]{8}|longtail-[0-9a-f]{16}", re.DOTALL)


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


def no_rows(paths: Sequence[Path]) -> InputError:
    others = f" or the {len(paths) - 1} other files" if len(paths) > 1 else ""
    return InputError(f"There are no rows in {paths[0]}{others}. Check how it was exported.")
