"""Whether a checkpoint fits the objects that it is to be loaded into, and what each table takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from longtail.checkpoint.manifest import Manifest, SavedModule, SavedTable
from longtail.checkpoint.objects import Member
from longtail.core.errors import InputError, StorageError
from longtail.core.layout import WEIGHT
from longtail.core.table import Table
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard
from longtail.kernels import generator


@dataclass(frozen=True)
class Transfer:
    """A saved table, and the blocks of it that this rank holds."""

    saved: SavedTable
    shards: Sequence[LocalShard]
    fields: Sequence[str]
    """Those to load. The shards' other fields become zero."""
    step: int
    resumes: bool
    """Whether the table trained when it was saved, and trains now."""


def pair_modules(members: Sequence[Member], manifest: Manifest) -> dict[TableModule, SavedModule]:
    pairs: dict[TableModule, SavedModule] = {}
    for member in members:
        if member.name not in manifest.objects:
            raise InputError(
                f"The checkpoint has no {member.name!r}; it holds {list(manifest.objects)}. "
                "Use the names that it was saved with."
            )
        saved = manifest.objects[member.name].modules
        if saved.keys() != member.modules.keys():
            raise InputError(
                f"{member.name!r} has {_places(member.modules)}, and was saved with "
                f"{_places(saved)}. Build it as it was when it was saved."
            )
        for path, module in member.modules.items():
            source = manifest.modules[saved[path]]
            if pairs.setdefault(module, source) is not source:
                raise InputError(
                    f"{member.name!r} shares an embedding module that was saved as two. "
                    "Build a module for each."
                )
    return pairs


def _places(paths: Iterable[str]) -> str:
    named = [repr(path) if path else "its top" for path in paths]
    return f"embedding modules at {', '.join(named)}" if named else "no embedding module"


def transfers(module: TableModule, saved: SavedModule) -> list[Transfer]:
    by_name = {table.name: table for table in saved.tables}
    shards: dict[str, list[LocalShard]] = {table.name: [] for table in module.tables}
    if missing := [name for name in shards if name not in by_name]:
        raise InputError(
            f"The checkpoint has no table {missing[0]!r}; it holds {list(by_name)}. "
            "Build the module with the tables that it was saved with."
        )
    if extra := [name for name in by_name if name not in shards]:
        raise InputError(
            f"The checkpoint has a table {extra[0]!r}, which the module lacks. "
            "Build the module with the tables that it was saved with."
        )
    for table in module.tables:
        _check_shape(table, by_name[table.name])
    for shard in module.local_shards():
        shards[shard.table.name].append(shard)
    return [_transfer(by_name[name], held) for name, held in shards.items() if held]


def _check_shape(table: Table, saved: SavedTable) -> None:
    for setting, own, theirs in (("dim", table.dim, saved.dim), ("rows", table.rows, saved.rows)):
        if own != theirs:
            raise InputError(
                f"Table {table.name!r} has {setting}={own}, and was saved with {setting}={theirs}. "
                f"Build it with {setting}={theirs}."
            )
    if saved.generator != generator.VERSION:
        raise StorageError(
            f"Table {table.name!r} takes its first values from version {saved.generator} of the "
            f"generator, and this longtail has version {generator.VERSION}. Upgrade longtail."
        )


def _transfer(saved: SavedTable, shards: Sequence[LocalShard]) -> Transfer:
    rule, layout = shards[0].rule, shards[0].layout
    if rule is not None and saved.rule is None:
        # The state starts from zero, so the bias corrections must start again too.
        return Transfer(saved, shards, [WEIGHT], step=0, resumes=False)
    stored = {(field.name, field.per_row) for field in saved.fields}
    if rule is not None and (
        type(rule).__name__ != saved.rule
        or any((field.name, field.per_row) not in stored for field in rule.all_fields())
    ):
        raise InputError(
            f"Table {saved.name!r} has the rule {type(rule).__name__}, and was saved with the "
            f"state of {saved.rule}. Build it with that rule. To change rules, load the checkpoint "
            "into tables with rule=None, and save those: that keeps the weights alone."
        )
    fields = [field.name for field in layout.fields if (field.name, field.per_row) in stored]
    return Transfer(saved, shards, fields, saved.step, resumes=rule is not None)
