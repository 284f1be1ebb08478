"""One table, called as torch's embedding functions are."""

import warnings
from typing import Any

import torch
from torch import Tensor

from longtail.core.bags import as_id_tensor, per_value
from longtail.core.errors import CapacityError, InputError
from longtail.core.ids import Ids
from longtail.core.layout import WEIGHT
from longtail.core.sizes import format_bytes
from longtail.core.table import Pooling
from longtail.distributed.sharded import ShardedEmbeddings
from longtail.embeddings import adoption
from longtail.embeddings.base import TableModule
from longtail.embeddings.selection import DIRECT
from longtail.embeddings.shards import ROWS_AT_ONCE, LocalShard
from longtail.kernels.memory import device_memory, on_device

MANY_ROWS = 100_000


class ConvertedTable:
    """Its `switch` has the `requires_grad`, dtype and device that the weight would have."""

    def __init__(self, embeddings: TableModule, index: int, trains: bool) -> None:
        table = embeddings.tables[index]
        assert table.rows is not None
        self.embeddings, self.index, self.name = embeddings, index, table.name
        self.shape = table.rows, table.dim
        self.switch = embeddings.new_switch(index, trains, table.dtype)
        self._is_sharded = isinstance(embeddings, ShardedEmbeddings)
        cache = None if self._is_sharded else self.shards()[0].stats().cache
        self._rows_at_once = cache.capacity if cache else table.rows

    def shards(self) -> list[LocalShard]:
        return [own for own in self.embeddings.local_shards() if own.table.name == self.name]

    def embedding(self, ids: Tensor, padding_idx: int | None) -> Tensor:
        if padding_idx is None:
            return self._rows(ids, None)
        if ids.is_nested:
            return per_value(lambda values: self.embedding(values, padding_idx), ids)
        # torch gives the padding row as it is, which need not be zeros.
        with torch.no_grad():
            padding = self._rows(self._ids_in(range(padding_idx, padding_idx + 1)), None)[0]
        is_padding = on_device(ids == padding_idx, padding.device)
        return torch.where(is_padding[..., None], padding, self._rows(ids, padding_idx))

    def embedding_bag(
        self,
        ids: Any,
        offsets: Tensor | None,
        weights: Any,
        mode: Pooling,
        include_last_offset: bool,
        padding_idx: int | None,
    ) -> Tensor:
        def refuse(cause: str) -> InputError:
            return InputError(f"Module {self.name!r} {cause}.")

        if weights is not None and (mode != "sum" or weights.shape != ids.shape):
            raise refuse("takes per_sample_weights only in mode 'sum', and shaped like its input")
        if ids.ndim == 2 and ids.is_nested:
            ids, offsets = ids.values(), ids.offsets()
            weights = None if weights is None else weights.values()
        elif ids.ndim == 2 and offsets is None:
            offsets = torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
        elif ids.ndim != 1 or offsets is None or offsets.ndim != 1:
            raise refuse("takes a 2-D input alone, or a 1-D input with 1-D offsets")
        elif not include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), ids.shape[0])])
        values = as_id_tensor(ids.reshape(-1), f"The ids for module {self.name!r}")
        bags = Ids([DIRECT], values, offsets, None if weights is None else weights.reshape(-1))
        return self._tied(
            self.embeddings.pool_bags(self.index, mode, bags, padding_idx, self.switch.dtype)
        )

    def all_rows(self) -> Tensor:
        """A copy, with a gradient that reaches every row."""
        rows = self.rows_in(range(self.shape[0]))
        if rows.requires_grad and self.shape[0] >= MANY_ROWS:
            rows.register_hook(lambda _: self._warn_of_whole_gradient())  # type: ignore[no-untyped-call]
        return rows

    def rows_in(self, span: range) -> Tensor:
        self._require_room(len(span))
        ids = self._ids_in(span)
        pieces = [self._rows(piece, None) for piece in torch.split(ids, self._rows_at_once)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def copy_of_weights(self) -> Tensor:
        self._require_room(self.shape[0])
        weights, embeddings = self.switch.detach().new_empty(self.shape), self.embeddings
        for ids in torch.split(torch.arange(self.shape[0], device="cpu"), ROWS_AT_ONCE):
            weights[ids] = embeddings.read_rows(self.name, ids)[WEIGHT].to(weights)  # type: ignore[operator]
        return weights

    def load(self, weights: Tensor) -> None:
        """Leaves the rule's state as it is, as loading a model leaves its optimizer's."""
        shards = self.shards()

        def write(ids: Tensor, rows: Tensor) -> None:
            for shard in shards:
                owned = shard.owns(ids)
                columns = rows.narrow(1, shard.first_column, shard.layout.dim)
                shard.write(ids[owned], {**shard.read(ids[owned]), WEIGHT: columns[owned]})

        adoption.in_pieces(weights, write)

    def _ids_in(self, span: range) -> Tensor:
        """Where they are resolved, so that a GPU is not waited for."""
        is_on_host = self._is_sharded or self.embeddings.tables[self.index].storage is not None
        device = "cpu" if is_on_host else self.switch.device
        return torch.arange(len(span), device=device) * span.step + span.start

    def _require_room(self, rows: int) -> None:
        size = rows * self.shape[1] * self.switch.element_size()
        if size > device_memory(self.switch.device):
            raise CapacityError(
                f"A copy of the weight of {self.name!r} takes {format_bytes(size)}, more than the "
                "device has. Look up only the rows that you need."
            )

    def _warn_of_whole_gradient(self) -> None:
        warnings.warn(
            f"The loss reads the whole weight of {self.name!r}, so each step updates all its "
            f"{self.shape[0]:,} rows, which is slow. In place of a penalty on the weight, give the "
            "rule a weight_decay; in place of a full softmax, sample the negatives.",
            stacklevel=1,
        )

    def _rows(self, ids: Tensor, padding_id: int | None) -> Tensor:
        return self._tied(self.embeddings.rows_of(self.name, ids, padding_id, self.switch.dtype))

    def _tied(self, rows: Tensor) -> Tensor:
        """DDP waits for a gradient of every parameter, the empty switch included."""
        return rows + self.switch.sum() if self._is_sharded else rows
