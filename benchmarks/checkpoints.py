"""Time `save` and `load`, and measure the memory that they take beyond the tables'. Linux only.

    python benchmarks/checkpoints.py [--rows 250000 1000000] [--folder DIR] [--json]

The table has dim 128 and Adam's state, 1.5 KB a row. "Again" is a second save, after 10,000 rows
have changed. "Plain write" writes and syncs as many bytes to one file, for comparison.
"""

import argparse
import json
import os
import re
import tempfile
import time
from pathlib import Path

import torch

import longtail as lt

DIM, ROW_BYTES, CHANGED = 128, 3 * 128 * 4, 10_000


def resident(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(function, *args):
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak back to the present.
    before, start = resident("VmRSS"), time.perf_counter()
    function(*args)
    seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 3), "extra_mb": (resident("VmHWM") - before) >> 20}


def plain_write(path, size):
    block = memoryview(os.urandom(1 << 20))
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def run(folder, rows, engine):
    storage = None if engine == "ram" else lt.SSD(folder / "live", cache="64MB", engine=engine)
    table = lt.Table("item", DIM, rows=rows, storage=storage)
    with lt.Embeddings([table], lt.rules.Adam(lr=0.01)) as embeddings:
        weights, objects = torch.randn(CHANGED, DIM), {"tables": embeddings}
        for ids in torch.arange(rows).split(CHANGED):
            embeddings.write_rows("item", ids, weights[: len(ids)])
        results = {"save": measure(lt.save, folder / "saved", objects)}
        ids = torch.randperm(rows)[:CHANGED]
        embeddings.write_rows("item", ids, -weights[: len(ids)])
        results["again"] = measure(lt.save, folder / "saved", objects)
        results["load"] = measure(lt.load, folder / "saved", objects)
    return results | {"plain write": measure(plain_write, folder / "plain", rows * ROW_BYTES)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[250_000, 1_000_000])
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    report = []
    for storage in ("ram", "rocksdb", "log"):
        for position, rows in enumerate([100, *args.rows]):
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                results = run(Path(folder), rows, storage)
            if position == 0:
                continue  # It paid for imports and kernels.
            report.append({"storage": storage, "mb": rows * ROW_BYTES >> 20, **results})
            if not args.json:
                figures = (f"{k} {v['seconds']} s, +{v['extra_mb']} MB" for k, v in results.items())
                print(f"{storage}, {report[-1]['mb']} MB: {'; '.join(figures)}", flush=True)
    if args.json:
        print(json.dumps(report))


if __name__ == "__main__":
    main()
