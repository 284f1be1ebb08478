"""Replays a whole training step from one CUDA graph."""

from collections.abc import Callable

import torch

from longtail.core.errors import InputError
from longtail.data.feed.batches import Batch
from longtail.data.schema.columns import Schema

_WARM_UP_STEPS = 3


def check_shapes(schema: Schema, rows: int, batch_size: int) -> None:
    """Says why this run's steps cannot be replayed, if they cannot."""
    for feature in schema.features:
        if feature.is_jagged:
            raise InputError(
                "--cuda-graph needs the same number of ids in every batch, but "
                f"{feature.column.name!r} holds lists. --ignore it, or leave out --cuda-graph."
            )
    if rows < batch_size:
        raise InputError(
            f"--cuda-graph needs full batches, but there are {rows:,} training rows. "
            f"Give a --batch-size below {batch_size:,}."
        )


class GraphedStep:
    """Runs `step` on batches from the host. The loss returned is good until the next call.

    The first full batches run as they are, since kernels compile and optimizers make their state
    then. So does a short batch, whose shapes are not the graph's.
    """

    def __init__(
        self, step: Callable[[Batch], torch.Tensor], device: torch.device, batch_size: int
    ) -> None:
        self._step, self._device, self._batch_size = step, device, batch_size
        self._warmed = 0
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._captured: tuple[torch.cuda.CUDAGraph, Batch, torch.Tensor] | None = None

    def __call__(self, batch: Batch) -> torch.Tensor:
        with torch.cuda.device(self._device):
            if len(batch) != self._batch_size:
                return self._step(batch.to(self._device))
            if self._warmed < _WARM_UP_STEPS:
                return self._warm_up(batch)
            graph, inputs, loss = self._captured or self._capture(batch)
            # With one id in every bag, the offsets never change.
            inputs.ids.values.copy_(batch.ids.values, non_blocking=True)
            if inputs.ids.weights is not None and batch.ids.weights is not None:
                inputs.ids.weights.copy_(batch.ids.weights, non_blocking=True)
            inputs.numbers.copy_(batch.numbers, non_blocking=True)
            inputs.labels.copy_(batch.labels, non_blocking=True)
            if inputs.weights is not None and batch.weights is not None:
                inputs.weights.copy_(batch.weights, non_blocking=True)
            graph.replay()
            return loss

    def _warm_up(self, batch: Batch) -> torch.Tensor:
        """On the capture's stream, since autograd ties a parameter to the stream that it met."""
        self._warmed += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(batch.to(self._device))
        self._stream.synchronize()
        return loss

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, torch.Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), batch.to(self._device)
        # Capturing records the step and does not run it.
        with torch.cuda.graph(graph, stream=self._stream):
            loss = self._step(inputs)
        self._captured = graph, inputs, loss
        return self._captured
