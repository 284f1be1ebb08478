"""The device that a user names for a network."""

import re

import torch

from longtail.core.errors import InputError
from longtail.core.settings import FLAGS, require


def usable_device(name: torch.device | str, where: str = FLAGS) -> torch.device:
    """As it was given, so `cuda` is whichever GPU is the current one."""
    found = re.fullmatch(r"cpu(:0)?|cuda(:(0|[1-9]\d?))?", str(name))
    require(found, where, "device", name, "cpu, cuda, or a GPU such as cuda:1")
    if (device := torch.device(name)).type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        cause = f"PyTorch finds {count} GPUs"
        if not count and torch.version.cuda is None:
            cause = "this build of PyTorch has no CUDA"
        spelt = "--device {}" if where == FLAGS else "device='{}'"
        raise InputError(
            f"{spelt.format(name)} cannot be used: {cause}. Use {spelt.format('cpu')}."
        )
    return device
