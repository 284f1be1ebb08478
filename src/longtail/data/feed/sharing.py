"""Working files that the ranks of a run share, in its folder.

A network file system promises only that a file which is opened after its writer closed it is whole,
and it remembers which names did not exist. So files are written once, and no name is used twice.
"""

import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from longtail.core.disk import is_visible
from longtail.core.errors import InputError
from longtail.core.team import Team

# The last two by the first release. The folder may hold the user's own files too.
_LEFT_BY_KILLS = f".shared-{'[0-9a-f]' * 8}", ".train-rows", ".valid-rows"

Arrays = Mapping[str, np.ndarray]


@contextmanager
def shared_folder(run: Path, team: Team) -> Iterator[Path]:
    """A new folder in `run`, which one process alone does not need and never makes. Collective."""

    def make() -> str:
        for path in (path for pattern in _LEFT_BY_KILLS for path in run.glob(pattern)):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        name = f".shared-{secrets.token_hex(4)}"
        if team.size > 1:
            (run / name).mkdir()
        return name

    folder = run / team.lead(make)
    try:
        if team.size > 1 and not all(found := team.gather(is_visible(folder))):
            raise InputError(
                f"{run} is not the same folder on ranks 0 and {found.index(False)}. Give --out a "
                "folder on a file system that all the hosts share."
            )
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # by each, as any may be the last to write


def share_arrays(groups: Mapping[str, Arrays], folder: Path, team: Team) -> Mapping[str, Arrays]:
    """Rank 0's, which the other ranks map from files. Collective."""

    def write() -> dict[str, dict[str, str]]:
        names = {
            group: {key: f"{group}-{at}.npy" for at, key in enumerate(arrays)}
            for group, arrays in groups.items()
        }
        for group, own in names.items():
            for key, name in own.items():
                np.save(folder / name, groups[group][key], allow_pickle=False)
        return names

    if team.size == 1:
        return groups
    names = team.lead(write)

    def read() -> Mapping[str, Arrays]:
        return {
            group: {key: np.asarray(np.load(folder / name, "r")) for key, name in own.items()}
            for group, own in names.items()
        }

    return team.run(lambda: read() if team.rank else groups)
