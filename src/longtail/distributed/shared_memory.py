"""An all-to-all among the ranks of one host, through shared memory.

gloo would copy each message through TCP, on threads that compete with the ranks for the cores.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import secrets
import socket
import struct
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import torch
from torch import Tensor

from longtail.core.team import Team

SWITCH = "LONGTAIL_SHARED_MEMORY"
# Which of the sender's buffers has a rank's part, where that starts, and its bytes.
_NOTICE = struct.Struct("qqq")
_CREDENTIALS = struct.Struct("iII")


@dataclass(slots=True)
class Delivery:
    sizes: Sequence[int]
    """The bytes from each rank."""
    parts: list[Tensor]
    """Once it is finished, those bytes where they lie. They last until this rank sends again."""
    target: Tensor | None
    """Gets a copy of them."""


class SharedMemory:
    """A rank puts its message in a buffer that the others map, and tells them by a socket.

    The sockets order the memory's reads and writes, and close when a rank dies. A rank finishes
    one delivery before it starts the next, so two buffers that take turns are never overwritten
    too soon. One pair is for copies of messages, and one for those that are written in place.
    """

    def __init__(
        self, rank: int, sockets: dict[int, socket.socket], opened: contextlib.ExitStack
    ) -> None:
        self._rank, self._sockets = rank, sockets
        self._for_copy, self._for_stage = 0, 2
        self._buffers: dict[tuple[int, int], Tensor] = {}
        """By their owner and number."""
        self._unshared: dict[int, BinaryIO] = {}
        """The files of this rank's buffers that the others have yet to map."""
        self._unfinished: Delivery | None = None
        weakref.finalize(self, opened.close)
        opened.callback(_close_all, self._unshared)

    def stage(self, size: int) -> Tensor:
        """Room for a message of `size` bytes, which `start` then need not copy."""
        self.finish()
        with self._hanging_up_on_failure():
            return self._buffer(self._for_stage, size)[:size]

    def start(
        self,
        source: Tensor,
        sizes_out: Sequence[int],
        sizes_in: Sequence[int],
        target: Tensor | None,
    ) -> Delivery:
        """Both tensors are contiguous. Sizes count their elements, for each rank in turn."""
        self.finish()
        starts = [0, *itertools.accumulate(size * source.itemsize for size in sizes_out)]
        own, after = starts[self._rank : self._rank + 2]
        delivery = Delivery([size * source.itemsize for size in sizes_in], [], target)
        with self._hanging_up_on_failure():
            number = self._buffer_with(source, own, after)
            self._notify(number, starts)
        self._unfinished = delivery
        own_bytes = source.view(torch.uint8) if after > own else self._buffers[self._rank, number]
        self._deliver(delivery, self._rank, own_bytes, own)
        return delivery

    def finish(self, wanted: Delivery | None = None) -> None:
        """Waits for the delivery that is under way, unless another is `wanted`."""
        if (delivery := self._unfinished) is None or not (wanted is None or wanted is delivery):
            return
        with self._hanging_up_on_failure():
            for peer in sorted(self._sockets):
                self._receive(peer, delivery)
        self._unfinished = None

    @contextlib.contextmanager
    def _hanging_up_on_failure(self) -> Iterator[None]:
        """Half a delivery cannot be taken up again, and the others must not wait for it."""
        try:
            yield
        except BaseException:
            for connection in self._sockets.values():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # A forked loader may hold it open.
                connection.close()
            raise

    def _buffer_with(self, source: Tensor, own: int, after: int) -> int:
        """The number of one that has the message, but perhaps not this rank's own bytes of it."""
        origin, staged = source.data_ptr(), self._buffers.get((self._rank, self._for_stage))
        if staged is not None and staged.data_ptr() == origin:
            number, self._for_stage = self._for_stage, self._for_stage ^ 1
            return number
        number, self._for_copy = self._for_copy, self._for_copy ^ 1
        copy = self._buffer(number, source.nbytes).data_ptr()
        ctypes.memmove(copy, origin, own)
        ctypes.memmove(copy + after, origin + after, source.nbytes - after)
        return number

    def _notify(self, number: int, starts: Sequence[int]) -> None:
        with self._unshared.pop(number, contextlib.nullcontext()) as file:
            for peer, connection in self._sockets.items():
                notice = _NOTICE.pack(number, starts[peer], starts[peer + 1] - starts[peer])
                with contextlib.suppress(ConnectionError):  # `finish` reports a rank that has gone.
                    socket.send_fds(connection, [notice], [file.fileno()] if file else [])

    def _receive(self, peer: int, delivery: Delivery) -> None:
        notice, files, flags, _ = socket.recv_fds(self._sockets[peer], _NOTICE.size, 1)
        if not notice:
            raise ConnectionError(f"rank {peer} has gone")
        if flags & socket.MSG_CTRUNC:  # The buffer that it replaces would give an old message.
            raise OSError("this rank has too many open files; raise `ulimit -n`")
        number, start, size = _NOTICE.unpack(notice)
        for file in files:
            with os.fdopen(file, "r+b", 0):
                self._buffers[peer, number] = _mapped(file)
        buffer = self._buffers.get((peer, number))
        if buffer is None or size != delivery.sizes[peer] or start + size > buffer.numel():
            raise ConnectionError(f"rank {peer}'s message is not the one that was awaited")
        self._deliver(delivery, peer, buffer, start)

    @staticmethod
    def _deliver(delivery: Delivery, sender: int, buffer: Tensor, start: int) -> None:
        size = delivery.sizes[sender]
        if delivery.target is None:
            delivery.parts.insert(sender, buffer[start : start + size])
        else:
            place = delivery.target.data_ptr() + sum(delivery.sizes[:sender])
            ctypes.memmove(place, buffer.data_ptr() + start, size)

    def _buffer(self, number: int, size: int) -> Tensor:
        """Pages take memory only once they are written, so it has room to grow."""
        if (buffer := self._buffers.get((self._rank, number))) is None or buffer.numel() < size:
            if outgrown := self._unshared.get(number):
                outgrown.close()
            file = self._unshared[number] = os.fdopen(os.memfd_create("longtail"), "r+b", 0)
            file.truncate(2 * size + mmap.PAGESIZE)
            buffer = self._buffers[self._rank, number] = _mapped(file.fileno())
        return buffer


