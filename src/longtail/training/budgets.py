"""What the tables may take on one rank: of its device, of its host's memory, and of which disk."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.sizes import parse_bytes
from longtail.core.table import Table
from longtail.core.team import Team
from longtail.kernels.memory import CPU, device_memory
from longtail.training.config import DEFAULT_CACHE, Config
from longtail.training.ranks.hosts import Hosts

NO_LIMIT = 1 << 56
# Of a GPU. The rest is for the network, and for a quarter more rows than a growing table has.
_FIXED_SHARE, _GROWING_SHARE = 0.9, 0.7
_HOST_SHARE = 0.5
_IN_THE_RUN = ".ssd-rows"


@dataclass(frozen=True)
class RankBudget:
    device: int = 0
    """For the tables of ids, their indexes and their caches."""
    host: int = 0
    """For the rows behind a GPU's cache."""
    whole: int = 0
    """All that the device has for this rank."""

    @classmethod
    def of(
        cls, config: Config, device: torch.device, tables: Sequence[Table], hosts: Hosts
    ) -> "RankBudget":
        sharing, is_gpu = len(hosts.own), device.type == "cuda"
        whole = int(min(device_memory(device) / (1 if is_gpu else sharing), NO_LIMIT))
        own = parse_bytes(config.memory or DEFAULT_CACHE)
        if is_gpu and not (config.memory or config.is_all_on_ssd):
            own = int(whole * (_FIXED_SHARE if all(t.rows for t in tables) else _GROWING_SHARE))
        host = min(device_memory(CPU) * _HOST_SHARE, NO_LIMIT)
        host = host if config.host_memory is None else parse_bytes(config.host_memory)
        return cls(own, int(host / sharing) if is_gpu else 0, whole)

    @classmethod
    def least(cls, budgets: Sequence["RankBudget"]) -> "RankBudget":
        return cls(*map(min, zip(*(vars(own).values() for own in budgets), strict=True)))


def check_disk(config: Config, run: Path, hosts: Hosts) -> None:
    disk = config.ssd and as_path(config.ssd).resolve()
    if hosts.are_several and disk and disk.is_relative_to(run.resolve()):
        raise InputError(
            f"{disk} lies in --out, which the hosts share. Give --ssd a folder on each host's own "
            "disk."
        )


def scratch_folder(config: Config, run: Path, hosts: Hosts) -> Path:
    """Where this host's live rows go. It is named after the run's folder, so no other run has it.

    Several hosts keep them out of that folder, since a database needs a disk of its own host.
    """
    place = run.resolve()
    if config.ssd is None and not hosts.are_several:
        return place / _IN_THE_RUN
    disk = as_path(config.ssd or tempfile.gettempdir()).resolve()
    identity = b"%d %s" % (run.stat().st_ino, os.fsencode(place))
    return disk / f"longtail-{hashlib.sha256(identity).hexdigest()[:16]}"


@contextmanager
def emptied(scratch: Path, run: Path, team: Team) -> Iterator[None]:
    """Only checkpoints are resumed from, so live rows are worth nothing once their run ends."""
    team.gather(None)
    for left_by_a_kill in (scratch, run / _IN_THE_RUN):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    team.gather(None)
    try:
        yield
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def claim_scratch(scratch: Path) -> int:
    """Returns the bytes that are free. Its name can be guessed, and anyone may write beside it."""
    scratch.mkdir(0o700, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch.parent) as ours:
        if scratch.is_symlink() or scratch.stat().st_uid != os.fstat(ours.fileno()).st_uid:
            raise InputError(f"{scratch} is another user's. Give --ssd a folder of your own.")
    return shutil.disk_usage(scratch).free
