"""ASGD's settings and state: their checks, where they lie, and how saved ones are taken in."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from longtail.core.errors import InputError

HOST = torch.device("cpu")
_SCALARS = ("step", "eta", "mu")
# These say how a step runs, not what it computes, so a state dict does not change them.
_MODES = ("foreach", "differentiable", "capturable")


def check_settings(group: Mapping[str, Any]) -> None:
    lr = group["lr"]
    if isinstance(lr, Tensor):
        if lr.numel() != 1 or not lr.is_floating_point():
            raise InputError(
                f"ASGD's lr is a {lr.dtype} tensor of shape {tuple(lr.shape)}. "
                "Give a number, or a floating-point tensor of one element."
            )
        group = {**group, "lr": lr.item()}
    for name in ("lr", "lambd", "alpha", "weight_decay"):
        value = group[name]
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InputError(f"ASGD's {name} is {value!r}. Give a finite number, 0 or more.")
    t0 = group["t0"]
    if not isinstance(t0, Real) or math.isnan(t0):
        raise InputError(f"ASGD's t0 is {t0!r}. Give the step after which averaging starts.")


def first_state(param: Tensor, lr: float | Tensor) -> dict[str, float | Tensor]:
    return {"step": 0.0, "eta": lr, "mu": 1.0, "ax": torch.zeros_like(param)}


def place(state: Mapping[str, Any], param: Tensor, on_device: bool) -> dict[str, Tensor]:
    """Copy a parameter's state to its devices and dtypes, which are decided here alone."""
    device = param.device if on_device else HOST
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    placed = dict(state)
    for name in _SCALARS:
        value = state[name]
        placed[name] = (
            value.reshape(()).to(device, dtype, copy=True)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=dtype, device=device)
        )
    ax = torch.empty_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
    placed["ax"] = ax.copy_(state["ax"])
    return placed


def read_states(
    saved: Mapping[str, Any], groups: list[dict[str, Any]]
) -> dict[Tensor, dict[str, Tensor]]:
    """Check that a state dict suits `groups`, and return a placed copy of its state."""
    remedy = "Load a state dict that ASGD saved for the same parameters."
    if not {"state", "param_groups"} <= saved.keys():
        raise InputError(f"The state dict lacks 'state' or 'param_groups'. {remedy}")
    found, expected = ([len(g["params"]) for g in gs] for gs in (saved["param_groups"], groups))
    if found != expected:
        raise InputError(
            f"The state dict's groups hold {found} parameters, but this optimizer's hold "
            f"{expected}. {remedy}"
        )
    states = {}
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        if missing := {"lr", "lambd", "alpha", "t0", "weight_decay"} - saved_group.keys():
            raise InputError(f"The state dict lacks the settings {sorted(missing)}. {remedy}")
        check_settings(saved_group)
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if not (state := saved["state"].get(key)):
                continue
            if missing := {"ax", *_SCALARS} - state.keys():
                raise InputError(f"The state of parameter {key} lacks {sorted(missing)}. {remedy}")
            if state["ax"].shape != param.shape:
                raise InputError(
                    f"Parameter {key} has shape {tuple(param.shape)}, but its saved average has "
                    f"shape {tuple(state['ax'].shape)}. {remedy}"
                )
            with torch.set_grad_enabled(group["differentiable"]):
                states[param] = place(state, param, group["capturable"])
    return states


@torch.no_grad()
def keep_modes(loaded: list[dict[str, Any]], before: list[dict[str, Any]]) -> None:
    """Give freshly loaded groups the modes, and the kind of `lr`, of those they replace."""
    filled: dict[Tensor, float] = {}
    for group, old in zip(loaded, before, strict=True):
        group.update({name: old[name] for name in _MODES})
        group.setdefault("maximize", False)
        lr, value = old["lr"], float(group["lr"])
        if not isinstance(lr, Tensor):
            group["lr"] = value
        elif filled.setdefault(lr, value) == value:
            group["lr"] = lr.fill_(value)
        else:  # Groups that shared one tensor were saved with different rates.
            group["lr"] = torch.full_like(lr, value)
