"""Which ranks share a host, and so its memory and its disks."""

from collections.abc import Sequence
from dataclasses import dataclass

from longtail.core.team import Team, own_host


@dataclass(frozen=True)
class Hosts:
    ranks: Sequence[Sequence[int]]  # of each host
    names: Sequence[str]
    own: Sequence[int]  # the ranks of this one's host

    @classmethod
    def of(cls, team: Team) -> "Hosts":
        """Collective."""
        found = team.gather(own_host())
        ranks = {host: [at for at, own in enumerate(found) if own == host] for host in found}
        return cls(list(ranks.values()), [name for name, _ in ranks], ranks[found[team.rank]])

    @property
    def are_several(self) -> bool:
        return len(self.ranks) > 1

    @property
    def neighbours(self) -> int:
        """How many ranks in a row are on one host; 1 if the hosts are uneven."""
        size = len(self.ranks[0])
        rows = (list(range(at * size, at * size + size)) for at in range(len(self.ranks)))
        return size if list(rows) == self.ranks else 1
