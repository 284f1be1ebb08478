"""Matrix products by whichever of torch's libraries is the faster on this processor."""

import functools

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor

# Below this many multiplications, oneDNN's dearer call outweighs its faster arithmetic.
_SMALLEST_FOR_ONEDNN = 1 << 23


@functools.cache
def onednn_is_faster() -> bool:
    """torch's float32 products go to MKL, which runs at half the speed on AMD's AVX-512 cores."""
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and get_host_cpu_name().startswith("znver")
    )


def suits_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and input.ndim == 2
        and len(input) * weight.numel() >= _SMALLEST_FOR_ONEDNN
    )


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output


def dot_products(first: Tensor, second: Tensor) -> Tensor:
    """Of each float32 row of one with each of the other. It gives no gradient."""
    if first.is_cpu and suits_onednn(first, second):
        return onednn_linear(first, second)
    return first @ second.T
