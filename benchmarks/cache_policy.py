"""The cache's hit rate beside LRU, CLOCK and the best fixed set of rows.

    python benchmarks/cache_policy.py

A request is one distinct row of one batch. longtail's cache is driven through `lt.Embeddings`, as
training drives it: a lookup, a prefetch of the next batch, a step. The others are simulated, with
as many rows, and like it they keep all of a batch's rows at once. The best fixed set is chosen
with hindsight, and is not asked to find room for the other rows of a batch.
"""

import argparse
import itertools
import json
from collections import OrderedDict

import numpy as np
import torch
from workloads import print_table

import longtail as lt

ROWS, BATCH = 200_000, 1024


def zipf(steps, skew, moved_a_step=0.0):
    """Each step, a share of the ranks passes to ids that were never seen."""
    rng = np.random.default_rng(0)
    shares, ids, unseen = np.cumsum(np.arange(1, ROWS + 1) ** -skew), np.arange(ROWS), ROWS
    for _ in range(steps):
        moved = rng.integers(0, ROWS, int(moved_a_step * ROWS))
        ids[moved], unseen = unseen + np.arange(len(moved)), unseen + len(moved)
        yield np.unique(ids[shares.searchsorted(rng.random(BATCH) * shares[-1])])


def with_scans(batches):
    """After every 200 batches, 50 of ids that never come again."""
    cold = (-np.arange(start, start + BATCH) for start in itertools.count(1, BATCH))
    for step, batch in enumerate(batches, 1):
        yield batch
        yield from itertools.islice(cold, 50 * (step % 200 == 0))


def with_jumps(batches):
    """After every 500 batches, all the ids are new."""
    return (batch + step // 500 * ROWS for step, batch in enumerate(batches))


TRACES = {
    "Zipf 1.05": lambda steps: zipf(steps, 1.05),
    "Zipf 0.8": lambda steps: zipf(steps, 0.8),
    "cold scans": lambda steps: with_scans(zipf(steps, 1.05)),
    "slow drift": lambda steps: zipf(steps, 1.05, 1 / 2000),
    "fast drift": lambda steps: zipf(steps, 1.05, 1 / 200),
    "sudden change": lambda steps: with_jumps(zipf(steps, 1.05)),
}


def longtail_misses(batches, cache):
    """Returns the cache's capacity too."""
    table = lt.Table("t", 128, storage=lt.HostMemory(cache=cache))
    all_ids = [lt.Ids.from_dict({"t": torch.from_numpy(batch)[None]}) for batch in batches]
    with lt.Embeddings([table], lt.rules.SGD(0.1)) as embeddings:
        totals = [0]
        for ids, later in itertools.pairwise([*all_ids, all_ids[-1]]):
            pooled = embeddings(ids).pooled
            totals.append(embeddings.stats()["t"].cache.misses)
            embeddings.prefetch(later)
            pooled.sum().backward()
            embeddings.optimizer.step()
        return np.diff(totals), embeddings.stats()["t"].cache.capacity


def lru_misses(batches, capacity):
    held = OrderedDict()
    for batch in map(np.ndarray.tolist, batches):
        yield sum(id_ not in held for id_ in batch)
        for id_ in batch:
            held[id_] = held.pop(id_, None)
        while len(held) > capacity:
            held.popitem(last=False)


def clock_misses(batches, capacity):
    referenced = OrderedDict()  # The hand is at its front.
    for batch in map(np.ndarray.tolist, batches):
        yield sum(id_ not in referenced for id_ in batch)
        for id_ in batch:
            referenced[id_] = id_ in referenced
        pinned = set(batch)
        while len(referenced) > capacity:
            id_, was_used = referenced.popitem(last=False)
            if was_used or id_ in pinned:
                referenced[id_] = False


def compare(batches, cache):
    """Hit rates over all but the first quarter of the batches, which fills the caches."""
    ours, capacity = longtail_misses(batches, cache)
    skipped = len(batches) // 4
    counts = np.sort(np.unique(np.concatenate(batches[skipped:]), return_counts=True)[1])
    misses = {
        "longtail": ours[skipped:],
        "LRU": list(lru_misses(batches, capacity))[skipped:],
        "CLOCK": list(clock_misses(batches, capacity))[skipped:],
        "best fixed set": counts[:-capacity],
    }
    rates = {name: float(1 - np.sum(own) / counts.sum()) for name, own in misses.items()}
    return {"cached rows": capacity, **rates}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--caches", nargs="+", default=["2.2MB", "11MB"])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = [
        {"ids": name, **compare(list(trace(args.steps)), cache)}
        for cache in args.caches
        for name, trace in TRACES.items()
    ]
    if args.json:
        print(json.dumps(results))
    else:
        print_table("Hit rates", results)


if __name__ == "__main__":
    main()
