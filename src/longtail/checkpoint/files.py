"""Single files of a checkpoint: written with a checksum, synced, and verified before use."""

import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from longtail.core.disk import sync, sync_and_close
from longtail.core.errors import StorageError
from longtail.core.tensor_files import laid_out

_BLOCK_BYTES = 1 << 20

Sync = Callable[[int], None]
"""Takes a file's descriptor, syncs it now or later, and closes it."""


@dataclass(frozen=True)
class File:
    name: str
    bytes: int
    crc32: int | None
    """`None` for an SSD engine's data files, which have checksums of their own."""


def damaged(path: Path, cause: str) -> StorageError:
    return StorageError(
        f"The checkpoint is damaged: {path} {cause}. Copy the checkpoint again, or load another."
    )


@contextmanager
def syncing_behind() -> Iterator[Sync]:
    """Lets the disk take one file while the next is prepared. All are synced by the end."""
    waiting: list[Future[None]] = []

    def sync_later(descriptor: int) -> None:
        try:
            waiting.append(thread.submit(sync_and_close, descriptor))
        except RuntimeError:  # An `atexit` handler may save, and can start no thread.
            sync_and_close(descriptor)
        if len(waiting) > 1:
            waiting.pop(0).result()

    with ThreadPoolExecutor(1, "longtail-sync") as thread:
        yield sync_later
        for last in waiting:
            last.result()


def write(path: Path, blocks: Iterable[bytes | memoryview], finish: Sync = sync_and_close) -> File:
    checksum = 0
    with path.open("xb") as file:
        for block in blocks:
            checksum = zlib.crc32(block, checksum)
            file.write(block)
        file.flush()
        finish(os.dup(file.fileno()))
        return File(path.name, file.tell(), checksum)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], finish: Sync = sync_and_close) -> File:
    header, spans = laid_out({name: (own.dtype, own.shape) for name, own in tensors.items()})
    data = (raw_bytes(tensors[name]).numpy().data for name in spans)
    return write(path, itertools.chain([header], data), finish)


def raw_bytes(tensor: Tensor) -> Tensor:
    """The tensor's elements in row-major order, as bytes on the CPU."""
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    # A tensor of one element or none counts as contiguous whatever its strides.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors may be mapped from the file: copy any that must outlive the load."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise damaged(path, f"is not a safetensors file ({error})") from error


def adopt(path: Path, has_own_checksums: bool) -> File:
    """Syncs and describes a file that an SSD engine wrote."""
    sync(path)
    return File(path.name, path.stat().st_size, None if has_own_checksums else _checksum(path))


def verify(folder: Path, file: File) -> None:
    path = folder / file.name
    if not path.is_file():
        raise damaged(path, "is missing")
    if (size := path.stat().st_size) != file.bytes:
        raise damaged(path, f"has {size:,} bytes, not {file.bytes:,}")
    if file.crc32 is not None and _checksum(path) != file.crc32:
        raise damaged(path, "does not match its checksum")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
