"""Pools a history by how much each of its ids is like a query (Zhou et al., 2018)."""

import torch
from torch import Tensor, nn

from longtail.data.schema.columns import LONGEST_SEQUENCE

# Rows start near zero, where a plain cosine's gradient has no bound.
_SMALLEST_SQUARE = 1e-3
# Adam moves a parameter by about its rate at each step, and these must travel far.
_GAIN = 8.0


class HistoryAttention(nn.Module):
    """Gives a vector, and `NUMBERS` numbers: the likeness attended to, and the history's length."""

    NUMBERS = 2

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim, bias=False)
        nn.init.eye_(self.query.weight)
        self.sharpness = nn.Parameter(torch.ones(()))
        self.recency = nn.Parameter(torch.zeros(LONGEST_SEQUENCE.bit_length() + 1))

    def forward(self, query: Tensor, rows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`rows` are padded, `[batch, length, dim]`, with the latest last."""
        likeness = (_unit(rows) @ _unit(self.query(query)).unsqueeze(2)).squeeze(2)
        ago = lengths[:, None] - torch.arange(rows.shape[1], device=rows.device)
        octaves = torch.frexp(ago.clamp(min=0).float()).exponent.long()
        scores = _GAIN * (self.sharpness * likeness + self.recency[octaves])
        shares = scores.masked_fill(ago < 1, -1e4).softmax(1)
        numbers = [_GAIN * (shares * likeness).sum(1), lengths.log1p() / 2]
        return (shares.unsqueeze(1) @ rows).squeeze(1), torch.stack(numbers, dim=1)


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(-1, keepdim=True) + _SMALLEST_SQUARE).rsqrt()
