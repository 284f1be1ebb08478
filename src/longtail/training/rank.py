"""The program of each rank that `launch` starts."""

import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch

from longtail.core.errors import LongtailError
from longtail.training.config import Config
from longtail.training.devices import share_cores
from longtail.training.launch import EVENTS, JOB, OUTCOME, SECONDS_BETWEEN_LOOKS, STOP
from longtail.training.loop import train
from longtail.training.progress import Progress
from longtail.training.stopping import Interrupted
from longtail.training.team import start_process_group


class _Relayed(Progress):
    def __init__(self, folder: Path) -> None:
        self._path, self._updated = folder / EVENTS, 0.0

    def start(self, task: str) -> None:
        self._send("start", task)

    def update(self, share: float, rows: int) -> None:
        if time.monotonic() - self._updated >= 0.5:
            self._updated = time.monotonic()
            self._send("update", share, rows)

    def note(self, message: str) -> None:
        self._send("note", message)

    def _send(self, *event: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")


def _watch(folder: Path, parent: int) -> None:
    """Passes on a request to stop, and ends this rank if the command is gone."""
    asked = False
    while (folder / JOB).exists() and (sys.platform == "win32" or os.getppid() == parent):
        if not asked and (asked := (folder / STOP).exists()):
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_BETWEEN_LOOKS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _share_the_machine(ranks: int) -> None:
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
    share_cores(ranks)


def main(folder: Path) -> None:
    job = json.loads((folder / JOB).read_bytes())
    threading.Thread(target=_watch, args=(folder, job.pop("parent")), daemon=True).start()
    _share_the_machine(int(os.environ["WORLD_SIZE"]))
    config = Config(**job.pop("config"))
    start_process_group(torch.device(config.device), folder / "store")
    outcome: dict[str, Any]
    try:
        outcome = {"report": train(config, **job, progress=_Relayed(folder))}
    except Interrupted as interrupted:
        outcome = {"saved": interrupted.saved}
    except LongtailError as error:
        outcome = {"error": type(error).__name__, "message": str(error)}
    except MemoryError:
        outcome = {"error": "CapacityError", "message": "Out of memory. Give --memory SIZE."}
    except OSError as error:
        outcome = {"error": "StorageError", "message": str(error)}
    path = folder / OUTCOME.format(os.environ["RANK"])
    path.with_suffix(".partial").write_text(json.dumps(outcome))
    path.with_suffix(".partial").replace(path)
    # All is saved. A process group whose peers have gone may hang or abort in its destructor.
    os._exit(int("error" in outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
