"""torch's operators: which may mix devices, which make the host wait, and where results lie."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in_gpu.state import HOST, caller, device_of, memory_of, storage_of

# The host needs a value, or the shape of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "_coalesce"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# They take only a shape or a dtype from their tensor.
_BLIND = {"empty_like", "zeros_like", "ones_like", "full_like"}
_BLIND |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}


def tensors_in(*items):
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            if (item and not isinstance(item[0], int | float)) or len(item) < 32:
                yield from tensors_in(*item)
        elif isinstance(item, dict):
            yield from tensors_in(*item.values())


@functools.cache
def _written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [(at, own.name) for at, own in arguments if own.alias_info and own.alias_info.is_write]


def _is_guess(tensor):
    return bool((memory := memory_of(tensor)) and memory.is_guess)


class Operators(TorchDispatchMode):
    def __init__(self, state):
        super().__init__()
        self._state = state

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():
            name = func.overloadpacket.__name__
            if not self._state.is_open or func.is_view or func.namespace == "profiler":
                return func(*args, **kwargs)
            if func.namespace == "c10d":
                return self._collective(func, name, args, kwargs)
            is_copy = name == "copy_" and not any(map(_is_guess, args[:2]))
            if is_copy and device_of(args[0]) != device_of(args[1]):
                return self._copy(*args, **kwargs)
            return self._compute(func, name, args, kwargs)

    def _compute(self, func, name, args, kwargs):
        state, inputs = self._state, list(tensors_in(args, kwargs))
        given = dict(enumerate(args)) | kwargs
        places = _written_arguments(func)
        written = list(tensors_in([given.get(at, given.get(key)) for at, key in places]))
        asked = state.thread.asked
        device, is_guess = (asked[0], False) if asked else self._device(name, args, inputs, written)
        reads = [] if name in _BLIND else inputs
        if device == HOST:
            state.run_on_host(reads, written)
        elif not is_guess and (kind := _wait_in(name, args, kwargs)):
            state.wait_for(kind, device)
        elif name.startswith("index_add") and len(args[2].unique()) < len(args[2]):
            state.unordered_sums.append(f"{name} at {caller()}")

        result = func(*args, **kwargs)
        known = [storage_of(own) for own in inputs]
        fresh = [own for own in tensors_in(result) if not any(storage_of(own) is s for s in known)]
        for tensor in fresh + [own for own in written if _is_guess(own)]:
            if device != HOST or (asked and asked[1]) or is_guess or memory_of(tensor):
                state.place(tensor, device, is_pinned=bool(asked and asked[1]), is_guess=is_guess)
        if device != HOST:
            state.run_on(device, reads, written + ([] if "empty" in name else fresh))
            if state.capture is not None and "empty" not in name:
                state.capture.append(_recorded(func, args, kwargs, result, fresh))
        return result

    def _device(self, name, args, inputs, written):
        """Where an operator runs, and whether that is a guess."""
        if not inputs:
            beside = self._state.thread.beside
            return self._state.named(beside), beside != HOST
        if name == "set_":
            return device_of(inputs[-1]), _is_guess(inputs[-1])
        indexes = list(tensors_in(args[1])) if name in _INDEXING else []
        firm = [own for own in inputs if not _is_guess(own)]
        devices = {
            device_of(own)
            for own in firm
            if device_of(own) != HOST
            or any(own is other for other in written)
            or (own.ndim and not any(own is other for other in indexes))
        }
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got "
                f"{' and '.join(sorted(map(str, devices)))}, at {caller()}."
            )
        if devices:
            return devices.pop(), False
        return next(((device_of(own), True) for own in inputs if _is_guess(own)), (HOST, False))

    def _copy(self, target, source, non_blocking=False):
        state, to_host = self._state, device_of(target) == HOST
        on_host, device = (target, device_of(source)) if to_host else (source, device_of(target))
        state.refuse_in_capture("a copy between devices")
        moment = state.run_on(device, [source], [target])
        if device_of(on_host) == HOST and target.numel():
            memory, kind = memory_of(on_host), "copy to the host" if to_host else "copy to the GPU"
            if not non_blocking:
                state.wait_for(f"blocking {kind}", device)
            elif not (memory and memory.is_pinned and on_host.is_contiguous()):
                state.wait_for(f"pageable {kind}", device)
            elif not to_host:
                memory.sent = moment
        return target.copy_(source)

    def _collective(self, func, name, args, kwargs):
        """gloo carries them all. `collectives` says which backend would have."""
        state, inputs = self._state, [own for own in tensors_in(args) if not _is_guess(own)]
        boxed = next(own for own in args if isinstance(own, torch.ScriptObject))
        backend = state.backends.get(dist.ProcessGroup.unbox(boxed).group_name, "gloo")
        devices = set(map(device_of, inputs)) or {state.named() if "nccl" in backend else HOST}
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on several devices, at {caller()}.")
        if (device := devices.pop()) == HOST:
            if "gloo" not in backend:
                raise RuntimeError("No backend type associated with device type cpu")
            state.run_on_host(inputs)
        else:
            state.run_on(device, inputs, [])
            if "nccl" not in backend:
                state.wait_for(f"{name} through the host", device)
        state.collectives.append((name, "nccl" if device != HOST and "nccl" in backend else "gloo"))
        return func(*args, **kwargs)


def _wait_in(name, args, kwargs):
    if name in _WAITING:
        return "item" if name == "_local_scalar_dense" else name
    if name == "repeat_interleave" and kwargs.get("output_size") is None:
        return name
    if name == "segment_reduce" and kwargs.get("lengths") is not None and not kwargs.get("unsafe"):
        return name
    if name in _INDEXING:
        indexes, values = list(tensors_in(args[1])), args[2:3]
        is_masked = any(own.dtype in (torch.bool, torch.uint8) for own in indexes)
        has_host_value = any(device_of(own) == HOST for own in values)
        if is_masked and has_host_value and len(indexes) == 1 and device_of(indexes[0]) != HOST:
            return None  # torch makes a masked_fill_ of it.
        if is_masked:
            return "boolean index"
        if has_host_value or any(device_of(own) == HOST for own in indexes):
            return "blocking copy to the GPU, to index"
    return None


def _recorded(func, args, kwargs, result, fresh):
    """A replay finds the host's values as they were, and writes where the capture did."""

    def frozen(item):
        if isinstance(item, list | tuple):
            return type(item)(map(frozen, item))
        if not isinstance(item, Tensor):
            return item
        return item.detach().clone() if device_of(item) == HOST else item.data

    args, kwargs = frozen(args), {key: frozen(own) for key, own in kwargs.items()}
    targets = [own.data if any(own is new for new in fresh) else None for own in tensors_in(result)]

    def replay():
        for target, value in zip(targets, tensors_in(func(*args, **kwargs)), strict=True):
            if target is not None:
                target.copy_(value)

    return replay
