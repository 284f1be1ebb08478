"""Puts the shards' answers together into a batch's output, and takes its gradient apart again."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from longtail.distributed.dispatch import Dispatch
from longtail.distributed.links import Links
from longtail.kernels.routing import Outputs


class Assembly:
    """Answers are flat: each rank's pooled rows or sequences, one rank after another."""

    def __init__(self, links: Links, dispatch: Dispatch, device: torch.device) -> None:
        self._links, self._dispatch, self._device = links, dispatch, device
        self._spans = {
            at: dispatch.span_of(at)
            for at, feature in enumerate(links.features)
            if feature.pooling is None
        }
        self.sequence_lengths = [span.stop - span.start for span in self._spans.values()]
        self.pooled_sizes = [dispatch.padded_size * width for width in links.widths[:-1]]

    def gather(self, answers: Outputs, replicas: Outputs) -> Outputs:
        """The output, in float32."""
        links = self._links
        elements = sum(self._sequence_sizes())
        output = Outputs(
            self._empty(self._dispatch.batch_size, links.pooled_width), self._empty(elements)
        )
        for answer, place, adds in self._strips(answers, replicas, output):
            place.add_(answer) if adds else place.copy_(answer)
        self._divide_means(output.pooled)
        for answer, place, rows in self._sequences(answers, replicas, output):
            place[rows] = answer.float()
        return output

    def scatter(self, grads: Outputs, dtype: torch.dtype) -> tuple[Outputs, Outputs]:
        """The gradients of the ranks' answers, in `dtype`, and of the replicas'."""
        links, dispatch = self._links, self._dispatch
        if links.split_means:
            grads = Outputs(grads.pooled.to(torch.float32, copy=True), grads.sequences)
            self._divide_means(grads.pooled)
        # Rows of padding stay unset. They belong to empty bags, so no kernel reads them.
        answers = Outputs(
            self._empty(sum(self.pooled_sizes), dtype=dtype),
            self._empty(sum(dispatch.sequences_asked), dtype=dtype),
        )
        replicated = (
            self._count(at) * shard.columns for at, shard in links.to[-1] if at in self._spans
        )
        replicas = Outputs(
            self._empty(dispatch.batch_size, links.widths[-1]), self._empty(sum(replicated))
        )
        for answer, place, _ in self._strips(answers, replicas, grads):
            answer.copy_(place)
        for answer, place, rows in self._sequences(answers, replicas, grads):
            answer.copy_(place[rows])
        return answers, replicas

    def _strips(
        self, answers: Outputs, replicas: Outputs, output: Outputs
    ) -> Iterator[tuple[Tensor, Tensor, bool]]:
        dispatch = self._dispatch
        parts = zip(
            answers.pooled.split_with_sizes(self.pooled_sizes), self._links.widths, strict=False
        )
        blocks = [
            part.view(dispatch.padded_size, width)[: dispatch.batch_size] for part, width in parts
        ]
        for block, strips in zip([*blocks, replicas.pooled], self._links.strips, strict=True):
            for strip in strips:
                yield block[:, strip.answer], output.pooled[:, strip.output], strip.adds

    def _sequences(
        self, answers: Outputs, replicas: Outputs, output: Outputs
    ) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Yields each link's rows, the output's columns for them, and their rows in the output."""
        if not self._spans:
            return
        links, dispatch = self._links, self._dispatch
        parts = output.sequences.split_with_sizes(self._sequence_sizes())
        places = {
            at: part.view(-1, links.features[at].table.dim)
            for at, part in zip(self._spans, parts, strict=True)
        }
        done = 0
        for link in links.sequence_widths.nonzero()[0].tolist():
            (at, shard), start, count = (
                links.all[link],
                dispatch.starts[link],
                dispatch.counts[link],
            )
            rows: Any = slice(None)
            if shard.parts > 1:
                assert dispatch.origins is not None
                rows = (dispatch.origins[start : start + count] - self._spans[at].start).to(
                    self._device
                )
            answer = answers.sequences[done : done + count * shard.columns].view(-1, shard.columns)
            done += answer.numel()
            yield answer, places[at].narrow(1, shard.first_column, shard.columns), rows
        done = 0
        for at, _ in links.to[-1]:
            if at in places:
                answer = replicas.sequences[done : done + places[at].numel()].view_as(places[at])
                done += answer.numel()
                yield answer, places[at], slice(None)

    def _divide_means(self, pooled: Tensor) -> None:
        for at in self._links.split_means:
            feature, lengths = self._links.features[at], self._dispatch.offsets_of(at).diff()
            factors = lengths.clamp(min=1).float().reciprocal().to(self._device)
            pooled.narrow(1, feature.column, feature.table.dim).mul_(factors[:, None])

    def _count(self, feature: int) -> int:
        return int(self._spans[feature].stop - self._spans[feature].start)

    def _sequence_sizes(self) -> list[int]:
        return [self._count(at) * self._links.features[at].table.dim for at in self._spans]

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)
