"""torch's Python functions: what a tensor says of its device, and how it gets to another."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.stand_in_gpu.operators import tensors_in
from tests.stand_in_gpu.state import HOST, caller, device_of, memory_of

_ANSWERS = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda device: True,
    Tensor.is_cpu.__get__: lambda device: False,
    Tensor.get_device: lambda device: device.index,
    Tensor.is_shared: lambda device: True,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# Code that hands addresses to the CPU's kernels.
_READS_ADDRESSES = "cpu/", "stores/", "runs/", "serving/"


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, functions, device, dtype, non_blocking):
        ctx.back = functions, device_of(tensor), tensor.dtype, False
        pins = device == HOST and non_blocking
        with torch._C.DisableTorchFunction():  # In a backward pass, the mode is on.
            empty = functions.made(torch.empty_like, (tensor,), {"dtype": dtype}, device, pins)
            return empty.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _Moved.apply(grad, *ctx.back), None, None, None, None


class Functions(TorchFunctionMode):
    def __init__(self, state):
        super().__init__()
        self._state = state

    def __torch_function__(self, func, types, args=(), kwargs=None):
        state, kwargs = self._state, kwargs or {}
        if not state.is_open or func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func in _ANSWERS:
            device = device_of(args[0])
            return func(*args) if device == HOST else _ANSWERS[func](device)
        if any(_answers_itself(kind) for kind in types):
            return NotImplemented
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args)
        if getattr(Tensor, name, None) is func and (own := getattr(self, f"on_{name}", None)):
            return own(*args, **kwargs)
        places = (own for own in map(device_of, tensors_in(args, kwargs)) if own != HOST)
        beside, asked = next(places, HOST), kwargs.get("device")
        if asked is None and func in _device._device_constructors():
            asked = _device.CURRENT_DEVICE
        device = beside if asked is None else state.named(asked)
        if func in _FROM_DATA:
            return self._from_data(func, args, kwargs, device)
        if (asked is not None or kwargs.get("pin_memory")) and device.type != "meta":
            return self.made(func, args, kwargs, device, kwargs.get("pin_memory", False))
        # An index or a value that comes as a Python object is made on the host.
        return self._beside(HOST if name.endswith("etitem__") else beside, func, args, kwargs)

    def made(self, factory, args, kwargs, device, is_pinned):
        kwargs = {key: own for key, own in kwargs.items() if key != "pin_memory"}
        thread = self._state.thread
        thread.asked = device, is_pinned
        try:
            return self._beside(HOST, factory, args, kwargs | {"device": HOST})
        finally:
            thread.asked = None

    def _beside(self, device, func, args, kwargs):
        thread = self._state.thread
        before, thread.beside = thread.beside, device
        try:
            return func(*args, **kwargs)
        finally:
            thread.beside = before

    def _from_data(self, func, args, kwargs, device):
        data, pins = args[func is Tensor.new_tensor], kwargs.get("pin_memory")
        if device.type == "meta":
            return func(*args, **kwargs)
        if isinstance(data, Tensor):
            data = data if func in (torch.as_tensor, torch.asarray) else data.detach().clone()
            return self.on_to(data, device, kwargs.get("dtype") or data.dtype)
        learns = kwargs.get("requires_grad", False)
        kwargs = {key: own for key, own in kwargs.items() if key in ("dtype", "copy")}
        made = self._beside(HOST, func, args, kwargs | {"device": HOST})
        made = self.on_pin_memory(made) if pins else self.on_to(made, device)
        return made.requires_grad_() if learns else made

    def on_to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = device_of(args[0]), args[0].dtype, *args[1:]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = device_of(tensor) if device is None else self._state.named(device)
        if tensor.is_meta or device.type == "meta":
            return tensor.to(*args, copy=copy, **kwargs)
        if device == device_of(tensor):
            layout = layout or torch.preserve_format
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        return _Moved.apply(tensor, self, device, dtype or tensor.dtype, non_blocking)

    def on_cuda(self, tensor, device=None, non_blocking=False):
        return self.on_to(tensor, self._state.named(device), non_blocking=non_blocking)

    def on_cpu(self, tensor):
        return self.on_to(tensor, HOST)

    def on_type_as(self, tensor, other):
        return self.on_to(tensor, other)

    def on_pin_memory(self, tensor):
        if device_of(tensor) != HOST:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        if self.on_is_pinned(tensor):
            return tensor
        return self.made(torch.empty_like, (tensor,), {}, HOST, True).copy_(tensor)

    def on_is_pinned(self, tensor):
        return bool((memory := memory_of(tensor)) and memory.is_pinned)

    def on_numpy(self, tensor, force=False):
        tensor = self.on_cpu(tensor.detach()) if force else tensor
        if (device := device_of(tensor)) != HOST:
            raise TypeError(f"can't convert {device} device type tensor to numpy.")
        self._state.run_on_host([tensor])
        with torch._C._DisableTorchDispatch():
            return tensor.numpy()

    def on___array__(self, tensor, dtype=None):
        array = self.on_numpy(tensor)
        return array if dtype is None else array.astype(dtype, copy=False)

    def on_tolist(self, tensor):
        if (device := device_of(tensor)) != HOST:
            self._state.wait_for("tolist", device)
        self._state.run_on_host([tensor])
        with torch._C._DisableTorchDispatch():
            return tensor.tolist()

    def on___repr__(self, tensor, **_):
        with torch._C._DisableTorchDispatch():
            return f"{tensor!r} on {device_of(tensor)}"

    def on___deepcopy__(self, tensor, memo):
        with torch._C._DisableTorchDispatch():
            copy = tensor.__deepcopy__(memo)
        return copy if device_of(tensor) == HOST else self._state.place(copy, device_of(tensor))

    def on_data_ptr(self, tensor):
        if device_of(tensor) != HOST:
            place = caller()
            if place.startswith(_READS_ADDRESSES) or place.endswith((" address_of", " _copy")):
                raise RuntimeError(f"The host would read a GPU's address, at {place}.")
        return tensor.data_ptr()


def _answers_itself(kind):
    """A subclass such as a converted weight, whose own calls must come back here."""
    return kind.__module__.startswith("longtail.")
