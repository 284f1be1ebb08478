"""Times Criteo-format text on its way to batches, beside pandas with hashing.

    python benchmarks/reading.py [--rows 400000] [--rounds 3] [--no-pandas] [--json-lines] [--json]

pandas hashes the ids and takes logarithms, in two ways: `pandas_chunks` streams the file, and
`pandas_arrow`, its fastest, has Arrow parse all of it on every core and hashes each distinct id
once. `longtail` does that job as `predict` does, with roles and scaling known, and also checks each
cell and bins the numbers. `shuffled` is all that `train` does outside its steps: it infers roles,
measures the scaling, parses, writes the spool and reads one shuffled epoch back. Each is timed in a
fresh process, after imports and a warm-up. A file ten times as long shows how time and memory grow.

With --json-lines the same rows are JSON lines, and the peer is `read_json`, which only parses them.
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
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

BATCH = 4096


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
            table = pa.table(columns, [f"c{i}" for i in range(40)])
            if path.suffix == ".tsv":
                pyarrow.csv.write_csv(table, file, options)
                continue
            for row in table.to_pylist():
                present = {key: value for key, value in row.items() if value is not None}
                file.write(json.dumps(present).encode() + b"\n")


@contextmanager
def dataset_of(path: Path):
    from longtail.core.progress import Progress
    from longtail.core.team import Team
    from longtail.data.feed.dataset import open_dataset
    from longtail.training.config import Config
    from longtail.training.recipe import make_input

    config = Config(files=[path], label="c0", valid_fraction=0)
    with open_dataset(make_input(config), path.parent, Progress(), Team()) as data:
        yield data


@functools.cache
def schema_of(path: Path):
    with dataset_of(path) as data:
        return data.estimates.schema


def with_longtail(path: Path) -> int:
    from longtail.data.feed.batches import Batcher
    from longtail.data.formats.reading import Reading
    from longtail.data.schema.encode import Encoder
    from longtail.tasks.choosing import known_targets

    schema = schema_of(path.with_stem("0"))
    encoder = Encoder(schema, Reading(), known_targets(schema.labels, None))
    windows = (part.rows for part in encoder.read(encoder.fragments([path])))
    return sum(len(batch) for batch in Batcher(schema, None).batches(windows, BATCH))


def with_shuffled(path: Path) -> int:
    from longtail.core.progress import Progress
    from longtail.core.team import Team
    from longtail.data.feed.batches import Batcher
    from longtail.data.feed.feeding import Feeder
    from longtail.kernels.memory import CPU

    with dataset_of(path) as data:
        feeder = Feeder(
            data, Batcher(data.estimates.schema, None), BATCH, lambda b: b, Team(), Progress()
        )
        return sum(len(batch) for batch, _ in feeder.epoch(1, 0, 0, CPU, idle=lambda: None))


def with_pandas_chunks(path: Path) -> int:
    import pandas as pd

    frames = pd.read_csv(path, **pandas_options("object"), chunksize=16 * BATCH)
    return sum(map(pandas_batches, frames))


def with_pandas_arrow(path: Path) -> int:
    import pandas as pd

    return pandas_batches(pd.read_csv(path, **pandas_options("category"), engine="pyarrow"))


def with_pandas_json(path: Path) -> int:
    import pandas as pd

    return len(pd.read_json(path, lines=True))


def pandas_options(ids: str) -> dict:
    types = dict.fromkeys(range(14), "float32") | dict.fromkeys(range(14, 40), ids)
    return {"sep": "\t", "header": None, "dtype": types}


def pandas_batches(frame) -> int:
    import pandas as pd
    import torch

    ids = np.stack([pd.util.hash_array(frame[column].values) for column in range(14, 40)])
    numbers, rows = np.log1p(frame.iloc[:, 1:14].fillna(0).to_numpy()), 0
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
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts")
    parser.add_argument("--pandas", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--json-lines", action="store_true", help="in place of delimited text")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        sizes = (1000, arguments.rows, 10 * arguments.rows)
        suffix = "jsonl" if arguments.json_lines else "tsv"
        tiny, short, long = paths = [Path(folder, f"{index}.{suffix}") for index in range(3)]
        for path, rows in zip(paths, sizes, strict=True):
            pool.submit(write_log, path, rows).result()
        peers = (
            (with_pandas_json,) if arguments.json_lines else (with_pandas_chunks, with_pandas_arrow)
        )
        peers = peers if arguments.pandas else ()
        results = []
        for path, others in ((short, peers), (long, peers[1:])):
            readers = (*others, with_longtail, with_shuffled)
            rounds = [
                [pool.submit(measure, reader, tiny, path).result() for reader in readers]
                for _ in range(arguments.rounds)
            ]
            best = [min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True)]
            pandas = min((run["seconds"] for run in best[: len(others)]), default=None)
            results += [run | {"speedup": pandas and pandas / run["seconds"]} for run in best]
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'reader':14}{'rows':>10}{'seconds':>9}{'CPU s':>8}{'peak MB':>9}  × best pandas")
    for run in results:
        print(
            f"{run['reader']:14}{run['rows']:10,}{run['seconds']:9.2f}{run['cpu']:8.2f}"
            f"{run['peak_mb']:9.0f}" + (f"{run['speedup']:7.1f}" if run["speedup"] else "")
        )


if __name__ == "__main__":
    main()
