"""Trains a click model on synthetic users and items.

python examples/train.py
"""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import longtail as lt

ITEMS = 1000


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            lt.Table("user", dim=16),  # no `rows`: takes any int64 id, and grows as it learns
            lt.Table("item", dim=16, rows=ITEMS, features={"item": "sum", "history": "mean"}),
        ]
        self.embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(lr=0.05))
        self.top = nn.Sequential(nn.Linear(3 * 16, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids):
        return self.top(self.embeddings(ids).pooled).squeeze(1)


def batch_of(size):
    """Users with even numbers tend to click on items with even numbers."""
    users, items = torch.randint(2000, (size,)), torch.randint(ITEMS, (size,))
    history = torch.randint(-1, ITEMS, (size, 5))  # -1 pads the shorter histories
    ids = {"user": users * 10**15, "item": items, "history": history}
    chance = torch.where((users % 2 == 0) & (items % 2 == 0), 0.9, 0.1)
    return lt.Ids.from_dict(ids, padding_id=-1), torch.bernoulli(chance)


torch.manual_seed(0)
model = ClickModel()
dense = torch.optim.Adam(model.parameters(), lr=0.01)
optimizer = lt.optim.combine(dense, model.embeddings.optimizer)

for step in range(1, 201):
    ids, clicks = batch_of(512)
    loss = binary_cross_entropy_with_logits(model(ids), clicks)
    loss.backward()
    lt.clip_grad_norm_(model, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

model.eval()
with torch.no_grad():
    ids, clicks = batch_of(10_000)
    accuracy = ((model(ids) > 0) == clicks).float().mean()
print(f"users learnt: {model.embeddings.stats()['user'].rows}")
print(f"accuracy on new rows, where 0.9 is the best possible: {accuracy:.3f}")
