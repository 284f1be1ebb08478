"""Starts a benchmark as two gloo ranks, on loopback or across a slow link."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from longtail.core.connections import connecting

RANKS = 2


@contextlib.contextmanager
def slow_link(mbit):
    """Yield a command prefix for each of two new namespaces, joined by the device `link0`."""

    def call(command):
        done = subprocess.run(command.split(), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"Cannot set up the link, which needs root: {command}: {done.stderr.strip()}")

    if not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("The link needs ip and tc. Install iproute2.")
    spaces = [f"longtail-{os.getpid()}-{rank}" for rank in range(RANKS)]
    with contextlib.ExitStack() as cleanup:
        for space in spaces:
            call(f"ip netns add {space}")
            cleanup.callback(call, f"ip netns delete {space}")
        call(f"ip -n {spaces[0]} link add name link0 type veth peer name link0 netns {spaces[1]}")
        for rank, space in enumerate(spaces):
            call(f"ip -n {space} address add 192.0.2.{rank + 1}/30 dev link0")
            call(f"ip -n {space} link set dev lo up")
            call(f"ip -n {space} link set dev link0 up")
            # A burst well below one compressed message, so that those are slowed too.
            shape = f"tbf rate {mbit}mbit burst 4kb latency 200ms"
            call(f"tc -n {space} qdisc add dev link0 root {shape}")
        yield [["ip", "netns", "exec", space] for space in spaces]


def arguments_of(parser):
    """With those by which `launch` tells a rank who it is."""
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def launch(args):
    """Run this script as each rank, and return rank 0's results."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if args.measure == "link":
            prefixes, device = cleanup.enter_context(slow_link(args.mbit)), "link0"
        else:
            prefixes, device = [[]] * RANKS, "lo0" if sys.platform == "darwin" else "lo"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": device, "OMP_NUM_THREADS": "1"}
        processes = []
        for rank, prefix in enumerate(prefixes):
            command = [*prefix, sys.executable, *sys.argv, f"--rank={rank}", f"--folder={folder}"]
            processes.append(cleanup.enter_context(subprocess.Popen(command, env=environment)))
            cleanup.callback(processes[-1].kill)
        # A rank whose peer fails ends too, at the latest by its group's time-out.
        if any(process.wait() for process in processes):
            sys.exit("A rank failed.")
        return json.loads((folder / "results.json").read_text())


def be_rank(args, measure):
    store = (args.folder / "store").as_uri()
    with connecting():  # The peers' messages gain from this as much as longtail's.
        dist.init_process_group("gloo", store, timedelta(seconds=300), RANKS, args.rank)
    results = list(measure(args))
    if args.rank == 0:
        (args.folder / "results.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
