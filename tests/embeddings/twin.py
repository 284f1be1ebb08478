"""One model built twice, on longtail's tables and on nn.EmbeddingBag, from the same values."""

import torch
from torch import nn

import longtail as lt

LR = 0.1
ROWS, DIM = 30, 10


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2 * DIM, 1)
        with torch.no_grad():
            self.head.weight.copy_(torch.linspace(-1, 1, 2 * DIM))
            self.head.bias.zero_()

    def forward(self, ids):
        return (self.head(self.pool(ids).tanh()).float() - 1).square().mean()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def values(self):
        return {
            "rows": self.rows(),
            "head": self.head.weight.detach(),
            "bias": self.head.bias.detach(),
        }


class Ours(Model):
    def __init__(self, device, rows=ROWS, rule=None):
        super().__init__()
        table = lt.Table(
            "t", DIM, rows=rows, features={"a": "sum", "b": "mean"}, init=lt.Uniform(-0.5, 0.5)
        )
        self.embeddings = lt.Embeddings([table], rule or lt.rules.SGD(LR))
        self.to(device)
        self.optimizers = [torch.optim.SGD(self.parameters(), LR), self.embeddings.optimizer]

    def pool(self, ids):
        return self.embeddings(ids).pooled

    def rows(self):
        return self.embeddings.read_rows("t", range(ROWS))["weight"]


class Twin(Model):
    def __init__(self, ours):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(
            ours.rows(), False, mode="sum", include_last_offset=True
        )
        self.to(ours.embeddings.device)
        self.optimizers = [torch.optim.SGD(own.parameters(), LR) for own in (self.head, self.bag)]

    def pool(self, ids):
        a, b = self.bag(ids.values, ids.offsets, ids.weights).chunk(2)
        return torch.cat([a, b / ids.offsets.diff().chunk(2)[1].clamp(min=1)[:, None]], dim=1)

    def rows(self):
        return self.bag.weight.detach()


def batch(seed, device, size=6, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (2 * size,), generator=generator)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    values = torch.randint(ROWS, (int(offsets[-1]),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return lt.Ids(["a", "b"], values, offsets, weights).to(device)
