"""Kill training runs at random moments, and check that each resumes to the unbroken run's bits.

    python benchmarks/kills.py [--storage ram rocksdb log] [--runs 50] [--kills 2] [--json]

Each storage has `--runs` runs, on SSD behind a cache smaller than the tables. Each run gets SIGKILL
`--kills` times, while it trains, cleans, saves or loads, and is then left to finish. The unbroken
run is in RAM and never saves. The exit status is 1 if any run ends with other bits.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import longtail as lt
from longtail.stores import rocks
from longtail.stores.log import Log

ROWS, DIM, BATCH = 4000, 10, 512
STEPS, SAVE_EVERY = 32, 4
CACHE = "400KB"
STORAGES = ("ram", "rocksdb", "log")
PATIENCE_SECONDS = 300


class Progress:
    """The position in the data, and the random state that dropout draws on."""

    step = 0

    def state_dict(self):
        return {"step": self.step, "random": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.step = state["step"]
        torch.set_rng_state(state["random"])


def user_ids(numbers):
    return numbers * 2**40 - 2**50


def batch(step):
    generator = torch.Generator().manual_seed(step)
    items, users = torch.randint(ROWS, (2, BATCH, 2), generator=generator)
    labels = torch.rand(BATCH, 1, generator=generator).round()
    return lt.Ids.from_dict({"item": items, "user": user_ids(users)}), labels


def watch_cleaning(engine, flag):
    """Keeps `flag` set while the engine cleans a segment or compacts."""
    if engine == "log":
        clean, plan = Log._clean, Log._plan_cleaning

        def planned(log):
            flag.value = plan(log)
            return flag.value

        def cleaned(log, effort):
            flag.value = bool(log._steps)
            clean(log, effort)
            flag.value = False

        Log._plan_cleaning, Log._clean = planned, cleaned
        return

    def poll():
        while True:
            time.sleep(0.0003)
            with contextlib.suppress(Exception):  # A load is replacing the database.
                running = "rocksdb.num-running-compactions"
                flag.value = any(own._db.property_int_value(running) for own in rocks._databases)

    rocks.ROCKSDB_BUFFER_BYTES = 64 << 10  # Tables so small would never be compacted.
    threading.Thread(target=poll, daemon=True).start()


def train(pipe, folder, engine, is_cleaning):
    """Trains to the end, from the checkpoint if there is one, and announces each phase."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tempfile.tempdir = folder and str(folder)  # A killed load leaves its scratch folder behind.
    # A kill leaves the live folder in no known state, so the rows come from the checkpoint.
    storage = None
    if engine != "ram":
        watch_cleaning(engine, is_cleaning)
        storage = lt.SSD(folder / "live", cache=CACHE, engine=engine, fresh=True)
    tables = [
        lt.Table("item", DIM, rows=ROWS, storage=storage),
        lt.Table("user", DIM, storage=storage),
    ]
    narrow = {"momentum1_dtype": torch.bfloat16, "momentum2_dtype": torch.bfloat16}
    with lt.Embeddings(tables, lt.rules.PartialRowwiseAdam(lr=0.05, **narrow)) as embeddings:
        top = nn.Sequential(nn.Linear(2 * DIM, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
        dense = torch.optim.Adam(top.parameters(), lr=0.01)
        optimizer = lt.optim.combine(dense, embeddings.optimizer)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        progress = Progress()
        model = nn.ModuleDict({"embeddings": embeddings, "top": top})
        objects = {"model": model, "dense": dense, "schedule": schedule, "progress": progress}

        if folder is not None and (folder / "saved" / "checkpoint.json").exists():
            pipe.send(("load", None))
            lt.load(folder / "saved", objects)
        while progress.step < STEPS:
            pipe.send(("train", progress.step))
            for step in range(progress.step, progress.step + SAVE_EVERY):
                ids, labels = batch(step)
                logits = top(embeddings(ids).pooled)
                embeddings.prefetch(batch(step + 1)[0])
                nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            progress.step += SAVE_EVERY
            if folder is not None:
                pipe.send(("save", progress.step))
                lt.save(folder / "saved", objects)
        pipe.send(("end", progress.step))
        pipe.send(("result", digest(embeddings, top, dense)))
        pipe.recv()  # Waits here, so that a late kill still finds the tables open.


def digest(embeddings, top, dense):
    numbers = torch.arange(ROWS)
    tensors = [
        *embeddings.read_rows("item", numbers).values(),
        *embeddings.read_rows("user", user_ids(numbers)).values(),
        *top.state_dict().values(),
        *(value for state in dense.state.values() for value in state.values()),
    ]
    hasher = hashlib.sha256(str(embeddings.stats()["user"].rows).encode())
    for tensor in tensors:
        hasher.update(tensor.flatten().view(torch.uint8).numpy())
    return hasher.hexdigest()


class Trainer:
    """A process that runs `train`."""

    def __init__(self, folder, storage):
        context = multiprocessing.get_context("forkserver")
        self.pipe, theirs = context.Pipe()
        self.is_cleaning = context.RawValue("b", False)
        arguments = theirs, folder, storage, self.is_cleaning
        self.process = context.Process(target=train, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def events(self):
        with contextlib.suppress(EOFError):
            while self.pipe.poll(PATIENCE_SECONDS):
                yield self.pipe.recv()
        self.process.kill()
        self.process.join()
        if self.process.exitcode != -signal.SIGKILL:
            sys.exit(f"A trainer ended by itself, with status {self.process.exitcode}.")

    def finish(self, seconds):
        """Returns the digest and the step resumed from. Adds each phase's time to `seconds`."""
        last, began, steps = None, 0.0, []
        for phase, value in self.events():
            if last in seconds:
                seconds[last].append(time.monotonic() - began)
            last, began = phase, time.monotonic()
            if phase in ("train", "end"):
                steps.append(value)
            if phase == "result":
                self.pipe.send(None)
                self.process.join()
                return value, steps[0]
        sys.exit("A trainer hung, or was killed by something else.")

    def kill(self, passed, rng, seconds):
        """Kills it soon after `passed` phases, or with `None` when it first cleans.

        Returns the phase hit, and a step known as saved.
        """
        killed, last, saved = False, None, 0
        for count, (phase, value) in enumerate(self.events()):
            if phase in ("train", "end"):
                saved = value
            last = phase
            while passed is None and not killed and phase != "end" and not self.pipe.poll(0.0002):
                if killed := self.is_cleaning.value:
                    time.sleep(rng.uniform(0, 0.0005))
                    self.process.kill()
            if not killed and (count == passed or phase == "end"):
                time.sleep(rng.uniform(0, statistics.median(seconds.get(phase) or [0.01])))
                self.process.kill()
                killed = True
        if self.is_cleaning.value:
            return "clean", saved
        return "end" if last == "result" else last, saved


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--storage", nargs="+", choices=STORAGES, default=STORAGES)
    parser.add_argument("--runs", type=int, default=50, help="for each storage")
    parser.add_argument("--first", type=int, default=0, help="the first run's number, its seed")
    parser.add_argument("--kills", type=int, default=2, help="kills in each run")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    # Each trainer is forked from a process that has paid for the imports and run no kernel.
    multiprocessing.set_forkserver_preload(["longtail.checkpoint", "torch._dynamo"])

    seconds = {storage: {"load": [], "train": [], "save": []} for storage in STORAGES}
    expected, _ = Trainer(None, "ram").finish(seconds["ram"])
    kills, failed = {storage: Counter() for storage in args.storage}, []
    runs = list(itertools.product(args.storage, range(args.first, args.first + args.runs)))
    for storage, run in runs:
        rng = random.Random(run)
        with tempfile.TemporaryDirectory(prefix="longtail-kills-") as name:
            folder, phases, saved = Path(name), [], 0
            for kill in range(args.kills):
                passed = rng.randrange(3 if kill else 12)  # Later kills often hit the load.
                if storage != "ram" and rng.random() < 0.25:
                    passed = None
                phase, step = Trainer(folder, storage).kill(passed, rng, seconds[storage])
                phases.append(phase)
                saved = max(saved, step)
            result, resumed = Trainer(folder, storage).finish(seconds[storage])
        # Starting again from nothing would give the right bits too.
        same = result == expected and resumed >= saved
        failed += [] if same else [f"{storage} {run}"]
        kills[storage].update(phases)
        verdict = "same bits" if same else "FAILED"
        print(
            f"{storage} {run}: killed in {phases}, resumed at {resumed}: {verdict}", file=sys.stderr
        )

    if args.json:
        print(json.dumps({"runs": len(runs), "failed": failed, "kills": kills}))
    else:
        print(f"{len(runs) - len(failed)} of {len(runs)} runs resumed to the unbroken run's bits")
        for storage, counts in kills.items():
            print(f"kills in {storage}: {dict(counts)}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
