"""The ASGD optimizer, as PyTorch sees it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from longtail.core.errors import InputError
from longtail.optim.asgd_state import (
    HOST,
    check_settings,
    first_state,
    keep_modes,
    place,
    read_states,
)
from longtail.optim.asgd_update import Entry, update

_Loss = TypeVar("_Loss")


class ASGD(Optimizer):
    """Averaged stochastic gradient descent, with the arguments of `torch.optim.ASGD`.

    A parameter `p` starts with `step = 0`, `eta = lr`, `mu = 1` and `ax = 0`. A step in which it
    has a gradient does::

        step += 1
        p = p (1 - lambd eta) - eta (±grad + weight_decay p)
        ax += mu (p - ax)
        eta = lr / (1 + lambd lr step)^alpha
        mu = 1 / max(1, step - t0)

    So a change of `lr` takes effect one step late. The model trains on `p`; `averaged()` puts
    `ax` in its place. The state is at least float32, however narrow the parameter.

    Args:
        params: Parameters, or dicts that define param groups.
        lr: The learning rate. A one-element tensor can be changed in place under a CUDA graph
            or a compiled step.
        lambd: Decays both the parameters and the step size.
        alpha: The power by which the step size decays.
        t0: The step after which averaging starts. Until then `ax` equals `p`.
        weight_decay: The L2 penalty.
        foreach: Update many tensors in each operation. By default, everywhere but on the CPU.
        maximize: Ascend the gradient.
        differentiable: Let autograd record the step.
        capturable: Keep `step`, `eta` and `mu` on the parameter's device and never read them on
            the host, so that a CUDA graph can hold the step.
    """

    _averaging = False
    found_inf: Tensor | None = None
    """Set by `combine` around a capturable step, which changes nothing if it is not 0."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lambd": lambd,
            "alpha": alpha,
            "t0": t0,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        check_settings(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any settings of their own."""
        if isinstance(param_group, dict):
            check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient, and return what `closure` returned."""
        if self._averaging:
            raise InputError(
                "ASGD cannot step inside `with optimizer.averaged()`, because the parameters "
                "are put back when the block ends. Leave the block first."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        compiling = torch.compiler.is_compiling()
        # Gather every group first, so that a refusal leaves all parameters as they were.
        work = []
        for group in self.param_groups:
            on_device = bool(group["capturable"] or compiling)
            tensors: list[Tensor] = []
            with torch.set_grad_enabled(group["differentiable"]):
                self._init_group(group, on_device, tensors)
            width = len(Entry._fields)
            entries = [Entry(*tensors[i : i + width]) for i in range(0, len(tensors), width)]
            work.append((group, entries, not (on_device or group["differentiable"])))
        for group, entries, read_scalars in work:
            with torch.set_grad_enabled(group["differentiable"]):
                update(entries, group, read_scalars=read_scalars, veto=self.found_inf)
        return loss

    # A scheduler wraps `step`, only to set `_opt_called`, in code that torch.compile will not
    # trace. This mark tells it that the flag is already seen to.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def _init_group(self, group: dict[str, Any], on_device: bool, tensors: list[Tensor]) -> None:
        """Append the fields of an `Entry` for each parameter with a gradient, making its state.

        `torch.compile` runs a method of this name instead of tracing it, provided that it only
        fills flat lists. That keeps the first step from needing a graph of its own.
        """
        self._opt_called = True
        params = [param for param in group["params"] if param.grad is not None]
        capturing = any(p.is_cuda for p in params) and torch.cuda.is_current_stream_capturing()
        if capturing:
            _check_capture(group, params)
        for param in params:
            if param.grad.layout != torch.strided:
                raise InputError(
                    "ASGD cannot use a sparse gradient. Build the module with `sparse=False`, "
                    "or make the table a longtail `Table`."
                )
            state = self.state[param]
            home = param.device if on_device else HOST
            # Compiling, or setting `capturable` later on, changes where the scalars belong.
            if not state or state["step"].device != home or state["eta"].device != home:
                if capturing:
                    raise InputError(
                        "ASGD would create its state inside the CUDA graph, and every replay "
                        "would reset it. Run one step before capturing."
                    )
                state.update(place(state or first_state(param, group["lr"]), param, on_device))
            tensors += (param, param.grad, state["ax"], state["step"], state["eta"], state["mu"])

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the parameters their averaged values for the length of a `with` block.

        The training values come back exactly, after an exception too. A parameter that has never
        stepped has no average, and is left alone.
        """
        params = [param for param, state in self.state.items() if state and state["step"] > 0]
        originals = [param.detach().clone() for param in params]
        was_averaging, self._averaging = self._averaging, True
        try:
            with torch.no_grad():
                for param in params:
                    param.copy_(self.state[param]["ax"])
            yield
        finally:
            self._averaging = was_averaging
            with torch.no_grad():
                for param, original in zip(params, originals, strict=True):
                    param.copy_(original)

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and state, in a form that `torch.optim.ASGD` loads too."""

        def fit_for_torch(_: Optimizer, packed: dict[str, Any]) -> None:
            # torch's ASGD would adopt the flag and then refuse to step CPU tensors.
            for saved, group in zip(packed["param_groups"], self.param_groups, strict=True):
                if any(param.is_cpu for param in group["params"]):
                    saved["capturable"] = False

        with self.register_state_dict_post_hook(fit_for_torch, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state dict of this class or of `torch.optim.ASGD`.

        `foreach`, `differentiable` and `capturable` stay as they are. A tensor `lr` stays the same
        tensor, and takes the saved value.
        """
        groups = self.param_groups
        states: dict[Tensor, dict[str, Tensor]] = {}

        # torch would round the state to each parameter's dtype, so the state goes around it.
        # Hooks do that between the user's own, which then see what they would with torch's class.
        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(read_states(saved, groups))
            return saved | {"state": {}}

        def put_state(_: Optimizer) -> None:
            self.state.update(states)
            keep_modes(self.param_groups, groups)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _check_capture(group: Mapping[str, Any], params: list[Tensor]) -> None:
    """Refuse what a CUDA graph would silently freeze at its present value."""
    if not group["capturable"]:
        raise InputError(
            "A CUDA graph cannot replay ASGD's step while its scalars are on the host. "
            "Build the optimizer with `capturable=True`."
        )
    lr = group["lr"]
    if isinstance(lr, Tensor) and lr.is_cpu:
        raise InputError(
            "ASGD's lr is a CPU tensor, so a CUDA graph would not see it change. "
            f"Put it on {params[0].device}, or give a number."
        )
