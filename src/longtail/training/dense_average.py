"""The network's weights, averaged over the steps as a rule's `average` does for rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class DenseAverage:
    def __init__(self, network: nn.Module, power: float) -> None:
        self._parameters = [own.detach() for own in network.parameters()]
        self._averages = [own.to(torch.float32, copy=True) for own in self._parameters]
        self._power, self._steps = power, 0

    def update(self) -> None:
        self._steps += 1
        share = 1 - (1 - 1 / self._steps) ** (self._power + 1)
        for average, parameter in zip(self._averages, self._parameters, strict=True):
            average.lerp_(parameter.float(), share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        latest = [own.clone() for own in self._parameters]
        _copy(self._parameters, self._averages)
        try:
            yield
        finally:
            _copy(self._parameters, latest)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _copy(self._averages, state["averages"])
        self._steps = state["steps"]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
