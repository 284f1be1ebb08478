"""The size of a day's delta, the time to apply it beside a whole export's, and kills in between.

    python benchmarks/deltas.py [--size 2GB] [--dim 16] [--dtype float32] [--buckets] [--json]

The model is a DeepFM with two tables of random rows, and is never trained. Each day `--share` of
the rows, drawn evenly, differ: of those, a tenth are new and a tenth removed. Even draws are the
worst case, since the days' patches then overlap least. Times include syncing to the disk, with the
inputs in the page cache. A command's also include starting Python.

The exit status is 1 if the deltas' model is not the whole export's, or a kill leaves another.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from hardware import processor

from longtail.core.sizes import parse_bytes
from longtail.data.schema.columns import Column, Label, Schema
from longtail.runs.mapped import file_shapes
from longtail.runs.run import DENSE, open_run
from longtail.runs.stored import StoredFile
from longtail.runs.verifying import verify
from longtail.runs.weights import WeightFile
from longtail.runs.writer import claim
from longtail.serving import Predictor, apply
from longtail.tasks.choosing import stored_task
from longtail.training import Config, export
from longtail.training.recipe import make_run

COLUMNS = ("user", "item")
SPACING = 1000  # between the first ids. Each day's new ones lie in the gaps.
TURNS = 3
# A child's `ru_maxrss` would start at its parent's.
COMMAND = """
import atexit, pathlib, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
from longtail.cli import main
main()"""


def random_rows(rng, ids, dim):
    weight, linear = (rng.random((len(ids), own), np.float32) - 0.5 for own in (dim, 1))
    return {"ids": ids, "weight": weight, "linear": linear}


def dense_file(network):
    return WeightFile.of(DENSE, {key: own.numpy() for key, own in network.state_dict().items()})


def write_first_run(out, given, rng):
    row_bytes = 4 * given.dim + 4 + (0 if given.buckets else 8)
    count = parse_bytes(given.size) // row_bytes // len(COLUMNS)
    columns = (*(Column(name, "id") for name in COLUMNS), Column("click", "ignored"))
    schema = Schema(columns, (Label(name="click", task="binary"),))
    config = Config(dim=given.dim, model="deepfm", buckets=count if given.buckets else None)
    run, network = make_run(config, schema, stored_task(schema.labels, 0.0, 1.0))

    def pieces(shapes):
        for start in range(0, count, 1 << 16):
            ids = SPACING * np.arange(start, min(start + (1 << 16), count))
            yield from (own for own in random_rows(rng, ids, given.dim).items() if own[0] in shapes)

    shapes = file_shapes(network, lambda _: count).items()
    tables = [WeightFile(run.tables[name].file, own, pieces(own)) for name, own in shapes]
    with claim(out, False) as writer:
        writer.commit(run, [dense_file(network), *tables], {})
    return network, count


def train_for_a_day(folder, network, count, day, given, rng):
    run, weights = open_run(folder)
    for parameter in network.parameters():
        parameter.data.add_(0.001)
    files = [dense_file(network)]
    for name in run.table_files:
        ids = rng.choice(count, int(given.share * count), replace=False)
        tenth = 0 if given.buckets else len(ids) // 10
        ids *= 1 if given.buckets else SPACING
        ids[:tenth] += day
        changed = random_rows(rng, np.sort(ids[: len(ids) - tenth]), given.dim)
        files += StoredFile(run, weights, name).updated(changed, np.sort(ids[len(ids) - tenth :]))
    with claim(folder, True) as writer:
        writer.commit(run, files, {})


def timed(function, *arguments, **options):
    os.sync()
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def command(*arguments):
    """Its seconds, its peak of memory in MB, and its result."""
    words = [sys.executable, "-c", COMMAND, *map(str, arguments), "--json"]
    seconds, done = timed(subprocess.run, words, capture_output=True, text=True, check=True)
    return seconds, int(done.stderr.split("VmHWM:")[1].split()[0]) / 1024, json.loads(done.stdout)


def linked_copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(source, target, copy_function=os.link)


def whole_exports(run, out, dtype):
    calls, commands = [], []
    for _ in range(TURNS):
        shutil.rmtree(out, ignore_errors=True)
        calls.append(timed(export, run, out, dtype=dtype)[0])
        shutil.rmtree(out)
        seconds, peak, result = command("export", run, "--out", out, "--dtype", dtype)
        commands.append(seconds)
    times = {"call_s": statistics.median(calls), "command_s": statistics.median(commands)}
    return times | {"peak_mb": peak, "bytes": result["bytes"]}


def kills(delta, live, copy, count, seconds, rows, rng):
    """Each comes up to `seconds` after the new weights' folder appears."""

    def outcome():
        verify(copy)
        return Predictor(copy).predict(rows).tobytes()

    linked_copy(live, copy)
    names = {outcome(): "old"}
    apply(delta, copy)
    names[outcome()], found = "new", Counter()
    while found.total() < count:
        linked_copy(live, copy)
        words = [sys.executable, "-m", "longtail", "apply", delta, copy]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and len(list(copy.glob("weights-*"))) == 1:
                time.sleep(0.0005)
            time.sleep(rng.uniform(0, seconds))
            process.kill()
        if process.returncode > 0:
            raise SystemExit("apply failed.")
        if process.returncode:
            left = names.get(outcome(), "other")
            if left == "old":  # and it can be applied again
                apply(delta, copy)
                left = "old" if names.get(outcome()) == "new" else "other"
            found[left] += 1
    return {name: found[name] for name in ("old", "new", "other")}


