"""One optimizer over several, of which all step or none does."""

from collections.abc import Callable, Iterator, MutableMapping
from copy import deepcopy
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from longtail.core.errors import InputError
from longtail.optim.asgd import ASGD

_Loss = TypeVar("_Loss")
_SKIPS_WITH = {SGD: "fused", Adam: "fused", AdamW: "fused", ASGD: "capturable"}


def combine(*optimizers: Optimizer) -> "CombinedOptimizer":
    """Return one optimizer that steps all of `optimizers`, in order, or none of them.

    Hand it to `GradScaler`, to a scheduler, or to a framework that wants a single optimizer.
    Before any member steps, each that has an `accepts_step()` method is asked, and one False
    skips the step for all. That method raises whatever `step()` would raise.
    """
    if not optimizers:
        raise InputError("combine() got no optimizers. Call it as `combine(first, second)`.")
    owners: dict[object, int] = {}
    for position, optimizer in enumerate(optimizers):
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"combine() got a value of type {type(optimizer).__name__}, not an optimizer. Give "
                "each as its own argument, as in `combine(dense, embeddings.optimizer)`."
            )
        if isinstance(optimizer, LBFGS):
            raise InputError(
                "LBFGS cannot be combined, because it computes gradients again in the middle of "
                "its step. Step it on its own."
            )
        for owned in (optimizer, *_params(optimizer)):
            if (owner := owners.setdefault(owned, position)) != position:
                raise InputError(
                    f"Optimizers {owner} and {position} of combine() share parameters, which "
                    "would be stepped twice. Give each parameter to one optimizer."
                )
    return CombinedOptimizer(optimizers)


class CombinedOptimizer(Optimizer):
    """What `combine` returns. It keeps no settings or state: they stay with `optimizers`."""

    # `_step_supports_amp_scaling` stays unset, whatever the members say, so that GradScaler
    # unscales every gradient itself and makes one decision for all.
    optimizers: tuple[Optimizer, ...]

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        # Schedulers look here for the settings, such as momentum, that every group has.
        defaults = {
            name: value
            for name, value in optimizers[0].defaults.items()
            if all(name in optimizer.defaults for optimizer in optimizers)
        }
        # `Optimizer.__init__` would make groups of its own; this sets up only the hooks.
        self.__setstate__({"optimizers": optimizers, "defaults": defaults})

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The members' own groups. Found anew each time, since loading replaces them."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        """A live view of the members' state."""
        return _JointState(self.optimizers)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse: a group needs one member to step it."""
        raise InputError(
            "A combined optimizer cannot tell which member should step a new group. "
            "Call `add_param_group` on that member, and the group will appear here."
        )

    def accepts_step(self) -> bool:
        """Return whether every member will step."""
        # No short cut after a refusal: an answer may be a collective that other ranks wait in.
        answers = [o.accepts_step() for o in self.optimizers if hasattr(o, "accepts_step")]
        return all(answers)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Call `closure` once, then step all members or none. Return the closure's result."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._step_under_veto() and self.accepts_step():
            for optimizer in self.optimizers:
                optimizer.step()
        return loss

    def _step_under_veto(self) -> bool:
        """Leaves the decision on the GPU, if it is made there and all can follow it from there."""
        asked = [own for own in self.optimizers if hasattr(own, "accepts_step")]
        veto = asked[0]._veto() if len(asked) == 1 and hasattr(asked[0], "_veto") else None
        if veto is None:
            return False
        others: list[Any] = [own for own in self.optimizers if own is not asked[0]]
        if not all(_skips_on(own, veto.device) for own in others):
            return False
        try:
            for other in others:
                other.found_inf = veto  # as GradScaler gives it
            for optimizer in self.optimizers:
                optimizer.step()
        finally:
            for other in others:
                vars(other).pop("found_inf", None)
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every member's gradients."""
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return `{"optimizers": [...]}`, with each member's own state dict."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        packed = {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}
        for after in self._optimizer_state_dict_post_hooks.values():
            if (replacement := after(self, packed)) is not None:
                packed = replacement
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load every member, or leave all as they were if one refuses its part."""
        state_dict = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            if (replacement := before(self, state_dict)) is not None:
                state_dict = replacement
        self._load_members(state_dict.get("optimizers", ()))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _load_members(self, parts: list[dict[str, Any]]) -> None:
        remedy = "Load one that combine() saved, for the same optimizers in the same order."
        if len(parts) != len(self.optimizers):
            raise InputError(
                f"The state dict holds {len(parts)} combined optimizers, not "
                f"{len(self.optimizers)}. {remedy}"
            )
        backups = []
        for position, (optimizer, part) in enumerate(zip(self.optimizers, parts, strict=True)):
            backups.append((optimizer, deepcopy(optimizer.state_dict())))
            try:
                optimizer.load_state_dict(part)
            except Exception as error:
                for touched, backup in backups:
                    touched.load_state_dict(backup)
                if not isinstance(error, ValueError | KeyError):
                    raise
                raise InputError(
                    f"Optimizer {position} ({type(optimizer).__name__}) cannot load its part of "
                    f"the state dict: {str(error).rstrip('.')}. {remedy}"
                ) from error


class _JointState(MutableMapping[Tensor, Any]):
    """Sends each read and write of a parameter's state to the member that steps it."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._optimizers = optimizers

    def _holder(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for optimizer in self._optimizers:
            if param in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(param is other for other in _params(optimizer)):
                return optimizer.state
        raise KeyError(param)

    def __getitem__(self, param: Tensor) -> Any:
        return self._holder(param)[param]

    def __setitem__(self, param: Tensor, value: Any) -> None:
        self._holder(param)[param] = value

    def __delitem__(self, param: Tensor) -> None:
        del self._holder(param)[param]

    # The inherited `in` and `get` would index the members' defaultdicts, and so add entries.
    def __contains__(self, param: object) -> bool:
        return any(param in optimizer.state for optimizer in self._optimizers)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] if param in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        return (param for optimizer in self._optimizers for param in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)


def _skips_on(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether its step changes nothing under a `found_inf` of 1, and never reads that."""
    flag, groups = _SKIPS_WITH.get(type(optimizer)), optimizer.param_groups
    if flag is None or not all(own[flag] and not own["differentiable"] for own in groups):
        return False
    # SGD would leave the buffers of a first step that it skipped unwritten.
    is_ready = optimizer.state or not any(own.get("momentum") for own in groups)
    return bool(is_ready) and all(param.device == device for param in _params(optimizer))


def _params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])
