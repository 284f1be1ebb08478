"""What a lookup returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from longtail.core.errors import InputError
from longtail.core.settings import is_count
from longtail.embeddings.selection import Selection
from longtail.kernels.memory import on_device


class OutputShape:
    """Only for opening modules that the first release pickled, which name it."""


class BagOffsets(NamedTuple):
    """Where a batch's bags lie, as in `Ids`."""

    features: Sequence[str]
    offsets: Tensor
    on_host: Tensor | None = None
    """The same, if `offsets` is on a GPU and the host has them too."""


class Embedded(Mapping[str, Tensor]):
    """`out[feature]` is `[batch, dim]`, or `[ids, dim]` for a sequence.

    `pooled` is `[batch, total dim]`: all pooled features, in the order the tables declare them.
    """

    def __init__(
        self,
        shape: Selection,
        pooled: Tensor,
        sequences: Tensor | Sequence[Tensor],
        lengths: Sequence[int],
        bags: BagOffsets | None = None,
    ) -> None:
        self.pooled = pooled
        self._shape, self._bags = shape, bags
        parts = shape.split(sequences, lengths) if isinstance(sequences, Tensor) else sequences
        self._parts = dict(zip(shape.sequences, parts, strict=True))
        if not shape.is_as_given:
            for name in shape.columns:
                if name in shape.sequences:
                    self._parts[name] = _maxima(self._parts[name], self._offsets(name))
            self.pooled = torch.cat([self[name] for name in shape.columns], dim=1)

    def __getitem__(self, feature: str) -> Tensor:
        if feature not in self._parts and feature in self._shape.pooled:
            # One split for all: a slice each would make backward build a full-size gradient for
            # each. It is shared, so it must keep its graph even if first asked for under no_grad.
            with torch.enable_grad():
                parts = self.pooled.split_with_sizes(list(self._shape.pooled.values()), dim=1)
            self._parts.update(zip(self._shape.pooled, parts, strict=True))
        return self._parts[feature]

    def padded(self, feature: str, length: int | None = None) -> tuple[Tensor, Tensor]:
        """A sequence feature as `[batch, length, dim]`, and how many rows each sequence has there.

        Zeros follow a sequence's rows, and a longer sequence keeps its last ones. The default
        length is that of the longest.
        """
        sequences = [name for name, how in self._shape.poolings.items() if how is None]
        if feature not in sequences:
            raise InputError(f"{feature!r} is not a sequence feature; give one of {sequences}.")
        if not (length is None or isinstance(length, torch.SymInt) or is_count(length, least=0)):
            raise InputError(f"length is {length!r}; give a number of ids, or None.")
        rows, offsets = self._parts[feature], self._offsets(feature)
        lengths = offsets.diff()
        if length is None:
            known = lengths if rows.is_cpu else self._offsets(feature, prefers_host=True).diff()
            length = functional.pad(known, (0, 1)).max().item()  # type: ignore[assignment]
            assert length is not None
            torch._check(length >= 0)
        lengths, places = lengths.clamp(max=length), torch.arange(length, device=rows.device)
        # Row 0 is the padding.
        sources = ((offsets[1:] - lengths + 1)[:, None] + places) * (places < lengths[:, None])
        padded = functional.pad(rows, (0, 0, 1, 0)).index_select(0, sources.flatten())
        return padded.view(len(lengths), length, rows.shape[1]), lengths

    def __iter__(self) -> Iterator[str]:
        return iter(self._shape.order)

    def __len__(self) -> int:
        return len(self._shape.order)

    def __repr__(self) -> str:
        return f"Embedded({ {name: tuple(part.shape) for name, part in self.items()} })"

    def _offsets(self, feature: str, prefers_host: bool = False) -> Tensor:
        """Where each bag starts among the feature's rows, and where the last one stops."""
        assert self._bags is not None
        size, rows = self.pooled.shape[0], self._parts[feature]
        first = self._bags.features.index(feature) * size
        _, offsets, on_host = self._bags
        own = (on_host if prefers_host and on_host is not None else offsets)[
            first : first + size + 1
        ]
        own = on_device(own, own.device if prefers_host else rows.device, torch.int64)
        # A GPU reports bad offsets later, and until then they must lead nowhere outside the rows.
        return (own - own[0]).clamp(0, rows.shape[0]).cummax(0).values


def _maxima(rows: Tensor, offsets: Tensor) -> Tensor:
    """By torch's own kernel, so that a tie's gradient goes where `nn.EmbeddingBag` sends it."""
    # One more row, in a bag of its own, since that kernel cannot take an empty table.
    rows = functional.pad(rows, (0, 0, 0, 1))
    every = torch.arange(rows.shape[0], device=rows.device)
    return functional.embedding_bag(every, rows, offsets, mode="max")[:-1]
