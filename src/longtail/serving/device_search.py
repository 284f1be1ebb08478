"""Exact search on a GPU. It gives the lists of `search.search`, up to float32's rounding."""

import numpy as np
import torch
from torch import Tensor

from longtail.data.schema.rows import Bags, Float32s, Int64s
from longtail.kernels.memory import device_memory, on_device
from longtail.serving.search import TopLists

_QUERIES, _SCORES = 512, 1 << 23  # in a block
_PLACES, _NONE = (1 << 32) - 1, -(1 << 63)


class DeviceSearch:
    """The items stay on the device if they take at most half of its free memory. Otherwise each
    search sends them in blocks. Threads may share it."""

    def __init__(self, items: Float32s, device: torch.device) -> None:
        self._items, self._device, self._kept = items, device, None
        if items.nbytes <= device_memory(device) / 2:
            self._kept = torch.from_numpy(items).to(device)

    def search(
        self, queries: Float32s, k: int, excluded: Bags, among: Int64s | None = None
    ) -> TopLists:
        count = len(self._items if among is None else among)
        best = torch.full((len(queries), k := min(k, count)), _NONE, device=self._device)
        size = max(_SCORES // max(min(len(queries), _QUERIES), self._items.shape[1]), 1)
        vectors = self._sent(queries)
        for start in range(0, count, size):
            stop = min(start + size, count)
            own = np.arange(start, stop) if among is None else among[start:stop]
            places = self._sent(own)
            if self._kept is None:
                block = self._sent(self._items[start:stop] if among is None else self._items[own])
            else:
                block = self._kept[start:stop] if among is None else self._kept[places]
            for first in range(0, len(queries), _QUERIES):
                rows = slice(first, first + _QUERIES)
                keys = _keys(vectors[rows] @ block.T, places)
                left_out = _cells(excluded, first, len(keys), own)
                keys.view(-1).index_fill_(0, self._sent(left_out), _NONE)
                best[rows] = torch.cat([best[rows], keys], dim=1).topk(k).values
        return _lists(best.cpu().numpy())

    def _sent(self, values: np.ndarray) -> Tensor:
        return on_device(torch.from_numpy(values), self._device)


def _keys(scores: Tensor, places: Tensor) -> Tensor:
    """Integers that sort by score, and then put the lower place first: `topk` breaks no ties."""
    bits = (scores + 0.0).view(torch.int32)  # -0 becomes 0
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() * (1 << 32) + (_PLACES - places)


def _lists(keys: Int64s) -> TopLists:
    bits, is_listed = (keys >> 32).astype(np.int32), keys != _NONE
    scores = (bits ^ (bits >> 31 & 0x7FFFFFFF)).view(np.float32)
    places = _PLACES - (keys & _PLACES)
    return TopLists(np.where(is_listed, places, -1), np.where(is_listed, scores, -np.inf))


def _cells(excluded: Bags, first: int, rows: int, places: Int64s) -> Int64s:
    """Where some queries' excluded items lie in their flattened scores for ascending `places`."""
    offsets = excluded.offsets[first : first + rows + 1]
    values = excluded.values[offsets[0] : offsets[-1]]
    columns = places.searchsorted(values).clip(max=len(places) - 1)
    cells: Int64s = np.repeat(np.arange(rows), np.diff(offsets)) * len(places) + columns
    return cells.compress(places[columns] == values)
