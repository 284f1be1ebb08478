"""Gives a learner the rows and the optimizers' state of the run that it goes on from."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any

import torch

from longtail.checkpoint import load
from longtail.checkpoint.loading import load_rows
from longtail.core import counts
from longtail.core.layout import LAST_STEP, USES, WEIGHT
from longtail.embeddings.shards import LocalShard
from longtail.rules.rule import LAG, PAID
from longtail.runs.stored import StoredFile
from longtail.training.learner import Learner
from longtail.training.origin import Origin
from longtail.training.setup import Setup

_WARM_UP_STEPS = 256


class _StateOnly:
    """Loads an optimizer's state, and leaves it this run's settings."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.state_dict, self._optimizer = optimizer.state_dict, optimizer

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(self.state_dict() | {"state": saved["state"]})


def take_over(origin: Origin, setup: Setup, learner: Learner) -> None:
    """The network has its weights already. Collective."""
    module, team, saved = learner.embeddings, setup.team, {}
    setup.progress.start(f"Loading {origin.folder}")
    if origin.checkpoint is not None:
        with origin.reading_state():
            tables = load_rows(origin.checkpoint, module, team)
            # ASGD's state is its average, which the weights now are.
            if isinstance(learner.dense, torch.optim.Adam):
                objects: Any = {"dense": _StateOnly(learner.dense)}
                load(origin.checkpoint, objects, process_group=team.group)
        saved = {table.name: {own.name for own in table.fields} for table in tables}
    companions = setup.network.companions()

    def copy() -> None:
        for shard in module.local_shards():
            name, fields = shard.table.name, saved.get(shard.table.name)
            if fields is None:
                shard.restart(*shard.origin, origin.lineage.steps, keeps_rows=True)
            elif LAG.name not in fields and (USES.name in fields or not shard.table.track_usage):
                continue
            host, key = companions.get(name, (name, WEIGHT))
            _copy_rows(origin.tables[host], key, shard, fields or set())

    team.run(copy)


def _copy_rows(file: StoredFile, key: str, shard: LocalShard, loaded: set[str]) -> None:
    """The model's weights, which may be averages, and what the `loaded` fields lack."""
    file.check()
    columns, dtype = (
        slice(shard.first_column, shard.first_column + shard.layout.dim),
        shard.table.dtype,
    )
    for piece in file.pieces():
        owned = shard.owns(ids := torch.tensor(piece["ids"]))
        if not len(ids := ids[owned]):
            continue
        rows = {name: own.cpu() for name, own in shard.read(ids).items()} if loaded else {}
        rows = {name: own for name, own in rows.items() if name in loaded and name != LAG.name}
        rows[WEIGHT] = torch.tensor(piece[key][:, columns])[owned].to(dtype)
        now = torch.full((len(ids),), max(shard.step, 1))
        if PAID in shard.layout.fields:  # or a trained row would pay its whole prior again
            rows.setdefault(PAID.name, now.float())
        if USES in shard.layout.fields and USES.name not in rows:
            last = rows.get(PAID.name, now).long().clamp(max=shard.step)
            rows |= counts.storable({USES.name: torch.ones_like(now), LAST_STEP.name: last})
        shard.write(ids, rows)


def warm_up(learner: Learner, pairs: Generator[tuple[Any, Any]]) -> None:
    """Fills fresh state from some steps at a rate of zero. Collective.

    With none, Adagrad and Adam would move each weight by their whole rate, however well it fits.
    """
    groups = [*learner.embeddings.optimizer.param_groups, *learner.dense.param_groups]
    rates, dense = [group["lr"] for group in groups], learner.dense.state_dict()
    for group in groups:
        group["lr"] = 0.0
    with closing(pairs):
        for batch, upcoming in islice(pairs, _WARM_UP_STEPS):
            learner.step(batch, upcoming)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    if not isinstance(learner.dense, torch.optim.Adam):
        learner.dense.load_state_dict(dense)
