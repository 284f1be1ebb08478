"""What a module and its optimizer share: the operator, and the gradients that wait for it."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longtail.core.errors import InputError
from longtail.core.table import Table
from longtail.embeddings import state
from longtail.embeddings.operator import Operator
from longtail.embeddings.pending import MARKER_GRADIENT, PendingGradients
from longtail.kernels.routing import Outputs
from longtail.rules.rule import Rule
from longtail.stores.store import Lookup

# Compiled graphs can hold only numbers, so they name an engine by its handle.
BY_HANDLE: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Engine:
    def __init__(
        self, tables: Sequence[Table], rules: Sequence[Rule | None], seed: int, device: torch.device
    ) -> None:
        self._operator: Operator | None = Operator(tables, rules, seed, device)
        with torch.inference_mode(False):
            self.pending = PendingGradients(device, any(rule is not None for rule in rules))
        self._register()

    @property
    def operator(self) -> Operator:
        if self._operator is None:
            raise InputError("These embeddings were closed; build them again to use them.")
        return self._operator

    def take_gradient(self, lookup: Lookup, grads: Outputs) -> Tensor:
        """Keeps the gradient of a lookup's outputs for the step, and returns the marker's."""
        health = self.pending.new_health()
        packed = self.operator.kernels.pack(lookup.batch, grads, health)
        self.pending.arrive(lookup, packed, health)
        return torch.full_like(health, MARKER_GRADIENT)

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
        self.pending = snapshot["pending"]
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
            "settings": operator.catalog.settings,
            "state": state.export(operator, prefix=""),
        }

    @staticmethod
    def _rebuilt(snapshot: dict[str, Any], device: torch.device) -> Operator:
        operator = Operator(snapshot["tables"], snapshot["rules"], 0, device)
        operator.catalog.settings.copy_(snapshot["settings"])
        state.restore(operator, snapshot["state"], prefix="")
        return operator
