"""Dropout by the noise that comes with a batch, so that no number of ranks changes it."""

import numpy as np
import torch
from torch import Tensor, nn

_MASKS = 1 << 16


class KeyedDropout(nn.Module):
    """Each row's mask is a stretch of one fixed random tape, which is cheaper than drawing it.

    `site` tells apart the places in a network that are given the same noise.
    """

    tape: Tensor

    def __init__(self, width: int, rate: float, site: int, rescales: bool = True) -> None:
        super().__init__()
        self._width, self._rate, self._shift = width, rate, 5 * site % 32
        are_kept = np.random.default_rng(site).random(_MASKS + width) >= rate
        tape = torch.from_numpy(are_kept / (1 - rate * rescales)).float()
        self.register_buffer("tape", tape, persistent=False)

    def forward(self, rows: Tensor, noise: Tensor | None) -> Tensor:
        if noise is None or not self._rate:
            return rows
        starts = (noise >> self._shift) & (_MASKS - 1)
        return rows * self.tape.unfold(0, self._width, 1).index_select(0, starts)
