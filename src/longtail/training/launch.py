"""Starts a run's ranks on this machine through torch's elastic launcher, and speaks for them.

They share a private folder with it: the job goes in, and progress and outcomes come back.
"""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from longtail.core import errors
from longtail.training.config import Config
from longtail.training.progress import Progress
from longtail.training.stopping import Interrupted, Stop

JOB, EVENTS, STOP, OUTCOME = "job.json", "events.jsonl", "stop", "outcome-{}.json"
SECONDS_BETWEEN_LOOKS = 0.1
_NO_TCP_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


def launch(
    config: Config, overwrite: bool, resume: bool, progress: Progress, stop: Stop
) -> dict[str, Any]:
    assert config.nproc is not None
    failures: list[Exception] = []
    with tempfile.TemporaryDirectory(prefix="longtail-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        job = {"config": vars(config), "overwrite": overwrite, "resume": resume}
        (folder / JOB).write_text(json.dumps(job | {"parent": os.getpid()}))
        (folder / EVENTS).touch()
        # In the main thread the launcher would take the signals, and kill ranks that are saving.
        launcher = threading.Thread(
            target=_run_launcher, args=(config.nproc, folder, failures), daemon=True
        )
        stop.waits = True
        launcher.start()
        with (folder / EVENTS).open("rb") as events:
            while launcher.is_alive():
                launcher.join(SECONDS_BETWEEN_LOOKS)
                _relay(events, progress)
                if stop.number:
                    (folder / STOP).touch()
        paths = (folder / OUTCOME.format(rank) for rank in range(config.nproc))
        outcomes = [json.loads(path.read_bytes()) for path in paths if path.exists()]
    return _conclude(outcomes, failures, stop)


def _run_launcher(ranks: int, folder: Path, failures: list[Exception]) -> None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # Its logs only repeat, at length, what the outcomes say.
    names = [name for name in logging.root.manager.loggerDict if "distributed.elastic" in name]
    loggers = {logger: logger.disabled for logger in map(logging.getLogger, names)}
    # torch's TCP stores listen on every interface, with no password. So files take their place.
    had_it = _NO_TCP_STORE in os.environ
    os.environ.setdefault(_NO_TCP_STORE, "1")
    try:
        for logger in loggers:
            logger.disabled = True
        settings = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=folder.name,
            rdzv_backend="c10d",
            rdzv_endpoint=str(folder / "rendezvous"),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=str(folder)),
        )
        # -P keeps the user's own files in the current folder from being imported.
        elastic_launch(settings, sys.executable)("-P", "-m", "longtail.training.rank", str(folder))
    except Exception as error:
        failures.append(error)
    finally:
        if not had_it:
            del os.environ[_NO_TCP_STORE]
        for logger, was_disabled in loggers.items():
            logger.disabled = was_disabled


def _relay(events: IO[bytes], progress: Progress) -> None:
    while (line := events.readline()).endswith(b"\n"):
        method, *arguments = json.loads(line)
        getattr(progress, method)(*arguments)
    events.seek(-len(line), os.SEEK_CUR)


def _conclude(
    outcomes: list[dict[str, Any]], failures: list[Exception], stop: Stop
) -> dict[str, Any]:
    """Raises the first cause, since one rank's end makes the others fail too."""
    reported = [getattr(errors, o["error"])(o["message"]) for o in outcomes if "error" in o]
    for error in reported:
        if not isinstance(error, errors.PeerError):
            raise error
    if not failures and "report" in outcomes[0]:
        return dict(outcomes[0]["report"])
    if stop.number or not failures:
        raise Interrupted(stop.number or signal.SIGTERM, any(o.get("saved") for o in outcomes))
    if not (ended := getattr(failures[0], "failures", None)):
        raise errors.LongtailError(f"The ranks could not be started: {failures[0]}")
    for rank, failure in ended.items():
        if failure.exitcode < 0:
            hint = ", perhaps for lack of memory" if failure.exitcode == -signal.SIGKILL else ""
            raise errors.PeerError(
                f"Rank {rank} was killed by {failure.signal_name()}{hint}. Go on with --resume."
            )
    raise next(iter(reported), errors.PeerError(f"Rank {min(ended)} failed; see above."))
