"""Replays a whole training step from one CUDA graph."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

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
        self, step: Callable[[Batch], Tensor], device: torch.device, batch_size: int
    ) -> None:
        self._step, self._device, self._batch_size = step, device, batch_size
        self._warmed = 0
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._captured: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        with torch.cuda.device(self._device):
            is_full = len(batch) == self._batch_size
            if not is_full or self._warmed < _WARM_UP_STEPS:
                self._warmed += is_full
                return self._run_eagerly(batch)
            graph, inputs, loss = self._captured or self._capture(batch)
            for target, source in zip(_tensors_of(inputs), _tensors_of(batch), strict=True):
                target.copy_(source.contiguous().pin_memory(), non_blocking=True)
            graph.replay()
            return loss

    def _run_eagerly(self, batch: Batch) -> Tensor:
        """On the capture's stream, since autograd ties a parameter to the stream that it met."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._step(self._moved(batch))
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, batch: Batch) -> tuple[torch.cuda.CUDAGraph, Batch, Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), self._moved(batch)
        gc.collect()  # An earlier fit's graph, if it were freed during the capture, would end it.
        # Capturing records the step and does not run it.
        with torch.cuda.graph(graph, stream=self._stream):
            loss = self._step(inputs)
        self._captured = graph, inputs, loss
        return self._captured

    def _moved(self, batch: Batch) -> Batch:
        """With its ids, since a replay runs nothing on the host."""
        ids = batch.ids.pin_memory().to(self._device, non_blocking=True)
        return replace(batch.to(self._device), ids=ids)


def _tensors_of(batch: Batch) -> list[Tensor]:
    ids = batch.ids
    parts = ids.values, ids.offsets, ids.weights, batch.numbers, batch.labels, batch.weights
    return [own for own in parts if own is not None]
