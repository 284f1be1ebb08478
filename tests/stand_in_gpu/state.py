"""Where each storage lies, what each stream has seen, and the waits so far."""

import sys
import threading
import warnings
import weakref
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

HOST = torch.device("cpu")
EITHER = torch.device("cpu", 0)
"""As `beside`: in a backward pass from the host, which may lead to a GPU."""
_SYNCHRONIZING = "called a synchronizing CUDA operation"
_NOT_A_PLACE = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parent),
    sys.base_prefix + "/lib",
)


class Wait(NamedTuple):
    kind: str
    place: str
    """The nearest caller outside torch, as `folder/file.py:line function`."""

    def __repr__(self):
        return f"{self.kind} at {self.place}"


class Memory:
    """What is known of a storage. One that has none is pageable host memory."""

    def __init__(self, device, is_pinned=False, is_guess=False):
        self.device, self.is_pinned = device, is_pinned
        self.is_guess = is_guess
        """torch's C++ made it "beside" another tensor, so it goes with whatever it meets."""
        self.written = self.sent = None
        """The stream and its time, for the last write by a GPU and the last copy to one."""


def memory_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(storage_of(tensor), "stand_in", None)


def storage_of(tensor):
    if tensor.is_nested and tensor.layout == torch.jagged:
        tensor = tensor._values
    elif tensor.is_sparse:
        with torch._C._DisableTorchDispatch():
            tensor = tensor._values()
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def device_of(tensor):
    return memory.device if (memory := memory_of(tensor)) else HOST


def caller():
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((*_NOT_A_PLACE, "<")):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    return f"{file}:{frame.f_lineno} {frame.f_code.co_name}"


class PerThread(threading.local):
    index = 0
    """Of the current device."""
    beside = None
    """The device of the arguments of the call in progress."""
    asked = None
    """The device that a factory was given, and whether it pins."""

    def __init__(self):
        self.streams = {}


class State:
    def __init__(self, count, memory):
        self.count, self.memory = count, memory
        self.waits, self.background_waits, self.collectives = [], [], []
        self.unordered_sums = []
        self.is_open, self.owner, self.thread = False, None, PerThread()
        self.storages = weakref.WeakSet()
        """Those on a GPU or pinned."""
        self.seen = Counter()
        """For each stream, the time up to which the host knows that it has run."""
        self.default_streams, self.backends = {}, {}
        self.sync_debug_mode = "default"
        self.replays, self.capture = 0, None
        """The calls of the graph that is being captured."""
        self.lock = threading.RLock()

    def named(self, device=None):
        """With its index."""
        device = torch.device("cuda", device) if isinstance(device, int) else device
        device = torch.device(device or "cuda")
        if device.type != "cuda":
            return HOST if device.type == "cpu" else device
        index = self.thread.index if device.index is None else device.index
        if index >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def stream(self, device=None):
        device = self.named(device)
        return self.thread.streams.get(device) or self.default_streams[device]

    def place(self, tensor, device, **details):
        with torch._C.DisableTorchFunction():
            storage = storage_of(tensor)
        if storage is None:
            return tensor
        is_large = device != HOST and storage.nbytes() > self.memory >> 10  # Adding up takes time.
        if is_large and storage not in self.storages and storage.nbytes() > self.free(device):
            raise torch.OutOfMemoryError(f"CUDA out of memory: {storage.nbytes()} bytes.")
        storage.stand_in = Memory(device, **details)
        with self.lock:
            self.storages.add(storage)
        return tensor

    def free(self, device):
        with self.lock:
            own = [each for each in self.storages if each.stand_in.device == device]
        return self.memory - sum(each.nbytes() for each in own)

    def wait(self, kind, seen):
        """The host waits until the streams have reached the times in `seen`."""
        self.refuse_in_capture(kind)
        if self.sync_debug_mode == "error":
            raise RuntimeError(_SYNCHRONIZING)
        if self.sync_debug_mode == "warn" and kind != "event":
            warnings.warn(_SYNCHRONIZING, stacklevel=1)
        is_own = threading.current_thread() is self.owner
        (self.waits if is_own else self.background_waits).append(Wait(kind, caller()))
        with self.lock:
            self.seen |= seen

    def wait_for(self, kind, device):
        self.wait(kind, self.stream(device).seen)

    def refuse_in_capture(self, what):
        if self.capture is not None and threading.current_thread() is self.owner:
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")

    def run_on(self, device, reads, writes):
        """Queues work on the device's current stream. Returns the stream and its time."""
        with self.lock:
            stream = self.stream(device)
            stream.seen |= self.seen
            for memory in filter(None, map(memory_of, (*reads, *writes))):
                _require_order(memory.written, stream.seen, "another stream uses it")
            stream.seen[stream] += 1
            for memory in filter(None, map(memory_of, writes)):
                memory.written = stream, stream.seen[stream]
            return stream, stream.seen[stream]

    def run_on_host(self, reads, writes=()):
        for memory in filter(None, map(memory_of, (*reads, *writes))):
            _require_order(memory.written, self.seen, "the host uses it")
        for memory in filter(None, map(memory_of, writes)):
            _require_order(memory.sent, self.seen, "the host changes it")


def _require_order(earlier, seen, later):
    if earlier is not None and seen[earlier[0]] < earlier[1]:
        raise RuntimeError(f"A race: a stream may still be at work on a tensor when {later}.")
