"""Checks a run's files against their checksums, with no torch."""

import json
import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from longtail.core.disk import locked
from longtail.runs.checksums import bytes_in, mismatch
from longtail.runs.run import CHECKPOINT, DENSE, Run, open_run_or_delta
from longtail.runs.weights import PATCH, damaged, map_weights, weight_path

BYTES_ON_OPENING = 8 << 20


def check_file(run: Run, weights: Path, name: str) -> None:
    """For a file that has been mapped. If it has gone since, training has saved a better epoch."""
    path = weight_path(weights, name)
    with suppress(FileNotFoundError):
        if name in run.checksums and (cause := mismatch(path, run.checksums[name])):
            raise damaged(path, cause)


def check_tables(run: Run, weights: Path, most_bytes: float) -> int:
    """The smallest first, up to `most_bytes` in all. Returns how many that leaves unchecked."""
    sizes = sorted((bytes_in(own), name) for name, own in run.checksums.items() if name != DENSE)
    for done, (size, name) in enumerate(sizes):
        if (most_bytes := most_bytes - size) < 0:
            return len(sizes) - done
        check_file(run, weights, name)
    return 0


def check_weights(run: Run, weights: Path, most_bytes: float = math.inf) -> None:
    """Without checksums, this still finds a file that is missing or cut short."""
    whole = run.checksums if run.delta else run.files
    for name in [*whole, *(name + PATCH for name in run.patches)]:
        map_weights(weights, name)
    check_file(run, weights, DENSE)
    check_tables(run, weights, most_bytes)


def verify(folder: Path) -> dict[str, str]:
    """Raises at any damage, and else says how much could be checked."""
    run, weights = open_run_or_delta(folder)
    check_weights(run, weights)
    unsummed = "of the right sizes, but saved without checksums"
    found = {"weights": "verified" if run.checksums else unsummed}
    others = ((f"{name}_checkpoint", f"{CHECKPOINT}/{name}") for name in ("best", "refit"))
    for name, path in (("checkpoint", CHECKPOINT), *others):
        if (folder / path / "checkpoint.json").is_file():
            found[name] = _verify_checkpoint(folder / path / "checkpoint.json")
    return found


def _verify_checkpoint(manifest: Path) -> str:
    """By its list of files alone, since `longtail.checkpoint` imports torch."""
    try:
        content = json.loads(manifest.read_bytes())
        crc32 = content.pop("crc32")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(manifest, repr(error)) from error
    if crc32 != zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()):
        raise damaged(manifest, "it does not match its checksum")
    generation, verdict = manifest.with_name(content["generation"]), "verified"
    folders = {"": [content["objects"], content["modules"]], **content["databases"]}
    with locked(generation, "read"):
        for name, entries in folders.items():
            for file in _files_in(entries):
                path = generation / name / file["name"]
                if not path.is_file() or path.stat().st_size != file["bytes"]:
                    raise damaged(path, f"it should be a file of {file['bytes']:,} bytes")
                if file["crc32"] is None:
                    verdict = "verified, but its SSD rows only by size; --resume checks them"
                elif _crc32(path) != file["crc32"]:
                    raise damaged(path, "it does not match its checksum")
    return verdict


def _files_in(entry: Any) -> Iterator[dict[str, Any]]:
    if isinstance(entry, dict) and entry.keys() == {"name", "bytes", "crc32"}:
        yield entry
    elif isinstance(entry, dict | list):
        for inner in entry.values() if isinstance(entry, dict) else entry:
            yield from _files_in(inner)


def _crc32(path: Path) -> int:
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc32 = zlib.crc32(block, crc32)
    return crc32
