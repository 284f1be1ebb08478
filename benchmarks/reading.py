"""Times Criteo-format text on its way to batches, beside pandas with hashing.

    python benchmarks/reading.py [--rows 400000] [--json]

`pandas` reads the file in chunks, hashes the ids and takes logarithms. `longtail` does that job as
`predict` does, with roles and scaling known, and also checks each cell and bins the numbers.
`shuffled` is all that `train` does outside its steps: it infers roles, parses, writes the spool
and reads one shuffled epoch back. Each is timed in a fresh process, after imports and a warm-up.
A file ten times as long then shows how time and memory grow.
"""

import argparse
import functools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

BATCH = 4096
ROUNDS = 3


def write_log(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    words = pa.array([f"{word:08x}" for word in rng.integers(0, 2**32, 200_000)])
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for start in range(0, rows, 100_000):
            count = min(100_000, rows - start)
            columns = [pa.array(rng.integers(0, 2, count))]
            for _ in range(13):
                counts = rng.lognormal(2, 2, count).astype(np.int64)
                columns.append(pa.array(counts, mask=rng.random(count) < 0.2))
            for size in np.geomspace(4, len(words), 26):
                ranks = (size ** rng.random(count)).astype(np.int64) - 1
                columns.append(words.take(pa.array(ranks, mask=rng.random(count) < 0.1)))
            pyarrow.csv.write_csv(pa.table(columns, [f"c{i}" for i in range(40)]), file, options)


@functools.cache
def schema_of(path: Path):
    from longtail.training.config import Config
    from longtail.training.dataset import read_dataset
    from longtail.training.progress import Progress

    with read_dataset(Config(files=[path], label="c0"), path.parent, Progress()) as data:
        return data.schema


def with_longtail(path: Path) -> int:
    from longtail.data.batches import batches
    from longtail.data.encode import Encoder
    from longtail.data.labels import LabelReader
    from longtail.data.options import Reading

    schema = schema_of(path.with_name("0.tsv"))
    encoder = Encoder(schema, Reading(), LabelReader(schema.label, learning=False))
    windows = (part.rows for part in encoder.read_files([path]))
    return sum(len(batch) for batch in batches(windows, schema, BATCH, None))


def with_shuffled(path: Path) -> int:
    from longtail.data.batches import batches
    from longtail.training.config import Config
    from longtail.training.dataset import read_dataset
    from longtail.training.progress import Progress

    config = Config(files=[path], label="c0", valid_fraction=0)
    with read_dataset(config, path.parent, Progress()) as data:
        windows = data.train.windows(np.random.default_rng(0))
        return sum(len(batch) for batch in batches(windows, data.schema, BATCH, None))


def with_pandas(path: Path) -> int:
    import pandas as pd
    import torch

    types = dict.fromkeys(range(14), "float32") | dict.fromkeys(range(14, 40), "object")
    rows = 0
    for frame in pd.read_csv(path, sep="\t", header=None, dtype=types, chunksize=16 * BATCH):
        ids = np.stack([pd.util.hash_array(frame[i].to_numpy()) for i in range(14, 40)])
        numbers = np.log1p(frame.iloc[:, 1:14].fillna(0).to_numpy())
        for start in range(0, len(frame), BATCH):
            torch.from_numpy(ids[:, start : start + BATCH].view(np.int64).ravel())
            rows += len(torch.from_numpy(numbers[start : start + BATCH]))
    return rows


def measure(reader, warm_up: Path, path: Path) -> dict:
    reader(warm_up)
    started, cpu = time.perf_counter(), time.process_time()
    rows = reader(path)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    name = reader.__name__.removeprefix("with_")
    return {"reader": name, "rows": rows, "seconds": seconds, "cpu": cpu, "peak_mb": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        sizes = (1000, arguments.rows, 10 * arguments.rows)
        tiny, short, long = paths = [Path(folder, f"{index}.tsv") for index in range(3)]
        for path, rows in zip(paths, sizes, strict=True):
            pool.submit(write_log, path, rows).result()
        readers = (with_pandas, with_longtail, with_shuffled)
        jobs = [(reader, short) for reader in readers] * ROUNDS + [(r, long) for r in readers[1:]]
        runs = [pool.submit(measure, reader, tiny, path).result() for reader, path in jobs]
    results = [min(runs[at:-2:3], key=lambda run: run["seconds"]) for at in range(3)] + runs[-2:]
    speedup = results[0]["seconds"] / results[1]["seconds"]
    if arguments.json:
        print(json.dumps({"results": results, "speedup": speedup}, indent=2))
        return
    print(f"{'reader':10}{'rows':>12}{'seconds':>9}{'CPU s':>8}{'rows/s':>11}{'peak MB':>9}")
    for run in results:
        print(
            f"{run['reader']:10}{run['rows']:12,}{run['seconds']:9.2f}{run['cpu']:8.2f}"
            f"{run['rows'] / run['seconds']:11,.0f}{run['peak_mb']:9.0f}"
        )
    print(f"longtail is {speedup:.1f}× as fast as pandas (best of {ROUNDS} each)")


if __name__ == "__main__":
    main()
