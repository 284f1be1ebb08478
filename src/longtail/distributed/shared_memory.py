"""An all-to-all among the ranks of one host, through shared memory.

gloo would go through TCP on threads of its own. Where every core has a rank, those wait for a time
slice, and even the smallest message takes up to 4 ms.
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
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from longtail.core.team import Team

SWITCH = "LONGTAIL_SHARED_MEMORY"
# Where a rank's part starts in the sender's buffer, and its bytes.
_NOTICE = struct.Struct("qq")
_CREDENTIALS = struct.Struct("iII")


class _Transfer(NamedTuple):
    target: Tensor
    starts: Sequence[int]
    """In bytes, for each sender, and then the end."""


class SharedMemory:
    """A rank copies its message into a buffer that the others map, and tells them by a socket.

    The sockets order the memory's reads and writes, and close when a rank dies. A rank finishes
    one transfer before it starts the next, so two buffers that take turns are never overwritten.
    """

    def __init__(
        self, rank: int, sockets: dict[int, socket.socket], opened: contextlib.ExitStack
    ) -> None:
        self._rank, self._sockets, self._turn = rank, sockets, 0
        self._buffers: dict[tuple[int, int], Tensor] = {}
        """By their owner and turn."""
        self._unfinished: _Transfer | None = None
        self._close = weakref.finalize(self, opened.close)

    def start(
        self, target: Tensor, source: Tensor, sizes_in: Sequence[int], sizes_out: Sequence[int]
    ) -> None:
        """Both tensors are contiguous. Sizes count their elements, for each rank in turn."""
        self.finish()
        rank, self._turn = self._rank, 1 - self._turn
        starts_in, starts = (
            [0, *itertools.accumulate(size * source.itemsize for size in sizes)]
            for sizes in (sizes_in, sizes_out)
        )
        own, after, origin = starts[rank], starts[rank + 1], source.data_ptr()
        with contextlib.ExitStack() as files:
            new_files = []
            if len(self._buffers.get((rank, self._turn), ())) <= source.nbytes:
                new_files.append(file := os.memfd_create("longtail"))
                files.callback(os.close, file)
                os.ftruncate(file, 2 * source.nbytes + mmap.PAGESIZE)
                self._map(rank, file)
            buffer = self._buffers[rank, self._turn].data_ptr()
            ctypes.memmove(buffer, origin, own)
            ctypes.memmove(buffer + after, origin + after, source.nbytes - after)
            for peer, connection in self._sockets.items():
                notice = _NOTICE.pack(starts[peer], starts[peer + 1] - starts[peer])
                with contextlib.suppress(ConnectionError):  # `finish` reports a rank that has gone.
                    socket.send_fds(connection, [notice], new_files)
        ctypes.memmove(target.data_ptr() + starts_in[rank], origin + own, after - own)
        self._unfinished = _Transfer(target, starts_in)

    def finish(self, target: Tensor | None = None) -> None:
        """Waits for the transfer that is under way; with `target`, only if it is that one."""
        transfer = self._unfinished
        if transfer is None or not (target is None or target is transfer.target):
            return
        try:
            for peer in self._sockets:
                self._receive(peer, transfer)
        except BaseException:
            self._close()  # Half a transfer cannot be taken up again, and the others must not wait.
            raise
        self._unfinished = None

    def _receive(self, peer: int, transfer: _Transfer) -> None:
        notice, files, _, _ = socket.recv_fds(self._sockets[peer], _NOTICE.size, 1)
        for file in files:
            self._map(peer, file)
            os.close(file)
        if not notice:
            raise ConnectionError(f"rank {peer} has gone")
        start, size = _NOTICE.unpack(notice)
        buffer, (first, stop) = self._buffers[peer, self._turn], transfer.starts[peer : peer + 2]
        if size != stop - first or start + size > len(buffer):
            raise ConnectionError(f"rank {peer} sent {size} bytes, not {stop - first}")
        ctypes.memmove(transfer.target.data_ptr() + first, buffer.data_ptr() + start, size)

    def _map(self, owner: int, file: int) -> None:
        self._buffers[owner, self._turn] = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)


def shared_memory_of(team: Team, timeout: float | None) -> SharedMemory | None:
    """Collective. `None` unless every rank reaches every other, as on one Linux host."""
    is_wanted = hasattr(os, "memfd_create") and os.environ.get(SWITCH) != "0"
    # An abstract address is known to one network namespace alone, and leaves no file behind.
    addresses = team.gather(f"\0longtail-{secrets.token_hex(16)}" if is_wanted else "")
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
            if not all(team.gather(is_done)):
                return None
        return SharedMemory(team.rank, sockets, opened.pop_all())
