"""Predicts each user's next item with a SASRec. One table serves its inputs and its outputs.

python examples/sasrec.py
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import longtail as lt

ITEMS, LENGTH, DIM, PADDING = 200, 12, 32, -1


class SASRec(nn.Module):
    def __init__(self):
        super().__init__()
        items = lt.Table("item", DIM, init=lt.Uniform(-0.1, 0.1))
        self.embeddings = lt.Embeddings([items], lt.rules.RowwiseAdagrad(lr=0.1))
        self.positions = nn.Parameter(torch.zeros(LENGTH, DIM))
        self.layer = nn.TransformerEncoderLayer(DIM, 2, 64, dropout=0, batch_first=True)

    def vectors(self, items):
        return self.embeddings.lookup("item", items, padding_id=PADDING)

    def forward(self, history):
        # Padding comes last, so the causal mask hides it too.
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.layer(self.vectors(history) + self.positions, mask, is_causal=True)


def batch_of(size):
    """Each item is followed by the seventh after it. Sequences have 2 items or more."""
    places = torch.arange(LENGTH + 1)
    items = (torch.randint(ITEMS, (size, 1)) + 7 * places) % ITEMS
    items = items.masked_fill(places >= torch.randint(2, LENGTH + 2, (size, 1)), PADDING)
    return items[:, :-1], items[:, 1:]


torch.manual_seed(0)
model = SASRec()
dense = torch.optim.Adam(model.parameters(), lr=0.003)
optimizer = lt.optim.combine(dense, model.embeddings.optimizer)

for _ in range(100):
    history, targets = batch_of(64)
    real = targets != PADDING
    states = model(history)[real]
    right = (states * model.vectors(targets[real])).sum(1, keepdim=True)
    wrong = states @ model.vectors(torch.randint(ITEMS, (50,))).T
    scores = torch.cat([right, wrong], dim=1)
    cross_entropy(scores, torch.zeros(len(scores), dtype=torch.int64)).backward()
    optimizer.step()  # All three lookups end in one update.
    optimizer.zero_grad()

model.eval()
with torch.no_grad():
    history, targets = batch_of(500)
    items = torch.cat(list(model.embeddings.learnt_ids("item")))
    best = items[(model(history) @ model.vectors(items).T).argmax(2)]
print(f"next items found: {(best == targets)[targets != PADDING].float().mean():.3f}")
