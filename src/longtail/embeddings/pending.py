"""The gradients that wait for a step, and the two tensors through which PyTorch steers them.

The *marker* is the module's one parameter. Backward gives it a tiny gradient, so a marker whose
gradient is `None` or zero means that someone called `zero_grad()`.

The *probe* is the optimizer's one parameter. Its gradient is `PROBE_UNIT`, or NaN after an
overflow. Whatever scales it, as `GradScaler.unscale_` and clipping do, scales the step.
"""

import functools
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from longtail.core.errors import InputError
from longtail.kernels.interface import capturing

# Both are too small to count in a norm, and stay above zero when divided by any loss scale.
MARKER_GRADIENT = PROBE_UNIT = 2.0**-20

# A tensor, because a product with a Python number takes several times as long.
_PER_UNIT = torch.tensor(1 / PROBE_UNIT, dtype=torch.float32, device="cpu")

PILE_UP = 512
# Steps of other optimizers, each after a backward pass, before the tables' first.
_MOST_STEPS_MISSED = 3
_REMEDY = "They learn only in embeddings.optimizer.step(); call that"

Waiting = list[tuple[Any, Tensor]]
"""For each lookup, what its engine knows of the batch, and its gradient."""


def _weak_hook(method: Callable[[], None]) -> Callable[[Tensor], None]:
    """Weak, so that dropping a module frees its memory without a garbage collection."""
    reference = weakref.WeakMethod(method)

    def hook(_: Tensor) -> None:
        if (alive := reference()) is not None:
            alive()

    return torch.utils.hooks.unserializable_hook(hook)  # type: ignore[no-untyped-call, no-any-return]


# Those that have had a gradient and no step.
_never_stepped: "weakref.WeakSet[PendingGradients]" = weakref.WeakSet()


@functools.cache
def _watch_other_optimizers() -> None:
    def report(*_: object) -> None:
        if not torch.compiler.is_compiling() and _never_stepped:
            for pending in list(_never_stepped):
                pending._note_other_step()

    register_optimizer_step_post_hook(report)


