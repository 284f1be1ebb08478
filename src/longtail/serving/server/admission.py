"""Which requests are read at all: the token, and the limits on bodies and on waiting."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request

from longtail.serving.server.bodies import Refusal
from longtail.serving.server.settings import ServerSettings

SECONDS_FOR_A_BODY = 10.0
_MOST_SECONDS_OF_QUICK_WORK, _MOST_BYTES_OF_A_QUICK_BODY = 0.005, 256 << 10

Result = TypeVar("Result")


class Admission:
    """For one worker's event loop, so its counts need no lock."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._token = _digest(settings.token.encode()) if settings.token else None
        # Off the loop, which must stay free to refuse. More threads would only share the GIL.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="longtail-scoring")
        self.waiting = self._arriving_bytes = 0
        self._was_quick = False

    def check_token(self, request: Request) -> None:
        if self._token is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        fits = hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._token)
        if not (fits and scheme.lower() == "bearer"):
            raise Refusal(401, "Send the server's token, as `Authorization: Bearer TOKEN`.")

    async def body(self, request: Request) -> bytes:
        """A slow sender holds only its bytes, and no place in the queue."""
        self._check_size(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "Content-Encoding is not supported. Send the body uncompressed.")
        self._check_room()
        parts, size = [], 0
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                while (message := await request.receive())["type"] == "http.request":
                    parts.append(part := message.get("body", b""))
                    size, self._arriving_bytes = size + len(part), self._arriving_bytes + len(part)
                    self._check_size(size)
                    if not message.get("more_body"):
                        return b"".join(parts)
                    self._check_room()
        except TimeoutError:
            raise Refusal(408, f"The body took over {SECONDS_FOR_A_BODY:g} seconds.") from None
        finally:
            self._arriving_bytes -= size
        raise Refusal(400, "The connection closed before the body ended.")

    async def in_turn(self, work: Callable[[], Result], body_bytes: int) -> Result:
        """A lone request that should be quick is answered here, as waking a thread takes longer."""
        self._check_room()
        self.waiting += 1
        try:
            await asyncio.sleep(0)  # so that those which came with it are counted
            if self.waiting == 1 and self._was_quick and body_bytes <= _MOST_BYTES_OF_A_QUICK_BODY:
                return self._timed(work)
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._timed, work)
        finally:
            self.waiting -= 1

    def _timed(self, work: Callable[[], Result]) -> Result:
        started, result = time.perf_counter(), work()
        self._was_quick = time.perf_counter() - started <= _MOST_SECONDS_OF_QUICK_WORK
        return result

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_body):
            raise Refusal(413, f"The body is over the limit of {most:,} bytes. Send fewer rows.")

    def _check_room(self) -> None:
        places = self._settings.max_queue
        if self.waiting >= places or self._arriving_bytes > places * self._settings.max_body:
            raise Refusal(503, "The server is busy. Try again shortly.")


def _digest(token: bytes) -> bytes:
    """Of one length, so that not even a token's length shows in the time taken."""
    return hashlib.sha256(token).digest()
