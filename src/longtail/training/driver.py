"""Sets a run up around the loop: its ranks, its folder, its data and the place of its tables."""

import errno
import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from longtail.core.disk import as_path
from longtail.core.errors import CapacityError, InputError, StorageError
from longtail.core.progress import Progress
from longtail.core.team import Team
from longtail.embeddings.base import TableModule
from longtail.models.design import NETWORKS
from longtail.models.network import network_named
from longtail.models.retrieval import RetrievalNetwork
from longtail.runs.writer import RunWriter, claim
from longtail.training import charts
from longtail.training.best_epoch import KeptEpoch
from longtail.training.bounds import bounded
from longtail.training.budgets import check_disk, emptied, scratch_folder
from longtail.training.capacity import check_room, explained, outgrown_warning
from longtail.training.config import Config
from longtail.training.devices import find_device
from longtail.training.inheriting import inherited
from longtail.training.learner import Learner
from longtail.training.origin import Origin
from longtail.training.placement import Full, Placement, Placer
from longtail.training.ranking import open_rows
from longtail.training.ranks.agreement import check_agreement
from longtail.training.ranks.hosts import Hosts
from longtail.training.ranks.joining import is_leader, joined, launched_ranks
from longtail.training.ranks.launch import launch
from longtail.training.recipe import plain_rule
from longtail.training.recommending import open_events
from longtail.training.refit import Refitter
from longtail.training.resuming import Position, remove_checkpoint, saved_position
from longtail.training.setup import Setup
from longtail.training.stopping import Stop, catching_signals
from longtail.training.trainer import Outgrown, Trainer
from longtail.training.training_set import TrainingSet


