"""What `longtail serve` is told."""

from dataclasses import dataclass, field
from pathlib import Path

TOKEN_VARIABLE = "LONGTAIL_TOKEN"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    folder: Path
    model: str | None = None
    join: tuple[str, ...] = ()
    device: str = "cpu"
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    token: str | None = field(default=None, repr=False)
    max_body: int = 4 << 20  # bytes
    max_rows: int = 10_000
    max_k: int = 1000
    max_queue: int = 64  # requests that one worker has read and not yet answered
