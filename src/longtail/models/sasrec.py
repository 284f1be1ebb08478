"""SASRec (Kang and McAuley, 2018): a causal transformer over a user's events."""

from torch import Tensor, nn

from longtail.data.events.batches import PackedHistories
from longtail.models.design import HistoryDesign
from longtail.models.linear import PaddedLinear
from longtail.models.sequence import CausalLayer, SequenceNetwork


class TransformerLayer(CausalLayer):
    def __init__(self, dim: int, design: HistoryDesign, site: int) -> None:
        super().__init__(dim, design, site)
        self.parts = nn.Sequential(nn.LayerNorm(dim), PaddedLinear(dim, 3 * dim))
        self.output = PaddedLinear(dim, dim)
        self.feed = nn.Sequential(
            nn.LayerNorm(dim), PaddedLinear(dim, 2 * dim), nn.ReLU(), PaddedLinear(2 * dim, dim)
        )

    def forward(self, rows: Tensor, histories: PackedHistories) -> Tensor:
        mixed = self._attend(self.parts(rows), histories, softmax=True)
        rows = rows + self.drop(self.output(mixed), histories.noise)
        return rows + self.drop_again(self.feed(rows), histories.noise)  # type: ignore[no-any-return]


class SASRecNetwork(SequenceNetwork):
    layer = TransformerLayer
