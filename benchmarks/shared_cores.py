"""The tables' step when the cores are not all its own, beside FBGEMM's. Linux only.

Each case runs in a process of its own, since torch and longtail count the cores once.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from hardware import processor
from workloads import RULES, SHAPES, Fbgemm, Longtail, print_table

RULE = "rowwise-adagrad"


@contextlib.contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def mean_ms(contender, batches, seconds):
    """A median would hide the steps that wait for a time slice."""
    start = time.perf_counter()
    for count, ids in enumerate(itertools.cycle(batches), 1):
        contender.train(ids, None)
        if (elapsed := time.perf_counter() - start) > seconds:
            return 1e3 * elapsed / count


def measure(seconds, threads=2, cores=2, busy=0, cgroup=None):
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    torch.set_num_threads(threads)
    times = {}
    for name in ("one-hot", "multi-hot"):
        shape = SHAPES[name]
        batches = shape.batches(16)
        for side, contender in (
            ("ours", Longtail(shape, RULES[RULE])),
            ("fbgemm", Fbgemm(shape, RULE)),
        ):
            for ids in batches:
                contender.train(ids, None)
            # Narrowed late, as `taskset -p` does, so that torch still has all its threads.
            for thread in Path("/proc/self/task").iterdir():
                os.sched_setaffinity(int(thread.name), allowed)
            with busy_processes(busy):
                times[f"{name}, {side}"] = mean_ms(contender, batches, seconds)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cgroup", help="the folder of a control group with a quota of one core")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    cases = {
        "2 idle cores": {},
        "1 thread": {"threads": 1},
        "beside 1 busy process": {"busy": 1},
        "beside 2 busy processes": {"busy": 2},
        "affinity of 1 core": {"cores": 1},
        **({"quota of 1 core": {"cgroup": args.cgroup}} if args.cgroup else {}),
    }
    rows = []
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append({"case": name, **process.submit(measure, args.seconds, **case).result()})
    if args.json:
        print(json.dumps({"processor": processor(), "cases": rows}))
    else:
        print_table(f"{processor()}; ms a step", rows)


if __name__ == "__main__":
    main()
