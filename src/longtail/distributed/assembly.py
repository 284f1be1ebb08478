"""Puts the shards' answers together into a batch's output, and takes its gradient apart again."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from longtail.distributed.dispatch import Dispatch
from longtail.kernels.routing import Outputs


class Assembly:
    """Answers are flat: each rank's pooled rows or sequences, one rank after another.

    This rank's pooled answers to itself, `own`, lie apart, because they do not travel.
    """

    def __init__(self, dispatch: Dispatch, device: torch.device) -> None:
        links = dispatch.links
        self._links, self._dispatch, self._device = links, dispatch, device
        self._spans = {
            at: dispatch.span_of(at)
            for at, feature in enumerate(links.features)
            if not feature.is_pooled
        }
        self.sequence_lengths = [span.stop - span.start for span in self._spans.values()]
        self.pooled_sizes = [dispatch.padded_size * width for width in links.widths[:-1]]
        self.own_size, self.pooled_sizes[links.rank] = self.pooled_sizes[links.rank], 0

    def gather(self, answers: Outputs, own: Tensor, replicas: Outputs) -> Outputs:
        """The output, in float32."""
        output = Outputs(self._new_pooled(), self._new_sequences())
        self._links.strips.move(self._blocks(answers, own, replicas), output.pooled, gathers=True)
        self._divide_means(output.pooled)
        for answer, place, rows in self._sequences(answers, replicas, output):
            place[rows] = answer.float()
        return output

    def with_zeros(self, pooled: Tensor | None = None, sequences: Tensor | None = None) -> Outputs:
        """The output's gradient, with zeros for a part that has none."""
        return Outputs(
            self._new_pooled().zero_() if pooled is None else pooled,
            self._new_sequences().zero_() if sequences is None else sequences.contiguous(),
        )

    def scatter(self, grads: Outputs, pooled: Tensor, own: Tensor) -> tuple[Outputs, Outputs]:
        """Fills in `pooled` and `own`. Returns the gradients for the ranks and for the replicas."""
        links, dispatch = self._links, self._dispatch
        if links.split_means:
            grads = Outputs(grads.pooled.to(torch.float32, copy=True), grads.sequences)
            self._divide_means(grads.pooled)
        # Rows of padding stay unset. They belong to empty bags, so no kernel reads them.
        answers = Outputs(pooled, pooled.new_empty(sum(dispatch.sequences_asked)))
        replicated = (
            self._count(at) * shard.columns for at, shard in links.to[-1] if at in self._spans
        )
        replicas = Outputs(
            self._empty(dispatch.batch_size, links.widths[-1]), self._empty(sum(replicated))
        )
        links.strips.move(self._blocks(answers, own, replicas), grads.pooled, gathers=False)
        for answer, place, rows in self._sequences(answers, replicas, grads):
            answer.copy_(place[rows])
        return answers, replicas

    def _blocks(self, answers: Outputs, own: Tensor, replicas: Outputs) -> list[Tensor]:
        """Each rank's pooled answers, without their padding, and then the replicas'."""
        dispatch, parts = self._dispatch, [*answers.pooled.split_with_sizes(self.pooled_sizes)]
        parts[self._links.rank] = own
        blocks = [
            part.view(dispatch.padded_size, width)[: dispatch.batch_size]
            for part, width in zip(parts, self._links.widths, strict=False)
        ]
        return [*blocks, replicas.pooled]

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
            at, shard = links.all[link]
            start, count = dispatch.starts[link], dispatch.counts[link]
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

    def _new_pooled(self) -> Tensor:
        return self._empty(self._dispatch.batch_size, self._links.pooled_width)

    def _new_sequences(self) -> Tensor:
        return self._empty(sum(self._sequence_sizes()))

    def _count(self, feature: int) -> int:
        return int(self._spans[feature].stop - self._spans[feature].start)

    def _sequence_sizes(self) -> list[int]:
        return [self._count(at) * self._links.features[at].table.dim for at in self._spans]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device)
