"""Puts the stand-in in place: in torch, in new threads, in backward passes and in Triton."""

import contextlib
import functools
import threading
from unittest import mock

import torch
import torch.distributed as dist

from longtail.core.sizes import parse_bytes
from tests import interpreter
from tests.stand_in_gpu import cuda
from tests.stand_in_gpu.functions import Functions
from tests.stand_in_gpu.operators import Operators, tensors_in
from tests.stand_in_gpu.state import EITHER, HOST, State, caller, device_of, memory_of


class StandInGpu(State):
    """`count` GPUs of `memory` each.

    Attributes:
        waits: Those of the thread that entered it. Others' are in `background_waits`.
        collectives: The name of each, with "gloo" or "nccl".
        unordered_sums: The operators that added floats to one row by atomics, in any order.
    """

    def __init__(self, count=1, memory="16GB"):
        super().__init__(count, parse_bytes(memory))

    def __enter__(self):
        import torch._dynamo
        from triton.runtime.interpreter import GridExecutor

        self._stack = stack = contextlib.ExitStack()
        stack.enter_context(interpreter.hastened())
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda.replacements(self)))
        for owner, name, wrapper in (
            (threading.Thread, "_bootstrap_inner", self._in_thread),
            (torch.autograd, "_engine_run_backward", self._in_backward),
            (torch.Tensor, "record_stream", self._record_stream),
            (torch._C, "_from_dlpack", self._from_dlpack),
            (torch._C, "_group_tensors_by_device_and_dtype", self._group_tensors),
            (torch.Tensor, "_reduce_ex_internal", self._pickled),
            (torch.futures.Future, "__init__", lambda run, future, devices=None: run(future)),
            (GridExecutor, "__call__", self._launch),
            (dist, "init_process_group", self._init_process_group),
            (dist, "new_group", self._new_group),
            (dist, "get_backend", self._get_backend),
        ):
            stack.enter_context(mock.patch.object(owner, name, _around(wrapper, owner, name)))
        stack.enter_context(torch.serialization.safe_globals([_unpickled]))
        self.is_open, self.owner = True, threading.current_thread()
        stack.enter_context(Functions(self))
        stack.enter_context(Operators(self))
        return self

    def __exit__(self, *_):
        self.is_open = False
        self._stack.close()

    @contextlib.contextmanager
    def counting(self):
        """Gives a list, which at the end holds the waits that came inside."""
        first, waits = len(self.waits), []
        yield waits
        waits += self.waits[first:]

    def _in_thread(self, run, thread):
        # Not `with`, by which a mode also sets flags that all threads share.
        torch._C._push_on_torch_function_stack(Functions(self))
        torch._C._push_on_torch_dispatch_stack(Operators(self))
        try:
            run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            torch._C._pop_torch_function_stack()

    def _in_backward(self, run, *args, **kwargs):
        """`backward` is itself a call that the mode handles, and a mode is off inside those."""
        if self.thread.beside == HOST:
            self.thread.beside = EITHER
        with Functions(self):
            return run(*args, **kwargs)

    def _record_stream(self, _, tensor, stream):
        assert device_of(tensor) == stream.device

    def _from_dlpack(self, run, capsule):
        alias = run(capsule)
        with cuda.unobserved(), self.lock:
            start = alias.data_ptr()
            owners = [own for own in self.storages if 0 <= start - own.data_ptr() < own.nbytes()]
            if owners:
                alias.untyped_storage().stand_in = owners[0].stand_in
        return alias

    def _group_tensors(self, run, *args):
        """For torch's optimizers, whose parameters must here be on one device."""
        groups = run(*args).items()
        return {(device_of(own[0][0][0]), dtype): own for (_, dtype), own in groups}

    def _pickled(self, run, tensor, protocol):
        if (device := device_of(tensor)) == HOST:
            return run(tensor, protocol)
        return _unpickled, (tensor.detach().cpu(), device, tensor.requires_grad)

    def _launch(self, run, executor, *args, **kwargs):
        tensors, device = list(tensors_in(args, kwargs)), self.named()
        for tensor in tensors:
            memory = memory_of(tensor)
            if device_of(tensor) != device and not (
                memory and (memory.is_pinned or memory.is_guess)
            ):
                with torch._C.DisableTorchFunction():
                    if not tensor.data_ptr():
                        continue
                raise ValueError(
                    f"Pointer argument cannot be accessed from Triton on {device}: it is on "
                    f"{device_of(tensor)}, at {caller()}."
                )
        self.run_on(device, [own for own in tensors if device_of(own) != HOST], [])
        launch = functools.partial(run, executor, *args, **kwargs)
        if self.capture is not None:
            self.capture.append(launch)
        with cuda.unobserved():
            launch()

    def _init_process_group(self, run, backend=None, *args, device_id=None, **kwargs):
        run("gloo", *args, **kwargs)
        self.backends[dist.group.WORLD.group_name] = backend or "cpu:gloo,cuda:nccl"

    def _new_group(self, run, *args, backend=None, **kwargs):
        group = run(*args, backend="gloo", **kwargs)
        if isinstance(group, dist.ProcessGroup):
            self.backends[group.group_name] = backend or dist.get_backend()
        return group

    def _get_backend(self, run, group=None):
        return self.backends.get((group or dist.group.WORLD).group_name) or run(group)


def _unpickled(tensor, device, requires_grad):
    return tensor.to(device).requires_grad_(requires_grad)


def _around(wrapper, owner, name):
    original = getattr(owner, name)
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)
