"""Tables on SSD: their speed beside RAM, and the memory that large ones take. Linux only.

    python benchmarks/ssd.py speed     # both engines beside RAM; about 10 GB of disk
    python benchmarks/ssd.py memory    # 10 GB of new rows; about 25 GB of disk
    python benchmarks/ssd.py large     # Criteo's shape with 30 GB of rows; about 60 GB of disk

The rows go in a temporary folder, which is removed. Give --folder if /tmp is not on an SSD.
"""

import argparse
import bisect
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


def data_files(folder):
    """Those that an engine deletes meanwhile are passed over."""
    for path in [*folder.rglob("*.sst"), *folder.rglob("*.seg")] if folder else ():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_RDONLY)
            yield descriptor
            os.close(descriptor)


def drop_page_cache(folder):
    for descriptor in data_files(folder):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(folder):
    """The system may have dropped some pages while another contender ran."""
    for descriptor in data_files(folder):
        while os.read(descriptor, 16 * MB):
            pass


def bytes_in(folder):
    return sum(os.fstat(descriptor).st_size for descriptor in data_files(folder))


def clicks(rows):
    """Endless batches of one id a feature. Ranks are scattered, so hot rows are not neighbours."""
    rng = np.random.default_rng(0)
    shares = np.cumsum(np.arange(1, max(rows.values()) + 1) ** -ZIPF)
    orders = [rng.permutation(np.arange(count, dtype=np.int32)) for count in rows.values()]
    offsets = torch.arange(len(rows) * BATCH + 1)
    while True:
        columns = [
            order[shares.searchsorted(rng.random(BATCH) * shares[len(order) - 1])]
            for order in orders
        ]
        ids = lt.Ids(list(rows), torch.from_numpy(np.concatenate(columns)).long(), offsets)
        numbers = torch.from_numpy(rng.random((BATCH, NUMBERS), np.float32))
        yield ids, numbers, (numbers[:, 0] < 0.25).float()


class Trainer:
    """A DLRM whose every row has been written, and its own copy of the stream of batches."""

    def __init__(self, rows, args, storage):
        tables = [
            lt.Table(name, args.dim, rows=count, storage=storage) for name, count in rows.items()
        ]
        self.embeddings, self.folder = lt.Embeddings(tables, RULE), storage and storage.path
        self.largest_folder = 0
        torch.manual_seed(0)
        weights = 0.01 * torch.randn(1 << 14, args.dim)
        for name, count in rows.items():
            for ids in torch.arange(count).split(len(weights)):
                self.embeddings.write_rows(name, ids, weights[: len(ids)])
        self.model = DLRM(len(rows), args.dim, NUMBERS, hidden=(128, 64))
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.01)
        self._stream, self._ahead, self._batches = clicks(rows), args.ahead, deque()

    def warm_up(self, steps):
        """Trains the tables alone, until the cache and the engine are in their steady state."""
        for ids, _, _ in itertools.islice(self._stream, steps):
            pooled = self.embeddings(ids).pooled
            pooled.backward(pooled.detach())
            self.embeddings.optimizer.step()
        self.run(2)

    def run(self, steps, is_cold=False):
        """Counts the time until background work ends too, so none is left to the next contender."""
        batches = self._batches
        batches.extend(itertools.islice(self._stream, steps + self._ahead - len(batches)))
        before, untimed, start = self._counts(), 0.0, time.perf_counter()
        for step in range(steps):
            ids, numbers, labels = batches.popleft()
            pooled = self.embeddings(ids).pooled
            # The lookup has waited for this batch's reads, so none goes on while the clock stands.
            paused = time.perf_counter()
            if is_cold:  # Dropped only once, the files would be warm again within a few steps.
                drop_page_cache(self.folder)
            if step % 8 == 0:
                self.largest_folder = max(self.largest_folder, bytes_in(self.folder))
            untimed += time.perf_counter() - paused
            if self._ahead:
                self.embeddings.prefetch(batches[self._ahead - 1][0])
            loss = binary_cross_entropy_with_logits(self.model(pooled, numbers), labels)
            loss.backward()
            for optimizer in (self.optimizer, self.embeddings.optimizer):
                optimizer.step()
                optimizer.zero_grad()
        self.loss = loss.item()
        for descriptor in data_files(self.folder):
            os.fdatasync(descriptor)  # The system's writing is background work too.
        seconds = settle() - start - untimed
        return self._counts() - before + Counter(steps=steps, seconds=seconds)

    def _counts(self):
        counts = Counter(disk_written=proc("io", "wchar"), disk_read=proc("io", "read_bytes"))
        for cache in filter(None, (own.cache for own in self.embeddings.stats().values())):
            counts.update(lookups=cache.lookups, misses=cache.misses, written=cache.bytes_written)
        return counts


def pace(name, counts, in_ram):
    seconds = counts["seconds"] / counts["steps"]
    return {
        "tables in": name,
        "ms a step": 1e3 * seconds,
        "speed": in_ram["seconds"] / in_ram["steps"] / seconds,
        "MB read from disk a step": round(counts["disk_read"] / counts["steps"] / MB),
    }


def traffic(engine, trainer, counts, size):
    return {
        "engine": engine,
        "hit rate of distinct rows": 1 - counts["misses"] / counts["lookups"],
        "hit rate of ids": 1 - counts["misses"] / (counts["steps"] * BATCH * len(CRITEO_ROWS)),
        "misses a step": counts["misses"] // counts["steps"],
        "write amplification": counts["disk_written"] / max(1, counts["written"]),
        "largest folder / rows": trainer.largest_folder / size,
    }


