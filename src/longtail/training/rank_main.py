"""The program of each rank that `launch` starts."""

import json
import os
import shutil
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch

from longtail.core.errors import CapacityError, LongtailError, account_of
from longtail.core.progress import Progress
from longtail.training.config import Config
from longtail.training.devices import share_cores
from longtail.training.driver import train
from longtail.training.ranks.joining import start_process_group
from longtail.training.stopping import Interrupted


class _Relayed(Progress):
    def __init__(self) -> None:
        # What a user's network prints must not get between the events.
        self._events, self._updated = os.fdopen(os.dup(1), "w"), 0.0
        os.dup2(2, 1)

    def start(self, task: str) -> None:
        self.send("start", task)

    def update(self, share: float, rows: int) -> None:
        if time.monotonic() - self._updated >= 0.5:
            self._updated = time.monotonic()
            self.send("update", share, rows)

    def note(self, message: str) -> None:
        self.send("note", message)

    def send(self, *event: object) -> None:
        print(json.dumps(event), file=self._events, flush=True)


def _end_with_the_command(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    job, progress = json.loads(sys.stdin.readline()), _Relayed()
    folder, config = job.pop("folder"), Config(**job.pop("config"))
    threading.Thread(target=_end_with_the_command, args=(folder,), daemon=True).start()
    sys.path += job.pop("path")  # where the command found the user's network
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    share_cores(int(os.environ["WORLD_SIZE"]))
    start_process_group(torch.device(config.device), Path(folder, "store"))
    outcome: dict[str, Any]
    try:
        outcome = {"report": train(config, **job, progress=progress)}
    except Interrupted as interrupted:
        outcome = {"saved": interrupted.saved}
    except (LongtailError, OSError) as error:
        outcome = {"error": account_of(error)}
    except MemoryError:
        outcome = {"error": account_of(CapacityError("Out of memory. Give --memory SIZE."))}
    progress.send("end", outcome)
    sys.stdout.flush()
    # All is saved. A process group whose peers have gone may hang or abort in its destructor.
    os._exit(int("error" in outcome))


if __name__ == "__main__":
    main()
