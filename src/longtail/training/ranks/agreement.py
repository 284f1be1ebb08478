"""Whether the ranks were all given one job."""

from longtail.core.errors import InputError
from longtail.core.settings import flag_of
from longtail.core.team import Team
from longtail.training.config import Config

# Each host may have its own value of these, but all or none must have one.
_OF_A_HOST = "files", "valid", "join", "out", "init", "ssd", "memory", "host_memory", "tensorboard"
_FREE = "nproc", "checkpoint_every", "plot"


def check_agreement(config: Config, resume: bool, team: Team) -> None:
    settings = {name: own for name, own in vars(config).items() if name not in _FREE}
    settings |= {name: bool(settings[name]) for name in _OF_A_HOST} | {"resume": resume}
    first, *others = team.gather(settings)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if first[name] != other.get(name)]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {flag_of(differing[0])}. "
                "Run the same command on every host."
            )
