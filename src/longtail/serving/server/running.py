"""The socket, the workers and the signals. It imports torch late, so a new worker answers pings."""

import atexit
import gc
import ipaddress
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.supervisors import Multiprocess

from longtail.core.errors import InputError, LongtailError
from longtail.core.printing import printable
from longtail.serving.server.settings import TOKEN_VARIABLE, ServerSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

    from longtail.serving.server.live import LiveModel

SECONDS_BETWEEN_LOOKS, SECONDS_TO_FINISH, MOST_HEADER_BYTES = 0.1, 25, 64 << 10
_SECONDS_KEPT_OPEN = 75  # longer than proxies keep an idle connection, so they close it first
_SECONDS_FOR_A_PING = 60
# While a model is being opened, each step of a request waits this long for the GIL.
_SECONDS_BETWEEN_SWITCHES = 0.0005

_log = logging.getLogger(__name__)


class _BoundedHeaders(HttpToolsProtocol):
    """The parser would keep headers of any length in memory."""

    _outside_bodies = 0

    def data_received(self, data: bytes) -> None:
        self._outside_bodies += len(data)
        super().data_received(data)
        if self._outside_bodies > MOST_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MOST_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._outside_bodies = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_bodies = 0
        super().on_message_complete()


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def serve(settings: ServerSettings, announce: Callable[[dict[str, Any]], None]) -> None:
    """Until SIGTERM or Ctrl-C. `announce` gets the address, once requests can be sent to it."""
    with _bound(settings) as listener:
        live = _opened(settings)
        host, port = listener.getsockname()[:2]
        if warning := open_warning(host, settings.token):
            _log.warning(warning)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        address = {"url": url, "model_version": live.served.version, "workers": settings.workers}
        listener.listen(socket.SOMAXCONN)
        if settings.workers == 1:
            server = uvicorn.Server(_config(partial(_watching, live, settings), settings))
            # uvicorn raises the signal again once it has finished, and that is no failure here.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            announce(address)
            server.run([listener])
            return
        del live  # It has shown any error once, and has compiled the kernels for all.
        gc.collect()
        from longtail.serving.server.metrics import SHARED_FOLDER

        with tempfile.TemporaryDirectory(prefix="longtail-metrics-") as os.environ[SHARED_FOLDER]:
            workers = Multiprocess(_config(partial(_worker, settings), settings), [listener])
            announce(address)
            workers.run()
        if any(own.exitcode == STARTUP_FAILURE for own in workers.processes):
            raise InputError("A worker could not start, so all have stopped.")


def open_warning(address: str, token: str | None) -> str | None:
    if token or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"Warning: {address} is open to the network, and with no token anyone there can use this "
        f"model. Set {TOKEN_VARIABLE}."
    )


def _bound(settings: ServerSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        # With its protocol named, asyncio turns Nagle's delay off for each connection.
        family, kind, protocol, _, address = min(found, key=lambda own: own[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: "
            f"{getattr(error, 'strerror', None) or error}. Give another --host or --port."
        ) from error
    return listener


def _config(make: Callable[[], "FastAPI"], settings: ServerSettings) -> uvicorn.Config:
    return uvicorn.Config(
        make,
        factory=True,
        workers=settings.workers,
        loop="asyncio",
        http=_BoundedHeaders,
        ws="none",
        log_level="error",  # Its warnings are of bad requests, so any client could fill the log.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_SECONDS_KEPT_OPEN,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
        timeout_worker_healthcheck=_SECONDS_FOR_A_PING,
    )


def _opened(settings: ServerSettings) -> "LiveModel":
    import torch

    from longtail.kernels.cpu.cores import quota
    from longtail.serving.server.live import LiveModel

    handler, log = logging.StreamHandler(), logging.getLogger(__package__)
    handler.setFormatter(_Printable())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), quota()) // settings.workers))
    gc.freeze()  # or each full collection would stop all requests to walk over torch's objects
    atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
    return LiveModel(settings)


def _worker(settings: ServerSettings) -> "FastAPI":
    try:
        return _watching(_opened(settings), settings)
    except (LongtailError, OSError) as error:
        _log.error("Error: %s", error)
        sys.exit(STARTUP_FAILURE)


def _watching(live: "LiveModel", settings: ServerSettings) -> "FastAPI":
    from longtail.serving.server.app import make_app

    def watch() -> None:
        parent = multiprocessing.parent_process() if settings.workers > 1 else None
        while threading.main_thread().is_alive():
            if parent and not parent.is_alive():  # An orphan would keep the port.
                os.kill(os.getpid(), signal.SIGTERM)
                return
            live.refresh()
            time.sleep(SECONDS_BETWEEN_LOOKS)

    sys.setswitchinterval(_SECONDS_BETWEEN_SWITCHES)
    # No daemon, since torch aborts the process if it ends while a thread is in one of its calls.
    threading.Thread(target=watch, name="longtail-updates").start()
    return make_app(live, settings)
