"""Shares out caches: a rank's spare device memory, and one storage among its tables."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from longtail.kernels.catalog import MAX_SLOTS
from longtail.planner.costs import ShardShape, TableModel
from longtail.planner.inputs import Constraint


def share_given_caches(models: Sequence[TableModel], constraints: Sequence[Constraint]) -> None:
    """Tables with equal storages have one cache on a rank, which they share by their needs.

    That is certain only if all lie on every rank. Otherwise each counts it whole, to be safe.
    """
    sharers = defaultdict(list)
    for model, constraint in zip(models, constraints, strict=True):
        if model.table.storage is not None:
            sharers[model.table.storage].append((model, constraint))
    world = models[0].topology.world_size
    for own in sharers.values():
        if world == 1 or all(c.sharding == "row_wise" and c.ranks is None for _, c in own):
            needs = [
                model.cache_size(model.table.dim, 1 + int(model.distinct_rows(model.rows / world)))
                for model, _ in own
            ]
            for (model, _), need in zip(own, needs, strict=True):
                model.cache_share = need / sum(needs)


def grow_caches(shards: Sequence[tuple[TableModel, ShardShape]], spare: int) -> list[ShardShape]:
    """The search's cache sizes are coarse, so sharing everything out afresh is tried as well."""
    least, freed = [], 0
    for model, block in shards:
        rows = min(block.cache_rows, model.least_cache_rows(block.rows))
        smaller = block._replace(cache_rows=rows)
        freed += model.cost(block).cache_bytes - model.cost(smaller).cache_bytes
        least.append((model, smaller))

    def total_ms(blocks: Sequence[ShardShape]) -> float:
        return sum(model.cost(b).total_ms for (model, _), b in zip(shards, blocks, strict=True))

    return min(_grown(shards, spare), _grown(least, spare + freed), key=total_ms)


def _grown(shards: Sequence[tuple[TableModel, ShardShape]], spare: int) -> list[ShardShape]:
    """Enlarges, step by step, the cache that saves the most time for each byte."""
    blocks = [block for _, block in shards]
    queue: list[tuple[float, int, ShardShape]] = []

    def offer(index: int) -> None:
        model, block = shards[index][0], blocks[index]
        rows = min(block.cache_rows * 4 // 3 + 1, block.rows, MAX_SLOTS)
        if rows > block.cache_rows:
            larger = block._replace(cache_rows=rows)
            now, then = model.cost(block), model.cost(larger)
            extra = max(1, then.cache_bytes - now.cache_bytes)
            heapq.heappush(queue, ((then.total_ms - now.total_ms) / extra, index, larger))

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
