"""Shares a rank's spare device memory among the caches of its SSD shards."""

import heapq
from collections.abc import Sequence

from longtail.kernels.catalog import MAX_SLOTS
from longtail.planner.costs import Block, TableModel


def grow_caches(shards: Sequence[tuple[TableModel, Block]], spare: int) -> list[Block]:
    """The search's cache sizes are coarse, so sharing everything out afresh is tried as well."""
    least, freed = [], 0
    for model, block in shards:
        rows = min(block.cache_rows, model.least_cache_rows(block.rows))
        smaller = block._replace(cache_rows=rows)
        freed += model.cost(block).cache_bytes - model.cost(smaller).cache_bytes
        least.append((model, smaller))

    def miss_ms(blocks: Sequence[Block]) -> float:
        return sum(model.cost(b).ssd_ms for (model, _), b in zip(shards, blocks, strict=True))

    return min(_grown(shards, spare), _grown(least, spare + freed), key=miss_ms)


def _grown(shards: Sequence[tuple[TableModel, Block]], spare: int) -> list[Block]:
    """Enlarges, step by step, the cache that saves the most time for each byte."""
    blocks = [block for _, block in shards]
    queue: list[tuple[float, int, Block]] = []

    def offer(index: int) -> None:
        model, block = shards[index][0], blocks[index]
        rows = min(block.cache_rows * 4 // 3 + 1, block.rows, MAX_SLOTS)
        if rows > block.cache_rows:
            larger = block._replace(cache_rows=rows)
            now, then = model.cost(block), model.cost(larger)
            extra = max(1, then.cache_bytes - now.cache_bytes)
            heapq.heappush(queue, ((then.ssd_ms - now.ssd_ms) / extra, index, larger))

    for index in range(len(blocks)):
        offer(index)
    while queue:
        _, index, larger = heapq.heappop(queue)
        model = shards[index][0]
        room = spare + model.cost(blocks[index]).cache_bytes
        fits = model.cost(larger).cache_bytes <= room
        if not fits:
            rows = model.rows_in_cache(larger.columns, room, larger.cache_rows)
            larger = larger._replace(cache_rows=rows)
        blocks[index], spare = larger, room - model.cost(larger).cache_bytes
        if fits:
            offer(index)
    return blocks
