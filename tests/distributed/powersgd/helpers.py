"""PowerSGD on real ranks. In the tests, functions named `check_` or `run_` execute on each."""

import contextlib
import threading
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from longtail.distributed.powersgd import PowerSGD

SHAPES = {"wide": (17, 45), "bias": (17,), "conv": (24, 3, 3, 3), "thin": (1, 33), "tall": (67, 19)}
COMPRESSED = ["wide", "conv", "tall"]
PLAIN = ["bias", "thin"]
TINY_BUCKETS = {"bucket_cap_mb": 1e-5}


class Planted(nn.Module):
    """A model whose gradients are its inputs."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def forward(self, gradients):
        return sum((getattr(self, name) * value).sum() for name, value in gradients.items())


def attached(model=None, ddp=TINY_BUCKETS, scaler=None, **settings):
    model = DDP(Planted() if model is None else model, **ddp)
    return model, PowerSGD(**{"start_step": 0, **settings}).attach(model, scaler=scaler)


def draw(step, shapes=SHAPES, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def backward(model, gradients):
    model.zero_grad()
    model(gradients).backward()
    params = model.module.named_parameters()
    return {name: param.grad.clone() for name, param in params if param.grad is not None}


def everyone(tensor):
    gathered = [torch.empty_like(tensor.contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.contiguous())
    return torch.stack(gathered)


def mean(tensor):
    return everyone(tensor).mean(dim=0)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def learnt(hook):
    state = hook.state_dict()
    return {"errors": state["errors"], "factors": state["factors"]}


@contextlib.contextmanager
def watch_all_reduce():
    """Yields a list of the (bytes, thread) of each call."""
    calls, real = [], dist.all_reduce

    def all_reduce(tensor, **options):
        calls.append((tensor.nbytes, threading.get_ident()))
        return real(tensor, **options)

    with mock.patch.object(dist, "all_reduce", all_reduce):
        yield calls
