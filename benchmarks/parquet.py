"""Rows a second of `longtail train --model dlrm` on Parquet, beside batches already in memory.

    python benchmarks/parquet.py [--rows N] [--rounds N] [--json] [one-hot] [multi-hot]

The shape is MLPerf's Criteo: 26 features with tables capped at 2M rows, and 13 numbers; dim 16,
bottom 64-16, top 128-64-1, batch 4096, Zipf 1.05, row-wise Adagrad. `multi-hot` has its 214 ids a
sample as list columns. Ids are stored as int32.

`memory` is a plain PyTorch loop over the same rows, as ready batches, with the same model and
growing tables. The command's first epoch counts from the call to its last step, so it includes
inferring roles, measuring the scaling, building the model, and all the reading. Its second counts
from start to last step. Each is set against the same epoch in memory. What follows an epoch's last
step is shown apart: a checkpoint, and saving the model. The sides take turns, each in a fresh
process, after imports and a warm-up that loads the kernels. Figures are medians of the turns.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from train import BAGS, BATCH, BOTTOM, DIM, NUMBERS, SIZES, TOP, ZIPF

import longtail as lt
from longtail.core.progress import Progress
from longtail.models import DLRM
from longtail.training import Config, train

# Each shape's ids a sample, and its rows.
SHAPES = {
    "one-hot": (BAGS["one id a feature"], 2_000_000),
    "multi-hot": (BAGS["214 ids a sample"], 800_000),
}
IDS, COUNTS, EPOCHS = list(SIZES), [f"count_{index}" for index in range(NUMBERS)], 2


def write_log(path: Path, bags: list[int], rows: int, group_rows: int | None) -> None:
    rng = np.random.default_rng(0)
    columns = {"click": (rng.random(rows) < 0.25).astype(np.int8)}
    columns |= {name: rng.lognormal(2, 2, rows).round().astype(np.float32) for name in COUNTS}
    for name, size, bag in zip(IDS, SIZES.values(), bags, strict=True):
        shares = np.cumsum(np.arange(1, size + 1) ** -ZIPF)
        counts = rng.multinomial(rows * bag, np.diff(shares, prepend=0) / shares[-1])
        ids = np.repeat(rng.permutation(len(shares)).astype(np.int32), counts)
        rng.shuffle(ids)
        if max(bags) > 1:
            ids = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * bag, ids)
        columns[name] = ids
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)


def in_memory(path: Path, bags: list[int]) -> dict:
    log, batches = pq.read_table(path), []
    for start in range(0, len(log), BATCH):
        part = log[start : start + BATCH]
        ids = [part[name].combine_chunks() for name in IDS]
        values = np.concatenate([own.flatten() if max(bags) > 1 else own for own in ids])
        offsets = np.concatenate([[0], np.repeat(bags, len(part)).cumsum()])
        numbers = np.log1p(np.stack([part[name] for name in COUNTS], axis=1))
        ids = lt.Ids(IDS, torch.tensor(values, dtype=torch.int64), torch.tensor(offsets))
        batches.append((ids, torch.tensor(numbers), torch.tensor(part["click"].to_numpy()).float()))
    pooling = "mean" if max(bags) > 1 else "sum"
    tables = [lt.Table(name, DIM, features={name: pooling}) for name in IDS]
    embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(0.016))
    model = DLRM(len(IDS), DIM, NUMBERS, TOP, BOTTOM)
    dense, epochs = torch.optim.Adam(model.parameters(), fused=True), []
    for _ in range(EPOCHS):
        started = time.perf_counter()
        for ids, numbers, labels in batches:
            logits = model(embeddings(ids).pooled, numbers)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            for optimizer in (embeddings.optimizer, dense):
                optimizer.step()
                optimizer.zero_grad()
        epochs.append(len(log) / (time.perf_counter() - started))
    return {"rows_per_second": epochs}


def command(path: Path, bags: list[int]) -> dict:
    class Clock(Progress):
        def start(self, task):
            events.append((task, time.perf_counter()))

    events = []
    model = {"model": "dlrm", "dim": DIM, "bottom": BOTTOM, "hidden": TOP, "bins": 0}
    config = Config(
        **model,
        files=[path],
        out=path.with_suffix(".run"),
        label="click",
        sparse=IDS,
        batch_size=BATCH,
        epochs=EPOCHS,
        valid_fraction=0,
    )
    started = time.perf_counter()
    rows = train(config, overwrite=True, progress=Clock())["train_rows"]
    finished = time.perf_counter()
    starts = [moment for task, moment in events if task.startswith("Epoch")]
    ends = [moment for task, moment in events if task == "Saving a checkpoint"]
    return {
        "rows_per_second": [rows / (ends[0] - started), rows / (ends[1] - starts[1])],
        "seconds_to_first_step": starts[0] - started,
        "seconds_after_epoch": [starts[1] - ends[0], finished - ends[1]],
    }


def measure(side, warm_up: Path, path: Path, bags: list[int]) -> dict:
    # Until it has freed a large block, glibc gives each step's tensors back to the system. The
    # command frees such blocks anyway, and without this the plain loop would be a sixth slower.
    np.empty(31 << 20, np.uint8)
    side(warm_up, bags)
    return side(path, bags)


def medians(runs: tuple[dict, ...]) -> dict:
    return {key: np.median([run[key] for run in runs], axis=0).tolist() for key in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--group-rows", type=int, help="in a row group; else as pyarrow chooses")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"unknown shapes {sorted(unknown)}; choose from {list(SHAPES)}")
    context, results = multiprocessing.get_context("spawn"), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        paths = Path(folder, "warm-up.parquet"), Path(folder, "log.parquet")
        for shape in arguments.shapes or SHAPES:
            bags, rows = SHAPES[shape]
            for path, count in zip(paths, (2 * BATCH, arguments.rows or rows), strict=True):
                write_log(path, bags, count, arguments.group_rows)
            sides = {"memory": in_memory, "command": command}
            rounds = [
                [pool.submit(measure, side, *paths, bags).result() for side in sides.values()]
                for _ in range(arguments.rounds)
            ]
            results[shape] = dict(zip(sides, map(medians, zip(*rounds, strict=True)), strict=True))
    if arguments.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'shape':11}{'epoch':>5}{'memory/s':>10}{'command/s':>11}{'share':>7}  other seconds")
    for shape, sides in results.items():
        ours = sides["command"]
        for epoch in range(EPOCHS):
            memory, rate = (side["rows_per_second"][epoch] for side in sides.values())
            notes = f"{ours['seconds_after_epoch'][epoch]:.1f} after the last step"
            if not epoch:
                notes += f"; {ours['seconds_to_first_step']:.1f} before the first, counted"
            rates = f"{memory:10,.0f}{rate:11,.0f}{rate / memory:7.0%}"
            print(f"{shape:11}{epoch + 1:5}{rates}  {notes}")


if __name__ == "__main__":
    main()