def measure(folder, given):
    run, live, delta, copy = (folder / name for name in ("run", "live", "delta", "copy"))
    rng = np.random.default_rng(given.seed)
    network, count = write_first_run(run, given, rng)
    rows = {name: SPACING * rng.integers(count, size=20_000) for name in COLUMNS}
    whole, days, left = whole_exports(run, live, given.dtype), [], {}
    for day in range(1, given.days + 1):
        train_for_a_day(run, network, count, day, given, rng)
        seconds, peak, made = command("export", run, "--since", live, "--out", delta, "--overwrite")
        turns = range(TURNS if day == 1 else 1)
        call = statistics.median(timed(apply, delta, linked_copy(live, copy))[0] for _ in turns)
        commands = [command("apply", delta, linked_copy(live, copy)) for _ in turns]
        if day == 1:
            left = kills(delta, live, copy, given.kills, 1.2 * call, rows, rng)
        apply(delta, live)
        days.append(
            {
                "delta_share": made["bytes"] / whole["bytes"],
                "since_command_s": seconds,
                "since_peak_mb": peak,
                "apply_call_s": call,
                "apply_call_share": call / whole["call_s"],
                "apply_command_s": (taken := statistics.median(own[0] for own in commands)),
                "apply_command_share": taken / whole["command_s"],
                "apply_peak_mb": commands[0][1],
            }
        )
    export(run, copy, dtype=given.dtype, overwrite=True)
    ours, theirs = (
        (own.run.model_version, own.predict(rows).tobytes()) for own in map(Predictor, (live, copy))
    )
    return {"whole_export": whole, "days": days, "after_kills": left, "is_exact": ours == theirs}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="2GB", help="of the run, in float32")
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--buckets", action="store_true", help="tables of a fixed size")
    parser.add_argument("--share", type=float, default=0.01)
    parser.add_argument("--days", type=int, default=1)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="on the disk to measure; it needs four times --size")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        found = {"processor": processor(), **measure(Path(folder), given)}
    if given.json:
        print(json.dumps(found, indent=2))
    else:
        days = found.pop("days")
        print(*(f"{name}: {value}" for name, value in found.items()), sep="\n")
        print("day", *days[0], sep="  ")
        for number, day in enumerate(days, 1):
            print(f"{number:3}", *(f"{own:{len(name)}.3f}" for name, own in day.items()), sep="  ")
    sys.exit(not found["is_exact"] or found["after_kills"]["other"] > 0)


if __name__ == "__main__":
    main()