class PendingGradients:
    watches_marker = False
    """A converted model's loop was written for plain modules, and may clip its parameters."""

    def __init__(self, device: torch.device, trainable: bool) -> None:
        self.marker = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device), trainable)
        self.probe = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
        self._start()

    def _start(self) -> None:
        _watch_other_optimizers()
        self._gradients: Waiting = []
        self._arriving: list[tuple[int, tuple[Any, Tensor], Tensor]] = []
        self._marker_as_left: tuple[Tensor | None, int] = None, 0
        self._probe_version = 0
        self._found_finite: tuple[Tensor, int] | None = None
        self._captured = self._passed_over = False
        self._unstepped, self._warned_of_pile_up = 0, False
        self._awaits_first_step, self._has_new_gradient, self._steps_missed = True, False, 0
        self._own_scalings, self._warned_of_clipping = 0, False
        marker: Any = self.marker
        trainable = marker.requires_grad
        marker.requires_grad_(True)
        marker.register_hook(_weak_hook(self._before_accumulation))
        marker.register_post_accumulate_grad_hook(_weak_hook(self._after_accumulation))
        self.marker.requires_grad_(trainable)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no gradients, as a copied parameter does."""
        return {name: getattr(self, name) for name in ("marker", "probe", "watches_marker")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def new_health(self) -> Tensor:
        """What the probe's gradient will be, unless a kernel finds a value that is not finite."""
        return torch.full_like(self.probe, PROBE_UNIT)

    def arrive(self, gradient: tuple[Any, Tensor], health: Tensor) -> None:
        """Takes a gradient from backward. It counts once the marker's has been accumulated."""
        task = torch._C._current_graph_task_id()
        self._arriving.append((task, gradient, health))
        self._captured |= capturing(health.device)
        # `torch.autograd.grad` accumulates nothing, so what it brought is still here at its end.
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self._pass_over(task))

    def waiting(self, warn: bool = False) -> Waiting:
        """The gradients that `zero_grad()` has not dropped."""
        if self._gradients and (self.probe.grad is None or self._marker_was_zeroed()):
            self.drop()
            if warn:
                warnings.warn(
                    "The tables did not step: zero_grad() on the model, or on an optimizer that "
                    "holds its parameters, dropped their gradients first. Call every step() "
                    "before any zero_grad().",
                    stacklevel=4,
                )
        elif warn and self._passed_over and not self._gradients:
            self._passed_over = False
            warnings.warn(
                "The tables did not step: they learn from backward(), and their gradients came "
                "through torch.autograd.grad, which make_graphed_callables also uses.",
                stacklevel=4,
            )
        return self._gradients

    def note_step(self) -> None:
        """The tables' optimizer is in use."""
        if self._awaits_first_step:
            self._awaits_first_step = False
            _never_stepped.discard(self)
        # `GradScaler` leaves the version as it is.
        grad, expected = self.probe.grad, self._probe_version + self._own_scalings
        if self._gradients and grad is not None and grad._version > expected:
            self._warn_of_clipping()
        left, version = self._marker_as_left
        was_changed = self.watches_marker and left is not None and left._version > version
        if was_changed and self._gradients and not self._marker_was_zeroed():
            self._warn_of_clipping()

    def rescale(self, factor: Tensor) -> None:
        assert self.probe.grad is not None
        self.probe.grad.mul_(factor.to(self.probe.device))
        self._own_scalings += 1

    def restore_marker(self) -> None:
        """Undoes what else has been written into the marker's gradient during backward."""
        if (grad := self.marker.grad) is not None:
            grad.detach().fill_(MARKER_GRADIENT)
            self._marker_as_left = grad, grad._version

    def refuse_half_a_graph(self) -> None:
        """A replay runs no Python, so a step outside the graph would find a gradient only once."""
        if self._captured and not capturing(self.probe.device):
            raise InputError(
                "The tables' backward pass was captured in a CUDA graph without their step; "
                "capture embeddings.optimizer.step() in the same graph."
            )

    def scale(self) -> Tensor:
        """The factor for all waiting gradients. It is not finite if one of them is not."""
        assert self.probe.grad is not None
        return self.probe.grad * _PER_UNIT

    def is_finite(self) -> bool:
        """Of `scale`. It waits for a GPU."""
        grad, is_finite = self.probe.grad, math.isfinite(self.scale().item())
        self._found_finite = (grad, grad._version) if is_finite and grad is not None else None
        return is_finite

    @property
    def was_found_finite(self) -> bool:
        """By `is_finite`, and nothing has changed since."""
        found = self._found_finite
        return found is not None and found[0] is self.probe.grad and found[0]._version == found[1]

    def drop(self) -> None:
        self._gradients, self._arriving, self._unstepped = [], [], 0
        self.probe.grad = self.marker.grad = None
        self._captured = self._passed_over = False

    def _warn_of_clipping(self) -> None:
        if not self._warned_of_clipping:
            self._warned_of_clipping = True
            warnings.warn(
                "A gradient that stands in for the tables' was changed in place. torch's clipping "
                "and Lightning's gradient_clip_val cannot see how large the tables' gradient is, "
                "and leave it unclipped. Call longtail.clip_grad_norm_(model, max_norm); in "
                "Lightning, from configure_gradient_clipping.",
                stacklevel=1,
            )

    def _note_other_step(self) -> None:
        self._steps_missed += self._has_new_gradient
        self._has_new_gradient = False
        if self._steps_missed == _MOST_STEPS_MISSED:
            self._awaits_first_step, self._warned_of_pile_up = False, True
            _never_stepped.discard(self)
            warnings.warn(
                f"Another optimizer has taken {_MOST_STEPS_MISSED} steps, and the tables none. "
                f"{_REMEDY}, or use longtail.optim.combine(dense, embeddings.optimizer).",
                stacklevel=1,
            )

    def _pass_over(self, task: int) -> None:
        others = [item for item in self._arriving if item[0] != task]
        self._passed_over |= len(others) < len(self._arriving)
        self._arriving = others

    def _marker_was_zeroed(self) -> bool:
        grad = self.marker.grad
        if grad is None:
            return True
        left, version = self._marker_as_left
        if not grad.is_cpu and (
            (grad is left and grad._version == version) or capturing(grad.device)
        ):
            return False  # Reading it would make the host wait.
        return grad.item() == 0

    def _before_accumulation(self) -> None:
        if self._gradients and (self.probe.grad is None or self._marker_was_zeroed()):
            self._gradients, self.probe.grad = [], None

    def _after_accumulation(self) -> None:
        # Gradients of other tasks belong to a backward pass that is paused around this one.
        task = torch._C._current_graph_task_id()
        arrived = [item for item in self._arriving if item[0] == task]
        self._arriving = [item for item in self._arriving if item[0] != task]
        for _, gradient, health in arrived:
            if self._gradients:
                health += 0 * self._settle_scale()
            self._gradients.append(gradient)
            self.probe.grad, self._probe_version, self._own_scalings = health, health._version, 0
        if arrived and self._awaits_first_step:
            self._has_new_gradient = True
            _never_stepped.add(self)
        if self.marker.grad is not None:
            self._marker_as_left = self.marker.grad, self.marker.grad._version
        self._unstepped += bool(arrived)
        if self._unstepped > PILE_UP and not self._warned_of_pile_up:
            self._warned_of_pile_up = True
            warnings.warn(
                f"The tables have had over {PILE_UP} backward passes and no step. {_REMEDY}, "
                "or freeze them with trainable=False.",
                stacklevel=1,
            )

    def _settle_scale(self) -> Tensor:
        """Applies a scale to the gradients that it was meant for, before others join them."""
        assert self.probe.grad is not None
        if self.probe.grad._version != self._probe_version:
            scale = self.scale()
            for _, packed in self._gradients:
                packed *= scale
        return self.probe.grad
