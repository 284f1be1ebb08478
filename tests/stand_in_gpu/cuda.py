"""What stands for `torch.cuda`: devices, streams, events and graphs."""

import contextlib
import functools
from collections import Counter
from types import SimpleNamespace

import torch


@contextlib.contextmanager
def unobserved():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


class Stream:
    def __init__(self, state, device=None, priority=0):
        self._state, self.device = state, state.named(device)
        self.seen = Counter()
        """For each stream, the time up to which its work comes before this one's next."""

    def wait_stream(self, other):
        with self._state.lock:
            self.seen |= other.seen

    wait_event = wait_stream

    def record_event(self, event=None):
        event = event or Event(self._state)
        event.record(self)
        return event

    def synchronize(self):
        self._state.wait("synchronize", self.seen)


class Event:
    def __init__(self, state, **_):
        self._state, self.seen = state, Counter()

    def record(self, stream=None):
        with self._state.lock:
            self.seen = (stream or self._state.stream()).seen.copy()

    def wait(self, stream=None):
        (stream or self._state.stream()).wait_event(self)

    def synchronize(self):
        self._state.wait("event", self.seen)

    def query(self):
        """The GPU is as far behind as it can be."""
        return self.seen <= self._state.seen


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        self._state.run_on(None, [], [])
        self._state.replays += 1
        with unobserved():
            for call in self.calls:
                call()


def replacements(state):
    """By their names in `torch.cuda`."""

    def set_device(device):
        state.thread.index = state.named(device).index

    @contextlib.contextmanager
    def on_device(device):
        before = state.thread.index
        if state.named(device).type == "cuda":
            set_device(device)
        try:
            yield
        finally:
            state.thread.index = before

    @contextlib.contextmanager
    def on_stream(stream):
        before, state.thread.streams[stream.device] = state.stream(stream.device), stream
        try:
            with on_device(stream.device):
                yield
        finally:
            state.thread.streams[stream.device] = before

    def synchronize(device=None):
        own = (each.seen for each in streams if each.device == state.named(device))
        state.wait("synchronize", functools.reduce(Counter.__or__, own))

    def new_stream(*args, **kwargs):
        streams.append(Stream(state, *args, **kwargs))
        return streams[-1]

    @contextlib.contextmanager
    def capture(graph, stream=None, **_):
        """A real capture runs nothing. This one needs results, so it undoes them afterwards."""
        synchronize()
        with unobserved():
            before = [(storage, storage.clone()) for storage in list(state.storages)]
        with on_stream(stream or new_stream()):
            state.capture = graph.calls
            try:
                yield
            finally:
                state.capture = None
                state.seen |= state.stream().seen
                with unobserved():
                    for storage, values in before:
                        storage.copy_(values)

    def allocated(device=None):
        return state.memory - state.free(state.named(device))

    streams = []
    state.default_streams = {own.device: own for own in map(new_stream, range(state.count))}
    return {
        "is_available": lambda: state.count > 0,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: state.count,
        "current_device": lambda: state.thread.index,
        "set_device": set_device,
        "device": on_device,
        "get_device_name": lambda device=None: "stand-in",
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=state.memory),
        "mem_get_info": lambda device=None: (state.free(state.named(device)), state.memory),
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "set_sync_debug_mode": functools.partial(setattr, state, "sync_debug_mode"),
        "empty_cache": lambda: None,
        "Stream": new_stream,
        "Event": functools.partial(Event, state),
        "stream": on_stream,
        "current_stream": state.stream,
        "default_stream": lambda device=None: state.default_streams[state.named(device)],
        "synchronize": synchronize,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"_state": state}),
        "graph": capture,
        "is_current_stream_capturing": lambda: state.capture is not None,
        "default_generators": (torch.default_generator,) * state.count,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda own, device=None: torch.set_rng_state(own),
        "manual_seed_all": lambda seed: None,
    }
