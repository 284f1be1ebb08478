"""Memory for rows, indexes, outputs and scratch space."""

import collections
import contextlib
import ctypes
import math
import mmap
import os
import sys
import weakref
from pathlib import Path

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.kernels.cpu.threads import thread_count

HUGE_PAGE = 2 << 20
_MOVE_BYTES = 8 * HUGE_PAGE
_SMALLEST_MAPPED, _SMALLEST_RECYCLED = 128 << 10, 1 << 20
CPU = torch.device("cpu")


def _map_pages(size: int, populate: bool = False) -> tuple[mmap.mmap, int]:
    """Returns a mapping, and the offset of its first whole page."""
    if size < HUGE_PAGE:
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0) * populate
        return mmap.mmap(-1, size, flags=flags), 0
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    prefer_huge_pages(mapping)
    return mapping, -torch.frombuffer(mapping, dtype=torch.uint8, count=1).data_ptr() % HUGE_PAGE


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    """Random rows miss the TLB on small pages. Not every system has large ones."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)


def give_back(mapping: mmap.mmap, start: int, size: int) -> None:
    """Frees pages that will not be read again. Only Linux takes `MADV_DONTNEED` to mean that."""
    if sys.platform != "win32":
        advice = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE
        mapping.madvise(advice, start, size)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    """`target` is contiguous. torch would use all its threads, even where kernels use one."""
    alike = source.is_cpu and source.dtype == target.dtype and source.is_contiguous()
    if alike and target.is_cpu and thread_count(source.numel()) == 1:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return target
    return target.copy_(source)


class Buffer:
    """A zeroed tensor. On the host, a large one takes memory only where it has been written.

    `populate` says that all of it will be, so that small pages need not fault in one by one.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device = CPU,
        populate: bool = False,
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._mapping: mmap.mmap | None = None
        # Buffers outlive the call that made them, which may have been in inference mode.
        with torch.inference_mode(False):
            if device != CPU or size < _SMALLEST_MAPPED or sys.platform == "win32":
                self.tensor: Tensor = torch.zeros(shape, dtype=dtype, device=device)
                return
            self._mapping, self._offset = _map_pages(size, populate)
            self.tensor = torch.frombuffer(
                self._mapping, dtype=dtype, count=math.prod(shape), offset=self._offset
            ).view(shape)

    def move_into(self, target: "Buffer", rows: int) -> None:
        """Copies the first rows and gives their pages back as it goes. This buffer is spent."""
        source = self.tensor[:rows].view(-1).view(torch.uint8)
        destination = target.tensor.view(-1).view(torch.uint8)[: source.numel()]
        if self._mapping is None:
            _copy(destination, source)
            return
        for start in range(0, source.numel(), _MOVE_BYTES):
            piece = source[start : start + _MOVE_BYTES]
            _copy(destination[start : start + _MOVE_BYTES], piece)
            give_back(self._mapping, self._offset + start, piece.numel())


class Recycler:
    """Makes tensors as `torch.empty` does, but reuses the memory of a large one that has died.

    malloc gives such blocks back to the system, and their page faults outlast the lookup itself.
    """

    def __init__(self, device: torch.device, most_spares: int | None = 2) -> None:
        self._device = device
        self._recycles = device.type == "cpu" and sys.platform != "win32"
        self._spare = collections.deque[tuple[mmap.mmap, int]](maxlen=most_spares)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_RECYCLED or not self._recycles:
            return torch.empty(shape, dtype=dtype, device=self._device)
        block = self._spare.pop() if self._spare else None
        if block is None or not size <= len(block[0]) - HUGE_PAGE <= 4 * size:
            block = _map_pages(max(size + size // 8, HUGE_PAGE))
        mapping, offset = block
        # The storage holds this view, which so outlives every tensor and array that shares it.
        view = memoryview(mapping)[offset : offset + size]
        weakref.finalize(view, self._spare.append, block).atexit = False
        # Not a view, which autograd would not let the caller change in place.
        return torch.frombuffer(view, dtype=dtype).resize_(shape)


def with_memory(tensor: Tensor) -> Tensor:
    """The tensor as contiguous values at an address, which is all that a kernel can read.

    Autograd's zero tensors, sparse tensors and wrapper subclasses have no such address.
    """
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).contiguous()
    if not tensor.data_ptr() and tensor.numel():
        tensor = tensor.clone()
        if not tensor.data_ptr():
            raise InputError(
                f"A {type(tensor).__name__} on {tensor.device} holds no values that the tables "
                "can read; give an ordinary tensor."
            )
    return tensor


def address_of(tensor: Tensor | None) -> int:
    """Kernels know an absent array by the address 0."""
    return 0 if tensor is None else tensor.data_ptr()


def copy_to(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy. One from the host to a GPU makes neither wait for the other."""
    if tensor.is_cpu and device.type == "cuda":
        staged = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=CPU, pin_memory=True)
        return staged.copy_(tensor).to(device, non_blocking=True)
    return _copy(torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device), tensor)


def on_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """As `Tensor.to`, but the host does not wait for a GPU to take it."""
    if tensor.is_cpu and device.type == "cuda":
        return copy_to(tensor, device, dtype)
    return tensor.to(device, dtype or tensor.dtype)


def device_memory(device: torch.device) -> float:
    """The bytes that tables on `device` cannot exceed."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # A container's own limit, if it has one.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
