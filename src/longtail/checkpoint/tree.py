"""A state dict as a JSON tree and a set of tensors, so that loading it runs no code.

JSON's own values stand for themselves. Every other value is an object with one key, its tag.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from longtail.checkpoint.files import raw_bytes
from longtail.core.errors import InputError
from longtail.core.tensor_files import CODES, dtype_name

_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {"dict": dict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_DTYPES = {dtype_name(own): own for own in vars(torch).values() if isinstance(own, torch.dtype)}


def dtype_named(name: str) -> torch.dtype:
    return _DTYPES[name]


def encode(value: object, where: str) -> tuple[Any, dict[str, Tensor]]:
    """Returns the tree and the tensors that it names. `where` names `value` in errors."""
    encoder = _Encoder()
    try:
        return encoder.node(value, where), encoder.tensors
    except RecursionError:
        raise InputError(f"{where} contains itself, so it cannot be saved; flatten it.") from None


def decode(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The value that `encode` was given. Its tensors are copies, on the CPU."""
    return _Decoder(tensors).value(tree)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        # Each tensor is kept, so that no other can take its address.
        self._seen: dict[object, tuple[Tensor, Any]] = {}

    def node(self, value: Any, where: str) -> Any:
        # Exact types only: a subclass would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._items(value, where)
        if kind in _TAGS:
            items = self._pairs if isinstance(value, dict) else self._items
            return {_TAGS[kind]: items(value, where)}
        if kind is OrderedDict:
            # A module's state dict carries the versions of its submodules there.
            metadata = self.node(getattr(value, "_metadata", None), f"{where}._metadata")
            return {"ordered_dict": [self._pairs(value, where), metadata]}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"default_dict": [self._pairs(value, where), value.default_factory.__name__]}
        if kind is deque:
            return {"deque": [self._items(value, where), value.maxlen]}
        if kind in (Tensor, nn.Parameter):
            return self._tensor(value, where)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, where)
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": self._items([value.real, value.imag], where)}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        raise _refusal(where, f"a {kind.__qualname__}")

    def _items(self, values: Any, where: str) -> list[Any]:
        return [self.node(item, f"{where}[{at}]") for at, item in enumerate(values)]

    def _pairs(self, mapping: Mapping[Any, Any], where: str) -> list[Any]:
        return [
            [self.node(key, f"A key of {where}"), self.node(item, f"{where}[{key!r}]")]
            for key, item in mapping.items()
        ]

    def _keep(self, tensor: Tensor) -> str:
        key = str(len(self.tensors))
        self.tensors[key] = tensor
        return key

    def _tensor(self, tensor: Tensor, where: str) -> Any:
        if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise _refusal(where, "a meta, quantized or nested tensor")
        if tensor.is_sparse:
            parts = [tensor._indices(), tensor._values(), list(tensor.shape)]
            return {"sparse": self._items(parts, where)}
        if tensor.layout != torch.strided:
            raise _refusal(where, f"a tensor of layout {tensor.layout}")
        view = (tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        identity = (tensor.data_ptr() or id(tensor), *view, tensor.is_conj(), tensor.is_neg())
        if identity not in self._seen:
            described = {
                "key": self._keep(
                    tensor if dtype_name(tensor.dtype) in CODES else raw_bytes(tensor)
                ),
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                # Fused optimizers need their state laid out as its parameter is.
                "strides": list(torch.empty_like(tensor, device="meta").stride()),
            }
            self._seen[identity] = tensor, {"tensor": described}
        return self._seen[identity][1]

    def _array(self, value: Any, where: str) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biufcmMSU":
            raise _refusal(where, f"a numpy value of dtype {array.dtype}")
        data = torch.from_numpy(np.frombuffer(bytearray(array.tobytes()), np.uint8))
        shape = list(array.shape) if value is array else None
        return {"numpy": {"key": self._keep(data), "dtype": array.dtype.str, "shape": shape}}


def _refusal(where: str, what: str) -> InputError:
    return InputError(
        f"{where} is {what}, which a checkpoint cannot hold. Have state_dict() give tensors, "
        "numpy arrays, numbers, text and bytes, in plain lists, tuples, sets and dicts."
    )


class _Decoder:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._stored = tensors
        self._made: dict[str, Tensor] = {}

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.value(body))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.value(body)))
        match tag:
            case "ordered_dict":
                pairs, metadata = self.value(body)
                ordered = OrderedDict(pairs)
                if metadata is not None:
                    vars(ordered)["_metadata"] = metadata
                return ordered
            case "default_dict":
                return defaultdict(_FACTORIES[body[1]], self.value(body[0]))
            case "deque":
                return deque(*self.value(body))
            case "tensor":
                return self._tensor(**body)
            case "sparse":
                with torch.sparse.check_sparse_tensor_invariants():  # type: ignore[no-untyped-call]
                    return torch.sparse_coo_tensor(*self.value(body), device="cpu")
            case "numpy":
                return self._array(**body)
            case "float":
                return float(body)
            case "complex":
                return complex(*self.value(body))
            case "bytes":
                return base64.b64decode(body, validate=True)
            case "dtype":
                return dtype_named(body)
            case "device":
                return torch.device(body)
            case "path":
                return Path(body)
        raise ValueError(f"unknown tag {tag!r}")

    def _tensor(self, key: str, dtype: str, shape: list[int], strides: list[int]) -> Tensor:
        if key not in self._made:
            made = torch.empty_strided(shape, strides, dtype=dtype_named(dtype), device="cpu")
            if made.numel():
                stored = self._stored[key]
                if stored.dtype != made.dtype:
                    stored = stored.clone().view(made.dtype)  # The copy is aligned.
                made.copy_(stored.view(shape))
            self._made[key] = made
        return self._made[key]

    def _array(self, key: str, dtype: str, shape: list[int] | None) -> Any:
        # `frombuffer` refuses dtypes that hold Python objects.
        flat = np.frombuffer(self._stored[key].numpy(), np.dtype(dtype)).copy()
        return flat[0] if shape is None else flat.reshape(shape)
