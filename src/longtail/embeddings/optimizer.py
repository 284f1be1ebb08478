"""The tables' optimizer."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from longtail.core.errors import InputError
from longtail.embeddings.engine import Engine, LocalEngine
from longtail.embeddings.pending import Waiting
from longtail.kernels import faults
from longtail.kernels.interface import capturing
from longtail.rules.program import trace
from longtail.rules.rule import Rule, flat_settings, settings_of


class _Group(dict[str, Any]):
    """A table's param group. A setting reaches the kernels as it is written.

    Waiting for `step()` would not do: a CUDA graph replays a step without running any Python.
    """

    def __init__(self, engine: Engine, table: int, items: Mapping[str, Any]) -> None:
        super().__init__(items)
        self._engine, self._table = engine, table

    @property
    def _rule(self) -> Rule | None:
        return self._engine.rules[self._table]

    def __setitem__(self, key: str, value: Any) -> None:
        if self._rule is not None and key == "lr" and _is_rate(value):
            self._engine.set_setting(self._table, 0, value)
        elif self._rule is not None and key in vars(self._rule):
            numbers = flat_settings(self.checked({key: value}))
            # The learning rate may be a tensor, so it goes by itself.
            for position, number in list(enumerate(numbers))[key != "lr" :]:
                self._engine.set_setting(self._table, position, number)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, changes: Any) -> "_Group":  # type: ignore[override, misc]
        self.update(changes)
        return self

    def checked(self, changes: Mapping[str, Any]) -> Rule:
        """The table's rule with the group's settings and these changes."""
        assert self._rule is not None
        settings = {
            key: value for key, value in {**self, **changes}.items() if key in vars(self._rule)
        }
        if isinstance(settings["lr"], Tensor) and _is_rate(settings["lr"]):
            del settings["lr"]
        rule = dataclasses.replace(self._rule, **settings)
        if settings_of(rule).keys() != settings_of(self._rule).keys() or (
            not changes.keys() <= settings_of(rule).keys()
            and (trace(rule), rule.fields()) != (trace(self._rule), self._rule.fields())
        ):
            raise InputError(
                f"Table {self['name']!r} can change only the numbers that its rule began with, "
                f"{list(settings_of(self._rule))}; set anything else when you build the rule."
            )
        return rule

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (self._engine, self._table, dict(self))


def _is_rate(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, float) and 0 <= value < math.inf


class EmbeddingOptimizer(torch.optim.Optimizer):
    """Applies each table's rule to its waiting gradients. It has one param group a table.

    A step uses the gradients up. If they hold NaN or infinity no row changes, and `step()`
    raises `NonFiniteGradientError`, or returns quietly if `on_nonfinite` is `"skip"` or a
    `GradScaler` is in charge.
    """

    # `GradScaler` then always calls `step()`, with `grad_scale` and `found_inf` as attributes.
    _step_supports_amp_scaling = True
    _holds_state = False
    """Whether its state dict has the rules' state, as torch's optimizers' do."""

    def __init__(self, engine: Engine, rules: Sequence[Rule | None]) -> None:
        """`rules` are the declared ones, so a frozen table has its numbers for when it thaws."""
        self._engine = engine
        self._on_nonfinite: Literal["raise", "skip"] = "raise"
        # Schedulers expect these keys in every group, even where its rule has no use for them.
        first = next((rule for rule in (*engine.rules, *rules) if rule is not None), None)
        defaults = {"lr": 0.0} if first is None else settings_of(first)
        super().__init__([engine.pending.probe], defaults)
        self.param_groups = [
            _Group(
                engine,
                index,
                {
                    "params": [engine.pending.probe] if index == 0 else [],
                    "name": table.name,
                    **{
                        key: defaults[key] for key in ("lr", "betas", "momentum") if key in defaults
                    },
                    **({} if rule is None else settings_of(rule)),
                },
            )
            for index, (table, rule) in enumerate(zip(engine.tables, rules, strict=True))
        ]

    @property
    def on_nonfinite(self) -> Literal["raise", "skip"]:
        return self._on_nonfinite

    @on_nonfinite.setter
    def on_nonfinite(self, action: Literal["raise", "skip"]) -> None:
        if action not in ("raise", "skip"):
            raise InputError(f"on_nonfinite is {action!r}; give 'raise' or 'skip'.")
        self._on_nonfinite = action

    def accepts_step(self) -> bool:
        """Whether `step()` would go ahead. If it would raise instead, so does this."""
        pending = self._engine.pending
        pending.note_step()
        if capturing(pending.probe.device) or not pending.waiting(warn=True):
            return True
        is_finite = pending.is_finite()
        self._engine.check(wait=False)  # The GPU has just been waited for.
        return self._accepts(is_finite, self._on_nonfinite == "raise")

    def _veto(self) -> Tensor | None:
        """For `combine`: 1 if `step()` will change nothing and else 0, where only a GPU knows."""
        engine = self._engine
        if not (engine.never_waits and isinstance(engine, LocalEngine)):
            return None
        engine.pending.note_step()
        if not engine.pending.waiting(warn=True):
            return None
        engine.check(wait=False)
        is_finite = engine.pending.scale().isfinite().view(())
        return (engine.operator.kernels.has_fault() | ~is_finite).float()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """torch's wrapper, which is a tenth of a small step, is for hooks and the profiler."""
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or len(_global_optimizer_post_hooks) > 1  # One is ours, and is for other optimizers.
            or torch._C._autograd._profiler_enabled()
        ):
            given = () if closure is None else (closure,)
            return self.profile_hook_step(EmbeddingOptimizer._step)(self, *given)
        return self._step(closure)

    step.hooked = True

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        pending = self._engine.pending
        pending.note_step()
        if gradients := pending.waiting(warn=True):
            try:
                pending.refuse_half_a_graph()
                self._apply(gradients, pending.scale())
            finally:  # Whatever cut the step short, a later one must not apply them again.
                pending.drop()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.pending.drop()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise InputError(
                "The tables' optimizer trains only tables; give other parameters an optimizer of "
                "their own, and join the two with longtail.optim.combine."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        packed = super().state_dict()
        if self._holds_state and (entries := self._engine.rule_state()):
            packed["rule_state"] = entries
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = {group.get("name"): group for group in state_dict.get("param_groups", [])}
        names = [group["name"] for group in self.param_groups]
        if set(saved) != set(names):
            raise InputError(
                f"This optimizer state is for the tables {list(saved)}, not {names}; "
                "build the module with the tables that it was saved with."
            )
        changes = [
            {key: value for key, value in saved[name].items() if key != "params"} for name in names
        ]
        rules = self._engine.rules
        for group, change, rule in zip(self.param_groups, changes, rules, strict=True):
            if rule is not None:
                assert isinstance(group, _Group)
                if missing := [key for key in settings_of(rule) if key not in change]:
                    raise InputError(
                        f"This optimizer state lacks {missing} for table {group['name']!r}; "
                        "build the table with the rule that it was saved with."
                    )
                group.checked(change)
        if "rule_state" in state_dict:
            self._engine.load_rule_state(state_dict["rule_state"])
        for group, change in zip(self.param_groups, changes, strict=True):
            if isinstance(group["lr"], Tensor):  # Its owner, or a graph, may hold on to it.
                change["lr"] = group["lr"].fill_(float(change.get("lr", group["lr"])))
            elif isinstance(change.get("lr"), Tensor):
                change["lr"] = float(change["lr"])
            group.update(change)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_engine", "_on_nonfinite", "_holds_state")}
        return {**super().__getstate__(), **own}

    def _apply(self, gradients: Waiting, scale: Tensor) -> None:
        engine, overflow = self._engine, getattr(self, "found_inf", None)
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            scale = scale / loss_scale.to(scale)
        if overflow is not None:
            scale = scale.masked_fill(overflow.to(scale.device) != 0, math.nan)
        raises = overflow is None and self._on_nonfinite == "raise"
        is_known = overflow is None and loss_scale is None and engine.pending.was_found_finite
        if engine.never_waits or is_known or self._accepts(math.isfinite(scale.item()), raises):
            for index, group in enumerate(self.param_groups):
                # Asking whether a float is a Tensor goes through Python, for each table.
                if type(group["lr"]) is not float and isinstance(group["lr"], Tensor):
                    engine.set_setting(index, 0, group["lr"])
            engine.step(gradients, scale, raises)

    def _accepts(self, is_finite: bool, raises: bool) -> bool:
        if is_finite:
            return True
        if raises:
            self._engine.pending.drop()
            raise faults.non_finite_gradient()
        return False
