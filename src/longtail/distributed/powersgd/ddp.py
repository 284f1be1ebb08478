"""What the hook needs of a `DistributedDataParallel`: its parameters, and their gradients."""

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from longtail.core.errors import InputError


def checked_ddp(model: nn.Module) -> DistributedDataParallel:
    ddp = getattr(model, "_orig_mod", model)  # What torch.compile wrapped.
    if not isinstance(ddp, DistributedDataParallel):
        raise InputError(
            f"PowerSGD attaches to a DistributedDataParallel, not to {type(ddp).__name__}. "
            "Wrap the model first: attach(DistributedDataParallel(model))."
        )
    if ddp._comm_hooks:
        raise InputError(
            "This model already has a communication hook, and DDP allows one. Leave the other out."
        )
    if ddp.skip_all_reduce_unused_params:
        raise InputError(
            "PowerSGD must see every bucket. Build DDP with skip_all_reduce_unused_params=False."
        )
    if ddp._use_python_reducer:
        raise InputError(
            "PowerSGD needs DDP's buckets, which the Python reducer lacks. "
            "Leave torch._dynamo.config.optimize_ddp at its default."
        )
    return ddp


def managed_parameters(ddp: DistributedDataParallel) -> dict[str, Tensor]:
    """The parameters that DDP manages, by names that torch.compile does not change."""
    params: dict[str, Tensor] = {
        name.replace("_orig_mod.", ""): param
        for name, param in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    }
    if len({param.device for param in params.values()}) > 1:
        raise InputError(
            "PowerSGD needs a rank's parameters on one device. Use one rank for each device."
        )
    for name, param in params.items():
        if param.is_complex() and param.requires_grad:
            raise InputError(
                f"PowerSGD cannot send the complex parameter {name!r}. Hold it as a real one, "
                "and use torch.view_as_complex in forward."
            )
    return params


def gradients_in(bucket: GradBucket) -> dict[Tensor, Tensor]:
    """Views of a bucket, by parameter."""
    if bucket.buffer().is_sparse:
        return {bucket.parameters()[0]: bucket.buffer()}
    views = {}
    for param, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
        # DDP lays out a gradient as its parameter, if that has no gaps, yet hands it over as if
        # it were contiguous. A transposed matrix read that way would lose its low rank.
        permuted = not param.is_contiguous() and (
            torch.empty_like(param, device="meta").stride() == param.stride()
        )
        views[param] = view.as_strided(param.shape, param.stride()) if permuted else view
    return views
