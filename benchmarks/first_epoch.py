"""The first epoch of `longtail train` on Criteo-format text: two ranks beside one process.

    python benchmarks/first_epoch.py [--rows 5000000] [--rounds 3] [--batch-size N] [--json]

Each rank, and the one process, is pinned to a core of its own with all its threads, so it needs
Linux. The command has its defaults: DeepFM, growing tables, a tenth held out, and a batch that goes
by the rows. `epoch` counts from the call of `train` to the epoch's last step, so it includes
inferring roles, planning, building the model, and all the parsing. `whole` goes on to the call's
end: a checkpoint, validation, and writing the model. Neither includes the imports, or a warm-up
that loads the kernels. The sides take turns in fresh processes. Figures are medians of the turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from ranks import positive
from reading import write_log


def be_rank(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from longtail.core.progress import Progress
    from longtail.training import Config, train
    from longtail.training.ranks.joining import start_process_group

    class Clock(Progress):
        def start(self, task: str) -> None:
            tasks[task] = time.perf_counter() - started

    start_process_group(torch.device("cpu"), args.folder / "store")
    given = {"label": "c0", "epochs": 1, "no_refit": True, "batch_size": args.batch_size}
    for name, path in (("warm-up", args.file.with_stem("tiny")), ("run", args.file)):
        dist.barrier()
        tasks, started = {}, time.perf_counter()
        report = train(Config(files=[path], out=args.folder / name, **given), progress=Clock())
    if dist.get_rank() == 0:
        times = {"first_step": tasks["Epoch 1"], "epoch": tasks["Saving a checkpoint"]}
        print(json.dumps(times | {"whole": report["seconds"], "log_loss": report["log_loss"]}))
    dist.destroy_process_group()


def measure(ranks: int, path: Path, batch_size: int | None) -> dict:
    shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        folder, processes = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), []
        command = [sys.executable, __file__, f"--file={path}", f"--folder={folder}"]
        command += [f"--batch-size={batch_size}"] if batch_size else []
        for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:ranks]):
            process = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *command],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.PIPE,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        if any(process.wait() for process in processes):
            sys.exit("A rank failed.")
        return json.load(processes[0].stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=positive, default=5_000_000)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        return be_rank(args)
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("Two ranks need two cores.")
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder, "tiny.tsv"), 5000)
        write_log(path := Path(folder, "log.tsv"), args.rows)
        turns = [[measure(n, path, args.batch_size) for n in (1, 2)] for _ in range(args.rounds)]
    one, two = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*turns, strict=True)
    )
    if args.json:
        return print(json.dumps({"one": one, "two": two}, indent=2))
    print(f"{'seconds':12}{'1 process':>10}{'2 ranks':>10}{'speed-up':>10}")
    for key in ("first_step", "epoch", "whole"):
        print(f"{key:12}{one[key]:10.1f}{two[key]:10.1f}{one[key] / two[key]:10.2f}")
    return print(f"{'log-loss':12}{one['log_loss']:10.5f}{two['log_loss']:10.5f}")


if __name__ == "__main__":
    main()
