"""Describes `nn.Embedding` and `nn.EmbeddingBag` modules as tables, and moves their weights."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT_DTYPES
from longtail.core.table import Pooling, Table
from longtail.embeddings.shards import ROWS_AT_ONCE

TorchTable = nn.Embedding | nn.EmbeddingBag


def checked_module(name: str, module: nn.Module, way_out: str = "") -> TorchTable:
    def refuse(cause: str) -> InputError:
        return InputError(f"Module {name!r} cannot become a table: {cause}{way_out}.")

    if not isinstance(module, TorchTable):
        raise refuse(f"it is a {type(module).__name__}; give an nn.Embedding or nn.EmbeddingBag")
    if module.max_norm is not None:
        raise refuse("it limits norms in forward; unset its max_norm and give that to the rule")
    if module.scale_grad_by_freq:
        raise refuse("no rule scales gradients by frequency; unset scale_grad_by_freq")
    if module._parameters.get("weight") is None:
        raise refuse("its weight is not a parameter of its own; remove what computes it")
    if module.weight.dtype not in WEIGHT_DTYPES:
        raise refuse(f"its weights are {module.weight.dtype}; convert it with .float()")
    return module


def tie_of(weight: Tensor) -> Hashable:
    """Equal for weights that are one: the same parameter, or parameters over the same memory."""
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or not weight.data_ptr():
        return id(weight)
    return weight.device, weight.data_ptr(), weight.shape, weight.stride(), weight.requires_grad


def pooling_of(module: TorchTable) -> Pooling:
    return cast(Pooling, module.mode) if isinstance(module, nn.EmbeddingBag) else None


def table_like(name: str, weight: Tensor, **settings: Any) -> Table:
    return Table(name, weight.shape[1], rows=weight.shape[0], dtype=weight.dtype, **settings)


def device_for(weights: Mapping[str, Tensor]) -> torch.device:
    """That of the first weight that has values, or else the default one."""
    devices = [*(weight.device for weight in weights.values()), torch.get_default_device()]
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def in_pieces(weight: Tensor, write: Callable[[Tensor, Tensor], None]) -> None:
    """Hands `write` ids and their rows, few enough at a time to need no second copy of them."""
    for start in range(0, len(weight), ROWS_AT_ONCE):
        rows = weight.detach()[start : start + ROWS_AT_ONCE]
        write(torch.arange(start, start + len(rows), device="cpu"), rows)