def train(
    config: Config,
    *,
    overwrite: bool = False,
    resume: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Trains as `config` says, writes the run folder, and returns what `--json` prints.

    The folder holds a whole model from the first epoch on, and the best one when this ends. At
    Ctrl-C or SIGTERM it saves a checkpoint and raises `KeyboardInterrupt`. Under torchrun, call it
    on every rank.
    """
    given, config = config, inherited(config)
    ranks = launched_ranks() or config.nproc or 1
    _check(config, ranks, overwrite and resume)
    device = find_device(config, ranks)
    progress = progress if progress and is_leader() else Progress()
    if config.host_memory and device.type == "cpu" and (ranks == 1 or launched_ranks()):
        progress.note("Warning: --host-memory has no effect on a CPU. There, give --memory.")
    started = time.perf_counter()
    with catching_signals() as stop:
        if ranks > 1 and launched_ranks() is None:
            job = {"config": vars(config), "overwrite": overwrite, "resume": resume}
            report = launch(job, ranks, progress, stop)
        else:
            with joined(device) as team, torch.random.fork_rng([device] * (device.type == "cuda")):
                if config.init and not all(team.gather(config.ssd)):
                    config = replace(config, ssd=given.ssd)  # Some host lacks the earlier run's.
                report = _run(config, overwrite, resume, progress, stop, team)
    return {"run": config.out, **report, "seconds": time.perf_counter() - started}


def _check(config: Config, ranks: int, conflict: bool) -> None:
    """Fails now on what would else fail after the input has been read."""
    for name, usage in (("files", "FILE"), ("out", "--out RUN")):
        if not getattr(config, name):
            raise InputError(f"Training needs {usage}, or `{name}` in a config.")
    if not (config.label or config.recommends):
        raise InputError(
            "Training needs --label COLUMN, or `label` in a config. To recommend from events that "
            "have no label, give --user and --item."
        )
    _check_network(config)
    if conflict:
        raise InputError("Give only one of --resume and --overwrite.")
    if config.compress and ranks == 1:
        raise InputError("--compress is for gradients sent between ranks. Add --nproc 2 or more.")
    if config.cuda_graph and (config.ssd or config.memory or config.host_memory or ranks > 1):
        raise InputError(
            "--cuda-graph needs every table on one GPU. Leave out --ssd, --memory, --host-memory "
            "and --nproc."
        )
    if config.ssd_engine and not (config.ssd or config.memory or config.host_memory):
        raise InputError("--ssd-engine is for tables on disk. Add --ssd DIR or --memory SIZE.")
    plain_rule(config)
    charts.prepare(config)
    if config.ssd is not None:
        ssd = as_path(config.ssd)
        if ssd.exists() and not ssd.is_dir():
            raise InputError(f"{ssd} is a file. Give --ssd a folder.")
        ssd.mkdir(parents=True, exist_ok=True)
        if not os.access(ssd, os.W_OK):
            raise PermissionError(errno.EACCES, "Give --ssd a folder that can be written", str(ssd))


def _check_network(config: Config) -> None:
    kind = network_named(config.model)
    if not issubclass(kind, RetrievalNetwork):
        if config.recommends:
            raise InputError(
                f"--model {config.model} scores rows for a --label. To recommend, leave it out, or "
                "give a subclass of longtail.models.RetrievalNetwork."
            )
    elif not config.recommends:
        raise InputError(
            f"--model {config.model} recommends. Give --user and --item, and no --label."
        )
    elif kind.is_ordered and not config.order_by:
        raise InputError(f"--model {config.model} predicts the next event. Add --order-by COLUMN.")
    if not kind.takes_bottom and config.bottom is not None:
        others = " or ".join(name for name in NETWORKS if network_named(name).takes_bottom)
        raise InputError(
            f"{config.model} has no bottom layers. Add --model {others}, or leave out --bottom."
        )


def _run(
    config: Config, overwrite: bool, resume: bool, progress: Progress, stop: Stop, team: Team
) -> dict[str, Any]:
    assert config.out is not None
    folder, writer = as_path(config.out), RunWriter(as_path(config.out))
    check_agreement(config, resume, team)
    team.run(check_disk, config, folder, hosts := Hosts.of(team))
    with ExitStack() as stack:

        def take_folder() -> None:
            nonlocal writer
            writer = stack.enter_context(claim(folder, overwrite, resume))

        team.lead(take_folder)
        position, kept = saved_position(folder, team) if resume else None, KeptEpoch(folder, team)
        if position is not None:
            position.check_settings(config, folder)
        elif resume:
            progress.note(f"{folder} has no checkpoint yet, so training starts from the beginning.")
        origin = Origin.open(config, team) if config.init else None
        if position is not None:
            position.check_origin(origin.identity if origin else None, config, folder)
        elif origin:
            progress.note(origin.announcement)
        opener: Callable[..., AbstractContextManager[TrainingSet]] = (
            open_events if config.recommends else open_rows
        )
        data = stack.enter_context(opener(config, folder, position, origin, progress, stop, team))
        writer.constants = data.constants
        if position is not None or config.counts_all_ids:
            data.await_all()  # to check the rows, or to count their ids
        if position is not None:
            position.check_data(data.identity, folder)
        run, network = data.new_run()
        recipe = data.recipe(network)
        device = find_device(config, team.size)
        setup = Setup(
            config,
            data,
            run,
            network,
            device,
            recipe,
            writer,
            kept,
            team,
            hosts,
            progress,
            stop,
            origin,
        )
        if position is None:
            team.lead(remove_checkpoint, folder / Refitter.CHECKPOINT)
        elif position.best:
            kept.take_over(position, writer, progress, needs_best=not setup.refits)
        first, report = _fit(setup, Trainer, position)
        if not setup.refits:
            return report
        position = saved_position(folder, team, Refitter.CHECKPOINT)
        if position is not None and position.epoch > report["best_epoch"]:
            position = None
        recipe = replace(recipe, rows=report["train_rows"] + report["valid_rows"])
        setup = replace(setup, network=data.new_run()[1], recipe=recipe)
        last, _ = _fit(setup, partial(Refitter, first=first), position)
        return report | last.best | {"refit": True}


def _fit(
    setup: Setup, trainer_for: Callable[..., Trainer], saved: Position | None
) -> tuple[Position, dict[str, Any]]:
    """Tables that outgrow their tier are placed again, and loaded from a checkpoint."""
    config, team, folder, recipe = setup.config, setup.team, setup.writer.folder, setup.recipe
    tables = bounded(recipe.tables(setup.network, setup.run.objective), setup)
    rule, full = recipe.rule(setup.network, setup.run.objective), Full.NONE
    scratch = team.run(scratch_folder, config, folder, setup.hosts)
    if config.ssd or config.memory or setup.device.type == "cuda":
        team.lead(check_room, tables, folder)

    def fit(placement: Placement, stack: ExitStack) -> tuple[Position, dict[str, Any]]:
        with _or_outgrown(placement):
            embeddings = placement.build(tables, rule, config.seed, setup.device)
        stack.callback(_discard, embeddings)
        learner = Learner(setup, embeddings)
        with _or_outgrown(placement) if saved or team.size == 1 else nullcontext():
            trainer = trainer_for(setup, learner, placement, saved)
        engine = {"ssd_engine": placement.ssd.engine} if placement.ssd else {}
        return trainer.position, trainer.fit() | engine

    while True:
        placement = Placement()
        with emptied(scratch, folder, team), ExitStack() as stack:
            try:
                placement = Placer(setup, tables, rule, scratch).place(full)
                return fit(placement, stack)
            except (CapacityError, torch.OutOfMemoryError) as error:
                raise explained(error, config, placement) from error
            except Outgrown as outgrown:
                full, checkpoint = outgrown.full, outgrown.checkpoint
        setup.progress.note(outgrown_warning(full, config, placement))
        saved = saved_position(folder, team, checkpoint) if checkpoint else saved
        gc.collect()  # so that the device has its memory back


@contextmanager
def _or_outgrown(placement: Placement) -> Iterator[None]:
    """Around what fails on all ranks or none. It may meet more rows than were estimated."""
    try:
        yield
    except (CapacityError, torch.OutOfMemoryError) as error:
        if placement.allowance == math.inf or vars(error).keys() & {"least_cache", "most_cache"}:
            raise
        raise Outgrown(Full.DEVICE) from error


def _discard(embeddings: TableModule) -> None:
    with suppress(StorageError):  # the live rows are about to be removed
        embeddings.close()
