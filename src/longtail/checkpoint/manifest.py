"""`checkpoint.json`. Later releases must read what this one writes; see docs/checkpoints.md."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from longtail.checkpoint.files import File, damaged
from longtail.checkpoint.tree import dtype_named
from longtail.core.errors import StorageError
from longtail.core.layout import WEIGHT, Field, RowLayout
from longtail.core.settings import Whole, Within, one_of, stored_as
from longtail.core.storage import SSD_ENGINES
from longtail.core.table import Uniform

NAME = "checkpoint.json"
FORMAT, VERSION = "longtail-checkpoint", 2
SAFETENSORS = "safetensors"
"""The encoding of parts in chunks. The others are the names of SSD engines."""
GENERATION = re.compile(r"generation-([0-9]+)-[0-9a-f]{8}")
# One step of a path, and never `..`: no name in a manifest can lead out of its folder.
_PLAIN = Within("a plain name", re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*").fullmatch)
_File = Annotated[File, Within("a file in the folder", lambda file: _PLAIN.holds(file.name))]


@dataclass(frozen=True)
class SavedChunk:
    file: _File
    rows: int
    first_id: int | None
    """If set, the ids are `first_id + parts * i`, and the file does not list them."""


@dataclass(frozen=True)
class Part:
    """The share `part` of `parts` of a table's ids, in `columns` columns from `first_column`."""

    part: int
    parts: int
    first_column: int
    columns: int
    encoding: Annotated[str, one_of((SAFETENSORS, *SSD_ENGINES))]
    chunks: Sequence[SavedChunk] = ()
    database: str | None = None
    prefix: int | None = None


@dataclass(frozen=True)
class SavedField:
    name: str
    dtype: str
    per_row: bool


@dataclass(frozen=True)
class SavedTable:
    name: str
    dim: int
    rows: int | None
    rule: str | None
    fields: Sequence[SavedField]
    step: Whole
    generator: int
    seed: int
    init: Sequence[float]
    parts: Sequence[Part]

    def layout(self, part: Part) -> RowLayout:
        fields = (Field(f.name, dtype_named(f.dtype), f.per_row) for f in self.fields)
        return RowLayout(part.columns, tuple(fields))

    def is_covered(self) -> bool:
        """Whether the parts hold every column of every id exactly once."""
        column = 0
        for start in sorted({part.first_column for part in self.parts}):
            block = [part for part in self.parts if part.first_column == start]
            parts, columns = block[0].parts, block[0].columns
            shares = sorted((part.part, part.parts, part.columns) for part in block)
            # A table with fewer rows than parts need not list the empty ones.
            needed = min(parts, self.rows or parts)
            filled = [share for share in shares if not needed <= share[0] < parts]
            if start != column or len(filled) != needed:
                return False
            if filled != [(at, parts, columns) for at in range(needed)]:
                return False
            column += columns
        return column == self.dim


@dataclass(frozen=True)
class SavedState:
    tree: _File
    tensors: _File | None


@dataclass(frozen=True)
class SavedModule:
    settings: SavedState
    tables: Sequence[SavedTable]


@dataclass(frozen=True)
class SavedObject:
    state: SavedState
    modules: dict[str, int]
    """Maps the path of each embedding module inside the object to its place in `modules`."""


@dataclass(frozen=True)
class Manifest:
    generation: Annotated[str, Within("a generation's name", GENERATION.fullmatch)]
    objects: dict[str, SavedObject]
    modules: Sequence[SavedModule]
    databases: dict[Annotated[str, _PLAIN], Sequence[_File]]


def dump(manifest: Manifest) -> bytes:
    # It is marked with the first version that could read it. The second brought the log.
    version = 2 if any(part.encoding == "log" for part in parts_of(manifest.modules)) else 1
    content = {"format": FORMAT, "version": version, **asdict(manifest)}
    return json.dumps({**content, "crc32": _checksum(content)}, indent=1).encode() + b"\n"


def read(folder: Path) -> Manifest:
    path = folder / NAME
    content = read_json(path)
    if not is_manifest(content):
        raise damaged(path, "is not a manifest of longtail's")
    refuse_newer(content, folder)
    if content.pop("crc32", None) != _checksum(content):
        raise damaged(path, "does not match its checksum")
    try:
        entries = {key: content[key] for key in Manifest.__annotations__}
        return _consistent(stored_as(Manifest, entries))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(path, f"has a bad entry ({error})") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is not JSON ({error})") from error


def is_manifest(content: Any) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def refuse_newer(content: dict[str, Any], folder: Path) -> None:
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise StorageError(
            f"{folder} is in a newer checkpoint format: version {version}, where this longtail "
            f"knows up to {VERSION}. Upgrade longtail."
        )


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def parts_of(modules: Sequence[SavedModule]) -> list[Part]:
    return [part for module in modules for table in module.tables for part in table.parts]


def _consistent(manifest: Manifest) -> Manifest:
    for index in (index for saved in manifest.objects.values() for index in saved.modules.values()):
        if index not in range(len(manifest.modules)):
            raise ValueError(f"a module is {index}")
    for table in (table for module in manifest.modules for table in module.tables):
        Uniform(*table.init)
        if not table.is_covered() or table.layout(table.parts[0]).fields[0].name != WEIGHT:
            raise ValueError(f"the parts of {table.name!r} do not cover its weights")
    for part in parts_of(manifest.modules):
        is_there = part.database in manifest.databases and part.prefix in range(1 << 16)
        if part.encoding != SAFETENSORS and not is_there:
            raise ValueError(f"a database is {part.database!r}, with the prefix {part.prefix}")
    return manifest
