"""A model that uses torch's embedding modules in every way, and a loop that trains two of it."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import longtail as lt

ROWS, DIM, LR = 30, 10, 0.1
RULE = lt.rules.Adagrad(LR, eps=1e-3)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.history = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=0)
        self.history.weight = self.item.weight
        self.bags = nn.ModuleList(
            [
                nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True),
                nn.EmbeddingBag(ROWS, DIM, mode="max", padding_idx=-1),
            ]
        )
        self.scaled = nn.Sequential(Scaled(ROWS, DIM), nn.Tanh())
        self.again = self.scaled[0]
        self.head = nn.Linear(DIM, ROWS, bias=False)
        self.head.weight = self.item.weight
        self.top = nn.Linear(DIM, DIM)

    def forward(self, grid):
        """`grid` is `[4, 3]`."""
        flat, offsets = grid.flatten(), torch.tensor([0, 5, 5, 6, 12], device=grid.device)
        weights = self.top.bias.repeat(2)[:12]
        parts = [
            self.item(grid[:, None]).sum((1, 2)),
            self.history(grid),
            self.history(flat.int(), offsets[:-1].int()),
            self.bags[0](flat, offsets, per_sample_weights=weights),
            self.bags[1](flat, offsets[:-1]),
            self.scaled(grid[:, 0]),
            self.again(grid[:, 1].int()),
            functional.embedding(grid[:, 2], self.again.weight, padding_idx=1),
        ]
        hidden = self.top(sum(part * (at + 1) for at, part in enumerate(parts))).sin()
        return functional.cross_entropy(self.head(hidden), grid[:, 0])


def grid_of(seed, device="cpu"):
    grid = torch.randint(ROWS, (4, 3), generator=torch.Generator().manual_seed(seed))
    grid[1, 1], grid[2, 0], grid[3, 2] = 0, ROWS - 1, 1  # Each module's padding
    return grid.to(device)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), LR, eps=1e-3)


def converted(plain, **options):
    """A copy of the model, its tables, and the optimizer of both."""
    model = copy.deepcopy(plain)
    embeddings = lt.convert(model, RULE, **options)
    return model, embeddings, lt.optim.combine(adagrad(model), embeddings.optimizer)


def train(model, optimizer, seeds, device="cpu"):
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        losses.append(model(grid_of(seed, device)))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_alike(ours, theirs):
    assert_close(ours, theirs, rtol=2e-4, atol=2e-4)
