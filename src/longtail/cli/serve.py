"""`longtail serve`."""

import os
import re
import sys
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from longtail.cli import flags
from longtail.cli.terminal import report
from longtail.core.disk import as_path
from longtail.core.errors import InputError
from longtail.core.settings import FLAGS, require
from longtail.core.sizes import parse_bytes

_EXTRA = "fastapi", "uvicorn", "httptools", "msgspec", "prometheus_client"
_LIMITS = "Limits"


def _limit(help: str, metavar: str = "N") -> Any:
    return Option(
        metavar=metavar, min=1 if metavar == "N" else None, help=help, rich_help_panel=_LIMITS
    )


def serve(
    run: flags.Run,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to the network.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[
        int, Option(metavar="N", min=1, max=256, help="Processes. They share the tables.")
    ] = 1,
    join: flags.Newer = None,
    model: flags.Model = None,
    device: flags.Device = "cpu",
    max_body: Annotated[str, _limit("Of a request's body.", "SIZE")] = "4MB",
    max_rows: Annotated[int, _limit("Rows, candidates or items in a request.")] = 10_000,
    max_k: Annotated[int, _limit("The longest list.")] = 1000,
    max_queue: Annotated[int, _limit("Requests that may wait for a worker.")] = 64,
    json: flags.Json = False,
) -> None:
    """Answer over HTTP, and take up each new model in RUN. LONGTAIL_TOKEN sets a bearer token."""
    if not all(map(find_spec, _EXTRA)):
        raise InputError("The server needs an extra. Run: pip install 'longtail[serve]'")
    from longtail.serving.server import running
    from longtail.serving.server.settings import TOKEN_VARIABLE, ServerSettings

    token = os.environ.get(TOKEN_VARIABLE)
    if token is not None and not re.fullmatch("[!-~]+", token := token.strip()):
        raise InputError(
            f"{TOKEN_VARIABLE} is empty, or has a space or a character that is not ASCII. "
            "Set it to a random word, or unset it."
        )
    require(parse_bytes(max_body) > 0, FLAGS, "max_body", max_body, "a size such as 4MB")
    settings = ServerSettings(
        folder=as_path(run).absolute(),
        model=model,
        join=tuple(join or ()),
        device=device,
        host=host,
        port=port,
        workers=workers,
        token=token,
        max_body=parse_bytes(max_body),
        max_rows=max_rows,
        max_k=max_k,
        max_queue=max_queue,
    )

    def announce(address: dict[str, Any]) -> None:
        report(address, json)
        sys.stdout.flush()

    running.serve(settings, announce)
