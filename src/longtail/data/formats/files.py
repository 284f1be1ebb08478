"""Finds the files that paths, folders, globs and URLs name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from longtail.core.errors import InputError
from longtail.core.urls import scheme_of
from longtail.data.formats.location import DataFile, File
from longtail.data.formats.tables import Tables
from longtail.data.formats.volumes import Listing, Volume, volume_of

_NOT_DATA = re.compile(r"^(readme|licen[sc]e)|\.(md|crc|toml|safetensors|png)$", re.IGNORECASE)
# Also checkpoints and rows on SSD, since a run may lie inside the folder that it was trained on.
_HIDDEN = re.compile(r"\..*|_[^=]*|generation-\d+-[0-9a-f]{8}|longtail-[0-9a-f]{16}", re.DOTALL)
_JSON = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
_RUN_FILES = ("run.json", "config.toml")


def find_files(patterns: Sequence[str | Path], legacy: bool = False) -> list[DataFile]:
    """The files that `patterns` name, in order, with day_2 before day_10 inside each.

    With `legacy` they are found and read as a run that the first release began must go on.
    """
    files, tables = [], Tables()
    for pattern in patterns:
        try:
            volume = volume_of(pattern)
            matches = volume.matches()
        except (OSError, pa.ArrowException) as error:
            if not scheme_of(pattern):
                raise
            raise InputError(
                f"{pattern} cannot be listed ({error}). Check the URL and your credentials."
            ) from error
        found: dict[str, tuple[list[str], DataFile]] = {}
        for path, listing in sorted(matches.items(), reverse=True):  # a folder after its files
            found |= (
                _plain_files(path, listing)
                if legacy
                else _data_files(volume, path, listing, tables)
            )
        # A shell's glob may name a table's withdrawn files beside its live ones.
        if not found and not any(path.endswith(".parquet") for path in matches):
            raise InputError(f"There is no data file at {pattern}. Check the path.")
        files += [file for _, file in sorted(found.values(), key=lambda pair: pair[0])]
    if patterns and not files:
        raise InputError(f"There is no live data file at {patterns[0]}. Name its table's folder.")
    varied = {
        name
        for file in files
        for name in file.incidental
        if not file.constants[name].equals(files[0].constants.get(name, file.constants[name]))
    }
    keys: dict[str, None] = {}
    return [replace(file, incidental=file.incidental - varied, keys=keys) for file in files]


def _plain_files(path: str, listing: Listing) -> dict[str, tuple[list[str], DataFile]]:
    return {
        name: (_natural_order(listing[name].origin), replace(listing[name], is_legacy=True))
        for name in (listing if path in listing else _chosen(path, listing))
        if "/_" not in name[len(path) :]
    }


def _data_files(
    volume: Volume, path: str, listing: Listing, tables: Tables
) -> dict[str, tuple[list[str], DataFile]]:
    """Each with its place in the order."""
    found, others = {}, listing
    for root, live in tables.live(volume, path, listing).items():
        others = {name: file for name, file in others.items() if not name.startswith(f"{root}/")}
        for name in [path] if path in listing else live:
            if name not in live or not f"{name}/".startswith(f"{path}/"):
                continue
            if (file := listing.get(name)) is None:
                raise InputError(f"The Delta table lacks its file {name}. Copy the table again.")
            order = _natural_order(f"{name.rpartition('/')[0]}/{live[name].written}/{file.name}")
            found[name] = order, replace(file, constants=live[name].constants)
    for name in others if path in listing else _chosen(path, others):
        constants = _partition(name)
        incidental = frozenset(constants.keys() - _partition(name[len(path) :]).keys())
        file = replace(listing[name], constants=constants, incidental=incidental)
        found[name] = _natural_order(file.origin), file
    return found


def _chosen(folder: str, listing: Listing) -> list[str]:
    """A folder's data. JSON beside data of another kind is taken to describe it."""
    names = [
        name
        for name, file in listing.items()
        if not _NOT_DATA.search(file.name)
        and not any(map(_HIDDEN.fullmatch, name[len(folder) :].split("/")))
    ]
    if not all(map(_JSON.search, names)):
        return [name for name in names if not name.lower().endswith((".json", ".jsonl"))]
    runs = {name.rpartition("/")[0] for name, file in listing.items() if file.name in _RUN_FILES}
    in_runs = tuple(f"{run}/" for run in runs if run != folder or f"{run}/run.json" in listing)
    names = [name for name in names if not name.startswith(in_runs)]
    lines = any(".jsonl" in name or ".ndjson" in name for name in names)
    return [name for name in names if not (lines and name.lower().endswith(".json"))]


def _partition(path: str) -> dict[str, pa.Scalar]:
    """What folders named as `country=de` say. It stays text, and so is read as in a CSV file."""
    return {
        unquote(name): pa.scalar(
            None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value), pa.large_string()
        )
        for name, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", path)
    }


def _natural_order(path: str) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def no_rows(paths: Sequence[File | str]) -> InputError:
    others = f" or the {len(paths) - 1} other files" if len(paths) > 1 else ""
    return InputError(f"There are no rows in {paths[0]}{others}. Check how it was exported.")
