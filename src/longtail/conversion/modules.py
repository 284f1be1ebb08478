"""The modules that take the places of `nn.Embedding` and `nn.EmbeddingBag`."""

from typing import Any

from torch import Tensor, nn

from longtail.conversion.table import ConvertedTable
from longtail.core.errors import InputError
from longtail.core.table import Pooling


class _Converted(nn.Module):
    """A module changes to such a class in place, and so keeps its attributes and its hooks."""

    _table: ConvertedTable
    padding_idx: int | None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not self.weight:
            raise InputError(
                f"The weight of {self._table.name!r} is in a table, and cannot be replaced. Tie or "
                "set weights before convert, or set rows with embeddings.write_rows."
            )
        if name in ("max_norm", "scale_grad_by_freq") and value:
            raise InputError(
                f"Table {self._table.name!r} has no {name}; leave the module out with "
                "convert(..., exclude=[...])."
            )
        if name != "weight":
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        rows, dim = self._table.shape
        return f"{rows}, {dim}, table={self._table.name!r}"


class ConvertedEmbedding(_Converted, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self._table.embedding(input, self.padding_idx)


class ConvertedEmbeddingBag(_Converted, nn.EmbeddingBag):
    mode: Pooling  # type: ignore[assignment]
    include_last_offset: bool

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        settings = self.mode, self.include_last_offset, self.padding_idx
        return self._table.embedding_bag(input, offsets, per_sample_weights, *settings)


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: ConvertedEmbedding,
    nn.EmbeddingBag: ConvertedEmbeddingBag,
}
