"""HSTU (Zhai et al., 2024): attention with no softmax, whose output is gated."""

from torch import Tensor, nn
from torch.nn import functional

from longtail.data.events.batches import PackedHistories
from longtail.models.design import HistoryDesign
from longtail.models.linear import PaddedLinear
from longtail.models.sequence import CausalLayer, SequenceNetwork


class TransductionLayer(CausalLayer):
    def __init__(self, dim: int, design: HistoryDesign, site: int) -> None:
        super().__init__(dim, design, site)
        self.norm, self.mixed_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.parts, self.gate = PaddedLinear(dim, 3 * dim), PaddedLinear(dim, dim)
        self.output = PaddedLinear(dim, dim)

    def forward(self, rows: Tensor, histories: PackedHistories) -> Tensor:
        normed = self.norm(rows)
        mixed = self._attend(functional.silu(self.parts(normed)), histories, softmax=False)
        gated = self.mixed_norm(mixed) * functional.silu(self.gate(normed))
        return rows + self.output(self.drop(gated, histories.noise))  # type: ignore[no-any-return]


class HSTUNetwork(SequenceNetwork):
    layer = TransductionLayer
