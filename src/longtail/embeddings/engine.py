"""What a module and its optimizer share: the operator, and the gradients that wait for it."""

import contextlib
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.layout import WEIGHT
from longtail.core.table import Table
from longtail.embeddings import state
from longtail.embeddings.operator import Operator
from longtail.embeddings.pending import MARKER_GRADIENT, PendingGradients, Waiting
from longtail.kernels.routing import Outputs
from longtail.rules.rule import Rule
from longtail.stores.signals import signals_deferred
from longtail.stores.store import Lookup


class Engine(Protocol):
    """What the optimizer and the module need. Tables are numbered as the user declared them."""

    tables: tuple[Table, ...]
    rules: tuple[Rule | None, ...]
    pending: PendingGradients

    @property
    def never_waits(self) -> bool:
        """Whether `step` decides on the device whether its scale is finite."""

    def set_setting(self, table: int, position: int, value: float | Tensor) -> None: ...

    def give_rule(self, table: int, rule: Rule) -> None:
        """Lets a table that was built frozen learn."""

    def squared_norm(self, waiting: Waiting) -> Tensor: ...

    def step(self, waiting: Waiting, scale: Tensor, raises: bool) -> None: ...

    def rule_state(self) -> dict[str, Tensor]:
        """All of the tables' state dict but the weights, or nothing if they have none."""

    def load_rule_state(self, saved: Mapping[str, Tensor]) -> None: ...

    def check(self, wait: bool = True) -> None:
        """Without `wait`, it raises only for faults of which the host has heard."""

    def move(self, device: torch.device) -> None: ...

    def close(self) -> None: ...


def refuse_state_behind_a_cache(table: Table) -> None:
    if table.storage is not None:
        raise InputError(
            f"Table {table.name!r} was built frozen behind a cache, so its stored rows have no "
            f"room for a rule's state. Build it trainable, and call set_trainable({table.name!r}, "
            "False) until it should learn."
        )


# Compiled graphs can hold only numbers, so they name an engine by its handle.
BY_HANDLE: "weakref.WeakValueDictionary[int, LocalEngine]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class LocalEngine:
    """Implements `Engine` for tables that are all in this process."""

    def __init__(
        self, tables: Sequence[Table], rules: Sequence[Rule | None], seed: int, device: torch.device
    ) -> None:
        self.tables, self.rules = tuple(tables), tuple(rules)
        self._operator: Operator | None = Operator(tables, rules, seed, device)
        with torch.inference_mode(False):
            self.pending = PendingGradients(device, any(rule is not None for rule in rules))
        self._register()

    @property
    def operator(self) -> Operator:
        if self._operator is None:
            raise InputError("These embeddings were closed; build them again to use them.")
        return self._operator

    def take_gradient(self, lookup: Lookup, grads: Outputs, parts: Sequence[Tensor] = ()) -> Tensor:
        """Keeps the gradient of a lookup's outputs for the step, and returns the marker's."""
        health = self.pending.new_health()
        packed = self.operator.kernels.pack(lookup.batch, grads, health, parts)
        self.pending.arrive((lookup, packed), health)
        return torch.full_like(health, MARKER_GRADIENT)

    @property
    def never_waits(self) -> bool:
        return self.operator.never_waits

    def set_setting(self, table: int, position: int, value: float | Tensor) -> None:
        self.operator.catalog.set_setting(table, position, value)

    def give_rule(self, table: int, rule: Rule) -> None:
        refuse_state_behind_a_cache(self.tables[table])
        self.operator.give_rule(table, rule)
        self.rules = self.operator.rules

    def squared_norm(self, waiting: Waiting) -> Tensor:
        with self.operator.lock:
            return self.operator.squared_norm(waiting)

    def step(self, waiting: Waiting, scale: Tensor, raises: bool) -> None:
        # Behind a cache a step may take several passes, and Ctrl-C must not come between them.
        whole = signals_deferred() if self.operator.has_cache else contextlib.nullcontext()
        with self.operator.lock, whole:
            self.operator.step(waiting, scale, raises)

    def rule_state(self) -> dict[str, Tensor]:
        entries = {} if self.operator.has_cache else state.export(self.operator, prefix="")
        return {key: value for key, value in entries.items() if not key.endswith(f".{WEIGHT}")}

    def load_rule_state(self, saved: Mapping[str, Tensor]) -> None:
        state.restore(self.operator, {**state.export(self.operator, prefix=""), **saved}, prefix="")

    def check(self, wait: bool = True) -> None:
        self.operator.kernels.check(wait)

    def move(self, device: torch.device) -> None:
        if self.pending.waiting():
            raise InputError(
                "The tables cannot move while gradients wait; call step() or zero_grad() first."
            )
        self._operator = self._rebuilt(self._snapshot(), device)
        for parameter in (self.pending.marker, self.pending.probe):
            parameter.grad = None
            parameter.data = parameter.data.to(device)

    def close(self) -> None:
        operator, self._operator = self._operator, None
        self.pending.drop()
        if operator is not None:
            operator.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self._snapshot(), "pending": self.pending}

    def __setstate__(self, snapshot: dict[str, Any]) -> None:
        self.tables, self.rules, self.pending = (
            snapshot[key] for key in ("tables", "rules", "pending")
        )
        self._operator = self._rebuilt(snapshot, self.pending.marker.device)
        self._register()

    def _register(self) -> None:
        self.handle = next(_handles)
        BY_HANDLE[self.handle] = self

    def _snapshot(self) -> dict[str, Any]:
        operator = self.operator
        return {
            "tables": operator.tables,
            "rules": operator.rules,
            "settings": operator.catalog.settings.clone(),
            "state": state.export(operator, prefix=""),
        }

    @staticmethod
    def _rebuilt(snapshot: dict[str, Any], device: torch.device) -> Operator:
        operator = Operator(snapshot["tables"], snapshot["rules"], 0, device)
        operator.catalog.settings.copy_(snapshot["settings"])
        state.restore(operator, snapshot["state"], prefix="")
        return operator
