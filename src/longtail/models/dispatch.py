"""When a model's own CPU kernels may stand in for torch's operators."""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def _can_tell() -> bool:
    """These parts of torch are private. Without one, its operators are always used."""
    try:
        attrgetter(
            "_C._are_functorch_transforms_active",
            "_C._len_torch_dispatch_stack",
            "_C._functorch.is_legacy_batchedtensor",
            "autograd.forward_ad._current_level",
        )(torch)
    except AttributeError:
        return False
    return True


_CAN_TELL = _can_tell()


def may_use_kernels(*inputs: Tensor) -> bool:
    """An exported model must run without longtail, and transforms need operators they know."""
    return (
        _CAN_TELL
        and all(own.is_cpu and own.dtype == torch.float32 for own in inputs)
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_exporting()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def is_unobserved(*inputs: Tensor) -> bool:
    """Whether no compiler, subclass or mode, such as a counter, needs to see these."""
    return (
        _CAN_TELL
        and not torch.compiler.is_compiling()
        and all(type(own) in (Tensor, nn.Parameter) for own in inputs)
        and not torch._C._len_torch_dispatch_stack()
    )


def needs_operators(grad: Tensor) -> bool:
    """Whether this backward pass has a gradient of its own, or takes a batch of gradients."""
    return (
        torch.is_grad_enabled()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
        or torch._C._are_functorch_transforms_active()
    )
