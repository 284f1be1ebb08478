"""`save`."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch.distributed as dist

from longtail.checkpoint import folder as folders
from longtail.checkpoint.files import File
from longtail.checkpoint.manifest import (
    Manifest,
    Part,
    SavedField,
    SavedModule,
    SavedObject,
    SavedTable,
)
from longtail.checkpoint.objects import Member, Stateful, members_of, write_state
from longtail.checkpoint.parts import PartWriter
from longtail.checkpoint.team import require_alike, team_for
from longtail.core.disk import is_visible
from longtail.core.errors import InputError
from longtail.core.team import Team
from longtail.core.tensor_files import dtype_name
from longtail.embeddings.base import TableModule
from longtail.embeddings.shards import LocalShard
from longtail.kernels import generator

# A module's place in the checkpoint, a table's name, a share of its ids, and a first column.
_Block = tuple[int, str, int, int]


def save(
    path: str | os.PathLike[str],
    objects: Mapping[str, Stateful],
    *,
    process_group: "dist.ProcessGroup | None" = None,
    link: bool = True,
) -> None:
    """Writes a checkpoint to the folder `path`. One that is there stays whole until this one is.

    Args:
        objects: Anything with a `state_dict`, by name. The embedding modules inside a model are
            streamed, with their optimizer's settings.
        process_group: Under torch.distributed, every rank of this group, by default all,
            must make the call. They share the tables' work, and rank 0 writes everything else.
        link: Tables on SSD share their files with the checkpoint, as hard links. `False` copies
            them, so that harm to the live folder cannot reach the checkpoint.
    """
    folder = folders.checked_path(path)
    with team_for(process_group, "save", folder) as team, ExitStack() as claim:
        members = team.run(members_of, objects, "state_dict")
        require_alike(team, "the objects", [member.outline() for member in members])
        modules = list(dict.fromkeys(m for member in members for m in member.modules.values()))
        team.run(_refuse_pending, members)
        for module in modules:
            team.run(module.check)
        generation = folder / team.lead(claim.enter_context, folders.writing(folder))
        team.run(_require_shared, generation)
        for module in modules:
            claim.enter_context(module.streamed())  # Its optimizer may be another object.
        saved_objects = {}
        for number, member in enumerate(members):
            state = team.run(member.state)  # It may be collective.
            where = f"The state of {member.name!r}"
            saved_objects[member.name] = SavedObject(
                team.lead(write_state, generation, f"object-{number}", state, where),
                {inner: modules.index(module) for inner, module in member.modules.items()},
            )
        tables, databases = _write_tables(team, generation, modules, link)

        def commit() -> None:
            saved = [_module(generation, at, module, tables) for at, module in enumerate(modules)]
            folders.commit(folder, Manifest(generation.name, saved_objects, saved, databases))
            claim.close()

        team.lead(commit)


def _refuse_pending(members: Sequence[Member]) -> None:
    for member in members:
        if any(module.has_pending() for module in member.modules.values()):
            raise InputError(
                f"The tables of {member.name!r} have gradients pending, which a checkpoint cannot "
                "hold. Call their optimizer's step() or zero_grad() before saving."
            )


def _require_shared(generation: Path) -> None:
    if not is_visible(generation):
        raise InputError(
            f"{generation.parent} is not the folder that rank 0 is saving to. Give every rank "
            "the same folder, on a file system that they share."
        )


def _write_tables(
    team: Team, generation: Path, modules: Sequence[TableModule], link: bool
) -> tuple[list[tuple[int, SavedTable]], dict[str, Sequence[File]]]:
    """Returns every block that any rank wrote, as its module and a table of one part."""
    shards = team.run(_primary_shards, modules)
    # Modules that are not sharded are whole on every rank, and the first writes them.
    offered = team.each(lambda: list(shards))
    taken = {block for held in offered[: team.rank] for block in held}

    def write() -> tuple[list[tuple[int, SavedTable]], dict[str, Sequence[File]]]:
        writer = PartWriter(generation, team.rank, link)
        written = [
            (block[0], _table(shard, writer.write(shard)))
            for block, shard in shards.items()
            if block not in taken
        ]
        return written, writer.databases

    results = team.each(write)
    return (
        [block for written, _ in results for block in written],
        {name: listed for _, databases in results for name, listed in databases.items()},
    )


def _primary_shards(modules: Sequence[TableModule]) -> dict[_Block, LocalShard]:
    return {
        (index, shard.table.name, shard.part, shard.first_column): shard
        for index, module in enumerate(modules)
        for shard in module.local_shards()
        if shard.is_primary
    }


def _table(shard: LocalShard, part: Part) -> SavedTable:
    seed, init = shard.origin
    return SavedTable(
        name=shard.table.name,
        dim=shard.table.dim,
        rows=shard.table.rows,
        rule=None if shard.rule is None else type(shard.rule).__name__,
        fields=[SavedField(f.name, dtype_name(f.dtype), f.per_row) for f in shard.layout.fields],
        step=int(shard.step),
        generator=generator.VERSION,
        seed=generator.signed(seed),
        init=[float(init.low), float(init.high)],
        parts=[part],
    )


def _module(
    generation: Path, index: int, module: TableModule, blocks: Sequence[tuple[int, SavedTable]]
) -> SavedModule:
    pieces: dict[str, list[SavedTable]] = {table.name: [] for table in module.tables}
    for owner, piece in blocks:
        if owner == index:
            pieces[piece.name].append(piece)
    tables = []
    for name, found in pieces.items():
        parts = sorted((piece.parts[0] for piece in found), key=lambda p: (p.first_column, p.part))
        if not found or not (table := dataclasses.replace(found[0], parts=parts)).is_covered():
            raise InputError(
                f"The ranks that are saving do not hold all of table {name!r}. Give save the "
                "group that the tables are sharded over."
            )
        tables.append(table)
    settings = {
        group["name"]: {key: value for key, value in group.items() if key not in ("name", "params")}
        for group in module.optimizer.state_dict()["param_groups"]
    }
    where = "The tables' optimizer"
    return SavedModule(write_state(generation, f"settings-{index}", settings, where), tables)
