"""Run a function on real ranks, which talk over loopback.

    def total(value):  # at module level, so that a rank can import it
        tensor = torch.tensor(value + dist.get_rank())
        dist.all_reduce(tensor)
        return tensor.item()

    def test_total():
        assert ranks.run(2, total, 10) == [21, 21]

The ranks of each world size stay alive between calls. A function must leave the default group
alive, and undo what it changes in its process.
"""

import atexit
import contextlib
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests import processes

START_SECONDS = 180
# After one rank fails, how long the others get to add their own account.
GRACE_SECONDS = 0.5

_pools = {}


class RankError(Exception):
    """A rank raised, died or ran out of time. `failures` maps each such rank to what happened."""

    def __init__(self, failures):
        super().__init__("\n".join(f"rank {rank}: {text}" for rank, text in failures.items()))
        self.failures = failures


def run(world_size, function, /, *args, timeout=200, backend="gloo", **kwargs):
    """Return `function(*args, **kwargs)` from each rank, in rank order, or raise `RankError`.

    Arguments and results are pickled. Each rank has one thread and starts the call from
    `torch.manual_seed(0)`. With `backend="nccl"`, rank `i` has GPU `i` as its current device.
    """
    call = pickle.dumps((function, args, kwargs))
    key = (world_size, backend)
    try:
        if key not in _pools:
            _pools[key] = _Pool(world_size, backend)
            _pools[key].collect(START_SECONDS)
        return _pools[key].call(call, timeout)
    except BaseException:
        # Some ranks may be stuck in a collective, so the next call needs new ones.
        if key in _pools:
            _pools.pop(key).close()
        raise


@atexit.register
def shutdown():
    """End all ranks. The next `run` starts new ones."""
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, world_size, backend):
        context = processes.context()
        self.folder = tempfile.TemporaryDirectory(prefix="longtail-ranks-")
        store = Path(self.folder.name, "store").as_uri()
        self.pipes, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            arguments = (theirs, store, backend, rank, world_size)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()  # Or a rank's death would not close its pipe.
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, call, timeout):
        for pipe in self.pipes:
            with contextlib.suppress(OSError):  # collect() reports a dead rank.
                pipe.send_bytes(call)
        return self.collect(timeout)

    def collect(self, timeout):
        deadline = time.monotonic() + timeout
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results, failures = {}, {}
        while waiting and (ready := wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                succeeded, value = self.receive(rank)
                (results if succeeded else failures)[rank] = value
            if failures:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if not failures:
            failures = dict.fromkeys(waiting.values(), f"no result within {timeout} s")
        if failures:
            raise RankError(failures)
        return [results[rank] for rank in range(len(self.pipes))]

    def receive(self, rank):
        try:
            reply = self.pipes[rank].recv_bytes()
        except (EOFError, OSError):
            self.processes[rank].join(5)
            return False, f"died with exit code {self.processes[rank].exitcode}"
        return pickle.loads(reply)

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.folder.cleanup()


def _serve(pipe, store, backend, rank, world_size):
    def join():
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        torch.set_num_threads(1)
        if backend == "nccl":
            torch.cuda.set_device(rank)
        limit = timedelta(seconds=START_SECONDS)
        dist.init_process_group(backend, store, limit, world_size, rank)

    def perform(call):
        function, args, kwargs = pickle.loads(call)
        torch.manual_seed(0)
        return function(*args, **kwargs)

    _reply(pipe, join)
    with contextlib.suppress(EOFError):  # The test process has gone.
        while True:
            _reply(pipe, perform, pipe.recv_bytes())


def _reply(pipe, function, *args):
    # Plain pickle copies tensors, where the pipe's own would share their memory with the rank.
    try:
        reply = pickle.dumps((True, function(*args)))
    except BaseException:  # pytest's failures are not Exceptions.
        reply = pickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    pipe.send_bytes(reply)
