"""What sharded tables do so that `DistributedDataParallel` needs no extra steps."""

import copy
import dataclasses
import weakref
from typing import Any

from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from longtail.embeddings.pending import PendingGradients


def tie_to_outputs(tie: Tensor) -> None:
    """Makes the outputs of the running DDP model depend on `tie`, an empty tensor.

    With `find_unused_parameters`, one rank's loss may pass a lookup by. That rank still has to
    receive its shards' gradients, and the others would wait for it while it waits for DDP.
    """
    wrapper: Any = DistributedDataParallel._active_ddp_module
    if wrapper is None or not wrapper.find_unused_parameters or not tie.requires_grad:
        return
    # A forward hook would miss the pass that is already running.
    post_forward = wrapper._post_forward

    def once(output: Any) -> Any:
        vars(wrapper).pop("_post_forward", None)
        return post_forward(_tied(output, tie.sum()))

    vars(wrapper)["_post_forward"] = once


def _tied(output: Any, zero: Tensor) -> Any:
    def tied(item: Any) -> Any:
        if isinstance(item, Tensor) and item.requires_grad:
            return item + zero.to(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = copy.copy(item)
            for field in dataclasses.fields(item):
                object.__setattr__(item, field.name, _tied(getattr(item, field.name), zero))
        return item

    return tree_map(tied, output)


def keep_gradient(pending: PendingGradients) -> None:
    """Restores the marker's gradient after DDP has averaged it.

    A hook that sends float16 rounds it to zero, which would pass for a `zero_grad()`.
    """
    if not (marker := pending.marker).requires_grad:
        return
    alive, later = weakref.ref(pending), Variable._execution_engine.queue_callback

    def restore() -> None:
        if (own := alive()) is not None:
            own.restore_marker()

    # Put off twice, because DDP writes its result in a callback too.
    marker.register_post_accumulate_grad_hook(lambda _: later(lambda: later(restore)))  # type: ignore[no-untyped-call]
