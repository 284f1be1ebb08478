"""Trains a table of a billion rows on SSD, saving as it goes. Stop it at any time and run it again.

python examples/ssd_resume.py runs/ssd --steps 100
python examples/ssd_resume.py runs/ssd --steps 200   # goes on from step 100
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import longtail as lt

ROWS, SAVE_EVERY = 10**9, 50


class Progress:
    """Anything with these two methods can be part of a checkpoint."""

    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def batch_at(step):
    """A few items are popular, and most are rare."""
    generator = torch.Generator().manual_seed(step)
    items = (ROWS ** torch.rand(1024, generator=generator, dtype=torch.float64)).long() - 1
    return lt.Ids.from_dict({"item": items}), (items % 5).float()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

# After a crash the live rows are in no known state, so each run starts from the checkpoint.
ssd = lt.SSD(args.folder / "rows", cache="2MB", fresh=True)
table = lt.Table("item", dim=16, rows=ROWS, storage=ssd)

with lt.Embeddings([table], lt.rules.RowwiseAdagrad(lr=0.05)) as embeddings:
    torch.manual_seed(0)
    head, progress = nn.Linear(16, 1), Progress()
    dense = torch.optim.Adam(head.parameters(), lr=0.01)
    optimizer = lt.optim.combine(dense, embeddings.optimizer)
    objects = {"tables": embeddings, "head": head, "dense": dense, "progress": progress}
    checkpoint = args.folder / "checkpoint"
    if (checkpoint / "checkpoint.json").exists():
        lt.load(checkpoint, objects)
        print(f"resumed after step {progress.step}")

    ids, ratings = batch_at(progress.step)
    while progress.step < args.steps:
        out = embeddings(ids)
        next_ids, next_ratings = batch_at(progress.step + 1)
        embeddings.prefetch(next_ids)  # its rows load while this step runs
        loss = nn.functional.mse_loss(head(out["item"]).squeeze(1), ratings)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        ids, ratings, progress.step = next_ids, next_ratings, progress.step + 1
        if progress.step % SAVE_EVERY == 0 or progress.step == args.steps:
            lt.save(checkpoint, objects)
            print(f"step {progress.step}: loss {loss.item()}")

    cache = embeddings.stats()["item"].cache
    print(f"hit rate {cache.hit_rate:.0%}, {cache.bytes_read:,} bytes read from SSD")
