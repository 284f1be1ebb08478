"""The cache's hit rate and the disk's traffic, over all tables and ranks."""

import numpy as np

from longtail.core.sizes import format_bytes
from longtail.core.storage import SSD
from longtail.core.team import Team
from longtail.embeddings.base import TableModule


class SsdTraffic:
    """No cache gives no figures, and no SSD no bytes. Asking for them is collective."""

    def __init__(self, module: TableModule, team: Team) -> None:
        self._module, self._team = module, team
        self._first = self._last = np.zeros(5, np.int64)

    def start(self) -> None:
        """Leaves out what came before, such as loading a checkpoint."""
        self._first = self._last = self._counts()

    def latest(self) -> dict[str, float]:
        """Since the last call."""
        before, self._last = self._last, self._counts()
        return _figures(self._last - before)

    def total(self) -> dict[str, float]:
        return _figures(self._last - self._first)

    @staticmethod
    def describe(figures: dict[str, float]) -> str:
        if not figures:
            return ""
        text = f"; hit rate {figures['hit_rate']:.1%}"
        if "ssd_bytes_read" not in figures:
            return text
        read, written = (format_bytes(figures[f"ssd_bytes_{way}"]) for way in ("read", "written"))
        return f"{text}, {read} read and {written} written on SSD"

    def _counts(self) -> np.ndarray:
        counts = np.zeros(5, np.int64)
        for shard in self._module.local_shards():
            if cache := shard.stats().cache:
                counts[:2] += cache.lookups, cache.misses
                if isinstance(shard.table.storage, SSD):
                    counts[2:] += cache.lookups, cache.bytes_read, cache.bytes_written
        return np.asarray(np.sum(self._team.gather(counts), axis=0))


def _figures(counts: np.ndarray) -> dict[str, float]:
    lookups, misses, on_ssd, read, written = counts.tolist()
    figures = {"hit_rate": max(0.0, 1 - misses / lookups)} if lookups else {}
    return figures | ({"ssd_bytes_read": read, "ssd_bytes_written": written} if on_ssd else {})