def _mapped(file: int) -> Tensor:
    with torch.inference_mode(False):  # It outlives the call that made it.
        return torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)


def _close_all(files: dict[int, BinaryIO]) -> None:
    for file in files.values():
        file.close()


def shared_memory_of(team: Team, timeout: float | None) -> SharedMemory | None:
    """Collective. `None` unless every rank reaches every other, as on one Linux host."""
    is_wanted = hasattr(os, "memfd_create") and os.environ.get(SWITCH) != "0"
    # Every rank may send a file to every other at once, and Linux counts them all against one.
    is_wanted = is_wanted and team.size**2 <= os.sysconf("SC_OPEN_MAX")
    # An abstract address is known to one network namespace alone, and leaves no file behind.
    address = f"\0longtail-{secrets.token_hex(16)}" if is_wanted else ""
    addresses = team.exchange([address] * team.size)
    if not all(addresses):
        return None
    with contextlib.ExitStack() as opened:

        def new_socket() -> socket.socket:
            own = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            own.settimeout(timeout)
            return own

        def listen() -> None:
            os.close(os.memfd_create("longtail"))  # A sandbox may forbid it.
            sockets[team.rank] = new_socket()
            sockets[team.rank].bind(addresses[team.rank])
            sockets[team.rank].listen(team.size)

        def call() -> None:
            for peer in range(team.rank):
                sockets[peer] = new_socket()
                sockets[peer].connect(addresses[peer])
                sockets[peer].send(str(team.rank).encode())

        def answer() -> None:
            listener = sockets.pop(team.rank)
            for _ in range(team.rank + 1, team.size):
                caller = opened.enter_context(listener.accept()[0])
                caller.settimeout(timeout)
                who = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(who)[1] != os.geteuid():
                    raise PermissionError("Buffers are shared with this user's processes alone.")
                sockets[int(caller.recv(_NOTICE.size))] = caller
            listener.close()

        sockets: dict[int, socket.socket] = {}
        for stage in (listen, call, answer):
            is_done = False
            with contextlib.suppress(OSError):
                stage()
                is_done = True
            if not all(team.exchange([is_done] * team.size)):
                return None
        return SharedMemory(team.rank, sockets, opened.pop_all())
