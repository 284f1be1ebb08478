"""The device that a rank trains on, and its share of the cores."""

import os

import torch

from longtail.core.devices import usable_device
from longtail.core.errors import InputError
from longtail.kernels import require_triton
from longtail.kernels.cpu.cores import quota
from longtail.training.config import Config
from longtail.training.ranks.joining import launched_ranks, local_rank


def share_cores(ranks: int = 1) -> None:
    """torch counts the cores that it can see, which in a container are more than it may use."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), quota()) // ranks))


def find_device(config: Config, ranks: int = 1) -> torch.device:
    """Each of a host's ranks takes a GPU of its own."""
    device = torch.device(config.device)
    if device.type == "cuda" and ranks > 1 and torch.cuda.device_count():
        index = ranks - 1 if launched_ranks() is None else local_rank()
        if device.index is not None or index >= torch.cuda.device_count():
            raise InputError(
                "Each rank takes a GPU of its own. Give --device cuda with no number, and at most "
                f"{torch.cuda.device_count()} ranks on this host."
            )
        device = torch.device("cuda", local_rank())
    if config.cuda_graph and device.type != "cuda":
        raise InputError("--cuda-graph needs a GPU. Add --device cuda, or leave it out.")
    if config.cuda_graph and not config.buckets:
        raise InputError(
            "--cuda-graph needs tables of a fixed size, as growing ones look ids up on the host. "
            "Add --buckets N."
        )
    if usable_device(config.device).type == "cuda":
        require_triton()
    return device
