"""The share of a table that one rank holds."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Block(NamedTuple):
    """Some ids and some columns of a table of `full_dim` columns.

    Part `part` of a fixed table has the ids with `id % parts == part`, which it knows locally as
    `id // parts`. A growing table's ids are hashed first, and are the same locally.
    """

    full_dim: int
    first_column: int = 0
    part: int = 0
    parts: int = 1


def part_of(ids: Tensor, parts: int, grows: bool) -> Tensor:
    """The part that holds each id. Checkpoints and SSD folders rely on it staying as it is."""
    if not grows:
        return ids % parts
    mixed = ids.cpu().numpy().view(np.uint64) * _MIX_1
    mixed = (mixed ^ mixed >> np.uint64(32)) * _MIX_2
    return torch.from_numpy((mixed >> np.uint64(33)).view(np.int64) % parts).to(ids.device)
