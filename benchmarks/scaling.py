"""How a step's time and a process's memory grow with ten times the batch, tables or rows."""

import argparse
import dataclasses
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from workloads import RULES, SHAPES, Longtail, Shape, print_table, race

BASES = {"one-hot": SHAPES["one-hot"], "multi-hot": SHAPES["multi-hot"]}
BASES["200 small tables"] = Shape(200, 1000, 16, 512, 1, 1.05)
BATCHES, RULE = 8, RULES["rowwise-adagrad"]


def resident_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def inputs(shape):
    return shape.batches(BATCHES), torch.randn(shape.batch, shape.tables * shape.dim)


def peak_mb(shape, growing):
    """Above what the process held with its kernels loaded and batches made."""
    small = dataclasses.replace(shape, tables=1, rows=100, batch=8)
    Longtail(small, RULE, growing=growing).train(*small.batches(1), torch.ones(8, shape.dim))
    batches, grad = inputs(shape)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_mb("VmRSS")
    race({"step": Longtail(shape, RULE, growing=growing).train}, batches, grad, rounds=1)
    return resident_mb("VmHWM") - before


def step_ms(shapes, growing, rounds):
    """The shapes take turns, so that a change in the machine's speed reaches both."""

    def stepper(shape):
        contender, (batches, grad) = Longtail(shape, RULE, growing=growing), inputs(shape)
        return lambda at, _: contender.train(batches[at % BATCHES], grad)

    calls = {shape: stepper(shape) for shape in shapes}
    return list(race(calls, range(2 * BATCHES), None, rounds, untimed=BATCHES).values())


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name, growing, rounds):
    shape = BASES[name]
    base_mb = in_new_process(peak_mb, shape, growing)
    for tenfold in ("batch", "tables", "rows"):
        larger = dataclasses.replace(shape, **{tenfold: 10 * getattr(shape, tenfold)})
        base_ms, ms = in_new_process(step_ms, (shape, larger), growing, rounds)
        mb = in_new_process(peak_mb, larger, growing)
        figures = {"step ms": ms, "peak MB": mb, "step x": ms / base_ms, "peak x": mb / base_mb}
        yield {"shape": name, "ten times the": tenfold, **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=BASES, default=list(BASES))
    parser.add_argument("--growing", action="store_true", help="growing tables, not fixed ones")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = [row for own in options.shapes for row in compare(own, options.growing, options.rounds)]
    if options.json:
        print(json.dumps(rows, indent=1))
    else:
        print_table("x is the figure over that of the shape itself", rows)


if __name__ == "__main__":
    main()
