"""Starts a run's ranks on this machine, and speaks for them.

A rank reads its job from its standard input, and ends when that closes. It writes its progress, and
then its outcome, as lines of JSON.
"""

import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from subprocess import PIPE, Popen
from typing import Any

from longtail.core.errors import PeerError, relayed
from longtail.core.progress import Progress
from longtail.training.stopping import Interrupted, Stop

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_TO_END = 30  # for the other ranks, once one has failed


def launch(job: dict[str, Any], ranks: int, progress: Progress, stop: Stop) -> dict[str, Any]:
    with ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="longtail-", ignore_cleanup_errors=True)
        )
        listeners = stack.enter_context(ThreadPoolExecutor(ranks))
        job = job | {"folder": folder, "path": list(map(str, sys.path))}
        processes = [stack.enter_context(_started(rank, ranks, job)) for rank in range(ranks)]
        stop.waits, deadline, untold = True, math.inf, list(processes)
        ends = [listeners.submit(_listen, process, progress) for process in processes]
        while wait(ends, _SECONDS_BETWEEN_LOOKS).not_done and time.monotonic() < deadline:
            while stop.number and untold:
                untold.pop().terminate()
            if any(end.done() and end.result()["code"] for end in ends):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_END)
    return _conclude([end.result() for end in ends], stop, job["overwrite"])


@contextmanager
def _started(rank: int, ranks: int, job: dict[str, Any]) -> Iterator[Popen[str]]:
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    # Nothing listens there. torch's TCP store is open to every interface, so ranks meet by a file.
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    process = Popen(
        # -P keeps the user's own files in the current folder from being imported.
        [sys.executable, "-P", "-m", "longtail.training.rank_main"],
        stdin=PIPE,
        stdout=PIPE,
        text=True,
        env=os.environ | address | {name: str(number) for name, number in numbers.items()},
        start_new_session=True,  # so that Ctrl-C comes to this process alone
    )
    assert process.stdin is not None
    with process.stdin:
        print(json.dumps(job), file=process.stdin, flush=True)
        yield process


def _listen(process: Popen[str], progress: Progress) -> dict[str, Any]:
    outcome: dict[str, Any] = {}
    assert process.stdout is not None
    with process.stdout:
        for line in filter(
            lambda line: line.startswith("[") and line.endswith("\n"), process.stdout
        ):
            method, *arguments = json.loads(line)
            (outcome.update if method == "end" else getattr(progress, method))(*arguments)
    return outcome | {"code": process.wait()}


def _conclude(outcomes: list[dict[str, Any]], stop: Stop, overwrite: bool) -> dict[str, Any]:
    """Raises the first cause, since one rank's end makes the others fail too."""
    reported = [relayed(outcome["error"]) for outcome in outcomes if "error" in outcome]
    for error in reported:
        if not isinstance(error, PeerError):
            raise error
    failed = {rank: own["code"] for rank, own in enumerate(outcomes) if own["code"]}
    if not failed and "report" in outcomes[0]:
        return dict(outcomes[0]["report"])
    if stop.number or not failed:
        raise Interrupted(stop.number or signal.SIGTERM, any(o.get("saved") for o in outcomes))
    for rank, code in failed.items():
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            name = {own.value: own.name for own in signal.Signals}.get(-code, f"signal {-code}")
            remedy = "Go on with --resume"
            if overwrite:  # The checkpoint may still be the old run's.
                remedy += " if an epoch has ended, and else repeat the command"
            raise PeerError(f"Rank {rank} was killed by {name}{hint}. {remedy}.")
    raise next(iter(reported), PeerError(f"Rank {min(failed)} failed; see above."))
