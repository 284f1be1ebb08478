"""Trains a user tower and an item tower, and then runs each by itself.

python examples/two_towers.py
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import longtail as lt

USERS, ITEMS, TASTES = 500, 200, 10


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            lt.Table("user", 16),
            lt.Table("item", 16, features={"item": "sum", "history": "mean"}),
        ]
        self.embeddings = lt.Embeddings(tables, lt.rules.RowwiseAdagrad(lr=0.05))
        self.user_top = nn.Linear(32, 16)

    def users(self, ids):
        return normalize(self.user_top(self.embeddings(ids, only=["user", "history"]).pooled))

    def items(self, ids):
        return normalize(self.embeddings(ids, only=["item"]).pooled)


def liked_by(users, count):
    """A user likes the items that end in the same digit."""
    return torch.randint(ITEMS // TASTES, (len(users), count)) * TASTES + users[:, None] % TASTES


def features_of(users):
    history = liked_by(users, 4).masked_fill(torch.rand(len(users), 4) < 0.3, -1)
    return {"user": users, "history": history}


torch.manual_seed(0)
model = TwoTowers()
dense = torch.optim.Adam(model.parameters(), lr=0.01)
optimizer = lt.optim.combine(dense, model.embeddings.optimizer)

for _ in range(100):
    users = torch.randint(USERS, (128,))
    features = {**features_of(users), "item": liked_by(users, 1)}
    ids = lt.Ids.from_dict(features, padding_id={"history": -1})
    scores = model.users(ids) @ model.items(ids).T / 0.1  # The batch's other items are negatives.
    cross_entropy(scores, torch.arange(len(users))).backward()
    optimizer.step()
    optimizer.zero_grad()

model.eval()
with torch.no_grad():
    catalogue = model.items(lt.Ids.from_dict({"item": torch.arange(ITEMS)}))
    users = torch.arange(USERS)
    queries = model.users(lt.Ids.from_dict(features_of(users), padding_id={"history": -1}))
    top = (queries @ catalogue.T).topk(10).indices
print(
    f"liked, of each user's top ten: {(top % TASTES == users[:, None] % TASTES).float().mean():.3f}"
)
