"""`load`. It checks all that it can before it changes anything, and changes the tables last."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from longtail.checkpoint import folder as folders
from longtail.checkpoint import matching
from longtail.checkpoint.manifest import Manifest, SavedModule, SavedTable
from longtail.checkpoint.matching import Transfer
from longtail.checkpoint.objects import Member, Stateful, members_of, read_state
from longtail.checkpoint.parts import PartReader
from longtail.checkpoint.team import require_alike, team_for
from longtail.core.errors import InputError, LongtailError
from longtail.core.team import Team
from longtail.embeddings.base import TableModule

_States = list[tuple[Member, Any]]


def load(
    path: str | os.PathLike[str],
    objects: Mapping[str, Stateful],
    *,
    process_group: "dist.ProcessGroup | None" = None,
    link: bool = True,
) -> None:
    """Loads the checkpoint at `path` into `objects`, whatever their storage, device or sharding.

    If the checkpoint is damaged or does not fit them, they stay as they were.

    Args:
        objects: Some or all of what was saved, under the same names. A frozen table takes only
            its weights.
        process_group: Under torch.distributed, every rank of this group, by default all,
            must make the call.
        link: Tables on SSD that were saved from the same engine and placement take the
            checkpoint's files as hard links. `False` copies them.
    """
    folder = folders.checked_path(path)
    with team_for(process_group, "load", folder) as team, ExitStack() as claim:
        members = team.run(members_of, objects, "load_state_dict")
        require_alike(team, "the objects", [member.outline() for member in members])
        manifest = team.run(claim.enter_context, folders.reading(folder))
        require_alike(team, "the checkpoint", manifest.generation)
        generation = folder / manifest.generation
        pairs = team.run(matching.pair_modules, members, manifest)
        for module in pairs:
            claim.enter_context(module.streamed())
        transfers = team.run(lambda: {m: matching.transfers(m, s) for m, s in pairs.items()})
        # Only the ranks that hold a table know its rule, and all of them keep its settings.
        resumed = team.each(_resumed, transfers)
        states = team.run(_read_states, generation, manifest, members)
        for index, (module, saved) in enumerate(pairs.items()):
            names = {name for of_rank in resumed for name in of_rank[index]}
            states.append(team.run(_read_settings, generation, module, saved, names))
        tables = [transfer for of_module in transfers.values() for transfer in of_module]
        reader = PartReader(generation, manifest, tables, link)
        team.run(reader.verify)
        _restore_all_or_none(team, states)
        shards = [shard for table in tables for shard in table.shards]
        for shard in shards:
            shard.mark_half_loaded(True)
        try:
            team.run(_stream, reader, list(pairs))
        except BaseException as error:
            error.add_note("The tables are partly loaded; load them again before using them.")
            raise
        for shard in shards:
            shard.mark_half_loaded(False)


def load_rows(folder: Path, module: TableModule, team: Team) -> Sequence[SavedTable]:
    """The rows and step counts of a checkpoint's one module, which keeps its own settings.

    For longtail's other packages. After a failure the module is of no use. Collective.
    """
    with ExitStack() as claim:
        manifest = team.run(claim.enter_context, folders.reading(folder))
        require_alike(team, "the checkpoint", manifest.generation)
        saved: SavedModule = manifest.modules[0]
        tables = team.run(matching.transfers, module, saved)
        reader = PartReader(folder / manifest.generation, manifest, tables, link=True)
        team.run(reader.verify)
        team.run(reader.stream)
    return saved.tables


def _resumed(transfers: Mapping[TableModule, Sequence[Transfer]]) -> list[list[str]]:
    return [[each.saved.name for each in tables if each.resumes] for tables in transfers.values()]


def _read_states(generation: Path, manifest: Manifest, members: Sequence[Member]) -> _States:
    return [(each, read_state(generation, manifest.objects[each.name].state)) for each in members]


def _read_settings(
    generation: Path, module: TableModule, saved: SavedModule, resumed: set[str]
) -> tuple[Member, Any]:
    """The optimizer's state dict, with the saved settings of the tables that resume."""
    settings, state = read_state(generation, saved.settings), module.optimizer.state_dict()
    state["param_groups"] = [
        {"name": name, "params": group["params"], **(settings[name] if name in resumed else group)}
        for group in state["param_groups"]
        for name in [group["name"]]
    ]
    return Member("embeddings.optimizer", module.optimizer), state


def _restore_all_or_none(team: Team, states: _States) -> None:
    """Only an object's own `load_state_dict` can tell whether a state fits, often halfway in."""
    backups: _States = []
    try:
        for member, state in states:
            backups += team.run(_backup, member)
            team.run(_restore, member, state)
    except Exception:
        for member, backup in reversed(backups):
            with suppress(Exception):
                member.restore(backup)
        raise


def _backup(member: Member) -> _States:
    try:
        return [(member, copy.deepcopy(member.state()))]
    except Exception:  # Some objects have no state to give until they are loaded.
        return []


def _restore(member: Member, state: Any) -> None:
    try:
        member.restore(state)
    except LongtailError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{member.name!r} cannot load its saved state ({type(error).__name__}: {cause}). "
            "Build it as it was when it was saved."
        ) from error


def _stream(reader: PartReader, modules: Sequence[TableModule]) -> None:
    for module in modules:
        module.optimizer.zero_grad()  # They are gradients of rows that are about to be replaced.
    reader.stream()
