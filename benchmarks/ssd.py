"""Tables on SSD: their speed beside RAM, and the memory that 10 GB of rows take. Linux only.

    python benchmarks/ssd.py speed     # about 7 GB of disk
    python benchmarks/ssd.py memory    # about 25 GB of disk

The rows go in a temporary folder, which is removed. Give --folder if /tmp is not on an SSD.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from workloads import CRITEO_ROWS, print_table

import longtail as lt
from longtail.models import DLRM

MB, GB = 1 << 20, 1 << 30
NUMBERS, BATCH, ZIPF = 13, 4096, 1.05
RULE = lt.rules.RowwiseAdagrad(0.01)


def row_bytes(dim):
    return 4 * (dim + 1)


def proc(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def require_disk(folder, size):
    if (free := shutil.disk_usage(folder).free) < size:
        sys.exit(f"This needs {size / GB:.0f} GB of disk, and {folder} has {free / GB:.0f}.")


def settle():
    """Returns when the last thread stopped working. One may just be waiting for the disk."""
    stopped = time.perf_counter()
    while time.perf_counter() - stopped < 1.5:
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used > 0.002:
            stopped = time.perf_counter()
    return stopped


def drop_page_cache(folder):
    for path in folder.rglob("*.sst"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def clicks(rows):
    """Endless batches of one id a feature. Ranks are scattered, so hot rows are not neighbours."""
    rng = np.random.default_rng(0)
    shares = [np.cumsum(np.arange(1, count + 1) ** -ZIPF) for count in rows.values()]
    orders = [rng.permutation(count) for count in rows.values()]
    offsets = torch.arange(len(rows) * BATCH + 1)
    while True:
        columns = [
            order[share.searchsorted(rng.random(BATCH) * share[-1])]
            for share, order in zip(shares, orders, strict=True)
        ]
        ids = lt.Ids(list(rows), torch.from_numpy(np.concatenate(columns)), offsets)
        numbers = torch.from_numpy(rng.random((BATCH, NUMBERS), np.float32))
        yield ids, numbers, (numbers[:, 0] < 0.25).float()


class Trainer:
    """A DLRM whose every row has been written, and its own copy of the stream of batches."""

    def __init__(self, rows, args, storage):
        tables = [
            lt.Table(name, args.dim, rows=count, storage=storage) for name, count in rows.items()
        ]
        self.embeddings = lt.Embeddings(tables, RULE)
        torch.manual_seed(0)
        weights = 0.01 * torch.randn(1 << 14, args.dim)
        for name, count in rows.items():
            for ids in torch.arange(count).split(len(weights)):
                self.embeddings.write_rows(name, ids, weights[: len(ids)])
        self.model = DLRM(len(rows), args.dim, NUMBERS, hidden=(128, 64))
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.01)
        self._stream, self._ahead, self._batches = clicks(rows), args.ahead, deque()

    def warm_up(self, steps):
        """Trains the tables alone, until the cache and the database are in their steady state."""
        for ids, _, _ in itertools.islice(self._stream, steps):
            pooled = self.embeddings(ids).pooled
            pooled.backward(pooled.detach())
            self.embeddings.optimizer.step()
        self.run(2)

    def run(self, steps, before_each=lambda: None):
        """Counts the time until background work ends too, so none is left to the next contender."""
        batches = self._batches
        batches.extend(itertools.islice(self._stream, steps + self._ahead - len(batches)))
        before, untimed, start = self._counts(), 0.0, time.perf_counter()
        for _ in range(steps):
            paused = time.perf_counter()
            before_each()
            untimed += time.perf_counter() - paused
            ids, numbers, labels = batches.popleft()
            pooled = self.embeddings(ids).pooled
            if self._ahead:
                self.embeddings.prefetch(batches[self._ahead - 1][0])
            loss = binary_cross_entropy_with_logits(self.model(pooled, numbers), labels)
            loss.backward()
            for optimizer in (self.optimizer, self.embeddings.optimizer):
                optimizer.step()
                optimizer.zero_grad()
        self.loss = loss.item()
        seconds = settle() - start - untimed
        return self._counts() - before + Counter(steps=steps, seconds=seconds)

    def _counts(self):
        counts = Counter(disk_written=proc("io", "wchar"), disk_read=proc("io", "read_bytes"))
        for cache in filter(None, (own.cache for own in self.embeddings.stats().values())):
            counts.update(lookups=cache.lookups, misses=cache.misses, written=cache.bytes_written)
        return counts


def race(ram, ssd, folder, args):
    totals = {name: Counter() for name in ("RAM", "SSD, warm", "SSD, cold")}
    for _ in range(args.rounds):
        totals["RAM"] += ram.run(args.steps)
        totals["SSD, warm"] += ssd.run(args.steps)
    assert ssd.loss == ram.loss, "The two models did not learn the same."
    # Dropping the files once would leave them warm again within a few steps.
    totals["SSD, cold"] += ssd.run(args.cold_steps, lambda: drop_page_cache(folder))
    pace = {name: own["seconds"] / own["steps"] for name, own in totals.items()}
    results = [
        {"tables in": name, "ms a step": round(1e3 * pace[name]), "speed": pace["RAM"] / pace[name]}
        | {"MB read from disk a step": round(own["disk_read"] / own["steps"] / MB)}
        for name, own in totals.items()
    ]
    warm = totals["SSD, warm"]
    cache = {
        "hit rate of distinct rows": 1 - warm["misses"] / warm["lookups"],
        "hit rate of ids": 1 - warm["misses"] / (warm["steps"] * BATCH * len(CRITEO_ROWS)),
        "misses a step": warm["misses"] // warm["steps"],
        "write amplification": warm["disk_written"] / max(1, warm["written"]),
    }
    return {"steps": results, "cache": [cache]}


def speed(folder, args):
    rows = {f"c{at}": min(count, args.most_rows) for at, count in enumerate(CRITEO_ROWS)}
    size = sum(rows.values()) * row_bytes(args.dim)
    require_disk(folder, 3 * size + GB)
    ram, ssd = Trainer(rows, args, None), Trainer(rows, args, lt.SSD(folder, cache=size // 10))
    with ssd.embeddings:
        for trainer in (ram, ssd):
            trainer.warm_up(args.warm_steps)
        capacity = ssd.embeddings.stats()["c0"].cache.capacity
        shape = {"rows": sum(rows.values()), "GB": size / GB, "cached rows": capacity}
        return {"shape": [shape], **race(ram, ssd, folder, args)}


def memory(folder, args):
    """Each bag has 15 new ids and one from an earlier step, scattered over all of int64."""
    require_disk(folder, 2.5 * args.gigabytes * GB)
    rng, new_a_step = np.random.default_rng(0), 15 * BATCH
    steps = -(-int(args.gigabytes * GB) // (row_bytes(args.dim) * new_a_step))

    def ids_of(numbers):
        return torch.from_numpy((numbers.astype(np.uint64) * 0x9E3779B97F4A7C15).view(np.int64))

    def batch(step):
        new = np.arange(step * new_a_step, (step + 1) * new_a_step).reshape(BATCH, -1)
        numbers = np.hstack([new, rng.integers(0, step * new_a_step + 1, (BATCH, 1))])
        return lt.Ids.from_dict({"t": ids_of(numbers)})

    table = lt.Table("t", args.dim, storage=lt.SSD(folder, cache=args.cache))
    with lt.Embeddings([table], RULE) as embeddings:
        for ids, later in itertools.pairwise(map(batch, range(steps + 1))):
            pooled = embeddings(ids).pooled
            embeddings.prefetch(later)
            (pooled - 1).square().sum().backward()
            embeddings.optimizer.step()
        sample = ids_of(rng.integers(0, steps * new_a_step, 10_000))
        assert embeddings.read_rows("t", sample)["momentum1"].all(), "A trained row was lost."
        stats = embeddings.stats()["t"]
    result = {
        "rows": stats.rows,
        "GB of rows": stats.rows * row_bytes(args.dim) / GB,
        "GB on disk": sum(path.stat().st_size for path in folder.rglob("*.sst")) / GB,
        "cache GB": stats.bytes / GB,
        "peak RSS GB": proc("status", "VmHWM") * 1024 / GB,
        "write amplification": proc("io", "wchar") / (stats.cache.bytes_written + stats.bytes),
    }
    return {"memory": [result]}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("claim", choices=["speed", "memory"])
    parser.add_argument("--folder", help="where to make the temporary folder")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--most-rows", type=int, default=500_000, help="speed: a table's limit")
    parser.add_argument("--ahead", type=int, default=1, help="speed: the batch to prefetch")
    parser.add_argument("--warm-steps", type=int, default=200)
    # Together, enough steps for two of RocksDB's cycles of compaction.
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=115, help="speed: the steps in a round")
    parser.add_argument("--cold-steps", type=int, default=10)
    parser.add_argument("--gigabytes", type=float, default=10, help="memory: the rows to train")
    parser.add_argument("--cache", default="512MB", help="memory: the cache's size")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="longtail-ssd-", dir=args.folder) as folder:
        results = {"speed": speed, "memory": memory}[args.claim](Path(folder), args)
    if args.json:
        print(json.dumps(results))
    else:
        for title, rows in results.items():
            print_table(title, rows)


if __name__ == "__main__":
    main()
