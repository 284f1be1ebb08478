"""Counts of steps, in the four bytes of a float32 field.

A count up to `MOST_AS_FLOAT` is that float, as in the first release's rows. A larger one, which a
float would round, has the bits of its negative as an int32. Those read as a finite float below 0.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from longtail.core.layout import LAST_STEP, USES

MOST_AS_FLOAT = 2**24
# Counts stop here. Beyond it their bits would be subnormal, which a processor may flush to zero.
MOST = 2**31 - 2**23
FIELDS = USES.name, LAST_STEP.name


def decoded(stored: Tensor) -> Tensor:
    """As int64."""
    return torch.where(stored < 0, -stored.view(torch.int32).long(), stored.long())


def encoded(counts: Tensor) -> Tensor:
    counts = counts.clamp(0, MOST).long()
    return torch.where(counts > MOST_AS_FLOAT, (-counts).int().view(torch.float32), counts.float())


def readable(rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stored rows as users see them: counts that float32 cannot hold come in float64."""
    large = [name for name in FIELDS if name in rows and (rows[name] < 0).any()]
    return {**rows, **{name: decoded(rows[name]).double() for name in large}}


def storable(rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: encoded(own) if name in FIELDS else own for name, own in rows.items()}
