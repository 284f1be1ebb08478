"""Repeatable parameters and gradients, so that two optimizers can make the same run."""

import pytest
import torch
from torch.testing import assert_close

# Large enough that a missing term shows, with t0 well inside the runs.
SETTINGS = {"lr": 0.05, "lambd": 0.02, "alpha": 0.6, "t0": 15}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

every_mode = pytest.mark.parametrize(
    "mode",
    [{"foreach": f, "capturable": c} for f in (False, True) for c in (False, True)],
    ids=["single", "single-capturable", "foreach", "foreach-capturable"],
)


def make_params(dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(s, generator=generator, dtype=dtype) for s in [(5, 3), (7,), (), (2, 4)]]
    values[-1] = values[-1].t()  # not contiguous
    return [value.to(device).requires_grad_() for value in values]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradients(optimizer, step):
    generator = torch.Generator().manual_seed(step + 1)
    return [
        torch.randn(param.shape, generator=generator, dtype=param.dtype).to(param.device)
        for param in params_of(optimizer)
    ]


def run(optimizer, steps, has_grad=lambda step, index: True, step_with=None):
    for step in steps:
        pairs = zip(params_of(optimizer), gradients(optimizer, step), strict=True)
        for index, (param, grad) in enumerate(pairs):
            param.grad = torch.empty_like(param).copy_(grad) if has_grad(step, index) else None
        (step_with or optimizer.step)()
    return optimizer


def assert_same_run(actual, expected, tolerance=1e-5):
    """Compare parameters and state by value, wherever they are kept."""
    left, right = (
        [(param, optimizer.state.get(param, {})) for param in params_of(optimizer)]
        for optimizer in (actual, expected)
    )
    assert_close(left, right, rtol=tolerance, atol=tolerance / 10, check_device=False)
