"""How the bytes of one storage's cache are shared out."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from longtail.core.layout import RowLayout
from longtail.kernels.catalog import MAX_SLOTS, Catalog
from longtail.stores.footprint import cache_bytes

_MOST_SLOTS = MAX_SLOTS // 2


class CacheBudget:
    """Divides bytes among layouts, so that each table brings the same share of rows.

    A small fixed table brings only the rows that it has.
    """

    def __init__(self, catalog: Catalog, tables: Sequence[int]) -> None:
        self._catalog = catalog
        self.groups: dict[RowLayout, list[int]] = defaultdict(list)
        for table in tables:
            self.groups[catalog.signatures[table].layout].append(table)

    def capacity(self, layout: RowLayout, share: int) -> int:
        limits = (self._catalog.tables[table].rows or share for table in self.groups[layout])
        return min(_MOST_SLOTS, sum(min(limit, share) for limit in limits))

    def bytes_at(self, share: int) -> int:
        return sum(cache_bytes(layout, self.capacity(layout, share)) for layout in self.groups)

    def share_within(self, size: int) -> int:
        return bisect.bisect_right(range(1, _MOST_SLOTS), size, key=self.bytes_at)

    def bytes_to_hold(self, layout: RowLayout, rows: int) -> int:
        shares = range(_MOST_SLOTS)
        return self.bytes_at(
            bisect.bisect_left(shares, rows, key=lambda share: self.capacity(layout, share))
        )
