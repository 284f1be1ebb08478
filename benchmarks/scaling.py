"""How a step's time and a process's memory grow with ten times the batch, tables or rows."""

import argparse
import dataclasses
import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import RULES, SHAPES, Longtail, Shape, print_table, race

BASES = {"one-hot": SHAPES["one-hot"], "multi-hot": SHAPES["multi-hot"]}
BASES["200 small tables"] = Shape(200, 1000, 16, 512, 1, 1.05)
BATCHES, RULE = 8, RULES["rowwise-adagrad"]


def resident_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(shape, growing, rounds):
    """Memory is the peak above what the process held with its kernels loaded and batches made."""
    small = dataclasses.replace(shape, tables=1, rows=100, batch=8)
    Longtail(small, RULE, growing=growing).train(*small.batches(1), torch.ones(8, shape.dim))
    batches, grad = shape.batches(BATCHES), torch.randn(shape.batch, shape.tables * shape.dim)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_mb("VmRSS"), time.perf_counter()
    contender = Longtail(shape, RULE, growing=growing)
    built = time.perf_counter() - start
    ms = race({"step": contender.train}, batches, grad, rounds)["step"]
    return {"step ms": ms, "build ms": 1e3 * built, "peak MB": resident_mb("VmHWM") - before}


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def compare(name, growing, rounds):
    shape = BASES[name]
    base = in_new_process(shape, growing, rounds)
    for tenfold in ("batch", "tables", "rows"):
        larger = dataclasses.replace(shape, **{tenfold: 10 * getattr(shape, tenfold)})
        figures = in_new_process(larger, growing, rounds)
        ratios = {f"{key.split()[0]} x": figures[key] / base[key] for key in base}
        yield {"shape": name, "ten times the": tenfold, **figures, **ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=BASES, default=list(BASES))
    parser.add_argument("--growing", action="store_true", help="growing tables, not fixed ones")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = [row for own in options.shapes for row in compare(own, options.growing, options.rounds)]
    if options.json:
        print(json.dumps(rows, indent=1))
    else:
        print_table("x is the figure over that of the shape itself", rows)


if __name__ == "__main__":
    main()