def criteo(most_rows):
    return {f"c{at}": min(count, most_rows) for at, count in enumerate(CRITEO_ROWS)}


def speed(folder, args):
    rows, engines = criteo(args.most_rows), [args.engine] if args.engine else ["log", "rocksdb"]
    size = sum(rows.values()) * row_bytes(args.dim)
    require_disk(folder, len(engines) * (3 * size + GB))
    trainers = {"RAM": Trainer(rows, args, None)}
    with contextlib.ExitStack() as stack:
        for engine in engines:
            ssd = lt.SSD(folder / engine, cache=size // 10, engine=engine)
            trainers[engine] = Trainer(rows, args, ssd)
            stack.enter_context(trainers[engine].embeddings)
        warm = {name: Counter() for name in trainers}
        for trainer in trainers.values():
            trainer.warm_up(args.warm_steps)
        for _, (name, trainer) in itertools.product(range(args.rounds), trainers.items()):
            fill_page_cache(trainer.folder)
            warm[name] += trainer.run(args.steps)
        assert len({own.loss for own in trainers.values()}) == 1, "They did not learn the same."
        steps = [pace("RAM", warm["RAM"], warm["RAM"])]
        for engine in engines:
            cold = trainers[engine].run(args.cold_steps, is_cold=True)
            steps.append(pace(f"{engine}, warm", warm[engine], warm["RAM"]))
            steps.append(pace(f"{engine}, cold", cold, warm["RAM"]))
        capacity = trainers[engine].embeddings.stats()["c0"].cache.capacity
    return {
        "shape": [{"rows": sum(rows.values()), "GB": size / GB, "cached rows": capacity}],
        "steps": steps,
        "cache": [traffic(engine, trainers[engine], warm[engine], size) for engine in engines],
    }


def large(folder, args):
    """Criteo's largest tables are cut as little as the size allows, and every row is stored."""

    def size_at(most_rows):
        return sum(criteo(most_rows).values()) * row_bytes(args.dim)

    most_rows = bisect.bisect(range(max(CRITEO_ROWS)), (args.gigabytes or 30) * GB, key=size_at)
    size, engine = size_at(most_rows), args.engine or "log"
    require_disk(folder, 2 * size)
    small = Trainer(criteo(args.most_rows), args, None)
    small.warm_up(10)
    in_ram = small.run(args.steps)
    del small
    ssd = lt.SSD(folder, cache=args.cache or "2GB", engine=engine)
    trainer = Trainer(criteo(most_rows), args, ssd)
    with trainer.embeddings:
        trainer.warm_up(args.warm_steps)
        counts = sum((trainer.run(args.steps) for _ in range(args.rounds)), Counter())
    shape = {
        "rows": sum(criteo(most_rows).values()),
        "GB of rows": size / GB,
        "GB on disk": bytes_in(folder) / GB,
        "peak RSS GB": proc("status", "VmHWM") * 1024 / GB,
    }
    return {
        "shape": [shape],
        "steps": [pace("RAM, cut small", in_ram, in_ram), pace(engine, counts, in_ram)],
        "cache": [traffic(engine, trainer, counts, size)],
    }


def memory(folder, args):
    """Each bag has 15 new ids and one from an earlier step, scattered over all of int64."""
    size = int((args.gigabytes or 10) * GB)
    require_disk(folder, 2.5 * size)
    rng, new_a_step = np.random.default_rng(0), 15 * BATCH
    steps = -(-size // (row_bytes(args.dim) * new_a_step))

    def ids_of(numbers):
        return torch.from_numpy((numbers.astype(np.uint64) * 0x9E3779B97F4A7C15).view(np.int64))

    def batch(step):
        new = np.arange(step * new_a_step, (step + 1) * new_a_step).reshape(BATCH, -1)
        numbers = np.hstack([new, rng.integers(0, step * new_a_step + 1, (BATCH, 1))])
        return lt.Ids.from_dict({"t": ids_of(numbers)})

    ssd = lt.SSD(folder, cache=args.cache or "512MB", engine=args.engine)
    with lt.Embeddings([lt.Table("t", args.dim, storage=ssd)], RULE) as embeddings:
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
        "GB on disk": bytes_in(folder) / GB,
        "cache GB": ssd.cache / GB,
        "peak RSS GB": proc("status", "VmHWM") * 1024 / GB,
        "write amplification": proc("io", "wchar") / (stats.cache.bytes_written + ssd.cache),
    }
    return {"memory": [result]}


def main():
    claims = {"speed": speed, "memory": memory, "large": large}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("claim", choices=list(claims))
    parser.add_argument("--folder", help="where to make the temporary folder")
    parser.add_argument("--engine", choices=["log", "rocksdb"], help="speed runs both without it")
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--most-rows", type=int, default=500_000, help="speed: a table's limit")
    parser.add_argument("--ahead", type=int, default=1, help="speed: the batch to prefetch")
    # Enough for the log to fill its folder, and so to be cleaning all the time.
    parser.add_argument("--warm-steps", type=int, default=800)
    # Together, enough steps for two of RocksDB's cycles of compaction.
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=115, help="speed: the steps in a round")
    parser.add_argument("--cold-steps", type=int, default=30)
    parser.add_argument("--gigabytes", type=float, help="memory, large: the rows' size")
    parser.add_argument("--cache", help="memory, large: the cache's size")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="longtail-ssd-", dir=args.folder) as folder:
        results = claims[args.claim](Path(folder), args)
    if args.json:
        print(json.dumps(results))
    else:
        for title, rows in results.items():
            print_table(title, rows)


if __name__ == "__main__":
    main()
